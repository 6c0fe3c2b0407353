"""Slaney's mel spectrogram, as synthesizers, vocoders, speaker encoders and Whisper use it."""

import functools

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import Floats

_BLOCK_FRAMES = 1024

# The scale is linear below its knee, and logarithmic above.
_KNEE_HZ = 1000.0
_KNEE_MEL = 15.0
_LOG_STEP = np.log(6.4) / 27


def _to_mel(hertz: float) -> float:
    if hertz < _KNEE_HZ:
        return hertz * _KNEE_MEL / _KNEE_HZ
    return float(_KNEE_MEL + np.log(hertz / _KNEE_HZ) / _LOG_STEP)


def _to_hertz(mels: NDArray[np.floating]) -> NDArray[np.floating]:
    linear = mels * _KNEE_HZ / _KNEE_MEL
    logarithmic = _KNEE_HZ * np.exp(_LOG_STEP * (mels - _KNEE_MEL))
    return np.where(mels < _KNEE_MEL, linear, logarithmic)


@functools.cache
def filters(rate: int, fft: int, bands: int, low_hz: float, high_hz: float) -> Floats:
    """Return ``(bins, bands)`` triangles of equal area."""
    edges = _to_hertz(np.linspace(_to_mel(low_hz), _to_mel(high_hz), bands + 2))
    left = edges[:-2]
    centre = edges[1:-1]
    right = edges[2:]
    bin_hz = np.fft.rfftfreq(fft, 1 / rate)[:, None]
    rising = (bin_hz - left) / (centre - left)
    falling = (right - bin_hz) / (right - centre)
    triangles = np.maximum(np.minimum(rising, falling), 0) * 2 / (right - left)
    return np.asarray(triangles, np.float32)


@functools.cache
def hann(window: int, fft: int) -> Floats:
    """Return ``(fft,)``: a periodic Hann window of ``window`` samples, centred in zeros."""
    before = (fft - window) // 2
    return np.pad(np.hanning(window + 1)[:-1], (before, fft - window - before)).astype(np.float32)


def spectrogram(
    samples: Floats, bank: Floats, window: int, hop: int, power: int
) -> NDArray[np.float32]:
    """Return ``(1 + samples // hop, bands)``, with reflected edges.

    ``bank`` comes from ``filters``. ``power`` is 1 for magnitudes and 2 for powers.
    """
    fft = 2 * (len(bank) - 1)
    padded = np.pad(samples, fft // 2, mode="reflect" if len(samples) else "constant")
    frames = np.lib.stride_tricks.sliding_window_view(padded, fft)[::hop]
    mels = np.zeros((len(frames), bank.shape[1]), np.float32)
    first_bins = (bank > 0).argmax(0)
    end_bins = len(bank) - (bank[::-1] > 0).argmax(0)
    for start in range(0, len(frames), _BLOCK_FRAMES):
        block = slice(start, start + _BLOCK_FRAMES)
        spectrum = np.abs(np.fft.rfft(frames[block] * hann(window, fft))) ** power
        # Band by band, since each covers few bins, and BLAS would start threads beside torch's.
        for band, bins in enumerate(map(slice, first_bins, end_bins)):
            mels[block, band] = np.einsum("fb,b->f", spectrum[:, bins], bank[bins, band])
    return mels
