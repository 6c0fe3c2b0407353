"""The flags of ``vits``."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from halfstep.recipes.common.options import PresetOptions, TextOptions
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class VitsOptions(TextOptions, PresetOptions):
    """The settings of a VITS run."""

    sources: ClassVar[str] = (
        "a Piper voice's whole name, such as en_US-ljspeech-medium, its .onnx or .ckpt file, or a "
        "run or model folder"
    )

    language: str | None = flag(
        None,
        help="The text's language, such as de or en-us, for espeak-ng and for numbers. By default "
        "the list's column, that of the voice in --from, or else guessed.",
        on_resume="fixed",
        also_for=("check", "speak"),
    )
    no_normalise: bool = flag(
        False,
        help="Take the letters as they are written, with their case, tags and digits.",
        on_resume="fixed",
        also_for=("check",),
    )
    phonemes: Literal["espeak"] | None = flag(
        None,
        help="Read espeak-ng's phonemes. By default it reads letters, or as the voice in --from.",
        on_resume="fixed",
        also_for=("check",),
    )
    sample_rate: int | None = flag(
        None,
        help="The voice's sample rate in Hz, to which the corpus is resampled. By default 22,050 "
        "for base, and otherwise 16,000.",
        on_resume="fixed",
        at_least=16_000,
        at_most=48_000,
        set_by_source=True,
    )
    single_speaker: bool = flag(
        False,
        help="Train one voice, even if the corpus names several speakers.",
        on_resume="fixed",
        also_for=("check",),
    )
