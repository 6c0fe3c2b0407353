"""Differentiable spectrograms, which are computed in fp32 whatever the precision around them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

POWER_FLOOR = 1e-9
"""Is added under the square root, whose slope at zero is infinite."""


class Analysis(NamedTuple):
    """How mels are taken from audio. ``fft``, ``window`` and ``hop`` are in samples."""

    sample_rate: int
    fft: int
    window: int
    hop: int
    bank: Tensor
    """The ``(bins, bands)`` mel filters."""


def frames_of(samples: Tensor, size: int, hop: int) -> Tensor:
    """Cut ``(..., samples)`` into ``(..., samples // hop, size)``, as HiFi-GAN frames its audio.

    The ends are reflected, and each frame is centred on the middle of its hop.
    """
    before = (size - hop) // 2
    after = size - hop - before
    # By hand, since the gradient of PyTorch's reflection padding is not deterministic on CUDA.
    head = samples[..., 1 : before + 1].flip(-1)
    tail = samples[..., -after - 1 : -1].flip(-1)
    return torch.cat([head, samples, tail], -1).unfold(-1, size, hop)


class Spectrogram(nn.Module):
    """Magnitudes under a Hann window, which is centred in the FFT."""

    def __init__(self, fft: int, window: int, hop: int, power_floor: float = POWER_FLOOR) -> None:
        super().__init__()
        self.hop = hop
        self.power_floor = power_floor
        before = (fft - window) // 2
        taper = nn.functional.pad(torch.hann_window(window), (before, fft - window - before))
        self.taper = nn.Buffer(taper, persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        """Turn ``(batch, samples)`` into ``(batch, samples // hop, bins)``."""
        with torch.autocast(samples.device.type, enabled=False):
            frames = frames_of(samples.float(), len(self.taper), self.hop)
            spectrum = torch.fft.rfft(frames * self.taper)
            power: Tensor = spectrum.real.square() + spectrum.imag.square()
            return (power + self.power_floor).sqrt()
