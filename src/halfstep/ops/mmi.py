"""Lattice-free MMI over the CTC topology, as a batched forward-backward algorithm.

The loss is ``log(denominator) - log(numerator)``: the total score of all phone sequences against
that of the transcript's.

A graph is a set of nodes, each a phone that lasts for one frame or more and may be followed by
blanks. Two equal phones in a row need a blank between them. Node 0 is both the start and the end,
and class 0 is the blank. Going from one node to the next costs the phones' bigram.

This is the reference implementation, beside ``mmi_kernels``. The backward recursion is the forward
one of the reversed graph over the reversed frames, so both run in one loop over
``rows = 2 * batch``. It never waits for the device, so it too can be part of a CUDA graph.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.dtypes import at_least_fp32
from halfstep.ops.lengths import Lengths, lengths_on
from halfstep.runtime.cuda.kernels import TRITON

_LOG_ZERO = -1e30  # minus infinity would give NaN where two of them are subtracted

_MOST_KERNEL_CLASSES = 512
"""Each program of the denominator's kernel reads the whole bigram at each frame. Beyond this, one
matmul for all utterances is faster."""

# The numerator's state has three planes: the scores of being in a node's phone, in its blank, and
# in either.
_PLANES = 3
_BLANK_PLANE = 1
_EITHER_PLANE = 2


@dataclass(frozen=True)
class Graphs:
    """The numerator graphs of a batch: the ways in which each transcript can be pronounced.

    An arc leads to a later node, or to node 0.
    """

    phones: Tensor
    """``(batch, nodes)``: each node's class, with 0 for node 0 and for padding."""
    neighbours: Tensor
    """``(batch, 2, arcs, nodes)``: the nodes before each node, then those after it; or -1."""


def mmi_losses(
    log_probs: Tensor,
    frames: Lengths,
    graphs: Graphs,
    bigram: Tensor,
    ctc_weight: float = 0.0,
) -> Tensor:
    """Compute each transcript's negative log-posterior, which is infinite if it cannot align.

    ``log_probs`` is ``(batch, time, classes)``, with ``frames`` real frames in each row.
    ``bigram (classes, classes)`` holds log-probabilities, with row 0 for the start and column 0 for
    the end. The result is ``(batch,)``. A padding row, with no frames and no phones, has a loss and
    a gradient of 0.

    CTC is the same numerator over a denominator of 1, so ``ctc_weight`` of it costs nothing.
    """
    batch, _, classes = log_probs.shape
    if not len(frames) == len(graphs.phones) == batch:
        raise ValueError(f"LF-MMI needs a length and a graph for each of {batch} rows.")
    if bigram.shape != (classes, classes):
        raise ValueError(f"The bigram is {tuple(bigram.shape)}, but there are {classes} classes.")
    frames = lengths_on(log_probs.device, frames)
    dtype = at_least_fp32(log_probs.dtype)
    bigram = bigram.to(dtype)
    if dtype == torch.float32 and classes <= _MOST_KERNEL_CLASSES and TRITON.is_on:
        from halfstep.ops import mmi_kernels

        return mmi_kernels.mmi_losses(
            log_probs,
            frames,
            graphs.phones.contiguous(),
            graphs.neighbours.contiguous(),
            bigram.contiguous(),
            denominator_weight=1 - ctc_weight,
        )
    losses: Tensor = _MmiLoss.apply(log_probs.to(dtype), frames, graphs, bigram, 1 - ctc_weight)  # type: ignore[no-untyped-call]
    return losses


