"""The flags of ``wav2vec2``."""

from dataclasses import dataclass

from halfstep.recipes.common.fine_tuning_options import CtcHeadOptions, FineTuningOptions
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class Wav2Vec2Options(FineTuningOptions, CtcHeadOptions):
    """The settings of a wav2vec2 fine-tuning run."""

    language: str | None = flag(
        None,
        help="The transcripts' language, such as tr, which decides their case and how numbers are "
        "said, and chooses MMS's adapter. By default the list's column, or else guessed.",
        on_resume="fixed",
        also_for=("align", "check", "evaluate", "transcribe"),
    )
