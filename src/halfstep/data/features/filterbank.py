"""Kaldi's log filterbank. It is computed in NumPy, where no autocast can reach it."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import Floats

_BLOCK_FRAMES = 2048
_ENERGY_FLOOR = np.float32(2**-23)


@dataclass(frozen=True)
class Filterbank:
    """Povey window, DC removal and pre-emphasis; no dither; edges reflected, not snipped."""

    sample_rate: int = 16000
    bands: int = 80
    low_hz: float = 20.0
    high_hz: float = 7600.0
    window_samples: int = 400
    hop_samples: int = 160
    preemphasis: float = 0.97
    stored_as: ClassVar[type] = np.float16

    @property
    def frames_per_second(self) -> float:
        return self.sample_rate / self.hop_samples

    def __call__(self, samples: Floats) -> Floats:
        """``(samples,)`` in [-1, 1] to ``(frames, bands)``."""
        window, hop = self.window_samples, self.hop_samples
        count = (len(samples) + hop // 2) // hop
        out = np.empty((count, self.bands), np.float32)
        if not count:
            return out
        padded = np.pad(samples, (window // 2 - hop // 2, window), mode="symmetric")
        frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop][:count]
        for start in range(0, count, _BLOCK_FRAMES):
            out[start : start + _BLOCK_FRAMES] = self._block(frames[start : start + _BLOCK_FRAMES])
        return out

    def _block(self, frames: Floats) -> Floats:
        taper, filters = _constants(self)
        frames = frames - frames.mean(axis=1, keepdims=True)
        frames[:, 1:] -= self.preemphasis * frames[:, :-1]  # the taper is zero at sample 0
        spectrum = np.fft.rfft(frames * taper, n=2 * (len(filters) - 1))
        power = (spectrum.real**2 + spectrum.imag**2).astype(np.float32)
        # Band by band, since each covers few bins, and BLAS would start threads beside torch's.
        energies = np.empty((len(frames), self.bands), np.float32)
        for band, bins in enumerate(_spans(self)):
            energies[:, band] = np.einsum("fb,b->f", power[:, bins], filters[bins, band])
        logs: Floats = np.log(np.maximum(energies, _ENERGY_FLOOR))
        return logs


def _mel(hertz: NDArray[np.float64] | float) -> NDArray[np.float64]:
    return np.asarray(1127 * np.log1p(np.divide(hertz, 700)))


@functools.cache
def _constants(settings: Filterbank) -> tuple[Floats, Floats]:
    """The window, and ``(bins, bands)`` filters that are triangles on the mel axis."""
    size = 1 << (settings.window_samples - 1).bit_length()
    edges = np.linspace(_mel(settings.low_hz), _mel(settings.high_hz), settings.bands + 2)
    bins = _mel(np.arange(size // 2 + 1, dtype=np.float64) * settings.sample_rate / size)
    filters = np.maximum(1 - np.abs(bins[:, None] - edges[1:-1]) / (edges[1] - edges[0]), 0)
    taper = np.hanning(settings.window_samples) ** 0.85
    return taper.astype(np.float32), filters.astype(np.float32)


@functools.cache
def _spans(settings: Filterbank) -> list[slice]:
    covered = [np.flatnonzero(band) for band in _constants(settings)[1].T]
    return [slice(bins[0], bins[-1] + 1) if len(bins) else slice(0) for bins in covered]
