"""The flags of ``conformer-mmi``."""

from dataclasses import dataclass
from pathlib import Path

from halfstep.recipes.common.options import PresetOptions, TextOptions
from halfstep.runtime.flags import flag

LETTERS = "letters"
"""The value of ``--lexicon`` that spells words by their letters."""


def _absolute(lexicon: str) -> str:
    return lexicon if lexicon == LETTERS else str(Path(lexicon).resolve())


@dataclass(frozen=True, kw_only=True)
class MmiOptions(TextOptions, PresetOptions):
    """The settings of a Conformer LF-MMI run."""

    lexicon: str | None = flag(
        None,
        help=f"A file of words and their phones, or {LETTERS}. By default the corpus's.",
        on_resume="remembered",  # it may move; the recipe checks its content
        suggestions=(LETTERS,),
        normalise=_absolute,
        also_for=("check",),
    )
