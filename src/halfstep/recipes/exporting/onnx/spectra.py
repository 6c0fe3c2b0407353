"""Log mel energies in operators that every ONNX runtime has."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from halfstep.recipes.capabilities import Floats


class LogMels(nn.Module):
    """A short-time Fourier transform as one convolution, and mel filters on its power.

    Args:
        impulses: ``(window, window)``: what the transform gets of a frame with one sample of 1.
        filters: ``(bins, bands)``.
        hop: The samples from one frame to the next.
        floor: The least energy.
    """

    kernel: Tensor
    filters: Tensor

    def __init__(
        self, impulses: NDArray[np.floating], filters: Floats, hop: int, floor: float
    ) -> None:
        super().__init__()
        spectra = np.fft.rfft(impulses.astype(np.float64), n=2 * (len(filters) - 1))
        parts = np.concatenate([spectra.real, spectra.imag], axis=1)
        self.register_buffer("kernel", torch.tensor(parts.T[:, None], dtype=torch.float32))
        self.register_buffer("filters", torch.tensor(np.concatenate([filters, filters])))
        self.hop = hop
        self.floor = floor

    def forward(self, padded: Tensor) -> Tensor:
        """Map ``(samples,)``, with its edges already padded, to ``(frames, bands)``."""
        parts = F.conv1d(padded[None, None], self.kernel, stride=self.hop)[0]
        return (parts.square().t() @ self.filters).clamp(min=self.floor).log()
