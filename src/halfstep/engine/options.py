"""What the user can ask of a run. The docstrings below are the command's help."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from halfstep.runtime.errors import UsageError

_MAY_BE_ZERO = ("workers", "rollbacks", "seed")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of a run, as a recipe function receives them.

    ``None`` stands for the recipe's default, or on a resume for the run's saved value.
    """

    data: tuple[Path, ...] = ()
    """Corpus folders or lists."""
    out: Path | None = None
    """The run folder. If it holds a run, that run goes on."""
    preset: Literal["tiny", "small", "base"] | None = None
    """tiny is for tests, small (the default) for a laptop, base is the published size."""
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] | None = None
    """auto, the default, takes the fastest whose gradients agree with fp32's."""
    steps: int | None = None
    """Train for this many updates in all, without early stopping."""
    epochs: int | None = None
    """Train for this many epochs in all, without early stopping."""
    batch_seconds: float | None = None
    """Seconds of audio in one update, over all devices."""
    max_duration: float | None = None
    """Padded seconds on one device at once. By default, the most that fits."""
    lr: float | None = None
    """The peak learning rate."""
    valid: tuple[Path, ...] = ()
    """Validation data. By default the development split, or a little that is held out."""
    start_from: Path | None = None
    """Start from this model's weights."""
    units: str | None = None
    """What a recogniser emits: chars, or a number of sentencepiece units."""
    lexicon: str | None = None
    """For conformer-mmi: a file of words and their phones, or letters. By default the corpus's."""
    lora: bool = False
    """For wav2vec2 and whisper: train low-rank adapters, and leave the weights frozen."""
    lora_rank: int | None = None
    """The adapters' rank, by default 16. It implies --lora."""
    language: str | None = None
    """A code such as de: Whisper's prompt, or how a Tacotron reads text. By default detected."""
    task: Literal["transcribe", "translate"] | None = None
    """For whisper: translate if the texts are English translations."""
    whole_window: bool = False
    """For whisper: compute all of the silence that fills the 30 s, not a sample of it."""
    phonemes: str | None = None
    """For the Tacotrons: espeak, or a pronouncing dictionary like CMUdict. By default letters."""
    reduction: str | None = None
    """For tacotron: frames a step, as 2 or as a schedule such as 7:10000,5:100000,2."""
    no_guided_attention: bool = False
    """For the Tacotrons: do not pull the attention towards the diagonal."""
    encoder: Path | None = None
    """For tacotron: a speaker encoder to condition on, which makes it SV2TTS's synthesizer."""
    features: str | None = None
    """The mel settings: nvidia, fatchord, sv2tts, or a model to take them from."""
    sample_rate: int | None = None
    """Change the mel settings' rate."""
    hop: int | None = None
    """Change the mel settings' samples a frame."""
    bands: int | None = None
    """Change the mel settings' bands."""
    mode: Literal["raw", "mol"] | None = None
    """For wavernn: mu-law classes, or a mixture of logistics."""
    upsampling: tuple[int, ...] = ()
    """For wavernn: the factors, whose product is the hop."""
    seed: int | None = None
    """The seed of the weights, the data order and all augmentation. By default 0."""
    no_augment: bool = False
    """Leave out speed perturbation, noise and masking. Dropout stays on."""
    workers: int | None = None
    """Loader processes for each device."""
    device: str | None = None
    """cpu, cuda, mps or cuda:N. By default a CUDA GPU if there is one."""
    save_every_steps: int | None = None
    """Also save a checkpoint at each multiple of this step."""
    save_every_seconds: float = 600.0
    """Also save a checkpoint when this long has passed since the last."""
    memory_limit: str | None = None
    """A budget for tensors on each device, such as 4GB. It holds on a CPU too."""
    activation_checkpointing: bool = False
    """Recompute activations to save memory. It turns itself on when one utterance does not fit."""
    cache_size: str = "20GB"
    """The disk budget of the feature cache."""
    allow_commands: bool = False
    """Run the shell commands that a Kaldi or Lhotse manifest gives for its audio."""
    rollbacks: int = 0
    """How often to meet divergence by going back to a good checkpoint at half the rate."""
    deterministic: bool = False
    """Make resuming bit-exact on CUDA too, at a cost that is measured and printed."""
    accept_changes: bool = False
    """Go on with a run although its data or settings have changed."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | float):
                continue
            if not (0 < value < math.inf or (value == 0 and name in _MAY_BE_ZERO)):
                least = "0 or more" if name in _MAY_BE_ZERO else "more than 0"
                raise UsageError(f"{flag(name)} must be {least}, not {value}.")


def flag(name: str) -> str:
    """How a field is spelled on the command line."""
    return {"start_from": "--from", "data": "DATA"}.get(name, "--" + name.replace("_", "-"))
