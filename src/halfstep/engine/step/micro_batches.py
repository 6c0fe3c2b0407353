"""Micro-batches: naming their examples, and splitting them into smaller ones."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from halfstep.data.batching import collated
from halfstep.engine.splitting import means
from halfstep.engine.splitting.parts import Parts
from halfstep.runtime import trees

SplitRule = Callable[[Any], Sequence[Any] | None] | Literal["rows"] | None
"""A function from a batch to smaller ones, ``"rows"`` for halfstep's own way, or never."""

_NAME_FIELDS = ("ids", "id", "utterance_ids", "utt_id", "utt_ids", "keys", "paths", "path", "names")
_MAX_NAMES_LISTED = 8


class Share(NamedTuple):
    """What a part of a batch whose loss is a bare tensor counts for."""

    factor: float
    """Its loss is multiplied by this."""
    examples: float
    """Its share of the examples, which is used in place of its count."""


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """One of a step's micro-batches, or a part that was split off one. Compared by identity."""

    batch: Any
    key: tuple[int, ...]
    """The micro-batch's number in the step, then the part's at each split. It seeds dropout."""
    rows: tuple[int, ...] | None = None
    """Its rows in the original micro-batch, if it was split off by rows."""
    name_rows: Callable[[Sequence[int] | None], list[str] | None] | None = None
    """Names rows of the original micro-batch, or all for ``None``, if the batch has no ids."""
    made: collated.Collated | None = None
    """How a loader made the batch, if that is known."""
    split_from: Parts | None = None
    method_number: int = 0
    """The method of ``split_from`` by which ``batch`` was made."""
    share_of: "MicroBatch | None" = None
    """The micro-batch whose loss, a bare tensor, this part stands for a share of."""

    @cached_property
    def parts(self) -> Parts:
        """What makes parts of the original micro-batch."""
        return self.split_from or Parts(self.batch, self.made)

    @property
    def inputs(self) -> Any:
        """What the loss function gets: the batch, made anew if the model has refused it."""
        if self.rows is None or self.parts.method_number == self.method_number:
            return self.batch
        return self.parts.take(self.rows)

    @property
    def original_rows(self) -> Sequence[int]:
        """Its rows in the original micro-batch. There are none if they cannot be told apart."""
        return self.rows or range(self.parts.count or 0)

    @property
    def is_single_row(self) -> bool:
        """Whether splitting by rows has left one example in it."""
        return self.rows is not None and len(self.rows) == 1

    def take(self, original_rows: Sequence[int]) -> "MicroBatch":
        """Return these rows of the original micro-batch, with the same key."""
        return MicroBatch(
            batch=self.parts.take(original_rows),
            key=self.key,
            rows=tuple(original_rows),
            name_rows=self.name_rows,
            split_from=self.parts,
            method_number=self.parts.method_number,
        )

    def first_row_twice(self) -> "MicroBatch":
        """Return the first example beside its own copy, since batch statistics need two."""
        return self.take([self.original_rows[0]] * 2)

    def share(self, inputs: Any, weighting: means.Weighting) -> Share:
        """Return what its loss on ``inputs`` counts for in that of ``share_of``."""
        whole = self.share_of or self
        size = weighting.size(self.original_rows, inputs)
        whole_size = weighting.size(whole.original_rows, whole.inputs)
        return Share(size / whole_size, len(self.original_rows) / len(whole.original_rows))

    def names(self) -> list[str]:
        """Return the examples' ids if the batch has any, or else their places in the step."""
        ids = trees.column(self.batch, *_NAME_FIELDS) or _cut_ids(self.batch)
        if not ids and self.name_rows:
            ids = self.name_rows(self.rows)
        if ids:
            return [str(example_id) for example_id in ids]
        number, *part_numbers = self.key
        whole = f"micro-batch {number}"
        if self.rows:
            return [f"row {row} of {whole}{self._place_in_data(row)}" for row in self.rows]
        if part_numbers:
            return [f"part {'.'.join(map(str, part_numbers))} of {whole}"]
        return [whole]

    def _place_in_data(self, row: int) -> str:
        index = self.parts.index_of(row)
        return "" if index is None else f" (dataset[{index}])"


