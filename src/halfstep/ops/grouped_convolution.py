"""A long grouped convolution over time, such as wav2vec2's positional one.

The reference implementation is ``F.conv1d``. Here the convolution is one batched matmul, since
oneDNN's and cuDNN's backward passes for it are slow.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.dtypes import at_least_fp32

_BLOCK_TAPS = 8


def grouped_convolution(x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    """Convolve ``x (batch, time, width)`` with ``weight (width, width / groups, kernel)``.

    The result has the shape of ``x``: the frame that an even kernel adds at the end is dropped.
    """
    kernel = weight.shape[2]
    if kernel % _BLOCK_TAPS == 0:
        return _by_matmul(x, weight, groups) + bias.to(x.dtype)
    output = F.conv1d(x.mT, weight, bias, padding=kernel // 2, groups=groups)
    return output.mT[:, : x.shape[1]]


def _by_matmul(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    """Convolve without a bias, by one batched matmul.

    Unfolding all of wav2vec2's taps would copy the input 128 times. So the taps are divided into
    blocks: the input is unfolded within a block, and the blocks' outputs are shifted and added.
    """
    batch, time, _ = x.shape
    _, group_width, kernel = weight.shape
    blocks = kernel // _BLOCK_TAPS
    margin = _BLOCK_TAPS - 1
    rows = time + margin

    x = x.view(batch, time, groups, group_width).permute(2, 0, 1, 3)
    x = F.pad(x, (0, 0, margin, margin))
    # (groups, batch, rows, taps of a block * inputs)
    patches = torch.cat([x[:, :, tap : tap + rows] for tap in range(_BLOCK_TAPS)], dim=3)
    matrices = weight.view(groups, group_width, group_width, blocks, _BLOCK_TAPS)
    matrices = matrices.permute(0, 3, 1, 4, 2)  # (groups, blocks, outputs, taps of a block, inputs)
    by_block = patches.flatten(1, 2) @ matrices.reshape(groups, blocks * group_width, -1).mT
    by_block = by_block.view(groups, batch, rows, blocks, group_width)
    summed: Tensor = _ShiftedSum.apply(by_block, time)  # type: ignore[no-untyped-call]
    return summed.permute(1, 2, 0, 3).flatten(2)


class _Overlap(NamedTuple):
    """The output frames that a block of taps reaches, and the rows of that block that do."""

    block: int
    frames: slice
    rows: slice


def _overlaps(blocks: int, rows: int, time: int) -> list[_Overlap]:
    half_kernel = blocks * _BLOCK_TAPS // 2
    overlaps = []
    for block in range(blocks):
        last_tap = (block + 1) * _BLOCK_TAPS - 1
        shift = last_tap - half_kernel
        start = max(-shift, 0)
        stop = min(time, rows - shift)
        if start < stop:
            overlaps.append(
                _Overlap(block, frames=slice(start, stop), rows=slice(start + shift, stop + shift))
            )
    return overlaps


class _ShiftedSum(torch.autograd.Function):
    """Computes ``output[t] = sum over blocks of by_block[t + shift(block), block]``."""

    @staticmethod
    def forward(ctx: Any, by_block: Tensor, time: int) -> Tensor:
        """Sum ``(groups, batch, rows, blocks, width)`` to ``(groups, batch, time, width)``."""
        groups, batch, rows, blocks, width = by_block.shape
        ctx.input_shape = by_block.shape
        ctx.overlaps = _overlaps(blocks, rows, time)
        output = by_block.new_zeros(groups, batch, time, width, dtype=at_least_fp32(by_block.dtype))
        for overlap in ctx.overlaps:
            output[:, :, overlap.frames] += by_block[:, :, overlap.rows, overlap.block]
        return output.to(by_block.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        """Copy each frame's gradient to the rows that were added into it."""
        grad_by_block = grad_output.new_zeros(ctx.input_shape)
        grad_output = grad_output.contiguous()
        for overlap in ctx.overlaps:
            grad_by_block[:, :, overlap.rows, overlap.block] = grad_output[:, :, overlap.frames]
        return grad_by_block, None
