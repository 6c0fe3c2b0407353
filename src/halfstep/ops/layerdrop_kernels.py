"""Layerdrop with the choice on the device, at no cost for a layer that is kept.

``torch.where(is_kept, layer(x), x)`` is the reference implementation. It passes over the frames ten
times. Here the results are corrected in place, by a kernel that mostly has nothing to do.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.runtime.cuda import kernels

_BLOCK = 4096


def run_layer(layer: Callable[[Tensor], Tensor], is_kept: Tensor, x: Tensor) -> Tensor:
    """Give ``layer(x)`` or ``x``. The result's gradient is overwritten: nothing may share it."""
    layer_input, bypass = _Fork.apply(x.contiguous(), is_kept)
    output: Tensor = _Join.apply(layer(layer_input).contiguous(), bypass, is_kept)
    return output


class _Fork(torch.autograd.Function):
    """Gives the input to the layer and to its bypass, and takes the gradient from one of them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, is_kept: Tensor) -> tuple[Tensor, Tensor]:
        """Return two views."""
        ctx.is_kept = is_kept
        return x.view_as(x), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad_layer: Tensor, grad_bypass: Tensor) -> tuple[Tensor, None]:
        """Return the gradient of ``x``, in the memory of the layer's."""
        grad_x = grad_layer.contiguous()
        _if_dropped(ctx.is_kept, source=grad_bypass, target=grad_x)
        return grad_x, None


class _Join(torch.autograd.Function):
    """Puts the bypass in the place of a dropped layer's output."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, bypass: Tensor, is_kept: Tensor) -> Tensor:
        """Return ``output``, corrected in place."""
        ctx.is_kept = is_kept
        ctx.mark_dirty(output)
        _if_dropped(is_kept, source=bypass, target=output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        """Move the gradient to the bypass. If the layer is kept, that is never written or read."""
        grad_layer = grad_output.contiguous()
        grad_bypass = torch.empty_like(grad_layer)
        _if_dropped(ctx.is_kept, source=grad_layer, target=grad_bypass, clears=True)
        return grad_layer, grad_bypass, None


def _if_dropped(is_kept: Tensor, source: Tensor, target: Tensor, clears: bool = False) -> None:
    size = target.numel()
    grid = (triton.cdiv(size, _BLOCK),)
    arguments = (is_kept, source, target, size)
    kernels.launch(copy_if_dropped, grid, *arguments, CLEARS=clears, BLOCK=_BLOCK)


@triton.jit(do_not_specialize_on_alignment=["is_kept"])
def copy_if_dropped(is_kept, source, target, size, CLEARS: tl.constexpr, BLOCK: tl.constexpr):
    """Copy a block unless the layer is kept. With ``CLEARS`` it leaves zeros behind."""
    if tl.load(is_kept):
        return
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_inside = indices < size
    values = tl.load(source + indices, is_inside)
    tl.store(target + indices, values, is_inside)
    if CLEARS:
        tl.debug_barrier()  # another thread may have read what this one clears
        tl.store(source + indices, tl.zeros_like(values), is_inside)
