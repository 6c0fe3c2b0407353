"""The flags that every recipe takes. A recipe adds its own in a subclass."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from halfstep.engine.settings import Settings
from halfstep.runtime.flags import argument, flag

Precision = Literal["auto", "fp32", "tf32", "bf16", "fp16"]
_MAX_LR = 1e30
"""An optimizer multiplies it by a few more powers of ten, and the product must fit fp32."""
_MAX_COUNT = 10**18


@dataclass(frozen=True, kw_only=True)
class RunOptions(Settings):
    """The settings of a run that every recipe has, as its ``build`` function receives them.

    ``None`` means the recipe's default. To give a recipe flags of its own, make a frozen,
    keyword-only dataclass of this one, and declare each field with ``flag``.

    halfstep itself applies the fields from ``optimizer`` to ``tracker`` to what ``build`` returns,
    unless a subclass declares them again.
    """

    data: tuple[Path, ...] = argument(
        "DATA...",
        default=(),
        help="Corpus folders, lists, shards, URLs, or data sets on the Hugging Face hub.",
        on_resume="free",  # it may move; the run checks its content
    )
    out: Path | None = flag(
        None,
        help="The run folder. If it holds a run, that run is resumed.",
        on_resume="unsaved",
    )

    valid: tuple[Path, ...] = flag(
        (),
        help="Validation data. By default the development split, or a little that is held out.",
        on_resume="guarded",
        metavar="DATA...",
        group="data",
    )
    mix: tuple[float, ...] = flag(
        (),
        help="A weight for each DATA, which gives its share of the audio that is trained on. By "
        "default each has the share that its length gives it.",
        on_resume="guarded",
        above=0,
        at_most=_MAX_COUNT,
        metavar="WEIGHT...",
        group="data",
    )
    columns: str | None = flag(
        None,
        help="What a list's columns are, by number or name: path=1,text=3 or text=translation.",
        on_resume="remembered",
        metavar="ROLE=COLUMN,...",
        group="data",
    )
    encoding: str | None = flag(
        None,
        help="The encoding of text files that are not UTF-8, such as cp1251. By default guessed.",
        on_resume="remembered",
        suggestions=("cp1250", "cp1251", "cp1252", "cp932", "cp949", "gb18030", "big5"),
        metavar="NAME",
        group="data",
    )
    no_augment: bool = flag(
        False,
        help="Turn off speed perturbation, synthetic noise and masking. Dropout, --noise and "
        "--reverb stay on.",
        on_resume="guarded",
        group="data",
    )
    workers: int | None = flag(
        None,
        help="Data loader processes for each device. On a GPU, by default one for each spare core.",
        on_resume="free",
        at_least=0,
        at_most=1024,
        group="data",
    )
    durations: Literal["trust", "scan"] | None = flag(
        None,
        help="Trust the durations that the corpus lists and check each clip as it is read, or scan "
        "all audio before training. By default they are trusted from 50,000 utterances on, and for "
        "remote shards.",
        on_resume="remembered",
        group="data",
    )
    cache_size: str = flag(
        "20GB",
        help="The disk budget of the feature cache. A larger one holds for later commands too.",
        on_resume="free",
        metavar="SIZE",
        group="data",
    )
    allow_commands: bool = flag(
        False,
        help="Run the shell commands that a Kaldi or Lhotse manifest gives for its audio.",
        on_resume="unsaved",  # or a run folder from someone else could turn it on
        group="data",
    )

    start_from: Path | None = flag(
        None,
        help="Start from this model's weights: a run, a model folder, or a name on the hub.",
        on_resume="fixed",
        spelled="from",
        metavar="MODEL",
        may_be_hub_name=True,
        group="training",
    )
    steps: int | None = flag(
        None,
        help="Train for this many updates in all, without early stopping.",
        on_resume="remembered",
        above=0,
        at_most=_MAX_COUNT,
        group="training",
    )
    epochs: int | None = flag(
        None,
        help="Train for this many epochs in all, without early stopping.",
        on_resume="remembered",
        above=0,
        at_most=_MAX_COUNT,
        group="training",
    )
    batch_seconds: float | None = flag(
        None,
        help="The batch size: seconds of audio in one update, over all devices.",
        on_resume="guarded",
        above=0,
        group="training",
    )
    lr: float | None = flag(
        None,
        help="The peak learning rate.",
        on_resume="guarded",
        above=0,
        at_most=_MAX_LR,
        group="training",
    )
    seed: int | None = flag(
        None,
        help="The seed of the weights, the data order and all augmentation. By default 0.",
        on_resume="guarded",
        at_least=0,
        group="training",
    )

    device: str | None = flag(
        None,
        help="cpu, cuda, mps or cuda:N. By default a CUDA GPU if there is one.",
        on_resume="free",
        suggestions=("cpu", "cuda", "mps"),
        group="hardware",
    )
    precision: Precision | None = flag(
        None,
        help="The mixed precision (AMP) mode. auto, the default, trains in the fastest whose "
        "gradients agree with fp32's, and runs a trained model on a GPU as it was trained.",
        on_resume="remembered",
        group="hardware",
    )
    valid_precision: Precision | None = flag(
        None,
        help="The precision of validation. auto, the default, is that of training on a GPU, and "
        "fp32 on a CPU.",
        on_resume="remembered",
        group="hardware",
    )
    max_duration: float | None = flag(
        None,
        help="The micro-batch size: padded seconds on one device at once. Gradient accumulation "
        "makes up the batch. By default the most that fits.",
        on_resume="free",
        above=0,
        group="hardware",
    )
    memory_limit: str | None = flag(
        None,
        help="A budget for tensors on each device, such as 4GB. It holds on a CPU too.",
        on_resume="remembered",
        metavar="SIZE",
        group="hardware",
    )
    shard: Literal["auto", "none", "optimizer", "model"] | None = flag(
        None,
        help="What several devices divide among them: nothing, the optimizer's state, or the whole "
        "model (FSDP2). auto, the default, takes the least that fits.",
        on_resume="remembered",
        group="hardware",
    )
    activation_checkpointing: bool = flag(
        False,
        help="Recompute activations to save memory (gradient checkpointing). It turns itself on "
        "when one utterance does not fit.",
        on_resume="free",
        group="hardware",
    )
    deterministic: bool = flag(
        False,
        help="Make resuming bit-exact on CUDA too, at a cost that is measured and printed.",
        on_resume="remembered",
        group="hardware",
    )

    validate_every_steps: int | None = flag(
        None,
        help="Validate, and save a checkpoint, at each multiple of this step. By default about "
        "once an epoch, and less often on a GPU.",
        on_resume="remembered",
        above=0,
        group="checkpoint",
    )
    save_every_steps: int | None = flag(
        None,
        help="Also save a checkpoint at each multiple of this step.",
        on_resume="remembered",
        above=0,
        group="checkpoint",
    )
    save_every_seconds: float = flag(
        600.0,
        help="Also save a checkpoint when this long has passed since the last.",
        on_resume="free",
        above=0,
        group="checkpoint",
    )
    rollbacks: int = flag(
        0,
        help="If training diverges, go back to a good checkpoint at half the learning rate, up "
        "to this many times.",
        on_resume="free",
        at_least=0,
        group="checkpoint",
    )
    accept_changes: bool = flag(
        False,
        help="Resume a run although its data or settings have changed.",
        on_resume="unsaved",
        group="checkpoint",
    )


def __getattr__(name: str) -> object:
    """Find ``Options`` for pickles, which name this module as its home."""
    if name != "Options":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return importlib.import_module("halfstep").Options
