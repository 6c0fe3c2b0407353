"""Depthwise convolution over time, with a weight gradient that is fast on a CPU.

The reference implementation is ``DepthwiseConv.reference``, which is ``nn.Conv1d``.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.fusion import can_fuse
from halfstep.ops.packing import Packing
from halfstep.runtime import cpu_compilation
from halfstep.runtime.autocast import to_autocast_dtype

_OPERATOR = "halfstep::depthwise_convolution"


class DepthwiseConv(nn.Conv1d):
    """A same-length depthwise convolution of ``(batch, time, channels)``, for an odd kernel."""

    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__(channels, channels, kernel, padding=kernel // 2, groups=channels)

    def forward(self, input: Tensor) -> Tensor:
        """Convolve ``(batch, time, channels)`` over time."""
        if not input.is_cpu and not torch.compiler.is_compiling():
            return self.reference(input)
        assert self.bias is not None
        x, weight, bias = to_autocast_dtype(input, self.weight, self.bias)
        output: Tensor = _DepthwiseConv.apply(x, weight, bias)  # type: ignore[no-untyped-call]
        return output

    def on_packed(self, x: Tensor, packing: Packing) -> Tensor:
        """Convolve each utterance of packed ``(frames, channels)``."""
        if not can_fuse(x, self):
            return packing.pack(self(packing.pad(x)))
        from halfstep.ops.depthwise_kernels import PackedDepthwise

        output: Tensor = PackedDepthwise.apply(x, self.weight, self.bias, packing)  # type: ignore[no-untyped-call]
        return output

    def reference(self, x: Tensor) -> Tensor:
        """Run PyTorch's own convolution, as a GPU does without Triton."""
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
    """Convolve ``(batch, time, channels)``, in the way that is fastest for this pass."""
    if not torch.compiler.is_compiling():
        return _convolve_as_image(x, weight, bias)
    if cpu_compilation.is_active():
        output: Tensor = torch.ops.halfstep.depthwise_convolution(x, weight, bias)
        return output
    total = (_windows(x, kernel=weight.shape[2]) * weight[:, 0]).sum(3)
    return (total if bias is None else total + bias).to(x.dtype)


def _convolve_as_image(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve ``(batch, time, channels)`` as a channels-last image of height 1, without a copy."""
    channels, _, kernel = weight.shape
    image = x.unsqueeze(1).permute(0, 3, 1, 2)
    output = F.conv2d(image, weight.unsqueeze(2), bias, padding=(0, kernel // 2), groups=channels)
    return output.permute(0, 2, 3, 1).squeeze(1)


def _convolve_uncompiled(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Hide the image from Inductor, which would give it a layout that is four times as slow."""
    return _convolve_as_image(x, weight, bias).contiguous()


torch.library.define(_OPERATOR, "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl(_OPERATOR, "default", _convolve_uncompiled)


def _weight_gradient(x: Tensor, grad_output: Tensor, kernel: int) -> Tensor:
    """Compute the weight's gradient, ``(channels, 1, kernel)``.

    It is itself a depthwise convolution: the batch is one image, and the gradient is the filter.
    """
    if torch.compiler.is_compiling() and not cpu_compilation.is_active():
        return (_windows(x, kernel) * grad_output[..., None]).sum((0, 1))[:, None]
    image = x[None].permute(0, 3, 1, 2)  # (1, channels, batch, time)
    filters = grad_output.permute(2, 0, 1)[:, None]  # (channels, 1, batch, time)
    return F.conv2d(image, filters, padding=(0, kernel // 2), groups=x.shape[2])[0]


def _windows(x: Tensor, kernel: int) -> Tensor:
    """View each frame's neighbours, ``(batch, time, channels, kernel)``, for ``torch.compile``.

    It would compile a convolution's backward pass again for every length, but not a product's.
    """
    return F.pad(x, (0, 0, kernel // 2, kernel // 2)).unfold(1, kernel, 1)
