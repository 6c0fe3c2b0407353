"""The forward-backward algorithm of ``lattice`` in Triton: one kernel for each pass.

The sums are ``(batch, 2 directions, time + 1, positions)``, and their padding is never touched.
They grow to thousands, so they are added in fp64. Only their differences go through ``exp`` and
``log``, in fp32, which every GPU does quickly.

The kernels work on tiles of ``(cells, arcs)``, once for the blank's arcs and once for the label's.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.occupancy_kernels import INFINITY, LOWEST_PEAK
from halfstep.ops.transducer import topology as columns
from halfstep.ops.transducer.lattice import has_fault
from halfstep.ops.transducer.topology import Topology
from halfstep.runtime.cuda import kernels

BLANK = tl.constexpr(columns.BLANK)
LABEL = tl.constexpr(columns.LABEL)
FIRST_DURATION = tl.constexpr(columns.FIRST_DURATION)

_TILE_CELLS = 128
_UNSPECIALISED = ["frames", "counts", "time", "positions"]


def lattice_losses(scores: Tensor, frames: Tensor, counts: Tensor, topology: Topology) -> Tensor:
    """Do as ``lattice.lattice_losses`` does, with contiguous tensors on one device.

    A kernel cannot raise, so a length that is out of range gives a loss of NaN.
    """
    losses: Tensor = _Lattice.apply(scores, frames, counts, topology)
    return losses


class _Lattice(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, frames: Tensor, counts: Tensor, topology: Topology
    ) -> Tensor:
        """Run both recursions at once, in a program for each utterance and direction."""
        batch, time, positions, _ = scores.shape
        # Filled on the device, since a CUDA graph cannot copy from the host.
        jumps = torch.stack([frames.new_full((), jump) for jump in _label_jumps(topology)])
        sums = scores.new_empty(batch, 2, time + 1, positions, dtype=torch.float64)
        losses = scores.new_empty(batch)
        kernels.launch(
            _lattice_recursion,
            (batch, 2 if ctx.needs_input_grad[0] else 1),
            scores,
            frames,
            counts,
            jumps,
            sums,
            losses,
            time,
            positions,
            **_constants(topology),
        )
        losses.masked_fill_(has_fault(scores), math.nan)
        ctx.save_for_backward(scores, frames, counts, jumps, sums, losses)
        ctx.topology = topology
        return losses.clone()  # which the caller may change in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        """Find the share of all paths that takes each arc."""
        saved = ctx.saved_tensors
        scores = saved[0]
        batch, time, positions, _ = scores.shape
        grad_scores = torch.empty_like(scores)
        kernels.launch(
            _score_gradients,
            (triton.cdiv(time * positions, _TILE_CELLS), batch),
            grad_scores,
            grad_losses.contiguous(),
            *saved,
            time,
            positions,
            **_constants(ctx.topology),
        )
        return grad_scores, None, None, None


def _label_jumps(topology: Topology) -> list[int]:
    return [arc.frames for arc in topology.arcs if arc.labels]


def _constants(topology: Topology) -> dict[str, Any]:
    return {
        "SIGMA": float(topology.sigma),
        "DURATIONS": len(topology.durations),
        "ARCS": triton.next_power_of_2(len(_label_jumps(topology))),
        "CELLS": _TILE_CELLS,
    }


@triton.jit
def _jumps(jumps, DURATIONS: tl.constexpr, ARCS: tl.constexpr):
    """Give the frames that the blank's arcs and the label's move on, ``(1, arcs)``; or -1."""
    arcs = tl.arange(0, ARCS)[None, :]
    if DURATIONS > 0:
        label_jumps = tl.load(jumps + arcs, mask=arcs < DURATIONS, other=-1).to(tl.int32)
        blank_jumps = tl.where(label_jumps > 0, label_jumps, -1)
    else:
        label_jumps = tl.load(jumps + arcs).to(tl.int32)
        blank_jumps = 1 + arcs
    return blank_jumps, label_jumps


@triton.jit
def _paths_by_arcs(
    scores,
    sums,
    t,
    u,
    is_real,
    jump,
    is_forward,
    frame_count,
    count,
    positions,
    COLUMN: tl.constexpr,
    SIGMA: tl.constexpr,
    DURATIONS: tl.constexpr,
    ARCS: tl.constexpr,
):
    """Add each arc's score to the sum at its far end, giving ``(cells, arcs)`` in fp64.

    The arcs are one token's: those that reach the cells if ``is_forward``, and else that leave.
    """
    emitted = 1 if COLUMN == LABEL else 0
    source_t = tl.where(is_forward, t - jump, t)
    source_u = tl.where(is_forward, u - emitted, u)
    exists = is_real & (jump >= 0) & (source_t >= 0) & (source_u >= 0)
    exists &= (source_t < frame_count) & (source_t + jump <= frame_count)
    exists &= source_u + emitted <= count
    if DURATIONS > 0 and COLUMN == LABEL:
        exists &= source_t + jump < frame_count  # only a blank ends a path

    source = source_t * positions + source_u
    far_end = tl.where(is_forward, source, source + jump * positions + emitted)
    source_scores = scores + source * (FIRST_DURATION + DURATIONS)
    paths = tl.load(sums + far_end, mask=exists, other=-INFINITY)
    paths += tl.load(source_scores + COLUMN, mask=exists, other=0.0).to(tl.float64)
    if DURATIONS > 0:
        durations = source_scores + FIRST_DURATION + tl.arange(0, ARCS)[None, :]
        paths += tl.load(durations, mask=exists, other=0.0).to(tl.float64) - SIGMA
    return paths


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _lattice_recursion(
    scores,
    frames,
    counts,
    jumps,
    sums,
    losses,
    time,
    positions,
    SIGMA: tl.constexpr,
    DURATIONS: tl.constexpr,
    ARCS: tl.constexpr,
    CELLS: tl.constexpr,
):
    """Fill one utterance's sums in one direction, diagonal by diagonal, and store its loss."""
    row = tl.program_id(0).to(tl.int64)
    is_forward = tl.program_id(1) == 0
    frame_count = tl.load(frames + row).to(tl.int32)
    count = tl.load(counts + row).to(tl.int32)
    if (frame_count < 0) | (frame_count > time) | (count < 0) | (count >= positions):
        tl.store(losses + row, float("nan"))
        return

    scores += row * time * positions * (FIRST_DURATION + DURATIONS)
    sums += (row * 2 + tl.program_id(1)) * (time + 1) * positions
    blank_jumps, label_jumps = _jumps(jumps, DURATIONS, ARCS)
    tl.store(sums + tl.where(is_forward, 0, frame_count * positions + count), 0.0)
    for step in range(1, frame_count + count + 1):
        tl.debug_barrier()  # other threads stored what comes next
        diagonal = tl.where(is_forward, step, frame_count + count - step)
        last = tl.minimum(diagonal, count)
        for first in range(tl.maximum(diagonal - frame_count, 0), last + 1, CELLS):
            u = first + tl.arange(0, CELLS)[:, None]
            t = diagonal - u
            is_real = u <= last
            # fmt: off
            by_blank = _paths_by_arcs(
                scores, sums, t, u, is_real, blank_jumps, is_forward, frame_count, count,
                positions, BLANK, SIGMA, DURATIONS, ARCS,
            )
            by_label = _paths_by_arcs(
                scores, sums, t, u, is_real, label_jumps, is_forward, frame_count, count,
                positions, LABEL, SIGMA, DURATIONS, ARCS,
            )
            # fmt: on
            peak = tl.max(tl.maximum(by_blank, by_label), axis=1)[:, None]
            peak = tl.maximum(peak, LOWEST_PEAK)
            shares = tl.exp((by_blank - peak).to(tl.float32))
            shares += tl.exp((by_label - peak).to(tl.float32))
            total = peak + tl.log(tl.sum(shares, axis=1))[:, None].to(tl.float64)
            tl.store(sums + t * positions + u, total, mask=is_real)

    tl.debug_barrier()
    likelihood = tl.load(sums + frame_count * positions + count)
    tl.store(losses + row, (0.0 - likelihood).to(tl.float32), mask=is_forward)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _score_gradients(
    grad_scores,
    grad_losses,
    scores,
    frames,
    counts,
    jumps,
    sums,
    losses,
    time,
    positions,
    SIGMA: tl.constexpr,
    DURATIONS: tl.constexpr,
    ARCS: tl.constexpr,
    CELLS: tl.constexpr,
):
    """Write the gradient for a tile of one utterance's cells.

    It is 0 in the padding and for an infinite loss, and NaN for a loss that is NaN.
    """
    row = tl.program_id(1).to(tl.int64)
    frame_count = tl.load(frames + row).to(tl.int32)
    count = tl.load(counts + row).to(tl.int32)
    loss = tl.load(losses + row)
    is_finite = tl.abs(loss) < INFINITY  # which also says that the lengths are in range
    cells = tl.program_id(0) * CELLS + tl.arange(0, CELLS)[:, None]
    t = cells // positions
    u = cells % positions
    is_real = (t < frame_count) & (u <= count)
    is_used = is_real & (t < tl.where(is_finite, frame_count, 0))

    row_start = row * time * positions * (FIRST_DURATION + DURATIONS)
    scores += row_start
    alpha = sums + row * 2 * (time + 1) * positions
    beta = alpha + (time + 1) * positions
    likelihood = tl.load(alpha + frame_count * positions + count, mask=is_finite, other=0.0)
    before = tl.load(alpha + cells, mask=is_used, other=-INFINITY) - likelihood
    blank_jumps, label_jumps = _jumps(jumps, DURATIONS, ARCS)
    is_forward = row < 0  # never
    # fmt: off
    by_blank = _paths_by_arcs(
        scores, beta, t, u, is_used, blank_jumps, is_forward, frame_count, count,
        positions, BLANK, SIGMA, DURATIONS, ARCS,
    )
    by_label = _paths_by_arcs(
        scores, beta, t, u, is_used, label_jumps, is_forward, frame_count, count,
        positions, LABEL, SIGMA, DURATIONS, ARCS,
    )
    # fmt: on
    scale = tl.where(loss != loss, float("nan"), -tl.load(grad_losses + row))
    scale = tl.where(is_real, scale, 0.0)
    grad_blank = tl.exp((before + by_blank).to(tl.float32)) * scale
    grad_label = tl.exp((before + by_label).to(tl.float32)) * scale

    is_inside = t < time
    gradients = grad_scores + row_start + cells * (FIRST_DURATION + DURATIONS)
    tl.store(gradients + BLANK, tl.sum(grad_blank, axis=1)[:, None], mask=is_inside)
    tl.store(gradients + LABEL, tl.sum(grad_label, axis=1)[:, None], mask=is_inside)
    if DURATIONS > 0:
        arcs = tl.arange(0, ARCS)[None, :]
        is_duration = is_inside & (arcs < DURATIONS)
        tl.store(gradients + FIRST_DURATION + arcs, grad_blank + grad_label, mask=is_duration)
