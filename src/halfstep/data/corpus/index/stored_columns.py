"""Columns of strings and of numbers as arrays in an entry, read as Python's own values."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from halfstep.data.corpus.index.entries import Entry

Arrays = dict[str, NDArray[Any]]

_BLOCK_ROWS = 1 << 16
_END = "\0"
"""It follows each string, so that many are decoded and split in two calls."""
_LOSSLESS = "surrogatepass"  # a file's name need not be text


class _Column(Sequence[Any]):
    """The values that an entry holds under a name."""

    def __init__(self, entry: Entry, name: str) -> None:
        self.entry = entry
        self.name = name

    @abstractmethod
    def _block(self, start: int, stop: int) -> list[Any]:
        """Give the values of some rows that exist."""

    @overload
    def __getitem__(self, row: int) -> Any: ...
    @overload
    def __getitem__(self, row: slice) -> list[Any]: ...
    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        row = range(len(self))[row]
        return self._block(row, row + 1)[0]

    def __iter__(self) -> Iterator[Any]:
        starts = range(0, len(self), _BLOCK_ROWS)
        blocks = (self._block(start, min(start + _BLOCK_ROWS, len(self))) for start in starts)
        return itertools.chain.from_iterable(blocks)


class Strings(_Column):
    """Strings, as one run of UTF-8 with the place of each. An ``optional`` one is never empty."""

    def __init__(self, entry: Entry, name: str, optional: bool = False) -> None:
        super().__init__(entry, name)
        self._optional = optional

    @staticmethod
    def pack(name: str, strings: Iterable[str | None]) -> Arrays:
        """Give the arrays that hold the strings. ``None`` becomes an empty one."""
        encoded = bytearray()
        starts = [np.zeros(1, np.int64)]
        remaining = iter(strings)
        while block := [string or "" for string in itertools.islice(remaining, _BLOCK_ROWS)]:
            data = (_END.join(block) + _END).encode(errors=_LOSSLESS)
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(_END)) + 1
            if len(ends) != len(block):  # a string has that character itself
                ends = np.cumsum([len(string.encode(errors=_LOSSLESS)) + 1 for string in block])
            starts.append(ends + len(encoded))
            encoded += data
        return {name: np.frombuffer(encoded, np.uint8), f"{name} starts": np.concatenate(starts)}

    def __len__(self) -> int:
        return len(self.entry.arrays[f"{self.name} starts"]) - 1

    def _block(self, start: int, stop: int) -> list[Any]:
        starts = self.entry.arrays[f"{self.name} starts"]
        strings = self._decode(starts[start], starts[stop]).split(_END)
        if len(strings) != stop - start:
            strings = list(
                itertools.starmap(self._decode, itertools.pairwise(starts[start : stop + 1]))
            )
        return [string or None for string in strings] if self._optional else strings

    def _decode(self, first_byte: int, next_start: int) -> str:
        data = self.entry.arrays[self.name][first_byte : next_start - 1]
        return str(data.data, "utf-8", _LOSSLESS)


class Numbers(_Column):
    """Floats, or ``whole`` numbers, of which any may be ``None``."""

    def __init__(self, entry: Entry, name: str, whole: bool = False) -> None:
        super().__init__(entry, name)
        self._type = int if whole else float

    @staticmethod
    def pack(name: str, numbers: Sequence[float | None]) -> Arrays:
        """Give the array that holds the numbers, with NaN for ``None``."""
        return {name: np.array(numbers, np.float64)}

    def __len__(self) -> int:
        return len(self.entry.arrays[self.name])

    def _block(self, start: int, stop: int) -> list[Any]:
        numbers = self.entry.arrays[self.name][start:stop].tolist()
        return [None if math.isnan(number) else self._type(number) for number in numbers]
