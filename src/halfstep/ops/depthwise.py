"""Depthwise convolution over time, with a weight gradient that is fast on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.runtime.autocast import to_autocast_dtype


def _correlate(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``(batch, time, channels)`` is a channels-last image of height 1: nothing is transposed."""
    channels, _, kernel = weight.shape
    image = x.unsqueeze(1).permute(0, 3, 1, 2)
    out = F.conv2d(image, weight.unsqueeze(2), bias, padding=(0, kernel // 2), groups=channels)
    return out.permute(0, 2, 3, 1).squeeze(1)


def _weight_gradient(x: Tensor, grad: Tensor, kernel: int) -> Tensor:
    """Itself a depthwise convolution: the batch is one image, and the gradient is the kernel."""
    image, weight = x[None].permute(0, 3, 1, 2), grad.permute(2, 0, 1)[:, None]
    return F.conv2d(image, weight, padding=(0, kernel // 2), groups=x.shape[2])[0]


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _correlate(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return (
            _correlate(grad, weight.flip(2), None),
            _weight_gradient(x, grad, weight.shape[2]),
            grad.sum((0, 1)),
        )


class DepthwiseConv(nn.Conv1d):
    """A same-length depthwise convolution of ``(batch, time, channels)``, for an odd kernel."""

    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__(channels, channels, kernel, padding=kernel // 2, groups=channels)

    def forward(self, input: Tensor) -> Tensor:
        if input.device.type != "cpu":
            return self.plain(input)
        assert self.bias is not None
        inputs = to_autocast_dtype(input, self.weight, self.bias)
        out: Tensor = _Depthwise.apply(*inputs)  # type: ignore[no-untyped-call]
        return out

    def plain(self, x: Tensor) -> Tensor:
        """The stock convolution: the twin that tests compare with, and the path on a GPU."""
        return super().forward(x.mT).mT
