"""What a race is between, and each recipe's race on a CPU. ``gpu_races.py`` has those on a GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from halfstep.recipes.wav2vec2.recipe import DEFAULT_MODEL as DEFAULT_WAV2VEC2
from halfstep.recipes.whisper.recipe import DEFAULT_MODELS as DEFAULT_WHISPERS

HALFSTEP = "halfstep"
"""The name of halfstep's runner in ``auto``."""

OTHER_PRECISION = "halfstep/other precision"
"""A variant in tf32 if ``auto`` has chosen half precision, and in bf16 if not."""
FP32 = "halfstep/fp32"
WHOLE_WINDOW = "halfstep/whole window"
"""A variant with Whisper's ``--whole-window``."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A recipe's race: its runners, and the batches that all train on. It can be sent as JSON."""

    recipe: str
    peers: Sequence[str] = ()
    """Names that the recipe's script in ``peers/`` knows. ``torchaudio/fp32`` is a variant."""
    variants: Sequence[str] = ()
    """halfstep's runners beside the one in ``auto``."""
    clips: int
    """In a batch, on average."""
    batches: int
    """In an epoch."""
    options: Mapping[str, object] = field(default_factory=dict)
    """Fields of ``halfstep.Options``."""
    same_batches: bool = False
    """halfstep too trains on the peers' batches. By seconds, it would mix far-apart lengths."""
    peers_batch_by_seconds: bool = False
    """The peers' batches have equal seconds, as halfstep's have, and not equal numbers of clips."""
    joins_clips: bool = False
    """The corpus's clips are first joined into ones of 20 to 30 s."""
    longest_seconds: float = 20
    """Of the clips, if the corpus is made up."""
    speakers: int = 1
    """If the corpus is made up."""


_WHISPER_OPTIONS = {"start_from": str(DEFAULT_WHISPERS["cpu"]), "language": "en", "narrow": True}

ENTRIES = {
    "conformer": Entry(
        recipe="conformer",
        peers=("torchaudio", "speechbrain"),
        clips=32,
        batches=2,
        options={"preset": "base"},
    ),
    "wav2vec2": Entry(
        recipe="wav2vec2",
        peers=("Trainer", "Trainer/defaults"),
        clips=8,
        batches=4,
        options={"start_from": str(DEFAULT_WAV2VEC2)},
    ),
    "whisper": Entry(
        recipe="whisper",
        peers=("Trainer", "Trainer/defaults"),
        clips=8,
        batches=2,
        options=_WHISPER_OPTIONS,
    ),
    "whisper_long": Entry(
        recipe="whisper",
        peers=("Trainer",),
        clips=4,
        batches=2,
        options=_WHISPER_OPTIONS,
        joins_clips=True,
    ),
    "tacotron2": Entry(
        recipe="tacotron2",
        peers=("torchaudio", "torchaudio/fp32"),
        variants=(FP32,),
        clips=16,
        batches=2,
        options={"preset": "base"},
        same_batches=True,
    ),
    "wavernn": Entry(
        recipe="wavernn",
        peers=("torchaudio",),
        clips=32,
        batches=1,
        options={"preset": "base", "mode": "raw"},
    ),
    "hifigan": Entry(
        recipe="hifigan", peers=("speechbrain",), clips=8, batches=1, options={"preset": "base"}
    ),
}
