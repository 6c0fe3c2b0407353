"""A list as its file has it, before anything is decided about its columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from halfstep.data.corpus.records import Problem

MAX_COLUMNS = 256
"""Later columns are not looked at."""

Roles = dict[str, int]
"""The index of the column that fills each role, such as ``path`` or ``text``."""


class Row(NamedTuple):
    """A row's cells, and its place in the file.

    A cell is a string, or whatever else JSON or a workbook has there, such as a number or a date.
    """

    where: str
    cells: Sequence[object]

    def cell(self, column: int) -> object:
        """Return a cell, with a string stripped. One that is missing or null is an empty string."""
        value = self.cells[column] if column < len(self.cells) else None
        if value is None:
            return ""
        return value.strip() if isinstance(value, str) else value


@dataclass(kw_only=True)
class Table:
    """The rows of a text file, a JSON manifest or a sheet."""

    name: str
    """The file, and the sheet in it, for messages."""
    header: list[str] | None
    rows: list[Row]
    folders: Sequence[Path]
    """Where its audio may be. The list's own folder is the first."""
    delimiter: str | None = None
    """Of a text file, in whose transcripts it may stand unquoted."""
    is_json: bool = False
    problems: list[Problem] = field(default_factory=list)
    """The lines that hold no row."""
    _cells: dict[int, list[object]] = field(default_factory=dict, init=False, repr=False)
    _counts: dict[int, Counter[str]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def width(self) -> int:
        """The number of columns: the header's, or else that of the widest row."""
        if self.header is not None:
            return min(len(self.header), MAX_COLUMNS)
        return min(max((len(row.cells) for row in self.rows), default=0), MAX_COLUMNS)

    def label(self, column: int) -> str:
        """Return what ``--columns`` calls a column: its name if that is unique, or its number."""
        names = [name.strip() for name in self.header or ()]
        if column < len(names) and names[column] and names.count(names[column]) == 1:
            return names[column]
        return str(column + 1)

    def values(self, column: int) -> list[str]:
        """Return the cells of a column that are not empty, spelled as strings to be judged by."""
        return [str(cell) for cell in self.cells(column) if cell != ""]

    def cells(self, column: int) -> list[object]:
        """Return a column's cell of each row, as ``Row.cell`` gives it."""
        if column not in self._cells:
            try:  # every row has a string there, as a rule
                self._cells[column] = [str.strip(cells[column]) for _, cells in self.rows]  # type: ignore[arg-type]
            except (IndexError, TypeError):
                self._cells[column] = [row.cell(column) for row in self.rows]
        return self._cells[column]

    def counts(self, column: int) -> Counter[str]:
        """Count how often a column has each of its ``values``."""
        if column not in self._counts:
            self._counts[column] = Counter(self.values(column))
        return self._counts[column]


def spread(rows: Sequence[Row], count: int = 20) -> Sequence[Row]:
    """Return about ``count`` rows from all over a list, for the questions that need their audio."""
    return rows[:: len(rows) // count + 1]
