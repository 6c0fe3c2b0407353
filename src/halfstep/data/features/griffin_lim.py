"""Estimating audio from a mel spectrogram without a vocoder."""

import math

import torch
from torch import Tensor

from halfstep.data.audio import Floats

_DECONVOLUTION_ROUNDS = 20
_PHASE_ROUNDS = 48
_MOMENTUM = 0.95


def reconstruct(mels: Floats, bank: Floats, window: Floats, hop: int, seed: int) -> Floats:
    """Return ``(samples,)``, by the fast Griffin-Lim algorithm of Perraudin et al. (2013).

    ``mels`` are ``(frames, bands)`` of linear magnitudes, ``bank`` is ``(bins, bands)``, and
    ``window`` is as long as the FFT.
    """
    magnitudes = _linear_magnitudes(torch.from_numpy(mels), torch.from_numpy(bank)).T
    fft = len(window)
    taper = torch.from_numpy(window)

    def to_samples(spectrum: Tensor) -> Tensor:
        return torch.istft(spectrum, n_fft=fft, hop_length=hop, window=taper)

    turns = torch.rand(magnitudes.shape, generator=torch.Generator().manual_seed(seed))
    spectrum = torch.polar(magnitudes, 2 * math.pi * turns)
    previous = spectrum
    for _ in range(_PHASE_ROUNDS):
        consistent = torch.stft(
            to_samples(spectrum), n_fft=fft, hop_length=hop, window=taper, return_complex=True
        )
        spectrum = magnitudes * torch.lerp(previous, consistent, 1 + _MOMENTUM).sgn()
        previous = consistent
    return to_samples(spectrum).numpy()


def _linear_magnitudes(mels: Tensor, bank: Tensor) -> Tensor:
    """Find ``(frames, bins)`` that give these mels and are not negative (Richardson-Lucy)."""
    coverage = bank.sum(1).clamp(min=1e-12)
    magnitudes = (mels / bank.sum(0)) @ bank.T / coverage
    for _ in range(_DECONVOLUTION_ROUNDS):
        magnitudes *= (mels / (magnitudes @ bank + 1e-12)) @ bank.T / coverage
    return magnitudes
