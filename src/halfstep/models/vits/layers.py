"""What the parts of VITS share. Tensors are ``(batch, channels, time)``."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.dtypes import at_least_fp32


def length_mask(lengths: Tensor, time: int) -> Tensor:
    """Return ``(batch, 1, time)`` in fp32: 1 within each row's length, and 0 past it."""
    places = torch.arange(time, device=lengths.device)
    return (places < lengths[:, None, None]).float()


def standard_normal(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Draw noise in the shape of ``like``. A CPU generator gives the same on every device."""
    if generator is None:
        return torch.randn_like(like, memory_format=torch.contiguous_format)
    noise = torch.randn(like.shape, generator=generator, device=generator.device)
    return noise.to(like)


class Gaussian(NamedTuple):
    """An independent normal distribution for each element."""

    mean: Tensor
    log_std: Tensor

    @classmethod
    def from_channels(cls, x: Tensor) -> "Gaussian":
        """Take the first half of the channels as the means."""
        return cls(*x.chunk(2, dim=1))

    def sample(
        self, scale: float | Tensor = 1.0, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw from it, with the standard deviations multiplied by ``scale``."""
        return self.mean + standard_normal(self.mean, generator) * self.log_std.exp() * scale


class Fp32Conv(nn.Conv1d):
    """A pointwise convolution that autocast leaves in fp32, as what it reads or gives is exact."""

    def __init__(self, inputs: int, outputs: int, zeros: bool = False) -> None:
        super().__init__(inputs, outputs, 1)
        if zeros:
            for parameter in self.parameters():
                nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        """Transform ``(batch, inputs, time)``."""
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.to(at_least_fp32(input.dtype)))


class ChannelNorm(nn.Module):
    """Layer norm over the channels, in fp32."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels))
        self.beta = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        """Normalise each time step by itself."""
        steps = x.transpose(1, 2).to(at_least_fp32(x.dtype))
        return F.layer_norm(steps, self.gamma.shape, self.gamma, self.beta).transpose(1, 2)


class Flip(nn.Module):
    """Reverses the order of the channels, so that the next coupling changes the other half."""

    def forward(self, x: Tensor) -> Tensor:
        """Flip the channels."""
        return x.flip(1)
