"""Timing several jobs against each other, and writing the results as rows of a table."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from halfstep.runtime.system import hardware


class Row(NamedTuple):
    """A line of the table that ``make bench`` prints."""

    measure: str
    result: str


def order_of_round(names: Iterable[str], round_number: int) -> list[str]:
    """Reverse the names in every other round, so that a drift in speed favours none of them."""
    order = list(names)
    if round_number % 2 == 1:
        order.reverse()
    return order


def time_in_turn(
    jobs: Mapping[str, Callable[[], object]], rounds: int, device: str = "cpu"
) -> dict[str, list[float]]:
    """Run the jobs in turn, and return the seconds that each took in each round.

    One more round comes first, to warm up, and is not reported.
    """
    seconds = {name: [] for name in jobs}
    for round_number in range(rounds + 1):
        for name in order_of_round(jobs, round_number):
            start = time.perf_counter()
            jobs[name]()
            hardware.synchronize(torch.device(device))
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def medians(samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Return the median of each name's samples."""
    return {name: statistics.median(values) for name, values in samples.items()}


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Divide two series of measurements, round by round."""
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def median_and_range(values: Sequence[float], spec: str = ".2f") -> str:
    """Format measurements as ``1.71 (1.63 to 1.78)``."""
    return f"{statistics.median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"
