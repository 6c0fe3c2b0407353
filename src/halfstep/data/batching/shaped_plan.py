"""An epoch's steps in few shapes and with little padding, for a device that records each shape.

The examples are grouped by the length that they will be padded to, and each group gets a number of
rows that needs no padding. Speed and tempo perturbation would undo that, by up to a quarter of a
clip's length, so they are drawn before the plan is made.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from halfstep.data.batching.loader import MOST_EPOCHS, Examples
from halfstep.data.batching.order import WindowedPlan
from halfstep.data.batching.plan import Indices, Plan, shuffled_within, steps_per_epoch
from halfstep.runtime.cuda.shapes import fixed_length, fixed_rows
from halfstep.runtime.seeding import derive

Integers = NDArray[np.signedinteger[Any]]

_BISECTIONS = 40
_MIXING_RANGE = 0.002
"""In this share of the way between two numbers of rows, about its middle, a group uses both."""
_STAGGER = 1.0005
"""Each group's steps are this much larger than the last's, or one in each octave would use both."""


class DrawnLengths(NamedTuple):
    """How long each example is in one epoch."""

    frames: Integers
    """``(examples,)``, in the unit that the recipe gives to ``fixed_length``."""
    frames_per_second: float
    choices: Integers
    """``(examples, ...)``: what the data set drew, and needs to make each example that long."""


@runtime_checkable
class DrawsLengths(Protocol):
    """A data set that can draw all its examples' lengths at once."""

    def draw_lengths(self, rng: np.random.Generator) -> DrawnLengths:
        """Draw the part of the augmentation that changes lengths."""

    def example(self, index: int, choice: Any) -> Any:
        """Give an example as ``dataset[index]`` does, but with its row of ``choices``."""


class ShapedPlan(Plan):
    """Every example once, in ``step_count`` steps of about the same padded size."""

    def __init__(self, drawn: DrawnLengths, step_count: int, seed: int, epoch: int) -> None:
        rng = np.random.default_rng(derive(seed, "plan", epoch))
        padded = _padded(drawn.frames)
        order = shuffled_within(-padded, rng)
        super().__init__(
            seconds=padded / drawn.frames_per_second,
            order=order,
            boundaries=np.cumsum([0, *_step_rows(padded, step_count)]),
            step_order=rng.permutation(step_count),
        )


@dataclass
class ShapedExamples(Examples):
    """Examples whose steps are planned by ``ShapedPlan``. Their data set is a ``DrawsLengths``."""

    _latest: dict[tuple[int, int], DrawnLengths] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, examples: Examples) -> Self:
        """Give the same examples, with the same fingerprint."""
        shaped = cls(
            dataset=examples.dataset,
            seconds=examples.seconds,
            collate=examples.collate,
            identity=examples.identity,
            coupled=examples.coupled,
        )
        shaped.order = examples.order
        return shaped

    def plan(self, batch_seconds: float, seed: int, epoch: int) -> Plan:
        """Plan an epoch, in as many steps as any other plan has."""
        drawn = self._drawn(seed, epoch)
        if self.order is None:
            return ShapedPlan(drawn, steps_per_epoch(self.lengths, batch_seconds), seed, epoch)

        def plan_window(examples: Indices, step_count: int, own_seed: int) -> Plan:
            return ShapedPlan(
                drawn._replace(frames=drawn.frames[examples]), step_count, own_seed, epoch
            )

        plan = WindowedPlan(self.order, self.lengths, batch_seconds, seed, epoch, plan_window)
        plan.seconds = _padded(drawn.frames) / drawn.frames_per_second
        return plan

    def _example(self, index: int, seed: int, epoch: int) -> Any:
        dataset: Any = self.dataset
        return dataset.example(index, self._drawn(seed, epoch % MOST_EPOCHS).choices[index])

    def _drawn(self, seed: int, epoch: int) -> DrawnLengths:
        """Draw an epoch's lengths. Each loader process does, and gets the same."""
        if (seed, epoch) not in self._latest:
            dataset: Any = self.dataset
            rng = np.random.default_rng(derive(seed, "lengths", epoch))
            self._latest = {(seed, epoch): dataset.draw_lengths(rng)}
        return self._latest[seed, epoch]


def _padded(frames: Integers) -> Integers:
    frames = np.maximum(frames, 1)
    distinct = np.unique(frames)
    padded_of_frames = np.zeros(distinct[-1] + 1, np.int32)
    padded_of_frames[distinct] = [fixed_length(length) for length in distinct.tolist()]
    return padded_of_frames[frames]


def _step_rows(padded: Integers, step_count: int) -> list[int]:
    """Give the rows of each of ``step_count`` steps, which take the longest examples first."""
    lengths, counts = np.unique(padded, return_counts=True)
    groups = list(zip(lengths[::-1].tolist(), counts[::-1].tolist(), strict=True))

    # The smallest steps of which there are not too many, so that the last one is about full too.
    low = 0.0
    high = 2.0 * len(padded) * float(lengths[-1])
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if len(_fill(groups, middle)) <= step_count:
            high = middle
        else:
            low = middle
    rows = _fill(groups, high)
    rows[-1] -= sum(rows) - len(padded)

    # An update from a few short clips would be mostly noise.
    if len(rows) > 1 and rows[-1] < rows[-2] // 2:
        rows[-2:] = _halves(rows[-2] + rows[-1])

    # The number of steps can jump past the one that is wanted.
    while len(rows) < step_count:
        place = rows.index(max(rows))
        rows[place : place + 1] = _halves(rows[place])
    return rows


def _halves(count: int) -> list[int]:
    return [count - count // 2, count // 2]


def _fill(groups: list[tuple[int, int]], step_frames: float) -> list[int]:
    """Give the rows of steps of about ``step_frames`` padded frames, for groups of (length, count).

    A group's last step is filled up from the next, shorter one.
    """
    rows: list[int] = []
    waiting = 0
    for length, count in groups:
        waiting += count
        step_frames *= _STAGGER
        if waiting > 0:
            group_rows = _group_rows(waiting, wanted=max(step_frames / length, 1))
            rows += group_rows
            waiting -= sum(group_rows)
    return rows


def _group_rows(count: int, wanted: float) -> list[int]:
    """Cover ``count`` examples with steps of the fixed number of rows that is nearest ``wanted``.

    Half-way between two numbers, the steps go from one to the other singly. That lets an epoch have
    any number of steps, even if all its examples are equally long.
    """
    more = fixed_rows(int(wanted) + 1)
    fewer = int(wanted)
    while fixed_rows(fewer) != fewer:
        fewer -= 1
    position = (wanted - fewer) / (more - fewer)
    larger_share = min(max((position - 0.5) / _MIXING_RANGE + 0.5, 0), 1)
    larger_steps = math.ceil(int(larger_share * count) / more)
    left = max(count - larger_steps * more, 0)
    return [more] * larger_steps + [fewer] * math.ceil(left / fewer)
