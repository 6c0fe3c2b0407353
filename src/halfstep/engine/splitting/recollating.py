"""Collating fewer of a batch's examples again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from halfstep.data.batching.collated import Collated
from halfstep.engine.splitting.rows import Rows, flatten
from halfstep.runtime import seeding, trees


@dataclass(frozen=True)
class Recollator:
    """A batch's examples, in the order of its rows where that can be told."""

    examples: Sequence[Any]
    collate: Callable[[Any], Any]
    indices: Sequence[Any] | None = None
    """Those of the examples in the user's data set, if it is known which row is which."""

    @classmethod
    def checked(cls, made: Collated, rows: Rows | None) -> Self | None:
        """Load the examples again. ``None`` unless they give the very same batch.

        They do not if the collate function augments at random, or the loop has changed the batch.
        """
        try:
            with seeding.preserved():
                recollator = cls(list(made.load_examples()), made.collate)
            count = len(recollator.examples)
            if not _same_tensors(recollator.take(range(count)), made.batch):
                return None
            alone = [recollator.take([index]) for index in range(count)]
        except Exception:  # of the user's data set or collate function; the batch itself will do
            return None
        indices = made.indices if made.indices and len(made.indices) == count else None
        if rows is None or rows.count != count:
            return replace(recollator, indices=indices)
        order = _order_of_rows(rows, alone)
        if order is None:
            return None
        return replace(
            recollator,
            examples=[recollator.examples[place] for place in order],
            indices=indices and [indices[place] for place in order],
        )

    def take(self, rows: Sequence[int]) -> Any:
        """Collate these examples."""
        # Collate functions may sort their list, and take fields out of the examples.
        examples = [_shallow_copy(self.examples[row]) for row in rows]
        with seeding.seeded(0):
            return self.collate(examples)


def _shallow_copy(example: Any) -> Any:
    return example.copy() if isinstance(example, dict | list) else example


def _same_tensors(batch: Any, other: Any) -> bool:
    tensors = list(trees.tensors(batch))
    others = list(trees.tensors(other))
    if not tensors or len(tensors) != len(others):
        return False
    pairs = zip(tensors, others, strict=True)
    return all(x.shape == y.shape and _agree(x, y) for x, y in pairs)


def _order_of_rows(rows: Rows, alone: list[Any]) -> list[int] | None:
    """Return the example in each row, since a collate function may sort them by length."""
    # Relative lengths are the one kind of field that depends on the other examples.
    tensors = {
        path: tensor
        for path, tensor in rows.rows_first().items()
        if tensor.ndim > 1 or not tensor.is_floating_point()
    }
    unplaced = {index: flatten(batch) for index, batch in enumerate(alone)}

    def is_in_row(index: int, row: int) -> bool:
        for path, tensor in tensors.items():
            own = unplaced[index].get(path)
            if not isinstance(own, Tensor) or own.ndim != tensor.ndim:
                return False
            if not _agree(own.select(rows.batch_axes[path], 0), tensor[row]):
                return False
        return True

    order = []
    for row in range(rows.count):
        found = next((index for index in unplaced if is_in_row(index, row)), None)
        if found is None:
            return None
        order.append(found)
        del unplaced[found]
    return order


def _agree(x: Tensor, y: Tensor) -> bool:
    """Return whether two tensors are equal as far as both reach. NaN equals NaN."""
    overlap = tuple(slice(min(sizes)) for sizes in zip(x.shape, y.shape, strict=True))
    x = x[overlap].cpu()
    y = y[overlap].cpu()
    return x.dtype == y.dtype and bool(torch.all((x == y) | (x.isnan() & y.isnan())))
