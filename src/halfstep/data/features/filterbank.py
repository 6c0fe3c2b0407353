"""Kaldi's log filterbank. It is computed in NumPy, where no autocast can reach it."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import Floats

_BLOCK_FRAMES = 2048
ENERGY_FLOOR = np.float32(2**-23)


@dataclass(frozen=True)
class Filterbank:
    """Extracts log mel energies as Kaldi does.

    It has a Povey window, DC removal and pre-emphasis, and no dither. Edges are reflected, not
    snipped.
    """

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
        """The frame rate of the features."""
        return self.sample_rate / self.hop_samples

    def __call__(self, samples: Floats) -> Floats:
        """Turn ``(samples,)`` in [-1, 1] into ``(frames, bands)``."""
        window = self.window_samples
        hop = self.hop_samples
        frame_count = (len(samples) + hop // 2) // hop
        features = np.empty((frame_count, self.bands), np.float32)
        if not frame_count:
            return features
        padded = np.pad(samples, (window // 2 - hop // 2, window), mode="symmetric")
        frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop][:frame_count]
        for start in range(0, frame_count, _BLOCK_FRAMES):
            block = slice(start, start + _BLOCK_FRAMES)
            features[block] = self._log_energies(frames[block])
        return features

    @property
    def filters(self) -> Floats:
        """The ``(bins, bands)`` mel filters."""
        return _filters(self)

    def windowed(self, frames: Floats) -> Floats:
        """Apply DC removal, pre-emphasis and the window to ``(frames, window_samples)``."""
        frames = frames - frames.mean(axis=1, keepdims=True)
        frames[:, 1:] -= self.preemphasis * frames[:, :-1]  # the window is zero at sample 0
        windowed: Floats = frames * _povey_window(self.window_samples)
        return windowed

    def _log_energies(self, frames: Floats) -> Floats:
        """Turn ``(frames, window_samples)`` into ``(frames, bands)``."""
        filters = self.filters
        spectrum = np.fft.rfft(self.windowed(frames), n=_fft_size(self))
        power = (spectrum.real**2 + spectrum.imag**2).astype(np.float32)
        # Band by band, since each covers few bins, and BLAS would start threads beside torch's.
        energies = np.empty((len(frames), self.bands), np.float32)
        for band, bins in enumerate(_bins_of_bands(self)):
            energies[:, band] = np.einsum("fb,b->f", power[:, bins], filters[bins, band])
        logs: Floats = np.log(np.maximum(energies, ENERGY_FLOOR))
        return logs


def _mel(hertz: NDArray[np.float64] | float) -> NDArray[np.float64]:
    return np.asarray(1127 * np.log1p(np.divide(hertz, 700)))


def _fft_size(settings: Filterbank) -> int:
    """Return the smallest power of two that holds a window."""
    return 1 << (settings.window_samples - 1).bit_length()


@functools.cache
def _povey_window(length: int) -> Floats:
    return (np.hanning(length) ** 0.85).astype(np.float32)


@functools.cache
def _filters(settings: Filterbank) -> Floats:
    """Return ``(bins, bands)`` filters that are triangles on the mel axis."""
    fft_size = _fft_size(settings)
    edges = np.linspace(_mel(settings.low_hz), _mel(settings.high_hz), settings.bands + 2)
    bin_hz = np.arange(fft_size // 2 + 1, dtype=np.float64) * settings.sample_rate / fft_size
    distances = np.abs(_mel(bin_hz)[:, None] - edges[1:-1])
    filters: Floats = np.maximum(1 - distances / (edges[1] - edges[0]), 0).astype(np.float32)
    return filters


@functools.cache
def _bins_of_bands(settings: Filterbank) -> list[slice]:
    covered = [np.flatnonzero(band) for band in _filters(settings).T]
    return [slice(bins[0], bins[-1] + 1) if len(bins) else slice(0) for bins in covered]
