"""The flags of ``whisper``."""

from dataclasses import dataclass
from typing import Literal

from halfstep.recipes.common.options import ForgettingOptions, LoraOptions, TextOptions
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class WhisperOptions(TextOptions, LoraOptions, ForgettingOptions):
    """The settings of a Whisper fine-tuning run."""

    language: str | None = flag(
        None,
        help="The spoken language's code or name, such as de. By default the list's, or the "
        "model's, or else detected.",
        on_resume="fixed",
        also_for=("align", "evaluate", "transcribe"),
    )
    task: Literal["transcribe", "translate"] | None = flag(
        None,
        help="translate if the texts are English translations of the speech.",
        on_resume="fixed",
        also_for=("evaluate", "transcribe"),
    )
    narrow: bool = flag(
        False,
        help="Learn the data alone, and let the model forget other speech, long recordings, "
        "timestamps and silence.",
        on_resume="guarded",
    )
    whole_window: bool = flag(
        False,
        help="Compute all of the silence that pads a clip to 30 s, not a sample of it.",
        on_resume="guarded",
    )
    no_vad: bool = flag(
        False,
        help="Also transcribe sounds in which no voice is detected, such as singing.",
        on_resume="unsaved",
        also_for=("evaluate", "transcribe"),
    )

    @property
    def text_language(self) -> str | None:
        """Translations are in English, whatever is spoken."""
        return "en" if self.task == "translate" else self.language
