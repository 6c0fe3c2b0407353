"""Samples as a cached feature, and their augmentation. It draws from NumPy's global generator."""

import io
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import soundfile
import soxr

from halfstep.data.audio import Floats
from halfstep.data.features.augment import SPEEDS

FULL_SCALE = 32768

_NOISY_SHARE = 0.3
_SIGNAL_TO_NOISE_DB = (15.0, 35.0)


@dataclass(frozen=True)
class Waveform:
    """One band of 16-bit values, at a frame for each sample."""

    sample_rate: int = 16000
    bands: ClassVar[int] = 1
    stored_as: ClassVar[type] = np.int16

    @property
    def frames_per_second(self) -> float:
        return self.sample_rate

    def __call__(self, samples: Floats) -> Floats:
        peak = float(np.abs(samples).max(initial=0))
        scale = FULL_SCALE / peak if peak > 1.1 else FULL_SCALE  # float files have any scale
        whole: Floats = np.clip(np.rint(samples * scale), -FULL_SCALE, FULL_SCALE - 1)
        return whole[:, None]


def samples_of(frames: Floats) -> Floats:
    """The inverse of ``Waveform``."""
    return frames[:, 0] * np.float32(1 / FULL_SCALE)


def augmented(samples: Floats, fewest: int, most: float = np.inf) -> Floats:
    """At a random speed that keeps the length within the limits, and now and then with noise."""
    speed = SPEEDS[np.random.randint(len(SPEEDS))]
    if speed != 1 and fewest < len(samples) / speed - 1 < most - 2:
        samples = soxr.resample(samples, speed, 1, quality="MQ")
    if np.random.random() < _NOISY_SHARE:
        noise = _coloured_noise(len(samples))
        gain = 10 ** (-np.random.uniform(*_SIGNAL_TO_NOISE_DB) / 20)
        samples = samples + noise * np.float32(gain * samples.std() / (noise.std() + 1e-9))
    return samples


def _coloured_noise(length: int) -> Floats:
    """From white to brown."""
    size = 1 << max(length - 1, 3).bit_length()
    spectrum = np.fft.rfft(np.random.uniform(-1, 1, size).astype(np.float32))
    spectrum *= np.linspace(0.005, 1, len(spectrum), dtype=np.float32) ** -np.random.random()
    return np.asarray(np.fft.irfft(spectrum)[:length], np.float32)


def wav_bytes(samples: Floats, rate: int) -> bytes:
    """16 bits, turned down if it would clip."""
    peak = max(float(np.abs(samples).max(initial=0)), 1.0)
    soundfile.write(content := io.BytesIO(), samples / peak, rate, "PCM_16", format="WAV")
    return content.getvalue()
