"""The mel settings that travel with every synthesizer and vocoder, and the way back to audio."""

import dataclasses
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from halfstep.data.audio import BadAudio, Floats
from halfstep.data.features import griffin_lim, mel
from halfstep.runtime.errors import UsageError, first_line

MAX_MEL_FRAMES = 10_000_000

_MAGNITUDE_FLOOR = 1e-5
_DECIBELS_PER_NEPER = 20 / math.log(10)


class _Scale(NamedTuple):
    """The range of a scale's values, and the line that maps them to decibels."""

    low: float
    high: float
    gain: float
    offset: float


_SCALES = {
    "log": _Scale(low=math.log(_MAGNITUDE_FLOOR), high=6.0, gain=_DECIBELS_PER_NEPER, offset=0),
    "unit": _Scale(low=0.0, high=1.0, gain=100, offset=-100),
    "symmetric": _Scale(low=-4.0, high=4.0, gain=12.5, offset=-30),
}


@dataclass(frozen=True)
class MelSettings:
    """Extracts mel spectrograms. ``fft``, ``window`` and ``hop`` are in samples."""

    sample_rate: int
    fft: int
    window: int
    hop: int
    bands: int
    low_hz: float
    high_hz: float
    scale: Literal["log", "unit", "symmetric"]
    """Natural logarithms, or 100 dB spread over [0, 1] or over [-4, 4]."""
    peak: float | None = None
    """What a clip's peak is set to."""
    preemphasis: float = 0.0
    stored_as: ClassVar[type] = np.float16

    @property
    def frames_per_second(self) -> float:
        """The frame rate of the mels."""
        return self.sample_rate / self.hop

    @property
    def bank(self) -> Floats:
        """The ``(bins, bands)`` mel filters."""
        return mel.filters(self.sample_rate, self.fft, self.bands, self.low_hz, self.high_hz)

    def with_overrides(self, rate: int | None, hop: int | None, bands: int | None) -> Self:
        """Return these settings with the values of the flags that are given, and check them."""
        new = replace(self, sample_rate=rate or self.sample_rate, bands=bands or self.bands)
        is_valid_hop = not hop or 16 <= hop <= 4096
        if not (4000 <= new.sample_rate <= 192_000 and is_valid_hop and new.bands <= 1024):
            raise UsageError(
                "--sample-rate is 4000 to 192000, --hop 16 to 4096, and --bands at most 1024."
            )
        reaches_nyquist = self.high_hz == self.sample_rate / 2
        if reaches_nyquist or self.high_hz > new.sample_rate / 2:
            new = replace(new, high_hz=new.sample_rate / 2)
        if hop and hop != self.hop:
            window = 4 * hop
            next_power_of_two = 1 << (window - 1).bit_length()
            new = replace(new, hop=hop, window=window, fft=next_power_of_two)
        if not new.bank.any(axis=0).all():
            raise UsageError(
                f"{new.bands} bands are too many for an FFT of {new.fft} at {new.sample_rate} Hz: "
                "some would be empty. Use fewer --bands, or a larger --hop."
            )
        return new

    def differences(self, other: "MelSettings") -> list[str]:
        """Describe each setting that differs in ``other``."""
        other_values = dataclasses.asdict(other)
        return [
            f"{name} {value} against {other_values[name]}"
            for name, value in vars(self).items()
            if value != other_values[name]
        ]

    def prepared(self, samples: Floats) -> Floats:
        """Return ``(samples,)`` at the level and with the pre-emphasis that mels are taken at."""
        peak = float(np.abs(samples).max(initial=0))
        gain = self.peak / max(peak, 1e-4) if self.peak else 1 / max(peak, 1)
        samples = samples * np.float32(gain)
        samples[1:] -= np.float32(self.preemphasis) * samples[:-1]
        return samples

    def without_emphasis(self, samples: Floats) -> Floats:
        """Undo the pre-emphasis of ``(samples,)``."""
        if not self.preemphasis:
            return samples
        taps = int(math.log(1e-7, self.preemphasis))  # until the response has died away
        response = self.preemphasis ** np.arange(taps)
        return np.convolve(samples, response)[: len(samples)].astype(np.float32)

    def __call__(self, samples: Floats) -> Floats:
        """Turn ``(samples,)`` into ``(frames, bands)``."""
        magnitudes = mel.spectrogram(
            self.prepared(samples), self.bank, window=self.window, hop=self.hop, power=1
        )
        logs: Floats = np.log(np.maximum(magnitudes, _MAGNITUDE_FLOOR))
        if self.scale == "log":
            return logs
        floor_decibels = -100 if self.scale == "unit" else -80
        unit = np.clip((_DECIBELS_PER_NEPER * logs - floor_decibels) / 100, 0, 1)
        return np.asarray(unit if self.scale == "unit" else 8 * unit - 4, np.float32)

    def decibels(self, mels: Floats) -> Floats:
        """Convert mels of any shape from this scale to decibels."""
        scale = _SCALES[self.scale]
        clipped = np.clip(mels, scale.low, scale.high)
        return np.asarray(scale.gain * clipped + scale.offset, np.float32)

    def load(self, path: Path) -> Floats:
        """Read a user's ``.npy`` file, with frames along either axis, as ``(frames, bands)``."""
        stored = _map_array(path)
        if stored.ndim != 2 or self.bands not in stored.shape or stored.dtype.kind != "f":
            content = f"{stored.dtype} of shape {stored.shape}"
            raise BadAudio(f"it holds {content}, not a mel of {self.bands} bands (see --bands)")
        if not 0 < stored.size <= MAX_MEL_FRAMES * self.bands:
            raise BadAudio(f"it is empty, or over the limit of {MAX_MEL_FRAMES:,} frames")
        bands_first = self.scale != "symmetric"  # as the original projects store a square one
        if stored.shape[1] != self.bands or (bands_first and len(stored) == self.bands):
            stored = stored.T
        mels = np.array(stored, np.float32, order="C")

        scale = _SCALES[self.scale]
        margin = (scale.high - scale.low) / 4
        if not (scale.low - margin <= mels.min() and mels.max() <= scale.high + margin):
            raise BadAudio(
                f"its values run from {mels.min():.3g} to {mels.max():.3g}, but these mel settings "
                f"give {scale.low:.3g} to {scale.high:.3g} (see --features)"
            )
        return mels

    def griffin_lim(self, mels: Floats, seed: int = 0) -> Floats:
        """Estimate ``frames * hop`` samples from ``(frames, bands)``, without a vocoder."""
        extra_frames = self.fft // self.hop + 1
        decibels = np.pad(self.decibels(mels), ((0, extra_frames), (0, 0)), mode="edge")
        window = mel.hann(self.window, self.fft)
        magnitudes = np.asarray(10 ** (decibels / 20), np.float32)
        samples = griffin_lim.reconstruct(magnitudes, self.bank, window, hop=self.hop, seed=seed)
        return self.without_emphasis(samples[: len(mels) * self.hop])


