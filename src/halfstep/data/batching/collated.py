"""The examples behind the batches that a loader has just handed out.

A loop gives ``Stepper.step`` plain batches. They are looked up here by identity, so that one which
has to be split can be collated again from fewer examples.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_MAX_REMEMBERED = 64


class Collated(NamedTuple):
    """How a batch was made."""

    batch: Any
    load_examples: Callable[[], Sequence[Any]]
    """Gives its examples again, with the same augmentation. Only a split calls it."""
    collate: Callable[[Any], Any]
    indices: Sequence[Any] | None = None
    """Those of the examples in the user's own data set."""


_handed_out: deque[Collated] = deque(maxlen=_MAX_REMEMBERED)


def remember(
    batch: Any,
    load_examples: Callable[[], Sequence[Any]],
    collate: Callable[[Any], Any],
    indices: Sequence[Any] | None = None,
) -> None:
    """Note that ``batch`` is ``collate(load_examples())``. That is checked before it is used."""
    _handed_out.append(Collated(batch, load_examples, collate, indices))


def find(batch: Any) -> Collated | None:
    """Return how this very object was made, if that is remembered."""
    return next((made for made in tuple(_handed_out) if made.batch is batch), None)


def forget() -> None:
    """Let go of all batches."""
    _handed_out.clear()
