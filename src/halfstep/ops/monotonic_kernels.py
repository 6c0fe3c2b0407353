"""Monotonic alignment search in Triton: one program for each row, with lengths on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.occupancy_kernels import INFINITY
from halfstep.runtime.cuda import kernels

_SYMBOLS = 512
_WARPS = 8


def best_durations(scores: Tensor, frames: Tensor, symbols: Tensor) -> Tensor:
    """Do as ``monotonic.best_durations``, for contiguous tensors on one device, in fp32."""
    batch, time, width = scores.shape
    best = torch.empty_like(scores)
    durations = scores.new_zeros(batch, width, dtype=torch.long)
    kernels.launch(
        _search,
        (batch,),
        scores,
        frames,
        symbols,
        best,
        durations,
        time,
        width,
        SYMBOLS=_SYMBOLS,
        num_warps=_WARPS,
    )
    return durations


@triton.jit(do_not_specialize=["frames", "symbols", "time", "width"])
def _search(scores, frames, symbols, best, durations, time, width, SYMBOLS: tl.constexpr):
    """Fill one row's table of best sums, and trace its best path back.

    A symbol's sum depends only on its own and on that of the symbol before. So a block of symbols
    runs through all frames in registers, and the next block finds its neighbour in the table.
    """
    row = tl.program_id(0).to(tl.int64)
    frame_count = tl.minimum(tl.load(frames + row).to(tl.int32), time)
    count = tl.minimum(tl.load(symbols + row).to(tl.int32), width)
    if (frame_count <= 0) | (count <= 0):
        return
    scores += row * time * width
    best += row * time * width
    durations += row * width

    for start in range(0, count, SYMBOLS):
        places = start + tl.arange(0, SYMBOLS)
        is_real = places < count
        has_neighbour = is_real & (places > 0)
        own = tl.full([SYMBOLS], -INFINITY, tl.float32)
        neighbour = tl.where(places == 0, 0.0, -INFINITY)
        next_score = tl.load(scores + places, mask=is_real, other=0.0)
        for frame in range(frame_count):
            own = tl.maximum(own, neighbour) + next_score
            cells = frame * width + places
            # Loading a frame ahead takes the wait for memory out of the chain between frames.
            has_next = is_real & (frame + 1 < frame_count)
            next_score = tl.load(scores + cells + width, mask=has_next, other=0.0)
            tl.store(best + cells, own, mask=is_real)
            tl.debug_barrier()  # other threads stored what comes next
            neighbour = tl.load(best + cells - 1, mask=has_neighbour, other=-INFINITY)

    symbol = count - 1
    end = frame_count
    for step in range(1, frame_count):
        later = frame_count - step
        before = best + (later - 1) * width + symbol
        is_better = tl.load(before - 1, mask=symbol > 0, other=-INFINITY) > tl.load(before)
        begins_here = (symbol > 0) & ((symbol >= later) | is_better)
        tl.store(durations + symbol, end - later, mask=begins_here)
        end = tl.where(begins_here, later, end)
        symbol = tl.where(begins_here, symbol - 1, symbol)
    tl.store(durations + symbol, end)
