"""Reading a long table column by column, to the same utterances as ``RowReader`` gives.

A row in which anything is amiss is left to that reader, which knows what to say of it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import PurePath
from typing import Any, TypeVar

from halfstep.data.corpus import columns, locate
from halfstep.data.corpus.columns import UtteranceColumns
from halfstep.data.corpus.lists import cells, channels, times
from halfstep.data.corpus.lists.row_reader import RowReader, id_of, split_of
from halfstep.data.corpus.read_options import plain_role
from halfstep.data.corpus.records import BadRow, Corpus

T = TypeVar("T")

_REMEMBERED_CELLS = 1 << 16


def suits(reader: RowReader) -> bool:
    """Tell whether the rows can be read without opening a file for each."""
    counts_samples = any(role.endswith("_sample") for role in reader.column_of)
    return reader.transcript_files is None and not counts_samples


def read(reader: RowReader) -> Corpus:
    """Make a corpus of all the reader's rows."""
    converter = _Converter(reader)
    values = converter.convert()
    corpus = Corpus()
    is_kept = [True] * len(reader.table.rows)
    for number in sorted(converter.unusual):
        row = reader.table.rows[number]
        try:
            utterance = reader.utterance(row)
        except BadRow as cause:
            corpus.problems.append(reader.problem(row, cause))
            is_kept[number] = False
            continue
        for name, column in values.items():
            column[number] = columns.value_of(utterance, name)
    corpus.utterances = columns.where(UtteranceColumns(values), is_kept)
    return corpus


class _Converter:
    """Turns a table's columns into those of ``UtteranceColumns``."""

    def __init__(self, reader: RowReader) -> None:
        self._reader = reader
        self._table = reader.table
        self._column_of = reader.column_of
        self.unusual: set[int] = set()
        """The rows whose values are only stand-ins."""

    def convert(self) -> dict[str, list[Any]]:
        """Give the columns, with a value for every row."""
        if self._table.delimiter is not None:
            width = self._reader.width
            self._mark(len(row.cells) != width for row in self._table.rows)
        names = self._labels("path")
        self._mark(not name for name in names)
        paths = list(map(_as_path_spells_it, self._reader.finder.locate_all(names)))
        for number in itertools.compress(itertools.count(), map(locate.placeholder_in, names)):
            if not locate.is_file(paths[number]):  # which is then named at once
                self.unusual.add(number)

        values = {"path": paths, "text": self._texts(), **self._times()}
        for role, column in self._column_of.items():
            if role in ("speaker", "language", "task"):
                values[role] = self._repeating(column, partial(_optional_label, role=role))
            elif role == "split":
                values[role] = self._repeating(column, _split)
            elif plain_role(role) == "channel":
                values["channel"] = self._repeating(column, partial(channels.channel_in, role=role))
        for role, column in self._reader.listed.items():
            values["listed_seconds"] = self._repeating(column, partial(_listed_seconds, role=role))
        values["id"] = self._ids(names, values)
        return values

    def _mark(self, is_unusual: Iterable[bool]) -> None:
        self.unusual.update(itertools.compress(itertools.count(), is_unusual))

    def _each(self, convert: Callable[..., T], *arguments: Iterable[Any], stand_in: T) -> list[T]:
        """Convert each row's arguments, and mark the rows that raise ``BadRow``."""
        results = map(convert, *arguments)
        converted: list[T] = []
        while True:
            try:
                converted.extend(results)  # after an error, it goes on with the next row
            except BadRow:
                self.unusual.add(len(converted))
                converted.append(stand_in)
            else:
                return converted

    def _repeating(self, column: int, convert: Callable[[object], Any]) -> list[Any]:
        """Convert a column whose cells come again and again, each different one only once."""
        found = self._table.cells(column)
        if {list, dict}.isdisjoint(map(type, found)):  # which cannot be hashed
            convert = functools.lru_cache(_REMEMBERED_CELLS, typed=True)(convert)
        return self._each(convert, found, stand_in=None)

    def _labels(self, role: str) -> list[str]:
        found = self._table.cells(self._column_of[role])
        if cells.are_plain(found):
            return list(found)
        return self._each(cells.label, found, itertools.repeat(role), stand_in="")

    def _texts(self) -> list[str]:
        if "text" not in self._column_of:
            return [""] * len(self._table.rows)
        found = self._table.cells(self._column_of["text"])
        if "raw_text" in self._column_of:
            pairs = zip(found, self._table.cells(self._column_of["raw_text"]), strict=True)
            found = [raw if cell == "" else cell for cell, raw in pairs]
        if cells.are_plain(found):
            return list(found)
        return self._each(cells.transcript, found, itertools.repeat(""), stand_in="")

    def _times(self) -> dict[str, list[Any]]:
        seconds = {
            plain_role(role): self._repeating(column, partial(_optional_seconds, role=role))
            for role, column in self._column_of.items()
            if plain_role(role) in ("start", "end", "duration")
        }
        if "start" not in seconds and "end" not in seconds:
            return {"declared_seconds": seconds["duration"]} if seconds else {}
        given = [seconds.get(name, itertools.repeat(None)) for name in ("start", "end", "duration")]
        needs_start = itertools.repeat("start" in seconds)
        whole = times.bounds(None, None, None, needs_start=False)
        bounds = self._each(times.bounds, *given, needs_start, stand_in=whole)
        names = ("start", "end", "declared_seconds")
        return {name: [row[place] for row in bounds] for place, name in enumerate(names)}

    def _ids(self, names: list[str], values: dict[str, list[Any]]) -> list[str]:
        own_ids = self._labels("id") if "id" in self._column_of else []
        if own_ids and all(own_ids):
            return own_ids
        rows_per_file = self._reader.rows_per_file
        ids = map(
            id_of,
            values["path"],
            values.get("start", itertools.repeat(0.0)),
            values.get("channel", itertools.repeat(None)),
            (rows_per_file[name] > 1 for name in names),
        )
        return [own or made for own, made in itertools.zip_longest(own_ids, ids)]


def _as_path_spells_it(path: str) -> str:
    """Spell ``./a.wav`` as ``a.wav``, since columns are compared with other utterances' paths."""
    has_spare_parts = "./" in path or "//" in path or path.endswith("/")
    return PurePath(path).as_posix() if has_spare_parts else path


def _optional_label(cell: object, role: str) -> str | None:
    return cells.label(cell, role) or None


def _split(cell: object) -> str | None:
    return split_of(cells.label(cell, "split"))


def _optional_seconds(cell: object, role: str) -> float | None:
    return None if cell == "" else times.seconds_in(cell, role)


def _listed_seconds(cell: object, role: str) -> float | None:
    try:
        return times.seconds_in(cell, role)
    except BadRow:
        return None
