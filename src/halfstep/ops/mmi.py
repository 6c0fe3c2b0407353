"""Lattice-free MMI over the CTC topology, as a batched forward-backward.

A graph is a set of nodes, each a phone that lasts for one frame or more and may be followed by
blanks. Two equal phones in a row need a blank between them. Node 0 stands for both the start and
the end, and class 0 for the blank. Going from one node to the next costs the phones' bigram.

The backward recursion is the forward one of the reversed graph over the reversed frames, so both
run in one loop as twice the batch. That halves the kernels, which set the pace on a GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.runtime.cuda.graphs import Tensors, in_chunks, scan
from halfstep.runtime.cuda.shapes import rounded
from halfstep.runtime.cuda.transfer import send
from halfstep.runtime.fast_paths import FastPath

GRAPHED = FastPath("LF-MMI in CUDA graphs")

_NEVER = -1e30  # minus infinity would give NaN where two of them are subtracted


@dataclass(frozen=True)
class Graphs:
    """The ways in which each transcript of a batch can be said."""

    phones: Tensor
    """``(batch, nodes)``: each node's class, with 0 for node 0 and for padding."""
    neighbours: Tensor
    """``(batch, 2, arcs, nodes)``: the nodes before each node, then those after it; or -1."""


def mmi_losses(
    log_probs: Tensor,
    frames: Sequence[int],
    graphs: Graphs,
    bigram: Tensor,
    ctc_weight: float = 0.0,
) -> Tensor:
    """Each transcript's negative log-posterior, which is infinite if it cannot align.

    ``log_probs (batch, time, classes)``. ``bigram (classes, classes)`` holds log-probabilities,
    with row 0 for the start and column 0 for the end.

    CTC is the same numerator over a denominator of 1, so ``ctc_weight`` of it costs nothing.
    """
    wide = torch.promote_types(log_probs.dtype, torch.float32)
    batch, scores = len(frames), log_probs.to(wide)
    if GRAPHED.is_on:  # a CUDA graph is recorded for each shape, so there are few
        rows, nodes = rounded(batch, 8) - batch, graphs.phones.shape[1]
        more = 0, rounded(nodes, 32) - nodes
        scores = F.pad(scores, (0, 0, 0, in_chunks(scores.shape[1]) - scores.shape[1], 0, rows))
        neighbours = F.pad(graphs.neighbours, (*more, 0, 0, 0, 0, 0, rows), value=-1)
        graphs = Graphs(F.pad(graphs.phones, (*more, 0, rows)), neighbours)
        frames = [*frames, *[1] * rows]
    given = scores, frames, graphs, bigram.to(wide), 1 - ctc_weight
    losses: Tensor = _Mmi.apply(*given)  # type: ignore[no-untyped-call]
    return losses[:batch]


def _over_time(
    body: Callable[..., Tensors], fixed: Tensors, state: Tensor, **frames: Tensor
) -> Tensors:
    if GRAPHED.is_on:
        return scan(body, fixed, {"state": state}, frames)
    return body(**fixed, state=state, **frames)


class _Mmi(torch.autograd.Function):
    """Only the gradient is kept for the backward pass, not the recursions' tables."""

    @staticmethod
    def forward(
        ctx: Any,
        scores: Tensor,
        frames: Sequence[int],
        graphs: Graphs,
        bigram: Tensor,
        share: float,
    ) -> Tensor:
        clock = _Clock(frames, scores.shape[1], scores.device)
        both = clock.both_ways(scores.transpose(0, 1))
        ours, our_phones = _numerator(both, clock, graphs, bigram)
        every, all_phones = _denominator(both, clock, bigram)
        unaligned = ours < _NEVER / 2
        # A frame is a blank whenever it is no phone, so the blank's occupancy needs no table.
        grad = share * all_phones - our_phones
        grad[..., 0] = share - 1 - grad[..., 1:].sum(-1)
        ctx.save_for_backward(grad.masked_fill_((clock.is_past | unaligned)[..., None], 0))
        return (share * every - ours).masked_fill_(unaligned, torch.inf)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (ctx.saved_tensors[0] * grad[:, None]).transpose(0, 1), None, None, None, None


