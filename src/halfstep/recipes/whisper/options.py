"""The flags of ``whisper``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from halfstep.recipes.common.fine_tuning_options import FineTuningOptions, VadOptions
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class WhisperOptions(FineTuningOptions, VadOptions):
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
        help="translate if the texts are English translations of the speech. By default the "
        "list's, or the model's.",
        on_resume="fixed",
        also_for=("evaluate", "transcribe"),
    )
    narrow: bool = flag(
        False,
        help="Learn the data alone, and let the model forget other speech, long recordings, "
        "timestamps and silence.",
        on_resume="fixed",
    )
    replay: tuple[Path, ...] = flag(
        (),
        help="Transcribed speech of the kinds that the model must not forget, to mix in. By "
        "default some synthetic English.",
        on_resume="remembered",  # it may move; the run checks its content
        metavar="DATA...",
    )
    keep_empty: bool = flag(
        False,
        help="Take an empty transcript to mean that nobody speaks, and do not leave its clip out.",
        on_resume="guarded",
        also_for=("evaluate",),
    )
    whole_window: bool = flag(
        False,
        help="Compute all of the silence that pads a clip to 30 s, not a sample of it.",
        on_resume="guarded",
    )

    @property
    def text_language(self) -> str | None:
        """Translations are in English, whatever is spoken."""
        return "en" if self.task == "translate" else self.language
