"""Micro-batches, and splitting them to save memory or to find a bad example."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from halfstep.runtime import trees

SplitRule = Callable[[Any], Sequence[Any] | None] | Literal["rows"] | None

_NAME_FIELDS = ("ids", "id", "utterance_ids", "utt_id", "utt_ids", "keys", "paths", "path", "names")


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """A micro-batch, or a part of one."""

    batch: Any
    key: tuple[int, ...]
    """The micro-batch's number in the step, then the part's at each split. It seeds dropout."""
    rows: tuple[int, ...] | None = None
    """Its rows in the micro-batch, if it was split off by rows."""

    def take(self, rows: Sequence[int]) -> "MicroBatch":
        original = tuple(self.rows[row] if self.rows else row for row in rows)
        return MicroBatch(trees.take_rows(self.batch, rows), self.key, original)

    def names(self) -> list[str]:
        """The examples' ids if the batch has any, else their places."""
        if ids := trees.column(self.batch, *_NAME_FIELDS):
            return list(map(str, ids))
        whole = f"micro-batch {self.key[0]}"
        if self.rows:
            return [f"row {row} of {whole}" for row in self.rows]
        return [f"part {'.'.join(map(str, self.key[1:]))} of {whole}" if self.key[1:] else whole]


def split(piece: MicroBatch, rule: SplitRule, parts: int = 2) -> list[MicroBatch]:
    """Smaller pieces that make up ``piece``, or an empty list if there are none."""
    if callable(rule):
        smaller = [MicroBatch(batch, piece.key) for batch in rule(piece.batch) or ()]
    elif rule and (count := trees.row_count(piece.batch)):
        parts = min(parts, count)
        ends = itertools.pairwise(count * part // parts for part in range(parts + 1))
        smaller = [piece.take(range(*end)) for end in ends]
    else:
        smaller = []
    numbered = [replace(part, key=(*piece.key, i)) for i, part in enumerate(smaller)]
    return numbered if len(numbered) > 1 else []


def within(
    pieces: Sequence[MicroBatch], rule: SplitRule, max_elements: int | None
) -> list[MicroBatch]:
    """The pieces, split until each has at most ``max_elements`` or can be split no further."""
    if max_elements is None:
        return list(pieces)
    fitting = []
    for piece in pieces:
        parts = math.ceil(trees.element_count(piece.batch) / max_elements)
        smaller = split(piece, rule, parts) if parts > 1 else []
        fitting += within(smaller, rule, max_elements) or [piece]
    return fitting


def find_guilty(
    piece: MicroBatch, rule: SplitRule, passes: Callable[[MicroBatch], bool]
) -> tuple[list[MicroBatch], list[MicroBatch]]:
    """Bisect a failing piece into what can be trained on, and the smallest parts that fail."""

    def passes_alone(part: MicroBatch) -> bool:
        # Batch statistics need two examples, so a lone one is tried beside its own copy.
        return passes(part.take([0, 0]) if part.rows and len(part.rows) == 1 else part)

    def bisect(failing: MicroBatch) -> tuple[list[MicroBatch], list[MicroBatch]]:
        innocent, guilty = [], []
        for part in split(failing, rule):
            good, bad = ([part], []) if passes_alone(part) else bisect(part)
            innocent += good
            guilty += bad
        return (innocent, guilty) if guilty else ([], [failing])

    innocent, guilty = bisect(piece)
    if innocent and not callable(rule):
        kept = {row for part in innocent for row in part.rows or ()}
        rows = piece.rows or range(trees.row_count(piece.batch) or 0)
        innocent = [piece.take([at for at, row in enumerate(rows) if row in kept])]
    return innocent, guilty


def list_names(pieces: Sequence[MicroBatch], most: int = 8) -> str:
    names = [name for piece in pieces for name in piece.names()]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
