"""Noticing and undoing changes to a model's lists, dicts and sets."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from halfstep.engine.step.held_state import Container, Slot


class Contents:
    """What some containers hold now. It is one flat list, as a model with adapters has hundreds."""

    def __init__(self, containers: list[tuple[Slot, Container]]) -> None:
        self._containers = containers
        boxes = [box for _, box in containers]
        # Iterating a dict gives its keys, so each is read a second time for its values.
        self._views: list[Any] = [*boxes, *(box.values() for box in boxes if isinstance(box, dict))]
        self._sizes = list(map(len, self._views))
        self._entries = list(itertools.chain.from_iterable(self._views))

    def changes(self) -> Iterator[tuple[Slot, Callable[[], None]]]:
        """Yield the slot of each container that has changed, and what puts its entries back."""
        entries = list(itertools.chain.from_iterable(self._views))
        if list(map(len, self._views)) == self._sizes and are_same(entries, self._entries):
            return
        remaining = iter(self._entries)
        by_view = [list(itertools.islice(remaining, size)) for size in self._sizes]
        values_of_dicts = iter(by_view[len(self._containers) :])
        for (slot, box), before in zip(self._containers, by_view, strict=False):
            values = next(values_of_dicts) if isinstance(box, dict) else []
            now = [*box, *box.values()] if isinstance(box, dict) else list(box)
            if not are_same(now, [*before, *values]):
                yield slot, partial(_refill, box, before, values)


def are_same(objects: Sequence[Any], others: Sequence[Any]) -> bool:
    """Return whether two sequences hold the very same objects."""
    return len(objects) == len(others) and all(map(operator.is_, objects, others))


def drop_last(box: Container, count: int) -> None:
    """Take out the entries that were added last. A set does not know which those are."""
    for _ in range(count):
        if isinstance(box, dict):
            box.popitem()
        elif not isinstance(box, set):
            box.pop()


def _refill(box: Container, entries: list[Any], values: list[Any]) -> None:
    box.clear()
    if isinstance(box, dict):
        for key, value in zip(entries, values, strict=True):
            box[key] = value
    elif isinstance(box, set):
        box.update(entries)
    else:
        box.extend(entries)
