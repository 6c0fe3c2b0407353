"""Two 3 x 3 convolutions of stride 2, each followed by a ReLU, as matmuls.

The reference implementation is two ``nn.Conv2d``, as in the Conformer's ``Subsampling.reference``.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.dtypes import at_least_fp32
from halfstep.ops.matmul import PackedMatmul
from halfstep.runtime.autocast import to_autocast_dtype
from halfstep.runtime.system.hardware import processor

_KERNEL = 3
_STRIDE = 2
_TAPS = _KERNEL * _KERNEL

_CHUNK_ELEMENTS = 1 << 21
"""How much of the first convolution's output is made at once, so that it stays in the cache."""
_BLAS_CHUNK_ELEMENTS = 1 << 19
"""The same for MKL in fp32, which takes nine times as long for each element of a larger one."""


def strided_convolutions(windows: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
    """Compute ``relu(second(relu(first(window))))`` for each 7 x 7 window of the input.

    ``windows (frames, bands, 7, 7)`` gives ``(frames * bands, channels)``, and gets no gradient.
    """
    patches = windows.unfold(2, _KERNEL, _STRIDE).unfold(3, _KERNEL, _STRIDE)
    patches = patches.reshape(-1, _TAPS, _TAPS)  # the second's taps, and then the first's
    inputs = to_autocast_dtype(F.pad(patches, (0, 1), value=1), *_as_matrices(first, second))
    output: Tensor = _TwoConvolutions.apply(*inputs)  # type: ignore[no-untyped-call]
    return output


def strided_convolutions_in_triton(
    by_frame: Tensor, places: int, first: nn.Conv2d, second: nn.Conv2d
) -> Tensor:
    """Do the same on a GPU, for the ``places`` windows in each of ``(frames, 7, bands)``."""
    from halfstep.ops.strided_convolutions_kernels import FirstConvolution

    first_weight, second_weight, second_bias = to_autocast_dtype(*_as_matrices(first, second))
    hidden = FirstConvolution.apply(by_frame.contiguous(), first_weight, places)  # type: ignore[no-untyped-call]
    return F.linear(hidden, second_weight, second_bias).relu_()


def _as_matrices(first: nn.Conv2d, second: nn.Conv2d) -> tuple[Tensor, Tensor, Tensor]:
    """Return both weights as ``_TwoConvolutions`` takes them, and the second bias."""
    assert first.bias is not None and second.bias is not None
    # A tenth tap, which is a constant 1, carries the first bias.
    first_weight = torch.cat([first.weight.flatten(1).T, first.bias[None]])
    return first_weight, second.weight.permute(0, 2, 3, 1).flatten(1), second.bias


def _chunk_rows(second_weight: Tensor) -> int:
    uses_blas = second_weight.dtype == torch.float32 and not processor().has_slow_blas
    elements = _BLAS_CHUNK_ELEMENTS if uses_blas else _CHUNK_ELEMENTS
    return max(elements // second_weight.shape[1], 2)


def _first_convolution(patches: Tensor, first_weight: Tensor) -> Tensor:
    """Run the first layer at the 9 places that each output reads: ``(rows, 9 * channels)``."""
    return (patches.flatten(0, 1) @ first_weight).relu_().view(len(patches), -1)


class _TwoConvolutions(torch.autograd.Function):
    """Both convolutions as matmuls, a cache-sized chunk of rows at a time::

        hidden = relu(patches @ first_weight)
        output = relu(hidden @ second_weight.T + second_bias)

    ``hidden`` is the largest tensor of the whole model and costs next to nothing to compute, so it
    is never stored: the backward pass makes it again. With ``g = grad_output * (output > 0)``::

        grad_second_weight = g.T @ hidden
        grad_first_weight = patches.T @ (g @ second_weight * (hidden > 0))
    """

    @staticmethod
    def forward(
        ctx: Any, patches: Tensor, first_weight: Tensor, second_weight: Tensor, second_bias: Tensor
    ) -> Tensor:
        """Map ``patches (rows, 9, 10)`` to ``(rows, channels)``.

        ``first_weight`` is ``(10, channels)``, and ``second_weight`` ``(channels, 9 * channels)``.
        """
        ctx.chunk_rows = _chunk_rows(second_weight)
        with torch.autocast("cpu", enabled=False):
            second_convolution = PackedMatmul(second_weight, ctx.chunk_rows, second_bias)
            # The ReLU is not fused into the matmul, since oneDNN's would turn NaN into 0.
            output = torch.cat(
                [
                    second_convolution(_first_convolution(chunk, first_weight)).relu_()
                    for chunk in patches.split(ctx.chunk_rows)
                ]
            )
        ctx.save_for_backward(patches, first_weight, second_weight, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        """Return the gradients of both weights and of the second bias."""
        patches, first_weight, second_weight, output = ctx.saved_tensors
        channels = first_weight.shape[1]
        relu_backward = torch.ops.aten.threshold_backward
        grad_output = relu_backward(grad_output, output, 0).contiguous()
        sum_dtype = at_least_fp32(grad_output.dtype)
        grad_first_weight = torch.zeros_like(first_weight, dtype=sum_dtype)
        grad_second_weight = torch.zeros_like(second_weight, dtype=sum_dtype)
        second_backward = PackedMatmul(second_weight.T, ctx.chunk_rows)

        chunks = zip(patches.split(ctx.chunk_rows), grad_output.split(ctx.chunk_rows), strict=True)
        for chunk, grad_chunk in chunks:
            hidden = _first_convolution(chunk, first_weight)
            grad_hidden = second_backward(grad_chunk)
            grad_second_weight += grad_chunk.T @ hidden
            relu_backward.grad_input(grad_hidden, hidden, 0, grad_input=grad_hidden)
            grad_first_weight += chunk.flatten(0, 1).T @ grad_hidden.view(-1, channels)
        return None, grad_first_weight, grad_second_weight, grad_output.sum(0)
