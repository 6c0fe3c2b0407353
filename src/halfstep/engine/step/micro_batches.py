"""Micro-batches: naming their examples, and splitting them into smaller ones."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from halfstep.runtime import trees

SplitRule = Callable[[Any], Sequence[Any] | None] | Literal["rows"] | None
"""A function from a batch to smaller ones, ``"rows"`` for the first dimension, or never."""

_NAME_FIELDS = ("ids", "id", "utterance_ids", "utt_id", "utt_ids", "keys", "paths", "path", "names")
_MAX_NAMES_LISTED = 8


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """One of a step's micro-batches, or a part that was split off one. Compared by identity."""

    batch: Any
    key: tuple[int, ...]
    """The micro-batch's number in the step, then the part's at each split. It seeds dropout."""
    rows: tuple[int, ...] | None = None
    """Its rows in the original micro-batch, if it was split off by rows."""

    @property
    def is_single_row(self) -> bool:
        """Whether splitting by rows has left one example in it."""
        return self.rows is not None and len(self.rows) == 1

    def take(self, rows: Sequence[int]) -> "MicroBatch":
        """Return these rows as a micro-batch with the same key."""
        original_rows = tuple(self.rows[row] if self.rows else row for row in rows)
        return MicroBatch(trees.take_rows(self.batch, rows), self.key, original_rows)

    def first_row_twice(self) -> "MicroBatch":
        """Return the first example beside its own copy, since batch statistics need two."""
        return self.take([0, 0])

    def names(self) -> list[str]:
        """Return the examples' ids if the batch has any, or else their places in the step."""
        ids = trees.column(self.batch, *_NAME_FIELDS)
        if ids:
            return [str(example_id) for example_id in ids]
        number, *part_numbers = self.key
        whole = f"micro-batch {number}"
        if self.rows:
            return [f"row {row} of {whole}" for row in self.rows]
        if part_numbers:
            return [f"part {'.'.join(map(str, part_numbers))} of {whole}"]
        return [whole]


def split(micro_batch: MicroBatch, rule: SplitRule, part_count: int = 2) -> list[MicroBatch]:
    """Split a micro-batch into smaller ones, or return an empty list if it cannot be split.

    ``part_count`` holds for splitting by rows. A user's function makes as many parts as it likes.
    """
    if not rule:
        return []
    if callable(rule):
        parts = [MicroBatch(batch, micro_batch.key) for batch in rule(micro_batch.batch) or ()]
    else:
        parts = _split_by_rows(micro_batch, part_count)
    if len(parts) < 2:
        return []
    return [replace(part, key=(*micro_batch.key, number)) for number, part in enumerate(parts)]


def _split_by_rows(micro_batch: MicroBatch, part_count: int) -> list[MicroBatch]:
    row_count = trees.row_count(micro_batch.batch)
    if not row_count:
        return []
    part_count = min(part_count, row_count)
    edges = [row_count * part // part_count for part in range(part_count + 1)]
    return [micro_batch.take(range(start, end)) for start, end in itertools.pairwise(edges)]


def split_to_fit(
    micro_batches: Sequence[MicroBatch], rule: SplitRule, max_elements: int | None
) -> list[MicroBatch]:
    """Split the micro-batches until each has at most ``max_elements``, or cannot be split."""
    if max_elements is None:
        return list(micro_batches)
    fitting = []
    for micro_batch in micro_batches:
        part_count = math.ceil(trees.element_count(micro_batch.batch) / max_elements)
        parts = split(micro_batch, rule, part_count) if part_count > 1 else []
        if parts:
            fitting += split_to_fit(parts, rule, max_elements)
        else:
            fitting.append(micro_batch)
    return fitting


def example_names(micro_batches: Sequence[MicroBatch]) -> list[str]:
    """Return the names of all the micro-batches' examples."""
    return [name for micro_batch in micro_batches for name in micro_batch.names()]


def list_names(micro_batches: Sequence[MicroBatch]) -> str:
    """List the first few examples' names, for a message."""
    names = example_names(micro_batches)
    listed = ", ".join(names[:_MAX_NAMES_LISTED])
    if len(names) > _MAX_NAMES_LISTED:
        listed += f" and {len(names) - _MAX_NAMES_LISTED} more"
    return listed
