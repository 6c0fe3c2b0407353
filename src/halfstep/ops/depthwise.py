"""Depthwise convolution over time, with a weight gradient that is fast on a CPU.

The reference implementation is ``DepthwiseConv.reference``, which is ``nn.Conv1d``.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.runtime.autocast import to_autocast_dtype


class DepthwiseConv(nn.Conv1d):
    """A same-length depthwise convolution of ``(batch, time, channels)``, for an odd kernel."""

    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__(channels, channels, kernel, padding=kernel // 2, groups=channels)

    def forward(self, input: Tensor) -> Tensor:
        """Convolve ``(batch, time, channels)`` over time."""
        if input.device.type != "cpu":
            return self.reference(input)
        assert self.bias is not None
        x, weight, bias = to_autocast_dtype(input, self.weight, self.bias)
        output: Tensor = _DepthwiseConv.apply(x, weight, bias)  # type: ignore[no-untyped-call]
        return output

    def reference(self, x: Tensor) -> Tensor:
        """Run PyTorch's own convolution, which is also the path on a GPU."""
        return super().forward(x.mT).mT


class _DepthwiseConv(torch.autograd.Function):
    """The convolution, with its backward pass written out.

    For each channel::

        output[t] = bias + sum_k weight[k] x[t + k - kernel // 2]
        grad_x[t] = sum_k weight[k] grad_output[t - k + kernel // 2]
        grad_weight[k] = sum_t grad_output[t] x[t + k - kernel // 2]
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Convolve ``x (batch, time, channels)`` with ``weight (channels, 1, kernel)``."""
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of ``x``, the weight and the bias."""
        x, weight = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_x = _convolve(grad_output, weight.flip(2), bias=None)
        grad_weight = _weight_gradient(x, grad_output, kernel=weight.shape[2])
        grad_bias = grad_output.sum((0, 1))
        return grad_x, grad_weight, grad_bias


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve ``(batch, time, channels)`` as a channels-last image of height 1, without a copy."""
    channels, _, kernel = weight.shape
    image = x.unsqueeze(1).permute(0, 3, 1, 2)
    output = F.conv2d(image, weight.unsqueeze(2), bias, padding=(0, kernel // 2), groups=channels)
    return output.permute(0, 2, 3, 1).squeeze(1)


def _weight_gradient(x: Tensor, grad_output: Tensor, kernel: int) -> Tensor:
    """Compute the weight's gradient, ``(channels, 1, kernel)``.

    It is itself a depthwise convolution: the batch is one image, and the gradient is the filter.
    """
    image = x[None].permute(0, 3, 1, 2)  # (1, channels, batch, time)
    filters = grad_output.permute(2, 0, 1)[:, None]  # (channels, 1, batch, time)
    return F.conv2d(image, filters, padding=(0, kernel // 2), groups=x.shape[2])[0]