class _Clock:
    """Reverses each utterance within its own length. Tensors are ``(time, batch, ...)``."""

    def __init__(self, frames: Sequence[int], time: int, device: torch.device) -> None:
        left = torch.from_numpy(np.asarray(frames) - 1 - np.arange(time)[:, None])
        left = send(left, device)
        self.is_past, self._mirror = left < 0, left.clamp(min=0)[..., None]
        self.batch = len(frames)

    def mirrored(self, values: Tensor) -> Tensor:
        return values.gather(0, self._mirror.expand_as(values))

    def both_ways(self, values: Tensor) -> Tensor:
        return torch.cat([values, self.mirrored(values)], dim=1)

    def at_end(self, values: Tensor) -> Tensor:
        """The forward direction's row at each utterance's last frame."""
        return values[:, : self.batch].gather(0, self._mirror[:1].expand(1, -1, values.shape[2]))[0]

    def occupancy(self, entered: Tensor, emitted: Tensor, total: Tensor) -> Tensor:
        """The chance of being in each node's phone. ``entered`` lacks the frame's own score."""
        forward, backward = entered.chunk(2, dim=1)
        joint = self.mirrored(backward).add_(forward).add_(emitted[:, : self.batch])
        return joint.sub_(total[:, None]).exp_()


def _numerator(
    both: Tensor, clock: _Clock, graphs: Graphs, bigram: Tensor
) -> tuple[Tensor, Tensor]:
    """The log of the paths' total, and the phones' occupancy ``(time, batch, classes)``.

    It works with logarithms, since the only path that will end well may be far behind the best.
    """
    phones, time = graphs.phones.repeat(2, 1), len(both)
    sources, weights = _arcs(graphs, bigram)
    emitted = both.gather(2, phones.expand(time, -1, -1)).masked_fill_(phones == 0, _NEVER)
    state = both.new_full((3, *phones.shape), _NEVER)
    state[1:, :, 0] = 0
    arcs = {"sources": sources, "weights": weights}
    tables = _over_time(_along_arcs, arcs, state, emitted=emitted, blanks=both[..., :1])

    last = graphs.neighbours[:, 0, :, 0]
    closing = bigram[graphs.phones.gather(1, last.clamp(min=0)), 0].masked_fill_(last < 0, _NEVER)
    total = (clock.at_end(tables["anywhere"]).gather(1, last.clamp(min=0)) + closing).logsumexp(1)
    by_node = clock.occupancy(tables["entered"], emitted, total)
    by_class = both.new_zeros(time, clock.batch, both.shape[2])
    return total, by_class.scatter_add_(2, graphs.phones.expand_as(by_node), by_node)


def _along_arcs(
    sources: Tensor, weights: Tensor, state: Tensor, emitted: Tensor, blanks: Tensor
) -> Tensors:
    """``state (3, rows, nodes)`` is the score of being in a node's phone, its blank, and either."""
    entered, anywhere, state = torch.empty_like(emitted), torch.empty_like(emitted), state.clone()
    flat, (in_phone, in_blank, either) = state.view(-1), state
    for of_phones, of_blank, entering, kept in zip(emitted, blanks, entered, anywhere, strict=True):
        ways = flat.index_select(0, sources).view_as(weights).add_(weights)
        while len(ways) > 2:
            ways = torch.logaddexp(*ways.chunk(2))
        torch.add(torch.logaddexp(*ways, out=entering), of_phones, out=in_phone)
        torch.add(either, of_blank, out=in_blank)
        kept.copy_(torch.logaddexp(in_phone, in_blank, out=either))
    return {"state": state, "entered": entered, "anywhere": anywhere}


