"""Epochs that read shards in sequence, or that mix corpora by weight.

An epoch's examples are first lined up in the order in which they are to be read. That line is cut
into windows of whole steps, and each window is shuffled and bucketed as a plain epoch is. Like any
plan, this is a pure function of the data, the seed and the epoch.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfstep.data.batching.plan import Indices, Plan, Seconds, step_boundaries, steps_per_epoch
from halfstep.runtime.seeding import derive

Integers = NDArray[np.signedinteger[Any]]

WindowPlanner = Callable[[Indices, int, int], Plan]
"""Takes a window's examples, its number of steps and a seed. Its plan indexes those examples."""

NONE = -1
"""The corpus or the shard of an example that has none."""

MOST_LANES = 24
_WINDOW_SECONDS = 4 * 3600
_USUAL_WINDOW_STEPS = 32
"""Bucketing needs many steps in a window, however large they are."""
_LEAST_WINDOW_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class Order:
    """Where each example comes from, as far as an epoch's plan must know."""

    corpora: Integers | None = None
    """Each example's, if they are mixed. One of ``NONE`` comes once in each epoch."""
    shares: tuple[float, ...] = ()
    """Of each corpus in an epoch's audio."""
    shards: Integers | None = None
    """Each example's, if they are to be read in sequence. A shard's examples are in its order."""

    def summary(self) -> dict[str, Any]:
        """Give what a run stores, to know on a resume whether its position still holds."""
        summary: dict[str, Any] = {}
        if self.corpora is not None:
            summary["mix"] = [round(share, 9) for share in self.shares]
            summary["corpora"] = _digest(self.corpora)
        if self.shards is not None:
            summary["shards"] = _digest(self.shards)
        return summary

    def passes_per_epoch(self, seconds: Seconds) -> list[float]:
        """Tell how often an epoch, which is as long as all corpora together, goes through each."""
        assert self.corpora is not None
        own = np.bincount(self.corpora + 1, seconds, len(self.shares) + 1)[1:]
        return list((np.array(self.shares) * own.sum() / own).tolist())

    def line_up(self, seconds: Seconds, seed: int, epoch: int) -> Indices:
        """Give an epoch's examples in the order of reading, with the corpora evenly interleaved.

        Each corpus is an endless sequence of passes, of which an epoch takes the next stretch. So
        no example comes again before all others of its corpus have come.
        """
        if self.corpora is None:
            return self._one_pass(np.arange(len(seconds)), seconds, derive(seed, "pass", epoch))
        stretches = []
        for corpus, passes in enumerate([1.0, *self.passes_per_epoch(seconds)], NONE):
            examples = np.flatnonzero(self.corpora == corpus)
            count = len(examples)
            start = round(epoch * passes * count)
            end = round((epoch + 1) * passes * count)
            if end > start:
                numbers = range(start // count, math.ceil(end / count))
                seeds = [derive(seed, "pass", corpus, number) for number in numbers]
                line = np.concatenate([self._one_pass(examples, seconds, each) for each in seeds])
                stretches.append(line[start % count :][: end - start])
        places = np.concatenate([(np.arange(len(each)) + 0.5) / len(each) for each in stretches])
        return np.concatenate(stretches)[np.argsort(places, kind="stable")]

    def window_steps(self, step_count: int, batch_seconds: float) -> int:
        """Give the steps of a window, which covers at most half of each shard that is open."""
        if self.shards is None:
            return step_count
        shard_count = int(self.shards.max()) + 1
        usual = max(_WINDOW_SECONDS / batch_seconds, _USUAL_WINDOW_STEPS)
        half_a_round = step_count * lanes_for(shard_count) / shard_count / 2
        return max(round(min(usual, half_a_round)), _LEAST_WINDOW_STEPS)

    def _one_pass(self, examples: Indices, seconds: Seconds, seed: int) -> Indices:
        rng = np.random.default_rng(seed)
        if self.shards is None:
            return rng.permutation(examples)
        shards = self.shards[examples]
        places = rng.random(len(examples))
        in_shards = np.flatnonzero(shards != NONE)
        if len(in_shards):
            places[in_shards] = _places_in_lanes(
                shards[in_shards], seconds[examples[in_shards]], rng
            )
        return examples[np.argsort(places, kind="stable")]


def lanes_for(shard_count: int) -> int:
    """Give how many shards are read side by side."""
    return min(math.ceil(math.sqrt(shard_count)), MOST_LANES)


def _places_in_lanes(shards: Integers, seconds: Seconds, rng: np.random.Generator) -> Seconds:
    """Deal the shuffled shards to lanes, and give how far along its lane each example is."""
    present = np.flatnonzero(np.bincount(shards))
    lanes = lanes_for(len(present))
    dealt = rng.permutation(present)
    # Numbered so that a lane's shards follow each other.
    turn_of_shard = np.zeros(present[-1] + 1, np.int32)
    turn_of_shard[dealt] = np.arange(len(dealt)) % lanes * len(dealt) + np.arange(len(dealt))
    turns = turn_of_shard[shards]
    order = np.argsort(turns, kind="stable")
    places = np.empty(len(shards))
    for lane in np.split(order, np.cumsum(np.bincount(turns // len(dealt)))[:-1]):
        ends = np.cumsum(seconds[lane])
        places[lane] = (ends - seconds[lane] / 2) / ends[-1]
    return places


def _digest(numbers: Integers) -> str:
    return hashlib.sha256(np.ascontiguousarray(numbers, "<i4").data).hexdigest()[:16]


class WindowedPlan(Plan):
    """An epoch in an ``Order``. A window is planned when its first step is asked for."""

    def __init__(
        self,
        order: Order,
        seconds: Seconds,
        batch_seconds: float,
        seed: int,
        epoch: int,
        plan_window: WindowPlanner,
    ) -> None:
        line = order.line_up(seconds, seed, epoch)
        step_count = min(steps_per_epoch(seconds, batch_seconds), len(line))
        window_count = max(round(step_count / order.window_steps(step_count, batch_seconds)), 1)
        super().__init__(
            seconds=seconds,
            order=line,
            boundaries=step_boundaries(seconds, line, step_count),
            step_order=np.arange(step_count),
        )
        self._first_steps = np.arange(window_count + 1) * step_count // window_count
        self._seed = seed
        self._plan_window = plan_window
        self._latest: dict[int, Plan] = {}

    def __getitem__(self, index: int) -> Indices:
        step = int(self._step_order[index])
        window = int(np.searchsorted(self._first_steps, step, "right")) - 1
        first, end = self._first_steps[window : window + 2].tolist()
        examples = self._order[self._boundaries[first] : self._boundaries[end]]
        if window not in self._latest:
            seed = derive(self._seed, "window", window)
            self._latest = {window: self._plan_window(examples, end - first, seed)}
        return examples[self._latest[window][step - first]]
