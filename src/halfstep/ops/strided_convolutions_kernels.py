"""The first of two strided convolutions in Triton, laid out so that the second is one matmul.

Its output is the largest tensor of a Conformer, and cuDNN would pass over it again for the bias,
the ReLU and each change of layout. Here it is written once, and its gradient is read once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.linear_kernels import sum_rows
from halfstep.runtime.cuda import kernels

_TAPS = 9
_FORWARD = {"ROWS": 64, "CHANNELS": 256, "num_warps": 8}
_BACKWARD = {"ROWS": 64, "CHANNELS": 128, "num_warps": 4, "num_stages": 3}
_BACKWARD_IN_FP32 = _BACKWARD | {"ROWS": 32}
"""Tiles of as many bytes. Larger ones may not fit in a consumer GPU's shared memory."""
_BACKWARD_PROGRAMS = 1024


class FirstConvolution(torch.autograd.Function):
    """``relu(first(features))`` at the 3 x 3 places that each output of the second layer reads."""

    @staticmethod
    def forward(ctx: Any, by_frame: Tensor, weight: Tensor, places: int) -> Tensor:
        """Map ``(frames, 7, bands)`` to ``(frames * places, 9 * channels)``.

        ``weight`` is ``(10, channels)``, and its last row is the bias. ``places`` is the number of
        bands that the second layer leaves.
        """
        frames, _, bands = by_frame.shape
        channels = weight.shape[1]
        rows = frames * places * _TAPS
        hidden = by_frame.new_empty(frames * places, _TAPS * channels)
        ctx.save_for_backward(by_frame, weight)
        ctx.sizes = {"BANDS": bands, "PLACES": places, "WIDTH": channels}
        grid = (triton.cdiv(rows, _FORWARD["ROWS"]), triton.cdiv(channels, _FORWARD["CHANNELS"]))
        arguments = (by_frame, weight, hidden, rows)
        kernels.launch(first_convolution_forward, grid, *arguments, **ctx.sizes, **_FORWARD)
        return hidden

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor) -> tuple[None, Tensor, None]:
        """Return the weight's gradient."""
        by_frame, weight = ctx.saved_tensors
        rows = len(grad_hidden) * _TAPS
        tile = _BACKWARD_IN_FP32 if grad_hidden.dtype == torch.float32 else _BACKWARD
        programs = min(triton.cdiv(rows, tile["ROWS"]), _BACKWARD_PROGRAMS)
        sums = weight.new_empty((programs, *weight.shape), dtype=torch.float32)
        grid = (programs, triton.cdiv(weight.shape[1], tile["CHANNELS"]))
        arguments = (by_frame, weight, grad_hidden.contiguous(), sums, rows)
        kernels.launch(first_convolution_backward, grid, *arguments, **ctx.sizes, **tile)
        return None, sum_rows(sums, weight.dtype), None


@triton.jit
def _patches(by_frame, row, tap, rows, BANDS: tl.constexpr, PLACES: tl.constexpr):
    """Load what each row's first 9 taps read, and ones for the other taps."""
    frame = row // (9 * PLACES)
    time = 2 * (row % 9 // 3)
    band = 4 * (row // 9 % PLACES) + 2 * (row % 3)
    at = (frame * 7 + time) * BANDS + band + (tap // 3 * BANDS + tap % 3)
    return tl.load(by_frame + at, (row < rows) & (tap < 9), 1.0)


@triton.jit(do_not_specialize=["rows"])
def first_convolution_forward(
    by_frame,
    weight,
    hidden,
    rows,
    BANDS: tl.constexpr,
    PLACES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Write one tile of ``hidden``, seen as ``(rows, channels)``."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    tap = tl.arange(0, 16)
    patches = _patches(by_frame, row, tap[None, :], rows, BANDS, PLACES)
    is_weight = (tap[:, None] < 10) & (channel < WIDTH)
    weights = tl.load(weight + tap[:, None] * WIDTH + channel, is_weight, 0.0)
    values = tl.dot(patches, weights)
    values = tl.where(values < 0, 0.0, values)  # a maximum would turn NaN into 0
    tl.store(hidden + row.to(tl.int64) * WIDTH + channel, values, (row < rows) & (channel < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def first_convolution_backward(
    by_frame,
    weight,
    grad_hidden,
    sums,
    rows,
    BANDS: tl.constexpr,
    PLACES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Go through every n-th tile, and write its share of the weight's gradient to ``sums``."""
    program = tl.program_id(0)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    tap = tl.arange(0, 16)
    weight_at = tap[:, None] * WIDTH + channel
    is_weight = (tap[:, None] < 10) & (channel < WIDTH)
    weights = tl.load(weight + weight_at, is_weight, 0.0)

    total = tl.zeros((16, CHANNELS), tl.float32)
    for first_row in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first_row + tl.arange(0, ROWS)[:, None]
        at = row.to(tl.int64) * WIDTH + channel
        grad = tl.load(grad_hidden + at, (row < rows) & (channel < WIDTH), 0.0)
        patches = _patches(by_frame, row, tap[None, :], rows, BANDS, PLACES)
        grad = tl.where(tl.dot(patches, weights) > 0, grad, tl.zeros_like(grad))
        total = tl.dot(tl.trans(patches), grad, total)
    tl.store(sums + program * 10 * WIDTH + weight_at, total, is_weight)
