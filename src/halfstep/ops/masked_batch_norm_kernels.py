"""``masked_batch_norm`` as two Triton kernels in either direction.

A program has a chunk of the frames and a block of the channels. The first kernel sums each chunk.
In the second, every program combines all chunks' sums, and then maps its own chunk.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.runtime.cuda import kernels

_CHUNKS = 64
_CHANNEL_BLOCK = 64
_FRAME_BLOCK = 64


def normalise(
    x: Tensor, is_real: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise ``x (frames, channels)``. Also give the mean and the unbiased variance."""
    results: tuple[Tensor, Tensor, Tensor] = _MaskedBatchNorm.apply(
        x.contiguous(), is_real.contiguous(), weight, bias, eps
    )
    return results


class _MaskedBatchNorm(torch.autograd.Function):
    """Connects the kernels to autograd."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, is_real: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Do what ``normalise`` does."""
        channels = x.shape[1]
        moments = weight.new_empty(3, _chunks(x), channels)
        statistics = weight.new_empty(4, channels)
        output = torch.empty_like(x)
        _launch(batch_norm_moments, x, is_real, moments)
        _launch(batch_norm_forward, x, is_real, moments, weight, bias, statistics, output, eps)
        ctx.save_for_backward(x, is_real, weight, statistics)
        mean, _, _, unbiased_variance = statistics.unbind()
        ctx.mark_non_differentiable(mean, unbiased_variance)
        ctx.set_materialize_grads(False)
        return output, mean, unbiased_variance

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        """Return the gradients of ``x``, the weight and the bias."""
        x, is_real, weight, statistics = ctx.saved_tensors
        sums = weight.new_empty(2, _chunks(x), len(weight))
        gradients = (torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight))
        operands = (x, is_real, grad_output.contiguous(), statistics, sums)
        _launch(batch_norm_gradient_sums, *operands)
        _launch(batch_norm_backward, *operands, weight, *gradients)
        grad_x, grad_weight, grad_bias = gradients
        return grad_x, None, grad_weight, grad_bias, None


def _chunks(x: Tensor) -> int:
    chunks: int = min(triton.cdiv(len(x), _FRAME_BLOCK), _CHUNKS)
    return chunks


def _launch(kernel: Any, x: Tensor, *arguments: Tensor | float) -> None:
    frames, channels = x.shape
    grid = (triton.cdiv(channels, _CHANNEL_BLOCK), _chunks(x))
    blocks = {"CHUNKS": _CHUNKS, "CHANNELS": _CHANNEL_BLOCK, "FRAMES": _FRAME_BLOCK}
    kernels.launch(kernel, grid, x, *arguments, frames, channels, **blocks, num_warps=8)


@triton.jit
def _own_channels(channels, CHANNELS: tl.constexpr):
    """Give the program's channels, and which of them exist."""
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    return channel, channel < channels


@triton.jit
def _tile(is_real, start, frames, channels, CHANNELS: tl.constexpr, FRAMES: tl.constexpr):
    """Give the offsets of the frames from ``start`` on, which exist, and which are real."""
    channel, is_channel = _own_channels(channels, CHANNELS)
    frame = start + tl.arange(0, FRAMES)
    offsets = frame.to(tl.int64)[:, None] * channels + channel[None, :]
    exists = (frame < frames)[:, None] & is_channel[None, :]
    counts = tl.load(is_real + frame, mask=frame < frames, other=0) != 0
    return offsets, exists, exists & counts[:, None]


@triton.jit
def _store_own_sum(sums, index, values, channels, CHANNELS: tl.constexpr):
    """Store the chunk's entry of ``sums[index]``, which is ``(chunks, channels)``."""
    channel, is_channel = _own_channels(channels, CHANNELS)
    row = index * tl.num_programs(1) + tl.program_id(1)
    tl.store(sums + row * channels + channel, values, mask=is_channel)


