"""Utterances kept as a column for each field, so that millions need no objects of their own."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, overload

from halfstep.data.audio.source import Source
from halfstep.data.corpus.utterance import Utterance

MANY_UTTERANCES = 5000
"""From this many on, a list is read column by column, and a training set is indexed."""

_OF_SOURCE = tuple(field.name for field in fields(Source))
DEFAULTS = {
    field.name: field.default
    for field in (*fields(Utterance), *fields(Source))
    if field.name != "audio"
}
"""By the name of each column, the value of a row without one, or ``MISSING`` if all need one."""


class UtteranceColumns(Sequence[Utterance]):
    """A sequence that makes each ``Utterance`` when it is asked for.

    Attributes:
        columns: By a field of ``Utterance`` or of its ``Source``, the values. Paths are strings. A
            field that has its default in all rows may be absent.
    """

    def __init__(self, columns: Mapping[str, Sequence[Any]]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns["id"])

    @overload
    def __getitem__(self, row: int) -> Utterance: ...
    @overload
    def __getitem__(self, row: slice) -> list[Utterance]: ...
    def __getitem__(self, row: int | slice) -> Utterance | list[Utterance]:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        return _utterance({name: column[row] for name, column in self.columns.items()})

    def __iter__(self) -> Iterator[Utterance]:
        for values in zip(*self.columns.values(), strict=True):
            yield _utterance(dict(zip(self.columns, values, strict=True)))


def _utterance(values: dict[str, Any]) -> Utterance:
    of_source = {name: values.pop(name) for name in _OF_SOURCE if name in values}
    of_source["path"] = Path(of_source["path"])
    return Utterance(audio=Source(**of_source), **values)


def value_of(utterance: Utterance, name: str) -> Any:
    """Give what an utterance has in a column."""
    value = getattr(utterance.audio if name in _OF_SOURCE else utterance, name)
    return str(value) if name == "path" else value


def values_of(utterances: Sequence[Utterance], name: str) -> Sequence[Any]:
    """Give a column, such as ``text`` or ``start``, of utterances in either form."""
    if not isinstance(utterances, UtteranceColumns):
        return [value_of(utterance, name) for utterance in utterances]
    if name in utterances.columns:
        return utterances.columns[name]
    return [DEFAULTS[name]] * len(utterances)


def as_columns(utterances: Sequence[Utterance]) -> UtteranceColumns:
    """Give utterances as columns, if they are not so already."""
    if isinstance(utterances, UtteranceColumns):
        return utterances
    columns = {}
    for name, default in DEFAULTS.items():
        values = values_of(utterances, name)
        if default is MISSING or values.count(default) < len(values):
            columns[name] = values
    return UtteranceColumns(columns)


def where(utterances: Sequence[Utterance], is_kept: Sequence[bool]) -> Sequence[Utterance]:
    """Give the utterances whose entry in ``is_kept`` is true, in the form that they have."""
    if not isinstance(utterances, UtteranceColumns):
        return list(itertools.compress(utterances, is_kept))
    if all(is_kept):
        return utterances
    if not any(is_kept):
        return []
    columns = utterances.columns
    return UtteranceColumns(
        {name: list(itertools.compress(columns[name], is_kept)) for name in columns}
    )


def joined(first: Sequence[Utterance], second: Sequence[Utterance]) -> Sequence[Utterance]:
    """Give the utterances of both, as columns if either has that form."""
    if not isinstance(first, UtteranceColumns) and not isinstance(second, UtteranceColumns):
        return [*first, *second]
    if not first or not second:
        return first or second
    first = as_columns(first)
    second = as_columns(second)
    names = dict.fromkeys([*first.columns, *second.columns])
    return UtteranceColumns(
        {name: [*values_of(first, name), *values_of(second, name)] for name in names}
    )
