"""Sums over rows in Triton, and a linear layer that gets its bias's gradient from them.

PyTorch gives a thread long chains of loads when it sums many rows of few columns, as the gradient
of every bias and norm does. The reference implementations are ``Tensor.sum`` and ``nn.Linear``.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from halfstep.runtime.cuda import kernels

_TILE = {"ROWS": 512, "COLUMNS": 16, "num_warps": 8}
_MOST_ROWS_AT_ONCE = 2048
"""More rows than this are first summed in groups, so that the whole GPU has work."""
_MOST_GROUPS = 128


class Linear(torch.autograd.Function):
    """``F.linear``, for tensors of one dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Map ``(frames, inputs)`` to ``(frames, outputs)``."""
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of ``x``, the weight and the bias."""
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            grad_output @ weight if needs_x else None,
            grad_output.T @ x if needs_weight else None,
            sum_rows(grad_output) if needs_bias else None,
        )


def sum_rows(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Compute ``x.sum(0)`` in fp32 and in a fixed order, rounded to ``dtype`` or to its own."""
    dtype = dtype or x.dtype
    if len(x) > _MOST_ROWS_AT_ONCE:
        groups = min(triton.cdiv(len(x), _TILE["ROWS"]), _MOST_GROUPS)
        x = _sum_in_groups(x, groups, torch.float32)
    return _sum_in_groups(x, 1, dtype)[0]


def _sum_in_groups(x: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    sums = x.new_empty((groups, *x.shape[1:]), dtype=dtype)
    width = x.shape[1:].numel()
    grid = (triton.cdiv(width, _TILE["COLUMNS"]), groups)
    kernels.launch(sum_tiles, grid, x.contiguous(), sums, len(x), width, **_TILE)
    return sums


@triton.jit(do_not_specialize=["rows"])
def sum_tiles(x, sums, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Sum every n-th tile of some columns."""
    group = tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(group * ROWS, rows, tl.num_programs(1) * ROWS):
        row = first_row + tl.arange(0, ROWS)[:, None]
        is_inside = (row < rows) & (column[None, :] < width)
        at = row.to(tl.int64) * width + column[None, :]
        total += tl.load(x + at, is_inside, 0.0).to(tl.float32)
    tl.store(sums + group * width + column, tl.sum(total, 0), column < width)