def _arcs(graphs: Graphs, bigram: Tensor) -> tuple[Tensor, Tensor]:
    """Each phone's ways in: indices into the flat state, and weights ``(ways, rows, nodes)``.

    The first way is to stay. Their number is a power of two, so that they add up in pairs.
    """
    phones, size = graphs.phones, 2 * graphs.phones.numel()
    others = graphs.neighbours.permute(2, 1, 0, 3)  # (arcs, direction, batch, nodes)
    theirs = phones.expand_as(others).gather(3, others.clamp(min=0))
    ours = phones.expand_as(theirs[:, 0])
    weights = torch.stack([bigram[theirs[:, 0], ours], bigram[ours, theirs[:, 1]]], dim=1)
    own = torch.arange(size, device=phones.device).view(1, 2, *phones.shape)
    sources = own[..., :1] + others.clamp(min=0) + size * torch.where(theirs == phones, 1, 2)
    spare = (0, 0, 0, 0, 0, 0, 0, 2 ** len(others).bit_length() - len(others) - 1)
    sources = F.pad(torch.cat([own, sources]), spare)
    weights = torch.cat([torch.zeros_like(weights[:1]), weights.masked_fill_(others < 0, _NEVER)])
    return sources.flatten(), F.pad(weights, spare, value=_NEVER).flatten(1, 2)


def _denominator(both: Tensor, clock: _Clock, bigram: Tensor) -> tuple[Tensor, Tensor]:
    """As ``_numerator``, for the graph with one node for each phone and every arc.

    Any phone can follow any other, so no path is ever far behind, and scaled probabilities serve.
    A frame is then one matrix product: in doubles, which TF32 leaves alone, and with ``out``,
    which autocast does.
    """
    exact = torch.float32 if both.device.type == "mps" else torch.float64
    (time, rows, classes), scores = both.shape, both.to(exact)
    peaks = scores.amax(2, keepdim=True)
    chances = (scores - peaks).exp_()
    emitted = torch.cat([chances, chances[..., :1].expand_as(chances)], dim=2)
    emitted[..., 0] = 0  # node 0 has a blank, but no phone
    pairs, same = bigram.to(exact).exp(), torch.eye(classes, dtype=exact, device=both.device)
    pairs = torch.stack([pairs, pairs.T])
    stay = same.expand_as(pairs)
    moves = torch.cat(  # from each phone and then each blank, to each phone and then each blank
        [torch.cat([pairs * (1 - same) + same, stay], 2), torch.cat([pairs, stay], 2)], 1
    )
    state = scores.new_zeros(2, clock.batch, 2 * classes)
    state[..., classes] = 1
    tables = _over_time(
        _by_products, {"moves": moves}, state, emitted=emitted.view(time, *state.shape)
    )

    entered, gains = tables["entered"].view_as(emitted), tables["sums"].view(time, rows, 1).log_()
    scale = _sums_before(gains + peaks)
    ending = clock.at_end(entered * emitted).view(-1, 2, classes).sum(1) * pairs[0, :, 0]
    total = ending.sum(1).log() + clock.at_end(scale + peaks)[:, 0]
    phones = clock.occupancy(entered[..., :classes].log() + scale, scores, total)
    return total.to(both.dtype), phones.to(both.dtype)


def _sums_before(values: Tensor) -> Tensor:
    """Along time, by doubling, since CUDA's ``cumsum`` is not deterministic."""
    sums = F.pad(values[:-1], (0, 0, 0, 0, 1, 0))
    for shift in (1 << power for power in range((len(values) - 1).bit_length())):
        sums = sums + F.pad(sums[:-shift], (0, 0, 0, 0, shift, 0))
    return sums


def _by_products(moves: Tensor, state: Tensor, emitted: Tensor) -> Tensors:
    """``state (2, batch, states)`` is scaled to a sum of 1 at each frame."""
    entered, sums = torch.empty_like(emitted), torch.empty_like(emitted[..., :1])
    for frame, entering, total in zip(emitted, entered, sums, strict=True):
        state = torch.bmm(state, moves, out=entering) * frame
        state /= torch.sum(state, 2, keepdim=True, out=total)
    return {"state": state, "entered": entered, "sums": sums}
