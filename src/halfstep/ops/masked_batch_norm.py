"""Batch norm whose statistics leave out padding, with the mask on the device.

Its reference is ``nn.BatchNorm1d`` on the real frames alone, which needs their number on the host.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from halfstep.ops.dtypes import at_least_fp32
from halfstep.runtime.cuda.kernels import TRITON


class Normalised(NamedTuple):
    """A batch norm's output, and the statistics that go into its running ones."""

    output: Tensor
    mean: Tensor
    unbiased_variance: Tensor


def masked_batch_norm(norm: nn.BatchNorm1d, x: Tensor, is_real: Tensor) -> Tensor:
    """Run ``norm`` on those of ``x (frames, channels)`` that ``is_real (frames,)`` marks.

    The output is finite in the other frames, and must get no gradient there.
    """
    if not norm.training:
        output: Tensor = norm(x)
        return output
    if x.dtype != torch.float64 and TRITON.is_on:
        from halfstep.ops import masked_batch_norm_kernels

        results = masked_batch_norm_kernels.normalise(x, is_real, norm.weight, norm.bias, norm.eps)
        normalised = Normalised(*results)
    else:
        normalised = _normalise(norm, x, is_real)

    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None and norm.momentum is not None
    norm.running_mean.lerp_(normalised.mean.detach(), norm.momentum)
    norm.running_var.lerp_(normalised.unbiased_variance.detach(), norm.momentum)
    norm.num_batches_tracked.add_(1)
    return normalised.output


def _normalise(norm: nn.BatchNorm1d, x: Tensor, is_real: Tensor) -> Normalised:
    is_real = is_real[:, None]
    count = is_real.sum()
    wide = x.to(at_least_fp32(x.dtype))
    mean = wide.where(is_real, 0).sum(0) / count
    centred = (wide - mean).where(is_real, 0)
    squares = centred.square().sum(0)
    scale = norm.weight * torch.rsqrt(squares / count + norm.eps)
    output = torch.addcmul(norm.bias, centred, scale).to(x.dtype)
    return Normalised(output, mean, unbiased_variance=squares / (count - 1).clamp(min=1))
