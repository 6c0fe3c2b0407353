"""Samples as a cached feature, and their augmentation. It draws from NumPy's global generator."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import soxr

from halfstep.data.audio import Floats
from halfstep.data.batching.shaped_plan import Integers
from halfstep.data.features.augment import SPEEDS

FULL_SCALE = 32768

_NOISY_SHARE = 0.3
_SIGNAL_TO_NOISE_DB = (15.0, 35.0)


@dataclass(frozen=True)
class Waveform:
    """Extracts the samples themselves, as one band of 16-bit values."""

    sample_rate: int = 16000
    bands: ClassVar[int] = 1
    stored_as: ClassVar[type] = np.int16

    @property
    def frames_per_second(self) -> float:
        """The frame rate, which is the sample rate."""
        return self.sample_rate

    def __call__(self, samples: Floats) -> Floats:
        """Turn ``(samples,)`` in [-1, 1] into ``(samples, 1)`` of whole numbers."""
        peak = float(np.abs(samples).max(initial=0))
        scale = FULL_SCALE / peak if peak > 1.1 else FULL_SCALE  # float files have any scale
        quantised: Floats = np.clip(np.rint(samples * scale), -FULL_SCALE, FULL_SCALE - 1)
        return quantised[:, None]


def samples_of(frames: Floats) -> Floats:
    """Invert ``Waveform``: turn ``(samples, 1)`` into ``(samples,)`` in [-1, 1]."""
    return frames[:, 0] * np.float32(1 / FULL_SCALE)


def draw_speeds(
    rng: np.random.Generator, samples: Integers, min_samples: Integers | int, max_samples: float
) -> tuple[Integers, Integers]:
    """Draw an index into ``SPEEDS`` for each of many clips. Also give their new lengths at most."""
    indices = rng.integers(len(SPEEDS), size=len(samples))
    new_lengths = samples / np.array(SPEEDS)[indices]
    is_changed = _is_within(new_lengths, min_samples, max_samples)
    return indices, np.where(is_changed, np.ceil(new_lengths), samples).astype(np.int64)


def augmented(
    samples: Floats, min_samples: int, max_samples: float = np.inf, speed_index: int | None = None
) -> Floats:
    """Change the speed of ``(samples,)`` at random or as given, and now and then add noise.

    The speed is kept if the new length would not lie between ``min_samples`` and ``max_samples``.
    """
    speed = SPEEDS[np.random.randint(len(SPEEDS)) if speed_index is None else speed_index]
    if speed != 1 and _is_within(len(samples) / speed, min_samples, max_samples):
        samples = soxr.resample(samples, speed, 1, quality="MQ")
    if np.random.random() < _NOISY_SHARE:
        noise = _coloured_noise(len(samples))
        signal_to_noise_db = np.random.uniform(*_SIGNAL_TO_NOISE_DB)
        gain = 10 ** (-signal_to_noise_db / 20)
        samples = samples + noise * np.float32(gain * samples.std() / (noise.std() + 1e-9))
    return samples


def _is_within(length: Any, min_samples: Integers | int, max_samples: float) -> Any:
    """Tell if one length or many lie between the limits, with a margin for soxr's rounding."""
    return (min_samples < length - 1) & (length - 1 < max_samples - 2)


def _coloured_noise(length: int) -> Floats:
    """Draw noise of a random colour, from white to brown."""
    size = 1 << max(length - 1, 3).bit_length()  # a power of two, for a fast FFT
    spectrum = np.fft.rfft(np.random.uniform(-1, 1, size).astype(np.float32))
    frequencies = np.linspace(0.005, 1, len(spectrum), dtype=np.float32)
    slope = np.random.random()
    spectrum *= frequencies**-slope
    return np.asarray(np.fft.irfft(spectrum)[:length], np.float32)
