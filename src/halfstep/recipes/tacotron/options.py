"""The flags of ``tacotron``, and those that it shares with ``tacotron2``."""

from dataclasses import dataclass
from pathlib import Path

from halfstep.recipes.common.options import MelOptions, TextOptions
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class SynthesisOptions(TextOptions, MelOptions):
    """The settings that both Tacotrons have."""

    language: str | None = flag(
        None,
        help="The text's language, such as de or es-MX, in which numbers are said. By default the "
        "list's column, or else guessed.",
        on_resume="fixed",
        also_for=("check", "speak"),
    )
    no_normalise: bool = flag(
        False,
        help="Take transcripts as they are written, with their case, tags and digits.",
        on_resume="fixed",
        also_for=("check",),
    )
    phonemes: str | None = flag(
        None,
        help="espeak, or a pronouncing dictionary like CMUdict. By default it reads letters.",
        on_resume="fixed",
        suggestions=("espeak",),
    )
    no_guided_attention: bool = flag(
        False,
        help="Turn off the guided attention loss, which pulls the alignment towards the diagonal.",
        on_resume="guarded",
    )


@dataclass(frozen=True, kw_only=True)
class TacotronOptions(SynthesisOptions):
    """The settings of a Tacotron run."""

    reduction: str | None = flag(
        None,
        help="The reduction factor r, in frames a decoder step: 2, or a schedule such as "
        "7:10000,5:100000,2.",
        on_resume="guarded",
    )
    encoder: Path | None = flag(
        None,
        help="A speaker encoder to condition on, for voice cloning as in SV2TTS. A model that "
        "was trained or imported with one keeps it.",
        on_resume="fixed",
        metavar="MODEL",
        may_be_hub_name=True,  # to a user's recipe, which gets this flag in Options
        also_for=("evaluate", "speak", "export", "import"),
    )
