"""Whisper's log-mels: of a clip in NumPy, which is the reference, and of a batch on its device."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.features import batch_waveform, mel
from halfstep.ops.packing import pad_or_trim
from halfstep.precision.formats import strict_fp32
from halfstep.runtime.cuda.fixed_shapes import pad_to
from halfstep.runtime.cuda.shapes import round_up
from halfstep.runtime.cuda.transfer import send_constant

SILENT_FRAMES = 32
"""How much of the window's padding is computed after each clip."""
_FRAME_MULTIPLE = 32

# Whisper's own constants for its features.
_MAX_HZ = 8000.0
_MIN_POWER = 1e-10
_DYNAMIC_RANGE = 8.0  # in powers of ten


@dataclass(frozen=True, kw_only=True)
class LogMel:
    """Computes the start of transformers' features. The rest would repeat a silent frame."""

    sample_rate: int
    fft_size: int
    hop: int
    bands: int
    window_frames: int

    @property
    def filters(self) -> Floats:
        """``(bins, bands)``"""
        return mel.filters(self.sample_rate, self.fft_size, self.bands, 0.0, _MAX_HZ)

    def batch_frames(self, samples: int) -> int:
        """Count the frames of a batch whose longest clip has this many samples."""
        return min(round_up(self._clip_frames(samples), _FRAME_MULTIPLE), self.window_frames)

    def of_clip(self, samples: Floats, frames: int) -> Floats:
        """Turn ``(samples,)`` into ``(bands, frames)``."""
        own_frames = self._clip_frames(len(samples))
        padded = np.pad(samples, (0, own_frames * self.hop - len(samples)))
        power = mel.spectrogram(padded, self.filters, self.fft_size, self.hop, power=2)
        log_power = np.log10(np.maximum(power[:-1], _MIN_POWER))
        log_power = np.maximum(log_power, log_power.max() - _DYNAMIC_RANGE)
        scaled: Floats = (log_power + 4) / 4
        return np.pad(scaled.T, ((0, 0), (0, frames - own_frames)), mode="edge")

    def of_batch(self, waves: Tensor) -> Tensor:
        """Turn zero-padded ``(batch, frames * hop)`` into ``(batch, bands, frames)``."""
        transform, filters = _matrices(self, waves.device)
        padded = F.pad(waves, (self.fft_size // 2, self.fft_size // 2), mode="reflect")
        windows = padded.unfold(1, self.fft_size, self.hop)[:, :-1].contiguous()
        power = (windows @ transform).square_() @ filters
        log_power = power.clamp_(min=_MIN_POWER).log10_()
        floor = log_power.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE
        return ((log_power.maximum(floor) + 4) / 4).mT

    def _clip_frames(self, samples: int) -> int:
        return min(samples // self.hop + SILENT_FRAMES, self.window_frames)


@dataclass(frozen=True)
class Waves:
    """A batch's audio, with its augmentation and its log-mels still to be computed."""

    samples: Tensor
    """``(batch, samples)``"""
    perturbations: Tensor | None
    """As ``batch_waveform.collate`` gives them."""
    log_mel: LogMel
    frames: int

    def log_mels(self) -> Tensor:
        """Compute ``(batch, bands, frames)``, in fp32 whatever the pass's precision."""
        length = self.frames * self.log_mel.hop
        with strict_fp32(self.samples.device):
            if self.perturbations is None:
                waves = pad_or_trim(self.samples, length)
            else:
                waves = batch_waveform.perturb(self.samples, self.perturbations, length)
            return self.log_mel.of_batch(waves)

    def padded(self, rows: int, frames: int) -> Self:
        """Add silent rows and frames. All sizes then follow from these two."""
        length = frames * self.log_mel.hop
        perturbations = None
        if self.perturbations is not None:
            length = batch_waveform.source_length(length)
            perturbations = pad_to(self.perturbations, rows)
        samples = pad_to(self.samples, rows, length)
        return replace(self, samples=samples, perturbations=perturbations, frames=frames)


@functools.cache
def _matrices(log_mel: LogMel, device: torch.device) -> tuple[Tensor, Tensor]:
    """Give the windowed Fourier transform, and the mel filters of its real and imaginary parts.

    A matmul needs no plan for each shape, as cuFFT does.
    """
    spectra = np.fft.rfft(np.diag(mel.hann(log_mel.fft_size, log_mel.fft_size).astype(np.float64)))
    transform = torch.from_numpy(np.hstack([spectra.real, spectra.imag], dtype=np.float32))
    filters = torch.from_numpy(np.vstack([log_mel.filters, log_mel.filters]))
    return send_constant(transform, device), send_constant(filters, device)
