"""The schedule of the reduction factor ``r``: how many frames a decoder step emits."""

import math
from typing import NamedTuple

from halfstep.runtime.errors import UsageError


class Phase(NamedTuple):
    """A stretch of the run with one reduction factor."""

    r: int
    until: float = math.inf
    """The step at which it ends or, if under 1, that share of the run. The last never ends."""

    def end_step(self, total_steps: int) -> float:
        """Give the first step after the phase, in a run of this length."""
        return self.until * total_steps if self.until < 1 else self.until


Schedule = tuple[Phase, ...]


def r_at(schedule: Schedule, step: int, total_steps: int) -> int:
    """Give the reduction factor of a step."""
    return next(phase.r for phase in schedule if step < phase.end_step(total_steps))


def parse(text: str, max_r: int) -> Schedule:
    """Parse the value of ``--reduction``, such as ``7:10000,5:100000,2``."""
    refusal = UsageError(
        f"--reduction is a number from 1 to {max_r}, or such numbers with the steps that they "
        f"last until, as in 7:10000,5:100000,2. It is not '{text}'."
    )
    *early_parts, last_part = text.split(",")
    phases = []
    try:
        for part in early_parts:
            r, until = part.split(":")
            phases.append(Phase(r=int(r), until=int(until)))
        phases.append(Phase(r=int(last_part)))
    except ValueError:
        raise refusal from None
    ends = [phase.until for phase in phases]
    if ends != sorted(ends) or not all(1 <= phase.r <= max_r for phase in phases):
        raise refusal
    return tuple(phases)
