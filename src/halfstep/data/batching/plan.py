"""Which examples make up each step, and how a step is cut into micro-batches.

Both are pure functions: the first of the lengths, the seed and the epoch, the second of the lengths
and the ``MicroBatcher``. Neither knows the number of processes, so a saved position is two
integers.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halfstep.runtime.seeding import derive

Indices = NDArray[np.intp]
Seconds = NDArray[np.float64]

BUCKET_RATIO = 1.25
"""The longest example of a bucket is at most this many times its shortest."""


def steps_per_epoch(seconds: Seconds, batch_seconds: float) -> int:
    return min(max(round(float(seconds.sum()) / batch_seconds), 1), len(seconds))


class EpochPlan:
    """Every example once, in steps of about ``batch_seconds`` and of similar lengths."""

    def __init__(self, seconds: Seconds, batch_seconds: float, seed: int, epoch: int) -> None:
        rng = np.random.default_rng(derive(seed, "plan", epoch))
        # The buckets' edges move from epoch to epoch, so that examples meet new neighbours.
        buckets = np.floor(np.log(seconds) / math.log(BUCKET_RATIO) + rng.random())
        shuffled = rng.permutation(len(seconds))
        self._order = shuffled[np.argsort(buckets[shuffled].astype(np.int16), kind="stable")]

        count = steps_per_epoch(seconds, batch_seconds)
        lengths = seconds[self._order]
        middles = np.cumsum(lengths) - lengths / 2
        ends = np.searchsorted(middles, np.arange(count + 1) * (lengths.sum() / count))
        # An example longer than a step must not leave the next step empty.
        steps = np.arange(count + 1)
        self._ends = np.minimum(np.maximum.accumulate(ends - steps), len(seconds) - count) + steps
        self._steps = rng.permutation(count)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Indices:
        step = self._steps[index]
        return self._order[self._ends[step] : self._ends[step + 1]]


@dataclass(frozen=True)
class MicroBatcher:
    """At most ``max_duration`` padded seconds at once, in a multiple of ``parts`` micro-batches."""

    max_duration: float
    parts: int = 1

    def __call__(self, examples: Indices, seconds: Seconds) -> list[Indices]:
        """The micro-batches of a step, longest examples first, as even as their number allows."""
        ordered = examples[np.argsort(-seconds[examples], kind="stable")]
        lengths = seconds[ordered]
        high = min(self.max_duration, float(lengths[0]) * len(lengths))
        wanted = math.ceil(len(_starts(lengths, high)) / self.parts) * self.parts
        low = 0.0
        for _ in range(12 if wanted > 1 else 0):
            middle = (low + high) / 2
            low, high = (low, middle) if len(_starts(lengths, middle)) <= wanted else (middle, high)
        return np.split(ordered, _starts(lengths, high)[1:])


def _starts(descending: Seconds, max_duration: float) -> list[int]:
    starts, at = [], 0
    while at < len(descending):
        starts.append(at)
        at += max(int(max_duration / descending[at] + 1e-9), 1)
    return starts
