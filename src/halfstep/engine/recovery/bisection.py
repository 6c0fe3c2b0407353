"""Finding the bad examples in a micro-batch that fails, by splitting it again and again."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.micro_batches import MicroBatch, SplitRule, rejoin, split
from halfstep.runtime import trees
from halfstep.runtime.errors import first_line

Try = Callable[[MicroBatch], Attempt]


class Bisection(NamedTuple):
    """The parts of a failing micro-batch."""

    good: list[MicroBatch]
    """What can be trained on."""
    bad: list[MicroBatch]
    """The smallest parts that fail."""
    obstacle: str | None = None
    """Why the search ended early. Then ``bad`` is only known to hold a bad example somewhere."""


class _PartCannotRun(Exception):
    """A part raised, or did not fit, which says nothing about its data."""


def find_bad_examples(failing: MicroBatch, rule: SplitRule, attempt: Try) -> Bisection:
    """Separate the examples that make a micro-batch's loss or gradient not finite from the rest."""
    try:
        found = _bisect(failing, rule, attempt)
    except _PartCannotRun as obstacle:
        found = Bisection(good=[], bad=[failing], obstacle=str(obstacle))
    if rule != "rows":
        return found
    found = _narrowed_by_input(failing, found, attempt)
    if not found.good:
        return found
    return found._replace(good=[replace(rejoin(found.good), key=failing.key)])


def holds_nan_or_infinity(micro_batch: MicroBatch) -> bool:
    """Look at a micro-batch's input. Minus infinity does not count: a mask may hold it."""
    floats = (tensor for tensor in trees.tensors(micro_batch.batch) if tensor.is_floating_point())
    return any(tensor.isnan().any() or tensor.isposinf().any() for tensor in floats)


def _bisect(failing: MicroBatch, rule: SplitRule, attempt: Try) -> Bisection:
    good = []
    bad = []
    for part in split(failing, rule):
        result = attempt(part.first_row_twice() if part.is_single_row else part)
        if part.is_single_row and not result.completed:
            result = attempt(part)
        if result.error:
            raise _PartCannotRun(f'a part of it raises "{first_line(result.error)}"')
        if result.ok:
            good.append(part)
            continue
        if result.out_of_memory_on and not split(part, rule):
            raise _PartCannotRun("a part of it runs out of memory in fp32")
        inside = _bisect(part, rule, attempt)
        if result.out_of_memory_on and not inside.good and inside.bad == [part]:
            good.append(part)  # each of its own parts trains
            continue
        good += inside.good
        bad += inside.bad
    if not bad:  # it cannot be split, or it fails only as a whole
        return Bisection(good=[], bad=[failing])
    return Bisection(good, bad)


def _narrowed_by_input(failing: MicroBatch, found: Bisection, attempt: Try) -> Bisection:
    """Blame only the examples whose input is not finite, if there are some and that explains it.

    Sound examples fail too in a loss that compares them, when they are left alone.
    """
    suspects = [row for part in found.bad for row in part.original_rows]
    if len(suspects) < 2 or not holds_nan_or_infinity(failing) or not failing.parts.rows:
        return found
    untrimmed = {row: failing.parts.rows.take([row]) for row in suspects}
    bad_rows = [row for row in suspects if holds_nan_or_infinity(MicroBatch(untrimmed[row], ()))]
    if len(bad_rows) in (0, len(suspects)):
        return found
    rest = failing.take([row for row in failing.original_rows if row not in bad_rows])
    result = attempt(rest)
    if result.completed and not result.ok:
        return found
    return Bisection(good=[rest], bad=[failing.take([row]) for row in bad_rows])