class _MmiLoss(torch.autograd.Function):
    """The loss and its gradient, with ``w`` for the denominator's weight::

        loss = w log(denominator) - log(numerator)
        d loss / d scores[t, c] = w denominator_occupancy[t, c] - numerator_occupancy[t, c]

    Only that gradient is kept for the backward pass, not the recursions' tables.
    """

    @staticmethod
    def forward(
        ctx: Any,
        scores: Tensor,
        frames: Tensor,
        graphs: Graphs,
        bigram: Tensor,
        denominator_weight: float,
    ) -> Tensor:
        """Map ``scores (batch, time, classes)`` to the losses, ``(batch,)``."""
        timeline = _Timeline(frames, scores.shape[1])
        two_way_scores = timeline.in_both_directions(scores.transpose(0, 1))
        numerator = _numerator(two_way_scores, timeline, graphs, bigram)
        denominator = _denominator(two_way_scores, timeline, bigram)
        cannot_align = (numerator.log_total < _LOG_ZERO / 2) | (frames == 0)

        grad_scores = denominator_weight * denominator.occupancy - numerator.occupancy
        # A frame is a blank whenever it is no phone, so the blank's occupancy needs no table.
        grad_scores[..., 0] = denominator_weight - 1 - grad_scores[..., 1:].sum(-1)
        grad_scores.masked_fill_((timeline.is_padding | cannot_align)[..., None], 0)
        ctx.save_for_backward(grad_scores)

        losses = denominator_weight * denominator.log_total - numerator.log_total
        losses.masked_fill_(cannot_align, torch.inf)
        is_padding_row = (frames == 0) & ~graphs.phones.any(1)
        return losses.masked_fill_(is_padding_row, 0)

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of the scores."""
        [grad_scores] = ctx.saved_tensors
        return (grad_scores * grad_losses[:, None]).transpose(0, 1), None, None, None, None


class _PathSum(NamedTuple):
    """What the forward-backward algorithm finds for one graph."""

    log_total: Tensor
    """``(batch,)``: the logarithm of the summed scores of all paths."""
    occupancy: Tensor
    """``(time, batch, classes)``: each phone's posterior probability."""


class _Timeline:
    """Relates the two directions of time, for utterances of different lengths.

    Tensors are ``(time, batch, ...)``, or ``(time, 2 * batch, ...)`` with the forward rows first.
    """

    def __init__(self, frames: Tensor, time: int) -> None:
        frames_left = frames - torch.arange(1, time + 1, device=frames.device)[:, None]
        self.batch = len(frames)
        self.is_padding = frames_left < 0
        self._reversed_frames = frames_left.clamp(min=0)[..., None]

    def reverse(self, values: Tensor) -> Tensor:
        """Reverse each utterance within its own length."""
        return values.gather(0, self._reversed_frames.expand_as(values))

    def in_both_directions(self, values: Tensor) -> Tensor:
        """Append the reversed utterances to the batch."""
        return torch.cat([values, self.reverse(values)], dim=1)

    def at_last_frame(self, values: Tensor) -> Tensor:
        """Pick the forward direction's row at each utterance's last frame: ``(batch, width)``."""
        last_frames = self._reversed_frames[:1].expand(1, -1, values.shape[2])
        return values[:, : self.batch].gather(0, last_frames)[0]

    def occupancy(self, arrivals: Tensor, emissions: Tensor, log_total: Tensor) -> Tensor:
        """Compute the probability of being in each node's phone, ``(time, batch, nodes)``.

        ``arrivals`` holds both directions' log-scores, which lack the frame's own emission.
        """
        forward, backward = arrivals.chunk(2, dim=1)
        joint = self.reverse(backward).add_(forward).add_(emissions[:, : self.batch])
        return joint.sub_(log_total[:, None]).exp_()


