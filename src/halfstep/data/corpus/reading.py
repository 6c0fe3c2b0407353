"""How a file was read, in the form in which it is shown to the user."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

_MAX_CHARACTERS = 60
_MAX_UNUSED_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The one decision by which all utterances of a list or a folder were read."""

    source: str
    layout: str
    """Such as ``a list`` or ``a Kaldi folder``."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """By role, the column's name, or else its number from 1, as ``--columns`` takes them."""
    unused: tuple[str, ...] = ()
    """The other columns that hold anything."""
    notes: tuple[str, ...] = ()
    """Sentences on whatever else was decided."""
    sample: Mapping[str, str] = field(default_factory=dict)
    """The first utterance, by field."""
    splits: tuple[str | None, ...] = ()
    """Those that its utterances belong to."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Invert ``asdict``, after JSON has made lists of its tuples."""
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields.items()
        }
        return cls(**values)

    @property
    def choice(self) -> str:
        """The columns, such as ``path=1, text=3``. A layout without columns gives its name."""
        pairs = [f"{role}={column}" for role, column in self.columns.items()]
        return ", ".join(pairs) or self.layout

    def line(self) -> str:
        """Say it all in one line."""
        choice = f" with {self.choice}" if self.columns else ""
        sentences = [f"Reading {self.source} as {self.layout}{choice}.", *self.notes]
        if self.sample:
            fields = [f"{name} {quote(value)}" for name, value in self.sample.items()]
            sentences.append(f"First: {', '.join(fields)}.")
        if self.unused:
            more = ", ..." if len(self.unused) > _MAX_UNUSED_SHOWN else ""
            names = ", ".join(self.unused[:_MAX_UNUSED_SHOWN]) + more
            noun = "column" if len(self.unused) == 1 else "columns"
            sentences.append(f"Not used: {noun} {names}. --columns changes that.")
        return " ".join(sentences)


def quote(value: object) -> str:
    """Put a user's value between quotes for a message, shortened if it is long."""
    text = str(value).strip()
    if len(text) > _MAX_CHARACTERS:
        text = text[:_MAX_CHARACTERS] + "..."
    return f"'{text}'"
