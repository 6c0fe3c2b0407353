"""The forward-backward algorithm over a transducer's lattice, on the host and in fp64.

Every arc leads to a later diagonal ``t + u``, so a step takes one diagonal of all utterances. The
recursions' tensors are ``(diagonals, positions, batch)``, so that a diagonal is contiguous.
"""

import math
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.transducer.topology import BLANK, LABEL, Topology

_NEGLIGIBLE_EPSILONS = 2**-7
"""A cell gets no gradient if the share of all paths that cross it is below this many epsilons of
the scores' dtype: 1e-9 in fp32. The softmax's rounding errors in the likely cells are larger."""


def lattice_losses(scores: Tensor, frames: Tensor, counts: Tensor, topology: Topology) -> Tensor:
    """Map ``scores (batch, time, positions, columns)`` to negative log-likelihoods ``(batch,)``."""
    losses: Tensor = _Lattice.apply(  # type: ignore[no-untyped-call]
        scores, frames, counts, topology
    )
    return losses


def real_cells(frames: Tensor, counts: Tensor, time: int, positions: int) -> Tensor:
    """Mark the cells of ``(batch, time, positions)`` that are not padding."""
    is_frame = torch.arange(time) < frames[:, None]
    is_position = torch.arange(positions) <= counts[:, None]
    return is_frame[:, :, None] & is_position[:, None, :]


def has_fault(scores: Tensor) -> Tensor:
    """Mark the utterances that have a score that is not finite, whose loss must be NaN.

    The recursion alone would miss a cell that lies on no path, and would make a logit that
    overflowed downwards look like a transcript that does not fit.
    """
    return ~scores.isfinite().flatten(1).all(1)


class _Lattice(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, frames: Tensor, counts: Tensor, topology: Topology
    ) -> Tensor:
        """Sum over the paths that reach each cell."""
        batch, time, positions, _ = scores.shape
        arcs = topology.arcs
        alpha = _unreached(scores, topology)
        alpha[0, 0] = 0
        sources = alpha[:, :positions].unbind()
        targets = (sources, alpha[:, 1:].unbind())  # for a blank, and for a label
        arc_scores = [arc.unbind() for arc in _arc_scores(scores, frames, counts, topology)]
        for diagonal in range(time + positions - 1):
            for arc, score in zip(arcs, arc_scores, strict=True):
                target = targets[arc.labels][diagonal + arc.frames + arc.labels]
                torch.logaddexp(target, sources[diagonal] + score[diagonal], out=target)

        likelihoods = alpha[frames + counts, counts, torch.arange(batch)]
        likelihoods.masked_fill_(has_fault(scores), math.nan)
        ctx.save_for_backward(scores, frames, counts, alpha, likelihoods)
        ctx.topology = topology
        return (0 - likelihoods).to(scores.dtype)  # not -0.0 for a padding row

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        """Sum over the paths that leave each cell, and so find the share that takes each arc."""
        scores, frames, counts, alpha, likelihoods = ctx.saved_tensors
        topology = ctx.topology
        batch, time, positions, _ = scores.shape
        diagonals = time + positions - 1
        arcs = topology.arcs
        beta = _unreached(scores, topology)
        beta[frames + counts, counts, torch.arange(batch)] = 0
        sources = beta[:, :positions].unbind()
        targets = (sources, beta[:, 1:].unbind())
        # Each arc's score grows in place by the sum over all that can follow it.
        onward = _arc_scores(scores, frames, counts, topology)
        onward_diagonals = [arc.unbind() for arc in onward]
        for diagonal in reversed(range(diagonals)):
            source = sources[diagonal]
            for arc, score in zip(arcs, onward_diagonals, strict=True):
                target = targets[arc.labels][diagonal + arc.frames + arc.labels]
                torch.logaddexp(source, score[diagonal].add_(target), out=source)

        before = alpha[:diagonals, :positions] - likelihoods.where(likelihoods != -math.inf, 0)
        occupancies = torch.zeros_like(scores)
        for arc, after in zip(arcs, onward, strict=True):
            shares = _by_cell(after.add_(before), time).to(scores.dtype).exp()
            for column in arc.columns:
                occupancies[..., column] += shares

        negligible = _NEGLIGIBLE_EPSILONS * torch.finfo(scores.dtype).eps
        is_unused = occupancies[..., BLANK] + occupancies[..., LABEL] < negligible
        is_unused |= ~real_cells(frames, counts, time, positions)
        gradients = occupancies.mul_(-grad_losses.view(-1, 1, 1, 1))
        return gradients.masked_fill_(is_unused[..., None], 0), None, None, None


def _unreached(scores: Tensor, topology: Topology) -> Tensor:
    """Make a recursion's tensor, with room for the arcs that overshoot the last cell."""
    batch, time, positions, _ = scores.shape
    longest = max(arc.frames for arc in topology.arcs)
    shape = (time + positions + longest, positions + 1, batch)
    return scores.new_full(shape, -math.inf, dtype=torch.float64)


def _arc_scores(scores: Tensor, frames: Tensor, counts: Tensor, topology: Topology) -> list[Tensor]:
    """Lay each arc's log-probabilities out by diagonal, with minus infinity where it is absent."""
    batch, time, positions, _ = scores.shape
    laid_out = []
    for arc in topology.arcs:
        exists = real_cells(frames - arc.margin, counts - arc.labels, time, positions)
        score = sum(scores[..., column].double() for column in arc.columns) - topology.sigma
        by_diagonal = torch.full(
            (time + positions - 1, positions, batch), -math.inf, dtype=torch.float64
        )
        _by_cell(by_diagonal, time).copy_(torch.where(exists, score, -math.inf))
        laid_out.append(by_diagonal)
    return laid_out


def _by_cell(by_diagonal: Tensor, time: int) -> Tensor:
    """View ``(diagonals, positions, batch)`` as ``(batch, time, positions)``."""
    _, positions, batch = by_diagonal.shape
    diagonal_stride, position_stride, row_stride = by_diagonal.stride()
    strides = (row_stride, diagonal_stride, diagonal_stride + position_stride)
    return by_diagonal.as_strided((batch, time, positions), strides)