def _numerator(scores: Tensor, timeline: _Timeline, graphs: Graphs, bigram: Tensor) -> _PathSum:
    """Sum over the paths through the transcripts' graphs, for ``scores (time, rows, classes)``.

    It works with logarithms, since the only path that will end well may be far behind the best.
    """
    time, _, classes = scores.shape
    phones = graphs.phones.repeat(2, 1)
    arc_sources, arc_weights = _incoming_arcs(graphs, bigram)
    emissions = scores.gather(2, phones.expand(time, -1, -1)).masked_fill_(phones == 0, _LOG_ZERO)
    state = scores.new_full((_PLANES, *phones.shape), _LOG_ZERO)
    state[_BLANK_PLANE:, :, 0] = 0  # every path starts in the blank of node 0
    arrivals, node_scores = _numerator_recursion(
        arc_sources, arc_weights, state, emissions, blank_emissions=scores[..., :1]
    )

    final_nodes = graphs.neighbours[:, 0, :, 0]  # those before node 0
    final_phones = graphs.phones.gather(1, final_nodes.clamp(min=0))
    final_weights = bigram[final_phones, 0].masked_fill_(final_nodes < 0, _LOG_ZERO)
    final_scores = timeline.at_last_frame(node_scores).gather(1, final_nodes.clamp(min=0))
    log_total = (final_scores + final_weights).logsumexp(1)

    by_node = timeline.occupancy(arrivals, emissions, log_total)
    by_class = scores.new_zeros(time, timeline.batch, classes)
    by_class.scatter_add_(2, graphs.phones.expand_as(by_node), by_node)
    return _PathSum(log_total, occupancy=by_class)


def _numerator_recursion(
    arc_sources: Tensor,
    arc_weights: Tensor,
    state: Tensor,
    emissions: Tensor,
    blank_emissions: Tensor,
) -> tuple[Tensor, Tensor]:
    """Advance ``state (3, rows, nodes)`` over ``emissions (time, rows, nodes)``.

    It returns ``arrival`` and ``in_either`` of each frame, at which::

        arrival = logsumexp over arcs of (state[arc_source] + arc_weight)
        in_phone = arrival + emission
        in_blank = in_either + blank_emission
        in_either = logaddexp(in_phone, in_blank)
    """
    arrivals = torch.empty_like(emissions)
    node_scores = torch.empty_like(emissions)
    flat_state = state.view(-1)
    in_phone, in_blank, in_either = state
    frames = zip(emissions, blank_emissions, arrivals, node_scores, strict=True)
    for emission, blank_emission, arrival, node_score in frames:
        by_arc = flat_state.index_select(0, arc_sources).view_as(arc_weights).add_(arc_weights)
        while len(by_arc) > 2:
            by_arc = torch.logaddexp(*by_arc.chunk(2))
        torch.logaddexp(*by_arc, out=arrival)
        torch.add(arrival, emission, out=in_phone)
        torch.add(in_either, blank_emission, out=in_blank)
        torch.logaddexp(in_phone, in_blank, out=in_either)
        node_score.copy_(in_either)
    return arrivals, node_scores


def _incoming_arcs(graphs: Graphs, bigram: Tensor) -> tuple[Tensor, Tensor]:
    """List the arcs into each phone: indices into the flat state, weights ``(arcs, rows, nodes)``.

    The first arc is the self-loop. Their number is a power of two, so that they add up in pairs.
    """
    phones = graphs.phones
    plane_size = 2 * phones.numel()
    neighbours = graphs.neighbours.permute(2, 1, 0, 3)  # (arcs, direction, batch, nodes)
    neighbour_phones = phones.expand_as(neighbours).gather(3, neighbours.clamp(min=0))
    phones_before, phones_after = neighbour_phones.unbind(1)
    own_phones = phones.expand_as(phones_before)
    weights = torch.stack([bigram[phones_before, own_phones], bigram[own_phones, phones_after]], 1)

    self_loops = torch.arange(plane_size, device=phones.device).view(1, 2, *phones.shape)
    row_starts = self_loops[..., :1]
    sources = row_starts + neighbours.clamp(min=0)
    # A phone can follow an equal one only through that one's blank.
    sources = sources + plane_size * torch.where(
        neighbour_phones == phones, _BLANK_PLANE, _EITHER_PLANE
    )

    arc_count = len(neighbours) + 1
    next_power_of_two = 1 << (arc_count - 1).bit_length()
    more_arcs = (0, 0, 0, 0, 0, 0, 0, next_power_of_two - arc_count)
    sources = F.pad(torch.cat([self_loops, sources]), more_arcs)
    self_loop_weights = torch.zeros_like(weights[:1])
    weights = torch.cat([self_loop_weights, weights.masked_fill_(neighbours < 0, _LOG_ZERO)])
    return sources.flatten(), F.pad(weights, more_arcs, value=_LOG_ZERO).flatten(1, 2)