def _map_array(path: Path) -> np.ndarray:
    """Memory-map a ``.npy`` file, without a leading batch dimension of one."""
    try:
        stored: np.ndarray = np.load(path, mmap_mode="r", allow_pickle=False)
        if stored.ndim == 3 and len(stored) == 1:
            stored = stored[0]
    except FileNotFoundError:
        raise BadAudio("the file does not exist") from None
    except (OSError, ValueError, EOFError, AttributeError) as error:
        raise BadAudio(f"it is cut short or no plain array ({first_line(error)})") from None
    return stored


PUBLISHED = {
    "nvidia": MelSettings(
        sample_rate=22050,
        fft=1024,
        window=1024,
        hop=256,
        bands=80,
        low_hz=0.0,
        high_hz=8000.0,
        scale="log",
    ),
    "fatchord": MelSettings(
        sample_rate=22050,
        fft=2048,
        window=1100,
        hop=275,
        bands=80,
        low_hz=40.0,
        high_hz=11025.0,
        scale="unit",
    ),
    "sv2tts": MelSettings(
        sample_rate=16000,
        fft=800,
        window=800,
        hop=200,
        bands=80,
        low_hz=55.0,
        high_hz=7600.0,
        scale="symmetric",
        peak=0.9,
        preemphasis=0.97,
    ),
}
"""The settings of the projects whose published models can be imported."""
