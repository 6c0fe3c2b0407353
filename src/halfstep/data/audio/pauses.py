"""Cutting a long recording into windows, where nobody speaks."""

from collections.abc import Iterable, Iterator

import numpy as np

from halfstep.data.audio import Floats

_PAUSE_SECONDS = 0.3
_STEP_SECONDS = 0.01


def windows(
    blocks: Iterable[Floats], rate: int, max_seconds: float
) -> Iterator[tuple[float, Floats]]:
    """Yield each window's start in seconds, and its samples.

    A window ends at the quietest place of its second half.
    """
    max_samples = int(max_seconds * rate)
    half = max_samples // 2
    pending = np.zeros(0, np.float32)
    start = 0
    for block in blocks:
        pending = np.concatenate([pending, block])
        while len(pending) > max_samples:
            length = half + _quietest_sample(pending[half:max_samples], rate)
            yield start / rate, pending[:length]
            pending = pending[length:]
            start += length
    yield start / rate, pending


def _quietest_sample(samples: Floats, sample_rate: int) -> int:
    """Return the middle of the stretch of ``_PAUSE_SECONDS`` that has the least energy."""
    step_samples = int(_STEP_SECONDS * sample_rate)
    pause_steps = round(_PAUSE_SECONDS / _STEP_SECONDS)
    energy = np.square(np.diff(samples))  # the difference keeps consonants, and drops hum
    steps = len(energy) // step_samples
    step_energy = energy[: steps * step_samples].reshape(-1, step_samples).sum(axis=1)
    smoothed = np.convolve(step_energy, np.hanning(pause_steps), "valid")
    return (int(smoothed.argmin()) + pause_steps // 2) * step_samples