@triton.jit
def _load_all_sums(sums, index, channels, CHUNKS: tl.constexpr, CHANNELS: tl.constexpr):
    """Load what ``_store_own_sum`` stored for all chunks."""
    channel, is_channel = _own_channels(channels, CHANNELS)
    chunk = tl.arange(0, CHUNKS)[:, None]
    row = index * tl.num_programs(1) + chunk
    mask = (chunk < tl.num_programs(1)) & is_channel[None, :]
    return tl.load(sums + row * channels + channel[None, :], mask=mask, other=0.0)


@triton.jit(do_not_specialize=["frames"])
def batch_norm_moments(
    x,
    is_real,
    moments,
    frames,
    channels,
    CHUNKS: tl.constexpr,
    CHANNELS: tl.constexpr,
    FRAMES: tl.constexpr,
):
    """Store a chunk's count, mean and squared deviations, by Welford's method."""
    count = tl.zeros((FRAMES, CHANNELS), tl.float32)
    mean = tl.zeros((FRAMES, CHANNELS), tl.float32)
    squares = tl.zeros((FRAMES, CHANNELS), tl.float32)
    start = tl.program_id(1) * FRAMES
    while start < frames:
        offsets, exists, counts = _tile(is_real, start, frames, channels, CHANNELS, FRAMES)
        value = tl.load(x + offsets, mask=exists, other=0.0).to(tl.float32)
        count += counts.to(tl.float32)
        deviation = tl.where(counts, value - mean, 0.0)
        step = deviation / tl.maximum(count, 1.0)
        mean += step
        squares += deviation * (deviation - step)
        start += tl.num_programs(1) * FRAMES
    chunk_count, chunk_mean, chunk_squares = _combine(count, mean, squares)
    _store_own_sum(moments, 0, chunk_count, channels, CHANNELS)
    _store_own_sum(moments, 1, chunk_mean, channels, CHANNELS)
    _store_own_sum(moments, 2, chunk_squares, channels, CHANNELS)


@triton.jit
def _combine(counts, means, squares):
    """Combine the moments of groups of frames, which lie along the first dimension."""
    count = tl.sum(counts, 0)
    mean = tl.sum(counts * means, 0) / tl.maximum(count, 1.0)
    offsets = means - mean[None, :]
    return count, mean, tl.sum(squares + counts * offsets * offsets, 0)


@triton.jit(do_not_specialize=["frames"])
def batch_norm_forward(
    x,
    is_real,
    moments,
    weight,
    bias,
    statistics,
    output,
    eps,
    frames,
    channels,
    CHUNKS: tl.constexpr,
    CHANNELS: tl.constexpr,
    FRAMES: tl.constexpr,
):
    """Normalise a chunk. The first saves the mean, 1 / deviation, the count and the variance."""
    channel, is_channel = _own_channels(channels, CHANNELS)
    count, mean, squares = _combine(
        _load_all_sums(moments, 0, channels, CHUNKS, CHANNELS),
        _load_all_sums(moments, 1, channels, CHUNKS, CHANNELS),
        _load_all_sums(moments, 2, channels, CHUNKS, CHANNELS),
    )
    inverse_deviation = 1.0 / tl.sqrt(squares / tl.maximum(count, 1.0) + eps)
    saves = is_channel & (tl.program_id(1) == 0)
    tl.store(statistics + channel, mean, mask=saves)
    tl.store(statistics + channels + channel, inverse_deviation, mask=saves)
    tl.store(statistics + 2 * channels + channel, count, mask=saves)
    tl.store(statistics + 3 * channels + channel, squares / tl.maximum(count - 1, 1.0), mask=saves)

    scale = tl.load(weight + channel, mask=is_channel, other=0.0) * inverse_deviation
    shift = tl.load(bias + channel, mask=is_channel, other=0.0)
    start = tl.program_id(1) * FRAMES
    while start < frames:
        offsets, exists, counts = _tile(is_real, start, frames, channels, CHANNELS, FRAMES)
        value = tl.load(x + offsets, mask=exists, other=0.0).to(tl.float32)
        result = (value - mean[None, :]) * scale[None, :] + shift[None, :]
        tl.store(output + offsets, tl.where(counts, result, 0.0), mask=exists)
        start += tl.num_programs(1) * FRAMES


