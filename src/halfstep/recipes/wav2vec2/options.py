"""The flags of ``wav2vec2``."""

from dataclasses import dataclass

from halfstep.recipes.common.options import ForgettingOptions, LoraOptions, TextOptions
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class Wav2Vec2Options(TextOptions, LoraOptions, ForgettingOptions):
    """The settings of a wav2vec2 fine-tuning run."""

    language: str | None = flag(
        None,
        help="The transcripts' language, such as tr, which decides their case and how numbers are "
        "said, and chooses MMS's adapter. By default the list's column, or else guessed.",
        on_resume="fixed",
        also_for=("align", "check", "evaluate", "transcribe"),
    )
    new_head: bool = flag(
        False,
        help="Drop the checkpoint's trained CTC head, and train one for the data's characters.",
        on_resume="fixed",
    )
    narrow: bool = flag(
        False,
        help="Choose the best checkpoint by the validation data alone, whatever general speech "
        "it has forgotten.",
        on_resume="guarded",
    )
