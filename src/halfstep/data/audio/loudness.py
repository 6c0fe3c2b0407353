"""Telling sound from the pauses in it, by its loudness against its own noise floor."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio.source import Floats

_LOWEST_POWER = 1e-10
_FLOOR_PERCENTILE = 5
_PEAK_PERCENTILE = 98
_MAX_RANGE_DB = 50
"""An edit's digital silence is far below the room's noise, which is a pause too."""
_THRESHOLD_SHARE = 0.2
_MIN_MARGIN_DB = 6
_SMOOTHING_SECONDS = 0.02


class Runs(NamedTuple):
    """Stretches of consecutive steps. The ends are exclusive."""

    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


def levels(samples: Floats, steps: int) -> Floats:
    """Measure equal steps of audio in dB, as ``(steps, 2)``: all frequencies, and the high ones.

    The high ones show the fricatives, which are faint beside vowels and hum.
    """
    samples = samples - samples.mean()
    bands = np.stack([samples, np.diff(samples, prepend=samples[0])], axis=1)
    starts = np.arange(steps) * len(samples) // steps
    power = np.add.reduceat(np.square(bands), starts) * steps / len(samples)
    decibels: Floats = 10 * np.log10(power + _LOWEST_POWER)
    return decibels


def is_loud(decibels: Floats, step_seconds: float) -> NDArray[np.bool_]:
    """Tell which steps of some seconds' ``levels`` stand out. In steady noise, none does."""
    width = round(_SMOOTHING_SECONDS / step_seconds) // 2
    padded = np.pad(decibels, ((width, width), (0, 0)), mode="edge")
    smoothed = np.lib.stride_tricks.sliding_window_view(padded, 2 * width + 1, axis=0).mean(axis=2)
    floor, peak = np.percentile(smoothed, [_FLOOR_PERCENTILE, _PEAK_PERCENTILE], axis=0)
    floor = np.maximum(floor, peak - _MAX_RANGE_DB)
    threshold = floor + np.maximum(_THRESHOLD_SHARE * (peak - floor), _MIN_MARGIN_DB)
    return np.asarray((smoothed > threshold).any(axis=1))


def runs(mask: NDArray[np.bool_], min_steps: int = 1) -> Runs:
    """Find the stretches in which a mask is true for at least ``min_steps``."""
    changes = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    starts = changes[::2]
    ends = changes[1::2]
    is_long = ends - starts >= min_steps
    return Runs(starts[is_long], ends[is_long])
