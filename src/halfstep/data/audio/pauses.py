"""Cutting a long recording into windows, where nobody speaks."""

from collections.abc import Iterable, Iterator

import numpy as np

from halfstep.data.audio import Floats

_PAUSE_SECONDS = 0.3
_STEP_SECONDS = 0.01


def windows(
    blocks: Iterable[Floats], rate: int, max_seconds: float
) -> Iterator[tuple[float, Floats]]:
    """Each window with its start in seconds. It ends at the quietest place of its second half."""
    most, held, start = int(max_seconds * rate), np.zeros(0, np.float32), 0
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > most:
            cut = most // 2 + _quietest(held[most // 2 : most], rate)
            yield start / rate, held[:cut]
            held, start = held[cut:], start + cut
    yield start / rate, held


def _quietest(samples: Floats, rate: int) -> int:
    step, span = int(_STEP_SECONDS * rate), round(_PAUSE_SECONDS / _STEP_SECONDS)
    energy = np.square(np.diff(samples))  # the difference hears consonants, and not hum
    energy = energy[: len(energy) // step * step].reshape(-1, step).sum(axis=1)
    return (int(np.convolve(energy, np.hanning(span), "valid").argmin()) + span // 2) * step