@triton.jit
def _load_standardised(x, offsets, counts, mean, inverse_deviation):
    """Load a tile of the input, as it was before the weight and the bias."""
    value = tl.load(x + offsets, mask=counts, other=0.0).to(tl.float32)
    return (value - mean[None, :]) * inverse_deviation[None, :]


@triton.jit(do_not_specialize=["frames"])
def batch_norm_gradient_sums(
    x,
    is_real,
    grad_output,
    statistics,
    sums,
    frames,
    channels,
    CHUNKS: tl.constexpr,
    CHANNELS: tl.constexpr,
    FRAMES: tl.constexpr,
):
    """Store a chunk's part of the gradients of the weight and the bias."""
    channel, is_channel = _own_channels(channels, CHANNELS)
    mean = tl.load(statistics + channel, mask=is_channel, other=0.0)
    inverse_deviation = tl.load(statistics + channels + channel, mask=is_channel, other=0.0)
    to_weight = tl.zeros((FRAMES, CHANNELS), tl.float32)
    to_bias = tl.zeros((FRAMES, CHANNELS), tl.float32)
    start = tl.program_id(1) * FRAMES
    while start < frames:
        offsets, _, counts = _tile(is_real, start, frames, channels, CHANNELS, FRAMES)
        gradient = tl.load(grad_output + offsets, mask=counts, other=0.0).to(tl.float32)
        to_weight += gradient * _load_standardised(x, offsets, counts, mean, inverse_deviation)
        to_bias += gradient
        start += tl.num_programs(1) * FRAMES
    _store_own_sum(sums, 0, tl.sum(to_weight, 0), channels, CHANNELS)
    _store_own_sum(sums, 1, tl.sum(to_bias, 0), channels, CHANNELS)


@triton.jit(do_not_specialize=["frames"])
def batch_norm_backward(
    x,
    is_real,
    grad_output,
    statistics,
    sums,
    weight,
    grad_x,
    grad_weight,
    grad_bias,
    frames,
    channels,
    CHUNKS: tl.constexpr,
    CHANNELS: tl.constexpr,
    FRAMES: tl.constexpr,
):
    """Store the gradient of a chunk of the input. The first also stores the parameters'."""
    channel, is_channel = _own_channels(channels, CHANNELS)
    to_weight = tl.sum(_load_all_sums(sums, 0, channels, CHUNKS, CHANNELS), 0)
    to_bias = tl.sum(_load_all_sums(sums, 1, channels, CHUNKS, CHANNELS), 0)
    saves = is_channel & (tl.program_id(1) == 0)
    tl.store(grad_weight + channel, to_weight, mask=saves)
    tl.store(grad_bias + channel, to_bias, mask=saves)

    mean = tl.load(statistics + channel, mask=is_channel, other=0.0)
    inverse_deviation = tl.load(statistics + channels + channel, mask=is_channel, other=0.0)
    count = tl.load(statistics + 2 * channels + channel, mask=is_channel, other=1.0)
    scale = tl.load(weight + channel, mask=is_channel, other=0.0) * inverse_deviation
    through_mean = (to_bias / count)[None, :]
    through_variance = (to_weight / count)[None, :]
    start = tl.program_id(1) * FRAMES
    while start < frames:
        offsets, exists, counts = _tile(is_real, start, frames, channels, CHANNELS, FRAMES)
        gradient = tl.load(grad_output + offsets, mask=counts, other=0.0).to(tl.float32)
        standardised = _load_standardised(x, offsets, counts, mean, inverse_deviation)
        result = (gradient - through_mean - standardised * through_variance) * scale[None, :]
        tl.store(grad_x + offsets, tl.where(counts, result, 0.0), mask=exists)
        start += tl.num_programs(1) * FRAMES
