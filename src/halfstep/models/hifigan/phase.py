"""A phase for given magnitudes: that of glottal pulses, refined by a few rounds of Griffin-Lim.

From a random start, Griffin-Lim leaves the harmonics out of step with each other, which sounds
hollow. From pulses at the voice's pitch it needs few rounds, and keeps the waveform's shape.
Nothing here is trained, and the caller turns autocast off.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LOWEST_PITCH_HZ = 55.0
_HIGHEST_PITCH_HZ = 700.0
_PITCH_CANDIDATES = 768
_RESOLVED_HZ = 2500.0
"""Above this, mel bands are too wide to tell harmonics apart."""
_UNVOICED_FIT = 0.06
_VOICED_FIT = 0.14
"""How well a comb fits a frame: under the first in fricatives, and over the second in vowels."""
_ENVELOPE_SECONDS = 0.0014
"""The part of the cepstrum that is the vocal tract's."""
_STEPS_PER_TURN = 2**24
_MOMENTUM = 0.9


class ShortTimeFourier(nn.Module):
    """An STFT and its inverse, which unlike ``torch.istft`` reads no value from the device.

    A signal starts half a window before the centre of its first frame.
    """

    def __init__(self, fft: int, window: int, hop: int) -> None:
        super().__init__()
        self.fft = fft
        self.hop = hop
        self.taper = nn.Buffer(torch.hann_window(window), persistent=False)

    def forward(self, signal: Tensor, frames: int) -> Tensor:
        """Turn ``(batch, samples)`` into the complex ``(batch, frames, bins)``."""
        windows = signal.unfold(1, len(self.taper), self.hop)[:, :frames]
        spectrum: Tensor = torch.fft.rfft(windows * self.taper, self.fft)
        return spectrum

    def inverse(self, spectrum: Tensor, gains: Tensor) -> Tensor:
        """Give the signal that is nearest to a spectrum. ``gains`` are from ``self.gains``."""
        if not spectrum.is_cpu:  # which ignores the imaginary part of the first and last bin
            spectrum = torch.complex(spectrum.real, F.pad(spectrum.imag[..., 1:-1], (1, 1)))
        windows = torch.fft.irfft(spectrum, self.fft)[..., : len(self.taper)]
        return self._overlap_and_add(windows * self.taper) * gains

    def gains(self, frames: int) -> Tensor:
        """Give the ``(1, samples)`` that make up for the overlap of this many windows."""
        coverage = self._overlap_and_add(self.taper.square().expand(1, frames, -1))
        return coverage.clamp(min=1e-3).reciprocal()

    def _overlap_and_add(self, windows: Tensor) -> Tensor:
        rows, frames, _ = windows.shape
        parts = windows.split(self.hop, 2)
        signal = windows.new_zeros(rows, frames + len(parts), self.hop)
        for shift, part in enumerate(parts):
            signal[:, shift : shift + frames, : part.shape[2]].add_(part)
        return signal.flatten(1)


class Pitch(NamedTuple):
    """Each frame's pitch. Both fields are ``(batch, frames, 1)``."""

    hertz: Tensor
    voicing: Tensor
    """From 0 for noise to 1 for clear harmonics."""


class Pulses(nn.Module):
    """Finds the pitch in a spectrum, and gives the phase of a train of pulses at that pitch."""

    def __init__(self, sample_rate: int, fft: int, window: int, hop: int) -> None:
        super().__init__()
        self.fft = fft
        self.hop_seconds = hop / sample_rate
        self.cepstrum_size = max(round(_ENVELOPE_SECONDS * sample_rate), 2)
        bin_hz = torch.arange(fft // 2 + 1) * (sample_rate / fft)
        pitches = torch.logspace(
            math.log10(_LOWEST_PITCH_HZ), math.log10(_HIGHEST_PITCH_HZ), _PITCH_CANDIDATES
        )
        resolved_bins = min(math.ceil(_RESOLVED_HZ * fft / sample_rate), len(bin_hz))
        self.bin_hz = nn.Buffer(bin_hz, persistent=False)
        self.pitches = nn.Buffer(pitches, persistent=False)
        self.combs = nn.Buffer(_combs(bin_hz[:resolved_bins], pitches), persistent=False)
        # The FFT counts time from a window's start, and the pulses from its centre.
        self.centring = nn.Buffer(-math.pi * window / sample_rate * bin_hz, persistent=False)

    def pitch(self, magnitudes: Tensor) -> Pitch:
        """Find the pitch whose harmonics fit each frame of ``(batch, frames, bins)`` best."""
        compressed = F.normalize(magnitudes[..., : len(self.combs)].sqrt(), dim=2)
        fit, best = (compressed @ self.combs).max(2, keepdim=True)
        voicing = (fit - _UNVOICED_FIT) / (_VOICED_FIT - _UNVOICED_FIT)
        return Pitch(self.pitches[best], voicing.clamp(0, 1))

    def forward(self, pitch: Pitch, log_magnitudes: Tensor) -> Tensor:
        """Give the ``(batch, frames, bins)`` angles of the pulses, after the vocal tract.

        Those of unvoiced frames are random, or fricatives would buzz.
        """
        between_frames = (pitch.hertz + F.pad(pitch.hertz[:, :-1], (0, 0, 1, 0))) / 2
        # In integers, whose sum is exact however long it is, and in whichever order it is taken.
        steps = (between_frames * self.hop_seconds * _STEPS_PER_TURN).long().cumsum(1)
        turns = steps % _STEPS_PER_TURN / _STEPS_PER_TURN
        nearest_harmonic = (self.bin_hz / pitch.hertz).round()
        jitter = (torch.rand_like(log_magnitudes) - 0.5) * (1 - pitch.voicing)
        source = 2 * math.pi * (nearest_harmonic * turns + jitter)
        return source + self._minimum_phase(log_magnitudes) + self.centring

    def _minimum_phase(self, log_magnitudes: Tensor) -> Tensor:
        cepstrum = torch.fft.irfft(log_magnitudes, self.fft)[..., : self.cepstrum_size]
        angles: Tensor = torch.fft.rfft(2 * cepstrum, self.fft).imag
        return angles


def _combs(bin_hz: Tensor, pitches: Tensor) -> Tensor:
    """Give ``(bins, pitches)`` that are positive at the harmonics and negative between them."""
    harmonics = bin_hz[:, None] / pitches
    weights = (harmonics > 0.25) / bin_hz[:, None].clamp(min=_LOWEST_PITCH_HZ).sqrt()
    combs = torch.cos(2 * math.pi * harmonics) * weights
    norms: Tensor = torch.linalg.vector_norm(combs, dim=0)
    return combs / norms


def unit(spectrum: Tensor) -> Tensor:
    """Set each bin's magnitude to 1, or leave it at 0. It is ``sgn``, but quicker on a CPU."""
    power = torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)
    return spectrum * (power + 1e-20).rsqrt()


def refine(stft: ShortTimeFourier, magnitudes: Tensor, phase: Tensor, rounds: int) -> Tensor:
    """Make a phase agree better with its magnitudes, by fast Griffin-Lim (Perraudin et al., 2013).

    A phase is ``(batch, frames, bins)`` complex numbers of magnitude 1.
    """
    frames = magnitudes.shape[1]
    gains = stft.gains(frames)
    previous = None
    for _ in range(rounds):
        signal = stft.inverse(magnitudes * phase, gains)
        # The STFT is linear, so the momentum can be taken on the signal, which is smaller.
        ahead = signal if previous is None else torch.lerp(previous, signal, 1 + _MOMENTUM)
        phase = unit(stft(ahead, frames))
        previous = signal
    return phase
