"""Samples as a cached feature, and their augmentation. It draws from NumPy's global generator."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import soxr
from numpy.typing import NDArray

from halfstep.data.audio import Floats
from halfstep.data.batching.shaped_plan import Integers
from halfstep.data.features.augment import SPEEDS

FULL_SCALE = 32768
VARIANCE_EPSILON = np.float32(1e-7)
"""It is added to a clip's variance when the clip is normalised."""
NOISY_SHARE = 0.3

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
    samples = at_speed(samples, choose_speed(len(samples), min_samples, max_samples, speed_index))
    if np.random.random() < NOISY_SHARE:
        noise = _coloured_noise(len(samples))
        gain = draw_noise_gain()
        samples = samples + noise * np.float32(gain * samples.std() / (noise.std() + 1e-9))
    return samples


def choose_speed(
    length: int, min_samples: int, max_samples: float, speed_index: int | None
) -> float:
    """Give a random or the given speed, or 1 if that would take a clip's length past a limit."""
    speed = SPEEDS[np.random.randint(len(SPEEDS)) if speed_index is None else speed_index]
    return speed if _is_within(length / speed, min_samples, max_samples) else 1.0


def at_speed(samples: Floats, speed: float) -> Floats:
    """Resample along the first axis, so that it plays ``speed`` times as fast."""
    if speed == 1:
        return samples
    resampled: Floats = soxr.resample(samples, speed, 1, quality="MQ")
    return resampled


def draw_noise_gain() -> float:
    """Draw the noise's deviation over the signal's."""
    signal_to_noise_db = np.random.uniform(*_SIGNAL_TO_NOISE_DB)
    return float(10 ** (-signal_to_noise_db / 20))


def coloured(white: NDArray[np.floating], slope: float) -> Floats:
    """Filter white noise in a circle. A ``slope`` of 0 leaves it white, and 1 makes it brown."""
    spectrum = np.fft.rfft(white.astype(np.float32))
    frequencies = np.linspace(0.005, 1, len(spectrum), dtype=np.float32)
    spectrum *= frequencies**-slope
    return np.asarray(np.fft.irfft(spectrum), np.float32)


def _is_within(length: Any, min_samples: Integers | int, max_samples: float) -> Any:
    """Tell if one length or many lie between the limits, with a margin for soxr's rounding."""
    return (min_samples < length - 1) & (length - 1 < max_samples - 2)


def _coloured_noise(length: int) -> Floats:
    """Draw noise of a random colour, from white to brown."""
    size = 1 << max(length - 1, 3).bit_length()  # a power of two, for a fast FFT
    white = np.random.uniform(-1, 1, size)
    return coloured(white, slope=np.random.random())[:length]
