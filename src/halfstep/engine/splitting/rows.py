"""Which entries of a batch's fields belong to which example."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from halfstep.runtime import trees

Path = tuple[Any, ...]
"""The keys that lead from a batch to one of its fields."""
Fields = dict[Path, Any]

SEQUENCE_INDEX = "sequence_idx"
"""Lhotse's field that gives each supervision's row. Its siblings have an entry for each."""


def flatten(node: Any, path: Path = ()) -> Fields:
    """Return a batch's fields. A list without batched tensors, as of transcripts, is one field."""
    is_list_of_values = type(node) in (list, tuple) and not any(x.ndim for x in trees.tensors(node))
    children = None if is_list_of_values or trees.is_manifest(node) else trees.children(node)
    if children is None:
        return {path: node}
    fields: Fields = {}
    for key, child in children.items():
        fields |= flatten(child, (*path, key))
    return fields


def rebuild(node: Any, fields: Fields, path: Path = ()) -> Any:
    """Return a batch with the structure of ``node`` and these fields."""
    if path in fields:
        return fields[path]
    children = trees.children(node) or {}
    parts = {key: rebuild(child, fields, (*path, key)) for key, child in children.items()}
    return trees.with_children(node, parts)


def name_of(path: Path) -> str:
    """Return a field's own name in lower case, or ``""`` if it has only a position."""
    return path[-1].lower() if path and isinstance(path[-1], str) else ""


def as_integers(value: Any) -> Tensor | None:
    """Return a field as a vector on the host, if it is a flat sequence of counts."""
    is_int_list = type(value) in (list, tuple) and all(
        isinstance(entry, int | np.integer) and not isinstance(entry, bool) for entry in value
    )
    if is_int_list or (isinstance(value, np.ndarray) and value.dtype.kind in "iu"):
        value = torch.from_numpy(np.array(value, dtype=np.int64))
    if not isinstance(value, Tensor) or value.ndim != 1 or not len(value):
        return None
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        return None
    integers = value.cpu().long()
    return integers if integers.min() >= 0 else None


@dataclass
class Rows:
    """A batch's fields, and where each keeps its examples. The others are common to all."""

    fields: Fields
    count: int
    batch_axes: dict[Path, int] = field(default_factory=dict)
    """The fields with an entry for each example, along this axis. It is 1 if time comes first."""
    owners: dict[Path, Tensor] = field(default_factory=dict)
    """The fields with any number of entries for an example, and the row that owns each entry."""

    @classmethod
    def of(cls, batch: Any) -> Self | None:
        """Find the batch size that explains the shape of every tensor. ``None`` if none does."""
        fields = flatten(batch)
        supervised = _supervision_owners(fields)
        sizes = Counter(
            len(value)
            for path, value in fields.items()
            if isinstance(value, Tensor) and value.ndim and path not in supervised
        )
        for count, _ in sizes.most_common():
            rows = cls(fields, count, owners=dict(supervised))
            if count and rows._place_fields():
                return rows
        return None

    def take(self, rows: Sequence[int]) -> Fields:
        """Return the fields of a batch of these rows, which may repeat. Nothing is trimmed."""
        taken = dict(self.fields)
        for path, axis in self.batch_axes.items():
            value = self.fields[path]
            taken[path] = value[:, list(rows)] if axis else _select(value, rows)
        for path, owners in self.owners.items():
            entries = [(owners == row).nonzero().flatten().tolist() for row in rows]
            value = self.fields[path]
            taken[path] = _select(value, [entry for own in entries for entry in own])
            if name_of(path) == SEQUENCE_INDEX:
                renumbered = [row for row, own in enumerate(entries) for _ in own]
                taken[path] = value.new_tensor(renumbered)
        return taken

    def rows_first(self) -> dict[Path, Tensor]:
        """Return the tensors that have an entry for each example, with that axis first."""
        return {
            path: self.fields[path].detach().movedim(axis, 0)
            for path, axis in self.batch_axes.items()
            if isinstance(self.fields[path], Tensor)
        }

    def counts(self) -> dict[Path, Tensor]:
        """Return the fields that hold a count for each example, and so may be lengths."""
        vectors = {path: as_integers(value) for path, value in self.fields.items()}
        return {
            path: vector
            for path, vector in vectors.items()
            if vector is not None and len(vector) == self.count and path not in self.owners
        }

    def _place_fields(self) -> bool:
        """Fill in ``batch_axes`` and ``owners``, and return whether every tensor has a place."""
        if any(owners.max() >= self.count for owners in self.owners.values()):
            return False
        counts = self.counts()
        longest = {int(lengths.max()) for lengths in counts.values()}
        for path, value in self.fields.items():
            size = _entry_count(value)
            if size is None or path in self.owners:
                continue
            if size == self.count:
                self.batch_axes[path] = 0
                continue
            if not isinstance(value, Tensor | np.ndarray):
                continue
            if value.ndim > 1 and value.shape[1] == self.count and size in longest:
                self.batch_axes[path] = 1
                continue
            lengths = _lengths_that_add_up(counts, size)
            if lengths is not None:
                self.owners[path] = torch.arange(self.count).repeat_interleave(lengths)
            elif isinstance(value, Tensor):
                return False
        return True


def _supervision_owners(fields: Fields) -> dict[Path, Tensor]:
    owners = {}
    for index_path, value in fields.items():
        is_index = name_of(index_path) == SEQUENCE_INDEX and isinstance(value, Tensor)
        rows = as_integers(value) if is_index else None
        if rows is None or len(index_path) < 2:
            continue
        parent = index_path[:-1]
        for path, sibling in fields.items():
            if path[: len(parent)] == parent and _entry_count(sibling) == len(rows):
                owners[path] = rows
    return owners


def _lengths_that_add_up(counts: dict[Path, Tensor], total: int) -> Tensor | None:
    """Return the lengths of sequences that were concatenated, as CTC's targets may be."""
    matches = [lengths for lengths in counts.values() if lengths.sum() == total]
    is_unambiguous = matches and all(torch.equal(matches[0], other) for other in matches)
    return matches[0] if is_unambiguous else None


def _entry_count(value: Any) -> int | None:
    if isinstance(value, Tensor | np.ndarray):
        return len(value) if value.ndim else None
    is_cut_set = hasattr(type(value), "from_cuts") and not value.is_lazy
    return len(value) if is_cut_set or type(value) in (list, tuple) else None


def _select(value: Any, entries: Sequence[int]) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return value[list(entries)]
    values = list(value)
    make = getattr(type(value), "from_cuts", type(value))
    return make([values[entry] for entry in entries])
