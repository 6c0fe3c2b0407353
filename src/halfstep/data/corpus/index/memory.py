"""Indexed utterances, and remembering what is worked out from all of them.

The functions here take utterances in any form. For those that are not indexed they just compute.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from halfstep.data.corpus.columns import UtteranceColumns
from halfstep.data.corpus.index import entries
from halfstep.data.corpus.index.entries import Content, Entry
from halfstep.data.corpus.index.stored_columns import Strings

T = TypeVar("T")


class IndexedUtterances(UtteranceColumns):
    """A training set whose columns are memory-mapped.

    Attributes:
        trusts_durations: Whether their listed durations stand in for a scan of their audio.
    """

    def __init__(self, columns: Mapping[str, Sequence[Any]], folder: Path, digest: str) -> None:
        super().__init__(columns)
        self.trusts_durations = False
        self._folder = folder
        self._digest = digest

    def entry(self, name: str, settings: object, compute: Callable[[], Content]) -> Entry:
        """Give an entry that depends only on these utterances and on the ``repr`` of settings."""
        key = hashlib.sha256(ascii((self._digest, settings)).encode()).hexdigest()[:24]
        return entries.fetch(self._folder / f"{name}-{key}.index", compute)


def trusts_durations(utterances: Sequence[object]) -> bool:
    """Tell whether these are utterances whose audio is not scanned before training."""
    return isinstance(utterances, IndexedUtterances) and utterances.trusts_durations


def remembered(
    utterances: Sequence[object], name: str, settings: object, compute: Callable[[], T]
) -> T:
    """Give ``compute()``, which is called only once for indexed utterances.

    Args:
        utterances: What it is computed from.
        name: Says what it is, in a file's name.
        settings: All else that it depends on. Its ``repr`` must be the same in every process.
        compute: Gives a NumPy array, which comes back read-only, or what JSON keeps as it is.
            What it prints is printed again each time.
    """
    if not isinstance(utterances, IndexedUtterances):
        return compute()

    def as_content() -> Content:
        value = compute()
        if isinstance(value, np.ndarray):
            return Content(arrays={"value": value})
        return Content(fields={"value": value})

    entry = utterances.entry(name, settings, as_content)
    return cast(T, (entry.arrays or entry.fields)["value"])


def remembered_strings(
    utterances: Sequence[object], name: str, settings: object, compute: Callable[[], Iterable[str]]
) -> Sequence[str]:
    """Do as ``remembered``, for a string from each utterance."""
    if not isinstance(utterances, IndexedUtterances):
        return list(compute())
    entry = utterances.entry(name, settings, lambda: Content(arrays=Strings.pack(name, compute())))
    return Strings(entry, name)