@dataclass(frozen=True, eq=False)
class WeightedRows:
    """The rule for a loss that is a bare tensor: by rows, where weights are found that add up."""

    loss_of: Callable[[MicroBatch], float]
    """The loss without randomness or batch statistics, or NaN if it fails."""
    _found: WeakKeyDictionary[Parts, means.Weighting | None] = field(
        default_factory=WeakKeyDictionary
    )

    def weighting(self, micro_batch: MicroBatch) -> means.Weighting | None:
        """Return what the micro-batch's loss is the mean over, or ``None`` if that is not found."""

        def score(rows: Sequence[int]) -> means.Scored:
            part = micro_batch.take(rows)
            loss = self.loss_of(part)
            return means.Scored(rows, part.inputs, loss)

        parts = micro_batch.parts
        if parts not in self._found:
            self._found[parts] = means.find_weighting(parts, micro_batch.original_rows, score)
        return self._found[parts]


Rule = SplitRule | WeightedRows


def number_micro_batches(batches: Sequence[Any], rank: int, world_size: int) -> list[MicroBatch]:
    """Number a step's batches across the processes, so that dropout does not depend on how many."""
    numbered = [
        MicroBatch(batch, key=(rank + world_size * index,), made=collated.find(batch))
        for index, batch in enumerate(batches)
    ]
    collated.forget()
    return numbered


def split(micro_batch: MicroBatch, rule: Rule, part_count: int = 2) -> list[MicroBatch]:
    """Split a micro-batch into smaller ones, or return an empty list if it cannot be split.

    ``part_count`` holds for splitting by rows. A user's function makes as many parts as it likes.
    """
    if not rule:
        return []
    if callable(rule):
        parts = [MicroBatch(batch, micro_batch.key) for batch in rule(micro_batch.batch) or ()]
    else:
        parts = _split_by_rows(micro_batch, rule, part_count)
    if len(parts) < 2:
        return []
    return [replace(part, key=(*micro_batch.key, number)) for number, part in enumerate(parts)]


def _split_by_rows(micro_batch: MicroBatch, rule: Rule, part_count: int) -> list[MicroBatch]:
    rows = micro_batch.original_rows
    if len(rows) < 2 or micro_batch.parts.refusal:
        return []
    share_of = None
    if isinstance(rule, WeightedRows):
        share_of = micro_batch.share_of or micro_batch
        if rule.weighting(share_of) is None:
            return []
    part_count = min(part_count, len(rows))
    edges = [len(rows) * part // part_count for part in range(part_count + 1)]
    parts = [micro_batch.take(rows[start:end]) for start, end in itertools.pairwise(edges)]
    return [replace(part, share_of=share_of) for part in parts]


def split_to_fit(
    micro_batches: Sequence[MicroBatch], rule: Rule, max_elements: int | None
) -> list[MicroBatch]:
    """Split the micro-batches until each has at most ``max_elements``, or cannot be split."""
    if max_elements is None:
        return list(micro_batches)
    fitting = []
    for micro_batch in micro_batches:
        part_count = math.ceil(trees.element_count(micro_batch.inputs) / max_elements)
        parts = split(micro_batch, rule, part_count) if part_count > 1 else []
        if parts:
            fitting += split_to_fit(parts, rule, max_elements)
        else:
            fitting.append(micro_batch)
    return fitting


def rejoin(parts: Sequence[MicroBatch]) -> MicroBatch:
    """Make one micro-batch of parts of the same one, as if no other rows had ever been in it."""
    first = parts[0]
    rows = sorted(row for part in parts for row in part.original_rows)
    if len(rows) == first.parts.count:
        whole = first.parts.batch
        return MicroBatch(whole, first.key[:1], name_rows=first.name_rows, split_from=first.parts)
    return replace(first.take(rows), key=first.key[:1])


def reweighted(micro_batches: Sequence[MicroBatch]) -> list[MicroBatch]:
    """Rejoin the parts of each mean after some were left out, which makes their weights wrong."""
    weighted = {micro_batch.parts for micro_batch in micro_batches if micro_batch.share_of}
    result = [micro_batch for micro_batch in micro_batches if micro_batch.parts not in weighted]
    for parts in weighted:
        result.append(rejoin([part for part in micro_batches if part.parts is parts]))
    return sorted(result, key=lambda micro_batch: micro_batch.key)


def _cut_ids(batch: Any) -> list[str] | None:
    """Return the ids of the cuts in one of Lhotse's batches, if it has them."""
    fields = trees.children(batch) or {}
    cuts = trees.column(fields.get("supervisions"), "cut") or fields.get("cuts", fields.get("cut"))
    if cuts is None or not (isinstance(cuts, list) or trees.is_manifest(cuts)):
        return None
    return list(dict.fromkeys(cut.id for cut in cuts if trees.is_manifest(cut)))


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
