"""A residual connection with dropout, a layer norm and an activation, in one Triton kernel.

    total = x + scale * dropout(branch)
    output = activation(weight * standardise(total) + bias)

The reference implementation is in ``norm``.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.dropout_kernels import Mask, activate, mask_at
from halfstep.ops.linear_kernels import sum_rows
from halfstep.runtime.cuda import kernels

_TILE_ELEMENTS = 1024
_THREAD_ELEMENTS = 8
_BACKWARD_WARPS = 4096
"""About as many as a large GPU runs at once. More would only leave more partial sums to add."""


class Settings(NamedTuple):
    """All that a fused norm takes but the tensors that get gradients."""

    mask: Mask
    scale: float
    eps: float
    activation: str | None
    output_dtype: torch.dtype
    wide_dtype: torch.dtype | None
    """The dtype of a second copy of the output, which then is the residual in the total's place."""


class AddNorm(torch.autograd.Function):
    """The fused norm. Only the total is saved: its statistics cost less to compute than to read."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor, settings: Settings
    ) -> tuple[Tensor, Tensor]:
        """Return the residual and the output, both ``(..., width)``."""
        x = x.contiguous()
        total = x
        if branch is not None:
            branch = branch.contiguous()
            total = torch.empty_like(x, dtype=torch.promote_types(x.dtype, branch.dtype))
        output = torch.empty_like(x, dtype=settings.output_dtype)
        wide = torch.empty_like(x, dtype=settings.wide_dtype) if settings.wide_dtype else None

        rows = x.numel() // len(weight)
        constants = _constants(len(weight), settings.activation)
        grid = (triton.cdiv(rows, constants["ROWS"]),)
        tensors = (x, branch, weight, bias, total, output, wide)
        scalars = (settings.scale, settings.eps, rows)
        kernels.launch(norm_forward, grid, *tensors, *settings.mask, *scalars, **constants)

        ctx.set_materialize_grads(False)
        ctx.save_for_backward(total, weight, bias)
        ctx.settings = settings
        ctx.x_dtype = x.dtype
        ctx.branch_dtype = None if branch is None else branch.dtype
        return total if wide is None else wide, output

    @staticmethod
    def backward(
        ctx: Any, grad_residual: Tensor | None, grad_output: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients of ``x``, the branch, the weight and the bias."""
        total, weight, bias = ctx.saved_tensors
        settings = ctx.settings
        grad_residual = None if grad_residual is None else grad_residual.contiguous()
        grad_output = None if grad_output is None else grad_output.contiguous()
        grad_total = None if settings.wide_dtype else grad_residual
        grad_wide = grad_residual if settings.wide_dtype else None
        grad_x = torch.empty_like(total, dtype=ctx.x_dtype)
        grad_branch = torch.empty_like(total, dtype=ctx.branch_dtype) if ctx.branch_dtype else None

        rows = total.numel() // len(weight)
        constants = _constants(len(weight), settings.activation)
        tiles = triton.cdiv(rows, constants["ROWS"])
        programs = min(tiles, _BACKWARD_WARPS // constants["num_warps"])
        sums = total.new_empty((programs, 2, len(weight)), dtype=torch.float32)
        inputs = (total, weight, bias, grad_total, grad_output, grad_wide)
        outputs = (grad_x, grad_branch, sums)
        scalars = (*settings.mask, settings.scale, settings.eps, rows)
        kernels.launch(norm_backward, (programs,), *inputs, *outputs, *scalars, **constants)

        is_trained = any(ctx.needs_input_grad[2:4])
        grad_weight, grad_bias = sum_rows(sums) if is_trained else (None, None)
        return grad_x, grad_branch, grad_weight, grad_bias, None


def _constants(width: int, activation: str | None) -> dict[str, Any]:
    """Choose a tile of whole rows."""
    columns = triton.next_power_of_2(width)
    elements = max(_TILE_ELEMENTS, columns)
    return {
        "WIDTH": width,
        "ROWS": elements // columns,
        "COLUMNS": columns,
        "ACTIVATION": activation,
        "num_warps": elements // (32 * _THREAD_ELEMENTS),
    }


@triton.jit
def _standardise(total, is_column, eps, WIDTH: tl.constexpr):
    """Return rows of mean 0 and variance 1, and what each was multiplied by."""
    centred = tl.where(is_column, total - tl.sum(total, 1)[:, None] * (1.0 / WIDTH), 0.0)
    gain = tl.rsqrt(tl.sum(centred * centred, 1) * (1.0 / WIDTH) + eps)[:, None]
    return centred * gain, gain


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    x,
    branch,
    weight,
    bias,
    total,
    output,
    wide,
    seed,
    probability,
    scale,
    eps,
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """Normalise one tile of rows."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    is_column = column < WIDTH
    is_inside = (row < rows) & is_column
    at = row.to(tl.int64) * WIDTH + column

    values = tl.load(x + at, is_inside, 0.0).to(tl.float32)
    if branch is not None:
        added = tl.load(branch + at, is_inside, 0.0).to(tl.float32)
        values += scale * added * mask_at(at, seed, probability)
        tl.store(total + at, values, is_inside)
    values, _ = _standardise(values, is_column, eps, WIDTH)
    values *= tl.load(weight + column, is_column, 0.0).to(tl.float32)
    values += tl.load(bias + column, is_column, 0.0).to(tl.float32)
    if ACTIVATION is not None:
        values, _ = activate(values, ACTIVATION)
    tl.store(output + at, values, is_inside)
    if wide is not None:
        tl.store(wide + at, values, is_inside)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    total,
    weight,
    bias,
    grad_total,
    grad_output,
    grad_wide,
    grad_x,
    grad_branch,
    sums,
    seed,
    probability,
    scale,
    eps,
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """Go through every n-th tile, and write its share of the parameters' gradients to ``sums``."""
    program = tl.program_id(0)
    column = tl.arange(0, COLUMNS)[None, :]
    is_column = column < WIDTH
    weights = tl.load(weight + column, is_column, 0.0).to(tl.float32)
    biases = tl.load(bias + column, is_column, 0.0).to(tl.float32)
    grad_weights = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_biases = tl.zeros((ROWS, COLUMNS), tl.float32)

    for first_row in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first_row + tl.arange(0, ROWS)[:, None]
        is_inside = (row < rows) & is_column
        at = row.to(tl.int64) * WIDTH + column
        # All loads come first, so that they are in flight together.
        values = tl.load(total + at, is_inside, 0.0).to(tl.float32)
        grad = tl.zeros((ROWS, COLUMNS), tl.float32)
        grad_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
        if grad_output is not None:
            grad += tl.load(grad_output + at, is_inside, 0.0).to(tl.float32)
        if grad_wide is not None:
            grad += tl.load(grad_wide + at, is_inside, 0.0).to(tl.float32)
        if grad_total is not None:
            grad_sum += tl.load(grad_total + at, is_inside, 0.0).to(tl.float32)

        standard, gain = _standardise(values, is_column, eps, WIDTH)
        if ACTIVATION is not None:
            _, slope = activate(standard * weights + biases, ACTIVATION)
            grad *= slope
        grad_weights += grad * standard
        grad_biases += grad
        grad *= weights
        along_mean = tl.sum(grad, 1)[:, None]
        along_variance = tl.sum(grad * standard, 1)[:, None] * standard
        grad_sum += gain * (grad - (along_mean + along_variance) * (1.0 / WIDTH))
        tl.store(grad_x + at, grad_sum, is_inside)
        if grad_branch is not None:
            tl.store(grad_branch + at, scale * grad_sum * mask_at(at, seed, probability), is_inside)

    own_sums = sums + program * 2 * WIDTH + column
    tl.store(own_sums, tl.sum(grad_weights, 0)[None, :], is_column)
    tl.store(own_sums + WIDTH, tl.sum(grad_biases, 0)[None, :], is_column)
