"""A fast path outside training, where no engine holds the trial."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from halfstep.runtime import fast_paths
from halfstep.runtime.errors import first_line
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say

T = TypeVar("T")

_TURNS = 2


@dataclass
class Checked:
    """The first call runs both ways, and decides for all later ones."""

    path: fast_paths.FastPath
    tolerance: float
    is_on: bool | None = None

    def run(
        self,
        plain: Callable[[], T],
        fast: Callable[[], T],
        error: Callable[[T, T], float],
        device: torch.device,
    ) -> T:
        """Either function may be called several times, so neither may change its inputs."""
        if self.is_on is False or not fast_paths.are_tried(device):
            return plain()
        try:
            if self.is_on:
                return fast()
            found = fast()
            distance = error(found, plain())
            speedup = _seconds(plain, device) / _seconds(fast, device)
            if not (reason := fast_paths.objection(distance, self.tolerance, speedup)):
                self.is_on = True
                return found
        except Exception as failure:
            reason = f'it raised "{first_line(failure)}"'
        self.is_on, wanted = False, plain()
        say(fast_paths.refusal(self.path.name, reason))
        return wanted


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    least = math.inf
    for _ in range(_TURNS):
        hardware.synchronize(device)
        start = time.perf_counter()
        work()
        hardware.synchronize(device)
        least = min(least, time.perf_counter() - start)
    return least
