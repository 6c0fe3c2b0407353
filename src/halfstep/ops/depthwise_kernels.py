"""The depthwise convolution on packed frames, in Triton. Its equations are in ``depthwise``.

A program has some frames of one utterance and some channels, and reads zeros beyond its ends.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.linear_kernels import sum_rows
from halfstep.ops.packing import Packing
from halfstep.runtime.cuda import kernels

_CONVOLVE = {"FRAMES": 64, "CHANNELS": 64, "num_warps": 4}
_CORRELATE = {"FRAMES": 64, "CHANNELS": 64, "UNROLL": 4, "num_warps": 4}


class PackedDepthwise(torch.autograd.Function):
    """The convolution, which gives zeros for filler frames."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, packing: Packing) -> Tensor:
        """Convolve ``x (frames, channels)`` with ``weight (channels, 1, kernel)``."""
        x = x.contiguous()
        taps = weight[:, 0].T.contiguous()
        ctx.save_for_backward(x, taps)
        ctx.packing = packing
        return _convolve(x, taps, bias, packing, direction=1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """Return the gradients of ``x``, the weight and the bias."""
        x, taps = ctx.saved_tensors
        packing = ctx.packing
        kernel, channels = taps.shape
        grad_output = grad_output.contiguous()
        grad_x = _convolve(grad_output, taps, None, packing, direction=-1)

        grid = _grid(packing, channels, _CORRELATE)
        sums = x.new_empty((grid[0] * grid[1], kernel + 1, channels), dtype=torch.float32)
        arguments = (x, grad_output, sums, packing.starts, packing.lengths)
        sizes = {"WIDTH": channels, "KERNEL": kernel, "TAPS": triton.next_power_of_2(kernel + 1)}
        kernels.launch(depthwise_correlate, grid, *arguments, **sizes, **_CORRELATE)
        gradients = sum_rows(sums)
        return grad_x, gradients[:kernel].T[:, None], gradients[kernel], None


def _convolve(
    x: Tensor, taps: Tensor, bias: Tensor | None, packing: Packing, direction: int
) -> Tensor:
    kernel, channels = taps.shape
    output = torch.zeros_like(x)
    grid = _grid(packing, channels, _CONVOLVE)
    arguments = (x, taps, bias, output, packing.starts, packing.lengths)
    sizes = {"WIDTH": channels, "KERNEL": kernel, "DIRECTION": direction}
    kernels.launch(depthwise_convolve, grid, *arguments, **sizes, **_CONVOLVE)
    return output


def _grid(packing: Packing, channels: int, tile: dict[str, int]) -> tuple[int, int, int]:
    time_tiles = triton.cdiv(packing.time, tile["FRAMES"])
    return packing.batch, time_tiles, triton.cdiv(channels, tile["CHANNELS"])


@triton.jit(do_not_specialize=["starts", "lengths"])
def depthwise_convolve(
    x,
    taps,
    bias,
    output,
    starts,
    lengths,
    WIDTH: tl.constexpr,
    KERNEL: tl.constexpr,
    DIRECTION: tl.constexpr,
    FRAMES: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Apply ``taps (kernel, channels)``. A direction of -1 mirrors them, for the backward pass."""
    start = tl.load(starts + tl.program_id(0)) * WIDTH
    length = tl.load(lengths + tl.program_id(0)).to(tl.int32)
    if tl.program_id(1) * FRAMES >= length:
        return
    time = tl.program_id(1) * FRAMES + tl.arange(0, FRAMES)[:, None]
    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    is_channel = channel < WIDTH
    at = start + time * WIDTH + channel

    total = tl.zeros((FRAMES, CHANNELS), tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, is_channel, 0.0).to(tl.float32)
    for tap in range(KERNEL):
        shift = DIRECTION * (tap - KERNEL // 2)
        is_real = (time + shift >= 0) & (time + shift < length) & is_channel
        values = tl.load(x + at + shift * WIDTH, is_real, 0.0).to(tl.float32)
        total += values * tl.load(taps + tap * WIDTH + channel, is_channel, 0.0).to(tl.float32)
    tl.store(output + at, total, (time < length) & is_channel)


@triton.jit(do_not_specialize=["starts", "lengths"])
def depthwise_correlate(
    x,
    grad_output,
    sums,
    starts,
    lengths,
    WIDTH: tl.constexpr,
    KERNEL: tl.constexpr,
    TAPS: tl.constexpr,
    FRAMES: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Write these frames' share of the gradients of the taps and, as one more tap, the bias."""
    start = tl.load(starts + tl.program_id(0)) * WIDTH
    length = tl.load(lengths + tl.program_id(0)).to(tl.int32)
    first = tl.program_id(1) * FRAMES
    tap = tl.arange(0, TAPS)[:, None]
    channel = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    is_channel = channel < WIDTH

    total = tl.zeros((TAPS, CHANNELS), tl.float32)
    for group in range(first, tl.minimum(first + FRAMES, length), UNROLL):
        for offset in tl.static_range(UNROLL):
            time = group + offset
            grad_at = grad_output + start + time * WIDTH + channel
            grad = tl.load(grad_at, (time < length) & is_channel, 0.0).to(tl.float32)
            source = time + tap - KERNEL // 2
            is_real = (source >= 0) & (source < length) & is_channel
            values = tl.load(x + start + source * WIDTH + channel, is_real, 0.0).to(tl.float32)
            total += grad * tl.where(tap == KERNEL, 1.0, values)
    share = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    at = (share * (KERNEL + 1) + tap) * WIDTH + channel
    tl.store(sums + at, total, (tap <= KERNEL) & is_channel)
