"""``dropout(silu(x @ up.T + bias)) @ down.T + down_bias``, with Triton for the widening matmuls.

In a narrow model these matmuls wait for memory, and so would each further pass over their result.
So the first does the activation and dropout too, and saves their joint slope. Its counterpart in
the backward pass applies that slope and sums the bias's gradient. cuBLAS does the other matmuls.
The reference implementation is the Conformer's ``FeedForward``.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.dropout_kernels import Mask, activate, mask_at
from halfstep.ops.linear_kernels import sum_rows
from halfstep.runtime.cuda import kernels

_TILE_ROWS = 64
_TILE_ROW_BYTES = 256
"""A wider tile spills registers on some GPUs."""
_STEP_BYTES = 128


class FusedFeedForward(torch.autograd.Function):
    """Both layers. All tensors have one dtype."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, bias: Tensor, down: Tensor, down_bias: Tensor, mask: Mask
    ) -> Tensor:
        """Transform ``(frames, width)``."""
        x = x.contiguous()
        hidden = x.new_empty(len(x), len(up))
        slopes = torch.empty_like(hidden)
        arguments = (x, up.contiguous(), bias, hidden, slopes, *mask, len(x))
        kernels.launch(widen_forward, _grid(hidden), *arguments, **_constants(up))
        ctx.save_for_backward(x, up, down, hidden, slopes)
        return F.linear(hidden, down, down_bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of ``x`` and of the four parameters."""
        x, up, down, hidden, slopes = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_down = grad_output.T @ hidden
        grad = torch.empty_like(hidden)
        sums = x.new_empty((triton.cdiv(len(x), _TILE_ROWS), len(up)), dtype=torch.float32)
        arguments = (grad_output, down.contiguous(), slopes, grad, sums, len(x))
        kernels.launch(widen_backward, _grid(hidden), *arguments, **_constants(up))
        grad_bias = sum_rows(sums, up.dtype)
        return grad @ up, grad.T @ x, grad_bias, grad_down, sum_rows(grad_output), None


def _grid(hidden: Tensor) -> tuple[int]:
    rows, columns = hidden.shape
    tile_columns = _TILE_ROW_BYTES // hidden.element_size()
    return (triton.cdiv(rows, _TILE_ROWS) * triton.cdiv(columns, tile_columns),)


def _constants(up: Tensor) -> dict[str, int]:
    hidden, width = up.shape
    return {
        "WIDTH": width,
        "HIDDEN": hidden,
        "STEP": _STEP_BYTES // up.element_size(),
        "ROWS": _TILE_ROWS,
        "COLUMNS": _TILE_ROW_BYTES // up.element_size(),
        "num_warps": 4,
        "num_stages": 2,
    }


@triton.jit
def _tile(HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the program's rows and columns. Neighbours share rows, which so stay in the cache."""
    across = (HIDDEN + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row.to(tl.int64), column


@triton.jit
def _matmul(left, is_row, right, is_column, right_stride, WIDTH: tl.constexpr, STEP: tl.constexpr):
    """Multiply the rows that start at ``left`` by the columns that start at ``right``."""
    total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    for first in range(0, WIDTH, STEP):
        inner = first + tl.arange(0, STEP)
        rows = tl.load(left + inner[None, :], is_row & (inner[None, :] < WIDTH), 0.0)
        columns_at = right + inner[:, None] * right_stride
        total = tl.dot(rows, tl.load(columns_at, is_column & (inner[:, None] < WIDTH), 0.0), total)
    return total


@triton.jit(do_not_specialize=["rows"])
def widen_forward(
    x,
    up,
    bias,
    hidden,
    slopes,
    seed,
    probability,
    rows,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write one tile of ``hidden`` and of its slopes."""
    row, column = _tile(HIDDEN, ROWS, COLUMNS)
    is_row = row < rows
    is_column = column < HIDDEN
    total = _matmul(x + row * WIDTH, is_row, up + column * WIDTH, is_column, 1, WIDTH, STEP)
    total += tl.load(bias + column, is_column, 0.0).to(tl.float32)
    value, slope = activate(total, "silu")
    at = row * HIDDEN + column
    mask = mask_at(at, seed, probability)
    tl.store(hidden + at, value * mask, is_row & is_column)
    tl.store(slopes + at, slope * mask, is_row & is_column)


@triton.jit(do_not_specialize=["rows"])
def widen_backward(
    grad_output,
    down,
    slopes,
    grad,
    sums,
    rows,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write one tile of the gradient before the activation, and its sum over the rows."""
    row, column = _tile(HIDDEN, ROWS, COLUMNS)
    is_row = row < rows
    is_column = column < HIDDEN
    at = row * HIDDEN + column
    slope = tl.load(slopes + at, is_row & is_column, 0.0)
    total = _matmul(
        grad_output + row * WIDTH, is_row, down + column, is_column, HIDDEN, WIDTH, STEP
    )
    total *= slope.to(tl.float32)
    tl.store(grad + at, total, is_row & is_column)
    share = tl.program_id(0) // ((HIDDEN + COLUMNS - 1) // COLUMNS)
    tl.store(sums + share * HIDDEN + column, tl.sum(total, 0)[None, :], is_column)
