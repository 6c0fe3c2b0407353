"""A convolution along a strip of frames, with a weight gradient that is fast on a CPU.

The reference implementation is ``F.conv1d``. With AVX2, oneDNN's weight gradient for frames whose
channels lie together takes three times as long as the same sums do as matmuls.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.runtime.autocast import autocast_dtype


def strip_convolution(strip: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve ``(places, inputs)`` with ``(outputs, inputs, taps)``, padding by half the taps.

    The result is ``(places, outputs)``, with one more place for an even kernel.
    """
    if strip.is_cpu and autocast_dtype(strip.device) is None:
        output: Tensor = _StripConvolution.apply(strip, weight, bias)  # type: ignore[no-untyped-call]
        return output
    return _convolve(strip, weight, bias, padding=weight.shape[2] // 2)


def _convolve(strip: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    # A strip is a channels-last image of height 1, which both oneDNN and cuDNN like best.
    image = strip[None, None].permute(0, 3, 1, 2)
    image = F.conv2d(image, weight[:, :, None], bias, padding=(0, padding))
    return image.permute(0, 2, 3, 1).flatten(0, 2)


class _StripConvolution(torch.autograd.Function):
    """The convolution, with its backward pass written out.

    For each tap ``k``::

        output[t] += weight[:, :, k] @ strip[t + k - taps // 2]
        grad_weight[:, :, k] = sum_t outer(grad_output[t], strip[t + k - taps // 2])
    """

    @staticmethod
    def forward(ctx: Any, strip: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve as ``strip_convolution`` does."""
        ctx.save_for_backward(strip, weight)
        return _convolve(strip, weight, bias, padding=weight.shape[2] // 2)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the strip, the weight and the bias."""
        strip, weight = ctx.saved_tensors
        needs_strip, needs_weight, needs_bias = ctx.needs_input_grad
        grad_output = grad_output.contiguous()
        taps = weight.shape[2]
        grad_strip = None
        if needs_strip:
            backwards = weight.transpose(0, 1).flip(2)
            grad_strip = _convolve(grad_output, backwards, bias=None, padding=(taps - 1) // 2)
        grad_weight = _weight_gradient(strip, grad_output, taps) if needs_weight else None
        grad_bias = grad_output.sum(0) if needs_bias else None
        return grad_strip, grad_weight, grad_bias


def _weight_gradient(strip: Tensor, grad_output: Tensor, taps: int) -> Tensor:
    padded = F.pad(strip, (0, 0, taps // 2, taps // 2))
    places = len(grad_output)
    return torch.stack([grad_output.T @ padded[tap : tap + places] for tap in range(taps)], dim=2)
