"""What the Triton kernels of CTC and LF-MMI share: sums of logarithms, and of occupancies.

A class's occupancy at a frame is the posterior probability that the frame has that class, and is
minus the loss's gradient. It is a sum over the states of that class, which is kept in fixed point:
atomic additions of integers give the same bits in any order, and those of floats do not.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.runtime.cuda import kernels

INFINITY = tl.constexpr(float("inf"))
LOWEST_PEAK = tl.constexpr(-1e30)
"""A floor for what is subtracted before ``exp``, since minus infinity less itself is NaN."""

_FIXED_ONE = tl.constexpr(float(1 << 28))
"""An occupancy of 1 in an int32, which so holds -8 to 8 in steps of 4e-9."""
_GRADIENT_BLOCK = 1024

Compute = Callable[[Tensor, bool], tuple[Tensor, Tensor | None]]
"""``compute(log_probs, wants_gradient)`` gives the losses, and the occupancies if it is wanted."""


@triton.jit
def log_add(a, b):
    """Compute ``log(exp(a) + exp(b))``."""
    peak = tl.maximum(tl.maximum(a, b), LOWEST_PEAK)
    return peak + tl.log(tl.exp(a - peak) + tl.exp(b - peak))


@triton.jit
def log_add3(a, b, c):
    """Compute ``log(exp(a) + exp(b) + exp(c))``, with one logarithm."""
    peak = tl.maximum(tl.maximum(a, b), tl.maximum(c, LOWEST_PEAK))
    return peak + tl.log(tl.exp(a - peak) + tl.exp(b - peak) + tl.exp(c - peak))


@triton.jit
def to_fixed_point(occupancy):
    """Convert occupancies to the int32 in which they are summed."""
    return (occupancy * _FIXED_ONE).to(tl.int32)


@triton.jit
def add_occupancy(pointers, occupancy, mask):
    """Add occupancies to their classes' sums. Most round to nothing, and cost no traffic."""
    amounts = to_fixed_point(tl.where(mask, occupancy, 0.0))
    tl.atomic_add(pointers, amounts, mask=amounts != 0, sem="relaxed")


@triton.jit
def mark_failure(loss_pointer, has_failed):
    """Make a loss NaN if any frame ``has_failed``, since fixed point cannot hold a NaN."""
    tl.store(loss_pointer, float("nan"), mask=tl.max(has_failed.to(tl.int32), axis=0) != 0)


class LossWithOccupancies(torch.autograd.Function):
    """Gives losses ``(batch,)`` their gradient, from occupancies ``(batch, time, classes)``.

    It is 0 for an infinite loss, and NaN for one that is NaN.
    """

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, compute: Compute) -> Tensor:
        """Compute the losses, and keep only the occupancies, not the recursions' tables."""
        losses, occupancies = compute(log_probs.contiguous(), ctx.needs_input_grad[0])
        ctx.save_for_backward(losses, occupancies)
        ctx.dtype = log_probs.dtype
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor, None]:
        """Return the gradient of the log-probabilities."""
        losses, occupancies = ctx.saved_tensors
        batch, time, classes = occupancies.shape
        gradient = torch.empty_like(occupancies, dtype=ctx.dtype)
        kernels.launch(
            _scale_occupancies,
            (triton.cdiv(time * classes, _GRADIENT_BLOCK), batch),
            occupancies,
            losses,
            grad_losses,
            gradient,
            grad_losses.stride(0),
            time * classes,
            BLOCK=_GRADIENT_BLOCK,
        )
        return gradient, None


@triton.jit(do_not_specialize=["grad_losses", "grad_stride", "row_size"])
def _scale_occupancies(
    occupancies, losses, grad_losses, gradient, grad_stride, row_size, BLOCK: tl.constexpr
):
    row = tl.program_id(1).to(tl.int64)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_row = offsets < row_size
    loss = tl.load(losses + row)
    scale = -tl.load(grad_losses + row * grad_stride) / _FIXED_ONE
    scale = tl.where(loss == INFINITY, 0.0, scale)
    scale = tl.where(loss != loss, loss, scale)
    sums = tl.load(occupancies + row * row_size + offsets, mask=in_row)
    tl.store(gradient + row * row_size + offsets, sums.to(tl.float32) * scale, mask=in_row)
