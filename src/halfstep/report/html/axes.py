"""Where values fall on a chart, and where its ticks go."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halfstep.report.analysis import phrases
from halfstep.report.analysis.series import Floats

_MAX_GAPS = 5
"""A linear axis has about this many gaps between its ticks."""
_LOGARITHMIC_ABOVE = 12
"""The ratio of a curve's extremes at which a linear axis would flatten most of it."""
_LOGARITHMIC_MARGIN = 1.15
_FLAT = 1e-4
"""A curve whose range is at most this fraction of its size is drawn as a constant."""
_TINY = 1e-100
"""Anything smaller counts as zero, so that no ratio overflows."""
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Axis:
    """A range of values, with the labels of its ticks by value."""

    low: float
    high: float
    ticks: dict[float, str]
    is_logarithmic: bool = False

    def place(self, values: Floats | float) -> Floats:
        """Return where the values fall, from 0 at ``low`` to 1 at ``high``."""
        scale: Callable[..., Floats] = np.log if self.is_logarithmic else np.asarray
        return (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))


def from_zero(high: float, whole_ticks: bool) -> Axis:
    """Return a linear axis from 0, for time or, with ``whole_ticks``, for steps."""
    if high <= 0:
        high = 1
    gap = _round_gap(high / _MAX_GAPS)
    if whole_ticks:
        gap = max(gap, 1)
    ticks = np.arange(int(high / gap) + 1) * gap
    return Axis(low=0, high=high, ticks=_labelled(ticks))


def fitting(low: float, high: float) -> Axis:
    """Return an axis for these extremes: logarithmic if they are positive and far apart."""
    if low > _TINY and high / low > _LOGARITHMIC_ABOVE:
        return _logarithmic(low, high)
    return linear(low, high)


def linear(low: float, high: float) -> Axis:
    """Return a linear axis that holds these extremes, and begins and ends at a tick."""
    is_flat = high - low <= max(_FLAT * abs(high), _TINY)
    if is_flat:
        margin = max(abs(high) / 10, _TINY) if high else 1
        high += margin
        if low != 0:
            low -= margin
    gap = _round_gap((high - low) / _MAX_GAPS)
    ticks = np.arange(math.floor(low / gap), math.ceil(high / gap) + 1) * gap
    return Axis(low=ticks[0], high=ticks[-1], ticks=_labelled(ticks))


def powers_of_two(low: float, high: float) -> Axis:
    """Return a logarithmic axis with ticks such as 2¹⁶, for the loss scale."""
    if low <= 0:
        return fitting(low, high)
    first_power = math.ceil(math.log2(low)) - 1
    last_power = math.floor(math.log2(high)) + 1
    stride = math.ceil((last_power - first_power) / _MAX_GAPS)
    powers = range(first_power, last_power + 1, stride)
    ticks = {2.0**power: "2" + str(power).translate(_SUPERSCRIPTS) for power in powers}
    return Axis(low=2.0**first_power, high=2.0**last_power, ticks=ticks, is_logarithmic=True)


def _logarithmic(low: float, high: float) -> Axis:
    low /= _LOGARITHMIC_MARGIN
    high *= _LOGARITHMIC_MARGIN
    # The wider the range, the fewer ticks in each decade, and then the fewer decades with a tick.
    decades = math.log10(high / low)
    if decades < 2.2:
        leading_digits = [1, 2, 5]
    elif decades < 3.5:
        leading_digits = [1, 3]
    else:
        leading_digits = [1]
    stride = int(decades / 6) + 1
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)), stride)
    ticks = np.array([digit * 10.0**power for power in powers for digit in leading_digits])
    ticks = ticks[(low <= ticks) & (ticks <= high)]
    return Axis(low=low, high=high, ticks=_labelled(ticks), is_logarithmic=True)


def _round_gap(at_least: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    unit = 10.0 ** math.floor(math.log10(at_least))
    return next(multiple * unit for multiple in (1, 2, 5, 10, 20) if multiple * unit >= at_least)


def _labelled(ticks: NDArray[np.floating]) -> dict[float, str]:
    return {tick: phrases.compact(tick) for tick in ticks.tolist()}
