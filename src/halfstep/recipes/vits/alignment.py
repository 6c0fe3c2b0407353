"""Between symbols and frames: finding each symbol's duration, and repeating it for that long."""

import torch
from torch import Tensor

from halfstep.models.vits import Gaussian
from halfstep.ops.monotonic import best_durations
from halfstep.precision.formats import strict_fp32


@torch.no_grad()
def search(prior: Gaussian, latents: Tensor, frames: Tensor, symbols: Tensor) -> Tensor:
    """Give the ``(batch, 1, symbols)`` durations under which the latents are likeliest, in fp32.

    ``prior`` is ``(batch, channels, symbols)``, and ``latents`` is ``(batch, channels, frames)``.
    """
    with strict_fp32(latents.device):
        # The log density, multiplied out so that one matmul gives it for all frames and symbols.
        precision = torch.exp(-2 * prior.log_std)
        powers = torch.cat([latents, latents.square()], dim=1)
        coefficients = torch.cat([prior.mean * precision, -0.5 * precision], dim=1)
        constant = -prior.log_std - 0.5 * prior.mean.square() * precision
        scores = powers.mT @ coefficients + constant.sum(1, keepdim=True)
    return best_durations(scores, frames, symbols)[:, None].float()


def path_of(durations: Tensor, time: int) -> Tensor:
    """Give ``(batch, symbols, time)``, with a 1 where a frame is that symbol's."""
    ends = durations.long().cumsum(dim=2).mT  # of integers, which CUDA sums repeatably
    starts = ends - durations.long().mT
    frames = torch.arange(time, device=durations.device)
    return ((starts <= frames) & (frames < ends)).float()


def by_frame(prior: Gaussian, path: Tensor) -> Gaussian:
    """Repeat each symbol's distribution for its frames."""
    with strict_fp32(path.device):
        return Gaussian(prior.mean @ path, prior.log_std @ path)
