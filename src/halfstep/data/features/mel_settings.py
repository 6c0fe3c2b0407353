"""The mel settings that travel with every synthesizer and vocoder, and the way back to audio."""

import dataclasses
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal, Self

import numpy as np
import torch

from halfstep.data.audio import BadAudio, Floats
from halfstep.data.features import mel
from halfstep.runtime.errors import UsageError, first_line

MAX_MEL_FRAMES = 10_000_000

_FLOOR = 1e-5
_DECIBELS = 20 / math.log(10)
_RANGES = {"log": (math.log(_FLOOR), 6.0), "unit": (0.0, 1.0), "symmetric": (-4.0, 4.0)}
_GRIFFIN_LIM_ROUNDS, _GRIFFIN_LIM_MOMENTUM = 48, 0.95


@dataclass(frozen=True)
class MelSettings:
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
        return self.sample_rate / self.hop

    @property
    def bank(self) -> Floats:
        return mel.filters(self.sample_rate, self.fft, self.bands, self.low_hz, self.high_hz)

    def changed(self, rate: int | None, hop: int | None, bands: int | None) -> Self:
        new = replace(self, sample_rate=rate or self.sample_rate, bands=bands or self.bands)
        if (
            not 4000 <= new.sample_rate <= 192_000
            or not 16 <= (hop or 16) <= 4096
            or new.bands > 1024
        ):
            raise UsageError(
                "--sample-rate is 4000 to 192000, --hop 16 to 4096, and --bands at most 1024."
            )
        if self.high_hz > new.sample_rate / 2 or self.high_hz == self.sample_rate / 2:
            new = replace(new, high_hz=new.sample_rate / 2)
        if hop and hop != self.hop:
            new = replace(new, hop=hop, window=4 * hop, fft=1 << (4 * hop - 1).bit_length())
        if not new.bank.any(axis=0).all():
            raise UsageError(
                f"{new.bands} bands are too many for an FFT of {new.fft} at {new.sample_rate} Hz: "
                "some would be empty. Use fewer --bands, or a larger --hop."
            )
        return new

    def differences(self, other: "MelSettings") -> list[str]:
        theirs = dataclasses.asdict(other)
        return [f"{k} {v} against {theirs[k]}" for k, v in vars(self).items() if v != theirs[k]]

    def prepared(self, samples: Floats) -> Floats:
        """At the level and with the emphasis that the mels are taken at."""
        peak = float(np.abs(samples).max(initial=0))
        samples = samples * np.float32(
            self.peak / max(peak, 1e-4) if self.peak else 1 / max(peak, 1)
        )
        samples[1:] -= np.float32(self.preemphasis) * samples[:-1]
        return samples

    def without_emphasis(self, samples: Floats) -> Floats:
        if not self.preemphasis:
            return samples
        taps = int(math.log(1e-7, self.preemphasis))
        response = self.preemphasis ** np.arange(taps)
        return np.convolve(samples, response)[: len(samples)].astype(np.float32)

    def __call__(self, samples: Floats) -> Floats:
        """``(samples,)`` to ``(frames, bands)``."""
        magnitudes = mel.spectrogram(self.prepared(samples), self.bank, self.window, self.hop, 1)
        logs: Floats = np.log(np.maximum(magnitudes, _FLOOR))
        if self.scale == "log":
            return logs
        unit = np.clip((_DECIBELS * logs + (100 if self.scale == "unit" else 80)) / 100, 0, 1)
        return np.asarray(unit if self.scale == "unit" else 8 * unit - 4, np.float32)

    def decibels(self, mels: Floats) -> Floats:
        mels = np.clip(mels, *_RANGES[self.scale])
        gain, offset = {"log": (_DECIBELS, 0), "unit": (100, -100), "symmetric": (12.5, -30)}[
            self.scale
        ]
        return np.asarray(gain * mels + offset, np.float32)

    def load(self, path: Path) -> Floats:
        """A user's ``.npy`` file, with frames along either axis."""
        try:
            stored = np.load(path, mmap_mode="r", allow_pickle=False)
            stored = stored[0] if stored.ndim == 3 and len(stored) == 1 else stored
        except FileNotFoundError:
            raise BadAudio("the file does not exist") from None
        except (OSError, ValueError, EOFError, AttributeError) as error:
            raise BadAudio(f"it is cut short or no plain array ({first_line(error)})") from None
        if stored.ndim != 2 or self.bands not in stored.shape or stored.dtype.kind != "f":
            found = f"{stored.dtype} of shape {stored.shape}"
            raise BadAudio(f"it holds {found}, not a mel of {self.bands} bands (see --bands)")
        if not 0 < stored.size <= MAX_MEL_FRAMES * self.bands:
            raise BadAudio(f"it is empty, or over the limit of {MAX_MEL_FRAMES:,} frames")
        bands_first = self.scale != "symmetric"  # as the original projects store a square one
        if stored.shape[1] != self.bands or (bands_first and len(stored) == self.bands):
            stored = stored.T
        mels, (low, high) = np.array(stored, np.float32, order="C"), _RANGES[self.scale]
        margin = (high - low) / 4
        if not (low - margin <= mels.min() and mels.max() <= high + margin):
            raise BadAudio(
                f"its values run from {mels.min():.3g} to {mels.max():.3g}, but these mel settings "
                f"give {low:.3g} to {high:.3g} (see --features)"
            )
        return mels

    def griffin_lim(self, mels: Floats, seed: int = 0) -> Floats:
        """``frames * hop`` samples, by the fast algorithm of Perraudin et al. (2013)."""
        count, decibels = len(mels), self.decibels(mels)
        decibels = np.pad(decibels, ((0, self.fft // self.hop + 1), (0, 0)), mode="edge")
        wanted, bank = torch.from_numpy(10 ** (decibels / 20)), torch.from_numpy(self.bank)
        # Richardson and Lucy's updates find a spectrum that gives these mels, and is not negative.
        cover = bank.sum(1).clamp(min=1e-12)
        magnitudes = (wanted / bank.sum(0)) @ bank.T / cover
        for _ in range(20):
            magnitudes *= (wanted / (magnitudes @ bank + 1e-12)) @ bank.T / cover
        frame = self.fft, self.hop, self.fft, torch.from_numpy(mel.hann(self.window, self.fft))
        angles = torch.rand(magnitudes.T.shape, generator=torch.Generator().manual_seed(seed))
        spectrum = last = torch.polar(magnitudes.T, 2 * math.pi * angles)
        for _ in range(_GRIFFIN_LIM_ROUNDS):
            found = torch.stft(torch.istft(spectrum, *frame), *frame, return_complex=True)
            spectrum, last = (
                magnitudes.T * torch.lerp(last, found, 1 + _GRIFFIN_LIM_MOMENTUM).sgn(),
                found,
            )
        return self.without_emphasis(torch.istft(spectrum, *frame)[: count * self.hop].numpy())


PUBLISHED = {
    "nvidia": MelSettings(22050, 1024, 1024, 256, 80, 0.0, 8000.0, "log"),
    "fatchord": MelSettings(22050, 2048, 1100, 275, 80, 40.0, 11025.0, "unit"),
    "sv2tts": MelSettings(16000, 800, 800, 200, 80, 55.0, 7600.0, "symmetric", 0.9, 0.97),
}
