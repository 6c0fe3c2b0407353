"""Slaney's mel spectrogram, as synthesizers, vocoders, speaker encoders and Whisper use it."""

import functools

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import Floats

_BLOCK_FRAMES = 1024
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


def _to_mel(hertz: float) -> float:
    if hertz < _KNEE_HZ:
        return hertz * _KNEE_MEL / _KNEE_HZ
    return float(_KNEE_MEL + np.log(hertz / _KNEE_HZ) / _LOG_STEP)


@functools.cache
def filters(rate: int, fft: int, bands: int, low_hz: float, high_hz: float) -> Floats:
    """``(bins, bands)`` triangles of equal area."""
    mels = np.linspace(_to_mel(low_hz), _to_mel(high_hz), bands + 2)
    above = _KNEE_HZ * np.exp(_LOG_STEP * (mels - _KNEE_MEL))
    edges = np.where(mels < _KNEE_MEL, mels * _KNEE_HZ / _KNEE_MEL, above)
    bins = np.fft.rfftfreq(fft, 1 / rate)[:, None]
    rising = (bins - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - bins) / (edges[2:] - edges[1:-1])
    triangles = np.maximum(np.minimum(rising, falling), 0) * 2 / (edges[2:] - edges[:-2])
    return np.asarray(triangles, np.float32)


@functools.cache
def hann(window: int, fft: int) -> Floats:
    """A periodic window in the middle of an FFT frame."""
    before = (fft - window) // 2
    return np.pad(np.hanning(window + 1)[:-1], (before, fft - window - before)).astype(np.float32)


def spectrogram(
    samples: Floats, bank: Floats, window: int, hop: int, power: int
) -> NDArray[np.float32]:
    """``(1 + samples // hop, bands)`` of magnitudes or powers, with reflected edges."""
    fft = 2 * (len(bank) - 1)
    padded = np.pad(samples, fft // 2, mode="reflect" if len(samples) else "constant")
    frames = np.lib.stride_tricks.sliding_window_view(padded, fft)[::hop]
    out = np.zeros((len(frames), bank.shape[1]), np.float32)
    # Band by band, since each covers few bins, and BLAS would start threads beside torch's.
    firsts, lasts = (bank > 0).argmax(0), len(bank) - (bank[::-1] > 0).argmax(0)
    for start in range(0, len(frames), _BLOCK_FRAMES):
        rows = slice(start, start + _BLOCK_FRAMES)
        spectrum = np.abs(np.fft.rfft(frames[rows] * hann(window, fft))) ** power
        for band, bins in enumerate(map(slice, firsts, lasts)):
            out[rows, band] = np.einsum("fb,b->f", spectrum[:, bins], bank[bins, band])
    return out
