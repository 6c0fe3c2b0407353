"""Finding the bad examples in a micro-batch that fails, by splitting it again and again."""

from collections.abc import Callable
from typing import NamedTuple

from halfstep.engine.step.micro_batches import MicroBatch, SplitRule, split
from halfstep.runtime import trees


class Bisection(NamedTuple):
    """The parts of a failing micro-batch."""

    good: list[MicroBatch]
    """What can be trained on."""
    bad: list[MicroBatch]
    """The smallest parts that fail."""


def find_bad_examples(
    failing: MicroBatch, rule: SplitRule, trains: Callable[[MicroBatch], bool]
) -> Bisection:
    """Separate a failing micro-batch's bad examples from the rest, by asking ``trains``."""
    good, bad = _bisect(failing, rule, trains)
    if good and not callable(rule):
        good = [_rejoin_rows(failing, good)]
    return Bisection(good, bad)


def _bisect(
    failing: MicroBatch, rule: SplitRule, trains: Callable[[MicroBatch], bool]
) -> Bisection:
    good = []
    bad = []
    for part in split(failing, rule):
        if trains(part.first_row_twice() if part.is_single_row else part):
            good.append(part)
        else:
            inside = _bisect(part, rule, trains)
            good += inside.good
            bad += inside.bad
    if not bad:  # it cannot be split, or it fails only as a whole
        return Bisection(good=[], bad=[failing])
    return Bisection(good, bad)


def _rejoin_rows(whole: MicroBatch, parts: list[MicroBatch]) -> MicroBatch:
    """Make one micro-batch of the parts' rows, as if the others had never been in it."""
    kept_rows = {row for part in parts for row in part.rows or ()}
    all_rows = whole.rows or range(trees.row_count(whole.batch) or 0)
    return whole.take([index for index, row in enumerate(all_rows) if row in kept_rows])