def _denominator(scores: Tensor, timeline: _Timeline, bigram: Tensor) -> _PathSum:
    """Sum over all phone sequences: the graph with one node for each phone, and every arc.

    Its states are the phones, and then their blanks. Any phone can follow any other, so no path is
    ever far behind, and scaled probabilities serve. A frame is then one matmul: in doubles, which
    TF32 leaves alone, and with ``out``, which autocast does.
    """
    time, rows, classes = scores.shape
    result_dtype = scores.dtype
    scores = scores.to(torch.float32 if scores.device.type == "mps" else torch.float64)
    peaks = scores.amax(2, keepdim=True)
    probabilities = (scores - peaks).exp_()
    emissions = torch.cat([probabilities, probabilities[..., :1].expand_as(probabilities)], dim=2)
    emissions[..., 0] = 0  # node 0 has a blank, but no phone

    bigram = bigram.to(scores.dtype).exp()
    transitions = _denominator_transitions(bigram)
    state = scores.new_zeros(2, timeline.batch, 2 * classes)
    state[..., classes] = 1  # every path starts in the blank of node 0
    arrivals, sums = _denominator_recursion(transitions, state, emissions.view(time, *state.shape))

    arrivals = arrivals.view_as(emissions)
    log_sums = sums.view(time, rows, 1).log_()
    log_scale = _exclusive_cumsum(log_sums + peaks)  # all that was divided out before each frame
    final_scores = timeline.at_last_frame(arrivals * emissions).view(-1, 2, classes).sum(1)
    final_scores = final_scores * bigram[:, 0]
    log_total = final_scores.sum(1).log() + timeline.at_last_frame(log_scale + peaks)[:, 0]
    occupancy = timeline.occupancy(arrivals[..., :classes].log() + log_scale, scores, log_total)
    return _PathSum(log_total.to(result_dtype), occupancy.to(result_dtype))


def _denominator_transitions(bigram: Tensor) -> Tensor:
    """Build each direction's transition matrix, ``(2, states, states)``, from probabilities."""
    identity = torch.eye(len(bigram), dtype=bigram.dtype, device=bigram.device)
    to_phones = torch.stack([bigram, bigram.T])
    to_own_blank = identity.expand_as(to_phones)
    # Without a blank between them, two equal phones are one that goes on.
    from_phones = torch.cat([to_phones * (1 - identity) + identity, to_own_blank], 2)
    from_blanks = torch.cat([to_phones, to_own_blank], 2)
    return torch.cat([from_phones, from_blanks], 1)


def _denominator_recursion(
    transitions: Tensor, state: Tensor, emissions: Tensor
) -> tuple[Tensor, Tensor]:
    """Advance ``state (2, batch, states)``, and give each frame's arrivals and sum.

    The state is divided by that sum at each frame.
    """
    arrivals = torch.empty_like(emissions)
    sums = torch.empty_like(emissions[..., :1])
    for emission, arrival, total in zip(emissions, arrivals, sums, strict=True):
        state = torch.bmm(state, transitions, out=arrival) * emission
        state /= torch.sum(state, 2, keepdim=True, out=total)
    return arrivals, sums


def _exclusive_cumsum(values: Tensor) -> Tensor:
    """Sum all frames before each one, by doubling, since CUDA's ``cumsum`` is not deterministic."""
    sums = F.pad(values[:-1], (0, 0, 0, 0, 1, 0))
    shift = 1
    while shift < len(values):
        sums = sums + F.pad(sums[:-shift], (0, 0, 0, 0, shift, 0))
        shift *= 2
    return sums
