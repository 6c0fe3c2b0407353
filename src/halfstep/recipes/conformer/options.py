"""The flags of ``conformer``."""

from dataclasses import dataclass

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
