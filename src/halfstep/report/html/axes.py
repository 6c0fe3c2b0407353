"""Where values fall on a chart, and where its ticks go."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halfstep.report.analysis import phrases
from halfstep.report.analysis.series import Floats

_LOGARITHMIC_ABOVE = 12
"""The ratio of a curve's extremes at which a linear axis would flatten most of it."""
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    is_logarithmic: bool = False

    def place(self, values: Floats | float) -> Floats:
        """From 0 at ``low`` to 1 at ``high``."""
        warp: Callable[..., Floats] = np.log if self.is_logarithmic else np.asarray
        return (warp(values) - warp(self.low)) / (warp(self.high) - warp(self.low))


def from_zero(high: float, whole: bool) -> Axis:
    """For steps, which are ``whole``, and for time."""
    high = high if high > 0 else 1
    gap = max(_round_gap(high / 5), whole)
    return Axis(0, high, _labelled(np.arange(int(high / gap) + 1) * gap))


def fitting(low: float, high: float, may_warp: bool = True) -> Axis:
    if may_warp and low > 1e-100 and high / low > _LOGARITHMIC_ABOVE:
        return _logarithmic(low, high)
    if high - low <= max(1e-4 * abs(high), 1e-100):
        room = max(abs(high) / 10, 1e-100) if high else 1
        low, high = low - room * (low != 0), high + room
    gap = _round_gap((high - low) / 5)
    ticks = np.arange(math.floor(low / gap), math.ceil(high / gap) + 1) * gap
    return Axis(ticks[0], ticks[-1], _labelled(ticks))


def powers_of_two(low: float, high: float) -> Axis:
    if low <= 0:
        return fitting(low, high)
    first, last = math.ceil(math.log2(low)) - 1, math.floor(math.log2(high)) + 1
    powers = range(first, last + 1, math.ceil((last - first) / 5))
    ticks = {2.0**power: "2" + str(power).translate(_RAISED) for power in powers}
    return Axis(2.0**first, 2.0**last, ticks, is_logarithmic=True)


def _logarithmic(low: float, high: float) -> Axis:
    low, high = low / 1.15, high * 1.15
    decades = math.log10(high / low)
    leads = (1, 2, 5) if decades < 2.2 else (1, 3) if decades < 3.5 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)), int(decades / 6) + 1)
    ticks = np.array([lead * 10.0**power for power in powers for lead in leads])
    return Axis(low, high, _labelled(ticks[(low <= ticks) & (ticks <= high)]), is_logarithmic=True)


def _round_gap(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(lead * unit for lead in (1, 2, 5, 10, 20) if lead * unit >= least)


def _labelled(ticks: NDArray[np.floating]) -> dict[float, str]:
    return {tick: phrases.compact(tick) for tick in ticks.tolist()}
