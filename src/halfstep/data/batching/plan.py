"""Which examples make up each step, and how a step is split into micro-batches.

Both are pure functions: the first of the lengths, the seed and the epoch, the second of the lengths
and the ``MicroBatcher``. Neither knows the number of processes, so a saved position is two
integers.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.runtime.seeding import derive

Indices = NDArray[np.intp]
Seconds = NDArray[np.float64]

BUCKET_RATIO = 1.25
"""The longest example of a bucket is at most this many times its shortest."""

_BISECTIONS = 12
_BLOCK_EXAMPLES = 1 << 16


def steps_per_epoch(seconds: Seconds, batch_seconds: float) -> int:
    """Count an epoch's steps: at least one, and at most one for each example."""
    steps = round(float(seconds.sum()) / batch_seconds)
    return min(max(steps, 1), len(seconds))


class Plan:
    """An epoch's steps. ``plan[i]`` gives the indices of the examples of its ``i``-th step.

    Attributes:
        seconds: Each example's length, by which a step is split into micro-batches.
    """

    def __init__(
        self, *, seconds: Seconds, order: Indices, boundaries: Indices, step_order: Indices
    ) -> None:
        self.seconds = seconds
        self._order = order
        self._boundaries = boundaries
        self._step_order = step_order

    def __len__(self) -> int:
        return len(self._step_order)

    def __getitem__(self, index: int) -> Indices:
        step = self._step_order[index]
        return self._order[self._boundaries[step] : self._boundaries[step + 1]]


class EpochPlan(Plan):
    """Every example once, in steps of about ``batch_seconds`` and of similar lengths."""

    def __init__(self, seconds: Seconds, batch_seconds: float, seed: int, epoch: int) -> None:
        rng = np.random.default_rng(derive(seed, "plan", epoch))
        # The buckets' edges move from epoch to epoch, so that examples meet new neighbours.
        buckets = _buckets(seconds, shift=rng.random())
        order = shuffled_within(buckets, rng)

        step_count = steps_per_epoch(seconds, batch_seconds)
        super().__init__(
            seconds=seconds,
            order=order,
            boundaries=step_boundaries(seconds, order, step_count),
            step_order=rng.permutation(step_count),
        )


# These work in place, since each array of millions of examples costs every rank tens of megabytes.


def _buckets(seconds: Seconds, shift: float) -> NDArray[np.int16]:
    places = np.log(seconds)
    places /= math.log(BUCKET_RATIO)
    places += shift
    return np.floor(places, out=places).astype(np.int16)


def shuffled_within(buckets: NDArray[np.signedinteger[Any]], rng: np.random.Generator) -> Indices:
    """Order the examples by their buckets, and at random within each."""
    shuffled = rng.permutation(len(buckets))
    order: Indices = np.argsort(buckets[shuffled], kind="stable")
    for start in range(0, len(order), _BLOCK_EXAMPLES):
        block = order[start : start + _BLOCK_EXAMPLES]
        block[:] = shuffled[block]
    return order


def step_boundaries(seconds: Seconds, order: Indices, step_count: int) -> Indices:
    """Return ``step_count + 1`` indices that divide ``order`` into steps of even duration."""
    steps = np.arange(step_count + 1)
    lengths = seconds[order]
    step_seconds = lengths.sum() / step_count
    middles = np.cumsum(lengths, out=lengths)
    for start in range(0, len(order), _BLOCK_EXAMPLES):
        block = slice(start, start + _BLOCK_EXAMPLES)
        middles[block] -= seconds[order[block]] / 2
    boundaries = np.searchsorted(middles, steps * step_seconds)
    # An example longer than a step must not leave the next step empty. So each step gets one
    # example, and the number of further examples before a boundary never falls.
    further = np.maximum.accumulate(boundaries - steps)
    return np.minimum(further, len(order) - step_count) + steps


@dataclass(frozen=True)
class MicroBatcher:
    """Splits a step into micro-batches, for gradient accumulation and for several processes."""

    max_duration: float
    """The most padded seconds in a micro-batch of more than one example."""
    parts: int = 1
    """The number of micro-batches aimed at is a multiple of this."""

    def __call__(self, examples: Indices, seconds: Seconds) -> list[Indices]:
        """Return the micro-batches, longest examples first, as even as their number allows."""
        ordered = examples[np.argsort(-seconds[examples], kind="stable")]
        lengths = seconds[ordered]
        limit = min(self.max_duration, float(lengths[0]) * len(lengths))
        count = math.ceil(len(_starts(lengths, limit)) / self.parts) * self.parts
        if count > 1:
            limit = _tightest_limit(lengths, count, limit)
        return np.split(ordered, _starts(lengths, limit)[1:])


def _tightest_limit(descending: Seconds, count: int, high: float) -> float:
    """Find by bisection the fewest padded seconds that give at most ``count`` micro-batches."""
    low = 0.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if len(_starts(descending, middle)) <= count:
            high = middle
        else:
            low = middle
    return high


def _starts(descending: Seconds, max_duration: float) -> list[int]:
    """Return where each micro-batch starts if each is filled up to ``max_duration``."""
    starts = []
    start = 0
    while start < len(descending):
        starts.append(start)
        fitting = int(max_duration / descending[start] + 1e-9)
        start += max(fitting, 1)
    return starts
