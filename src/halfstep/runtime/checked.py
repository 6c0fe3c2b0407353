"""Checking a fast path against its reference implementation outside training.

During training the engine does this. In inference, such as a vocoder's generation, there is none.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from halfstep.runtime import fast_paths
from halfstep.runtime.errors import first_line
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import warn

T = TypeVar("T")

_TIMED_RUNS = 2


@dataclass
class CheckedFastPath:
    """A fast path that its first call checks and times. The outcome holds for all later calls."""

    path: fast_paths.FastPath
    tolerance: float
    """The largest error that is allowed against the reference implementation."""
    is_on: bool | None = None
    """``None`` until the first call has decided."""

    def run(
        self,
        reference: Callable[[], T],
        fast: Callable[[], T],
        error: Callable[[T, T], float],
        device: torch.device,
    ) -> T:
        """Return the result of the fast path if it is correct and faster, else the reference's.

        ``error`` measures the fast result against the reference's. Either implementation may be
        called several times, so neither may change its inputs.
        """
        if self.is_on is False or not fast_paths.are_allowed(device):
            return reference()
        try:
            if self.is_on:
                return fast()
            fast_result = fast()
            distance = error(fast_result, reference())
            speedup = _seconds(reference, device) / _seconds(fast, device)
            reason = fast_paths.rejection_reason(distance, self.tolerance, speedup)
            if reason is None:
                self.is_on = True
                return fast_result
        except Exception as failure:
            reason = f'it raised "{first_line(failure)}"'
        # The reference runs first: if it raises too, the fast path is not to blame.
        reference_result = reference()
        self.is_on = False
        warn(fast_paths.fallback_message(self.path.name, reason))
        return reference_result


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """Return the shortest of a few timings of ``work``."""
    shortest = math.inf
    for _ in range(_TIMED_RUNS):
        hardware.synchronize(device)
        start = time.perf_counter()
        work()
        hardware.synchronize(device)
        shortest = min(shortest, time.perf_counter() - start)
    return shortest
