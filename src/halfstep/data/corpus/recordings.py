"""Utterances with their cached features, and which of them can be used."""

import array
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from halfstep.data.corpus.columns import values_of
from halfstep.data.corpus.index import memory
from halfstep.data.corpus.index.features import IndexedFeatures
from halfstep.data.corpus.index.stored_columns import Strings
from halfstep.data.corpus.records import Problem, Utterance
from halfstep.data.features.cache import Features
from halfstep.data.text import tags

T = TypeVar("T")

_BLOCK_ROWS = 1 << 14


class Recordings:
    """The base of every recipe's data set, which adds ``__getitem__``.

    If the features come from ``features_of`` and the texts from ``remembered_strings``, an indexed
    corpus costs a restart nothing for each row. A subclass keeps it so by passing whatever goes
    through all rows to ``remembered`` or ``leave_out_by``.

    Attributes:
        utterances: All that were given. A row is an index into them.
        features: Their cached features, by row.
        texts: The transcripts as the model takes them. Give ``None`` if it takes none.
        rows: The utterances that are in use, in their order.
        problems: Why the others are left out.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        features: Features,
        texts: Sequence[str] | None,
        keeps_empty: bool = False,
    ) -> None:
        """With ``keeps_empty``, an utterance without a transcript is not left out."""
        self.utterances = utterances
        self.features = features
        self.texts = [""] * len(utterances) if texts is None else texts
        self.rows: Sequence[int] = range(len(utterances))
        if not self.checks_on_read:
            self.rows = list(self.rows)
        self.problems: list[Problem] = []
        self._left_out_digest = ""
        needs_text = texts is not None and not keeps_empty
        self.leave_out_by(lambda: self._unreadable(needs_text), "unreadable", needs_text)

    def _unreadable(self, needs_text: bool) -> dict[int, str]:
        causes = {}
        for row, text in enumerate(self.texts if needs_text else ()):
            if not text:
                causes[row] = "its transcript is empty"
                if tags.count([self.utterances[row].text]):
                    causes[row] += " but for tags"
        for row, cause in self.features.problems.items():
            causes[row] = f"{self.utterances[row].audio}: {cause}"
        return causes

    @property
    def checks_on_read(self) -> bool:
        """Whether the lengths come from an index, so that an example may raise ``Unusable``."""
        return isinstance(self.features, IndexedFeatures)

    @property
    def trusts_durations(self) -> bool:
        """Whether the lengths are only those that the corpus lists."""
        return self.checks_on_read and memory.trusts_durations(self.utterances)

    def remembered(self, name: str, settings: object, compute: Callable[[], T]) -> T:
        """Do as ``memory.remembered``, for what also depends on the texts, lengths and rows."""
        if not isinstance(self.features, IndexedFeatures) or not isinstance(self.texts, Strings):
            return compute()
        state = (self.texts.entry.digest, self.features.entry.digest, self._left_out_digest)
        return memory.remembered(self.utterances, name, (state, settings), compute)

    def leave_out_by(
        self, find_causes: Callable[[], Mapping[int, str]], name: str, settings: object
    ) -> None:
        """Leave out the rows that a function finds. The other arguments are ``remembered``'s."""
        self.leave_out(dict(self.remembered(name, settings, lambda: list(find_causes().items()))))

    def leave_out(self, causes: Mapping[int, str]) -> None:
        """Stop using some rows, and note the cause of each as a problem."""
        if not causes:
            return
        left_out = sorted(causes)
        if isinstance(self.rows, list):
            self.rows = [row for row in self.rows if row not in causes]
        else:  # a list would take 36 bytes for each row, in each process
            self.rows = array.array("i", self.row_array[self._is_in_use(left_out)].tobytes())
            listed = ascii((self._left_out_digest, left_out))
            self._left_out_digest = hashlib.sha256(listed.encode()).hexdigest()
        self.problems += [Problem(self.utterances[row].id, causes[row]) for row in left_out]

    def _is_in_use(self, left_out: Sequence[int]) -> NDArray[np.bool_]:
        """Tell of each of ``rows`` whether it is none of ``left_out``."""
        is_kept = np.ones(len(self.utterances), bool)
        is_kept[left_out] = False
        return is_kept[self.row_array]

    @property
    def row_array(self) -> NDArray[np.intc]:
        """``rows``, for NumPy."""
        if isinstance(self.rows, range):
            return np.arange(len(self.rows), dtype=np.intc)
        return np.asarray(self.rows, np.intc)

    def in_use(self, values: Sequence[T]) -> Iterator[T]:
        """Go through the values of the rows in use, given one for every row."""
        if len(self.rows) == len(values):
            return iter(values)
        is_in_use = np.zeros(len(values), np.uint8)
        is_in_use[self.row_array] = 1
        return itertools.compress(values, is_in_use.tobytes())

    def column(self, name: str) -> Iterator[Any]:
        """Go through a field of the utterances in use, such as ``language`` or ``start``."""
        return self.in_use(values_of(self.utterances, name))

    def frames(self, row: int, speed: int = 0) -> int:
        """Return a row's number of frames. ``speed`` is an index into the features' speeds."""
        return int(self.features.frames[row, speed])

    def seconds_of(self, row: int) -> float:
        """Return a row's duration at the first speed."""
        return self.frames(row) / self.features.settings.frames_per_second

    @property
    def seconds(self) -> list[float] | NDArray[np.float64]:
        """The duration of each row in use: a list, unless the lengths come from an index."""

        def compute() -> NDArray[np.float64]:
            frames = self.features.frames[self.row_array, 0]
            return np.asarray(frames / self.features.settings.frames_per_second, np.float64)

        return (
            self.remembered("seconds", (), compute) if self.checks_on_read else compute().tolist()
        )

    @property
    def total_seconds(self) -> float:
        """The duration of all rows in use."""
        return self.remembered("total", (), lambda: sum(np.asarray(self.seconds).tolist()))

    @property
    def characters(self) -> str:
        """The different characters of the texts in use, sorted."""

        def compute() -> str:
            found: dict[int, None] = {}
            for block in _blocks(self.in_use(self.texts)):
                found |= dict.fromkeys(map(ord, set("".join(block).translate(found))))
            return "".join(map(chr, sorted(found)))

        return self.remembered("characters", (), compute)

    @property
    def identity(self) -> str:
        """A hash of the ids and transcripts in use, by which a resume notices changed data.

        A recipe that trains on other labels, such as speakers, must add those to it.
        """

        def compute() -> str:
            pairs = zip(self.column("id"), self.in_use(self.texts), strict=True)
            return digest_of_lines(map("\t".join, pairs))

        return self.remembered("identity", (), compute)

    def __len__(self) -> int:
        return len(self.rows)


def digest_of_lines(lines: Iterator[str]) -> str:
    """Give the SHA-256 of lines that are joined by line feeds, without holding them all."""
    digest = hashlib.sha256()
    for number, block in enumerate(_blocks(lines)):
        digest.update(b"\n" if number else b"")
        digest.update("\n".join(block).encode(errors="replace"))
    return digest.hexdigest()


def _blocks(values: Iterator[T]) -> Iterator[list[T]]:
    while block := list(itertools.islice(values, _BLOCK_ROWS)):
        yield block
