"""The flags of ``conformer``."""

from dataclasses import dataclass
from typing import Literal

from halfstep.recipes.common.options import PresetOptions, TextOptions
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class ConformerOptions(TextOptions, PresetOptions):
    """The settings of a Conformer CTC run."""

    units: str | None = flag(
        None,
        help="The output tokens: chars, or a number of sentencepiece units. By default chosen "
        "from the amount of text.",
        on_resume="fixed",
        suggestions=("chars",),
        set_by_source=True,
    )
    vocabulary: Literal["open", "closed"] | None = flag(
        None,
        help="Which of the small preset's two sets of defaults to take. An open vocabulary gets "
        "lighter augmentation. By default chosen from the words that the text has only once.",
        on_resume="fixed",
        set_by_source=True,
    )
