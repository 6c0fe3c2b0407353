"""Cutting a long recording into windows, where nobody speaks."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from halfstep.data.audio import Floats, loudness

_PAUSE_SECONDS = 0.3
_STEP_SECONDS = 0.01
_LONG_PAUSE_SECONDS = 0.8
_MARGIN_SECONDS = 0.25
_MIN_SOUND_SECONDS = 0.15


class Sound(NamedTuple):
    """A stretch between two long pauses, with a margin of each. All is counted in samples."""

    start: int
    end: int
    loud_samples: int


def windows(
    blocks: Iterable[Floats], rate: int, max_seconds: float, multiple: int = 1
) -> Iterator[tuple[float, Floats]]:
    """Yield each window's start in seconds, and its samples.

    A window ends at the quietest place of its second half, after a ``multiple`` of samples.
    """
    max_samples = int(max_seconds * rate)
    half = max_samples // 2
    pending = np.zeros(0, np.float32)
    start = 0
    for block in blocks:
        pending = np.concatenate([pending, block])
        while len(pending) > max_samples:
            length = half + _quietest_sample(pending[half:max_samples], rate)
            length -= length % multiple
            yield start / rate, pending[:length]
            pending = pending[length:]
            start += length
    yield start / rate, pending


def sounds(samples: Floats, rate: int) -> Iterator[Sound]:
    """Split a window at its long pauses. Silence, steady noise and clicks give nothing."""
    steps = int(len(samples) / rate / _STEP_SECONDS)
    if not steps:
        return
    step_samples = len(samples) / steps
    is_loud = loudness.is_loud(loudness.levels(samples, steps), _STEP_SECONDS)
    loud_steps = np.flatnonzero(is_loud)
    after_pauses = np.flatnonzero(np.diff(loud_steps) > _LONG_PAUSE_SECONDS / _STEP_SECONDS) + 1
    margin = round(_MARGIN_SECONDS * rate)
    for group in np.split(loud_steps, after_pauses):
        if len(group) >= _MIN_SOUND_SECONDS / _STEP_SECONDS:
            yield Sound(
                start=max(round(group[0] * step_samples) - margin, 0),
                end=min(round((group[-1] + 1) * step_samples) + margin, len(samples)),
                loud_samples=round(len(group) * step_samples),
            )


def _quietest_sample(samples: Floats, sample_rate: int) -> int:
    """Return the middle of the stretch of ``_PAUSE_SECONDS`` that has the least energy."""
    step_samples = int(_STEP_SECONDS * sample_rate)
    pause_steps = round(_PAUSE_SECONDS / _STEP_SECONDS)
    energy = np.square(np.diff(samples))  # the difference keeps consonants, and drops hum
    steps = len(energy) // step_samples
    step_energy = energy[: steps * step_samples].reshape(-1, step_samples).sum(axis=1)
    smoothed = np.convolve(step_energy, np.hanning(pause_steps), "valid")
    return (int(smoothed.argmin()) + pause_steps // 2) * step_samples
