"""LF-MMI's numerator in Triton: the forward-backward algorithm over each transcript's graph.

The trellis is ``(batch, 2 directions, time + 1, 3 planes, nodes)``, in logarithms. Each direction
has its own order of frames, and row ``t`` has the scores after ``t`` of them. Its planes are:

0. being in a node's blank,
1. being in its phone or its blank,
2. a factor of the phone's posterior at the next frame. Only the backward one has the emission.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.occupancy_kernels import (
    INFINITY,
    LOWEST_PEAK,
    add_occupancy,
    log_add,
    mark_failure,
)
from halfstep.runtime.cuda import kernels

_PLANES = tl.constexpr(3)
_EITHER_PLANE = tl.constexpr(1)
_FACTOR_PLANE = tl.constexpr(2)
_ARCS_IN_REGISTERS = tl.constexpr(4)
_MOST_OCCUPANCY = tl.constexpr(2.0)
"""A frame's occupancies sum to 1. Beyond this, rounding has destroyed them."""

_RECURSION_NODES = 256
_RECURSION_WARPS = 8
_OCCUPANCY_FRAMES = 8
_OCCUPANCY_NODES = 64

_UNSPECIALISED = ["frames", "phones", "time", "classes", "width"]


def run_recursions(
    log_probs: Tensor,
    frames: Tensor,
    phones: Tensor,
    neighbours: Tensor,
    bigram: Tensor,
    directions: int,
) -> tuple[Tensor, Tensor]:
    """Return the logarithm of each graph's total score, ``(batch,)``, and the trellis."""
    batch, time, classes = log_probs.shape
    _, _, arcs, width = neighbours.shape
    log_totals = log_probs.new_empty(batch, dtype=torch.float32)
    trellis = log_totals.new_empty(batch, 2, time + 1, _PLANES.value, width)
    kernels.launch(
        _numerator_recursion,
        (batch, directions),
        log_probs,
        frames,
        phones,
        neighbours,
        bigram,
        trellis,
        log_totals,
        time,
        classes,
        arcs,
        width,
        NODES=_RECURSION_NODES,
        num_warps=_RECURSION_WARPS,
    )
    return log_totals, trellis


def add_occupancies(
    occupancies: Tensor,
    frames: Tensor,
    phones: Tensor,
    trellis: Tensor,
    log_totals: Tensor,
    losses: Tensor,
) -> None:
    """Add the numerator's to ``occupancies (batch, time, classes)``."""
    batch, time, classes = occupancies.shape
    kernels.launch(
        _numerator_occupancies,
        (triton.cdiv(time, _OCCUPANCY_FRAMES), batch),
        occupancies,
        frames,
        phones,
        trellis,
        log_totals,
        losses,
        time,
        classes,
        phones.shape[1],
        FRAMES=_OCCUPANCY_FRAMES,
        NODES=_OCCUPANCY_NODES,
    )


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "neighbours", "arcs"])
def _numerator_recursion(
    log_probs,
    frames,
    phones,
    neighbours,
    bigram,
    trellis,
    log_totals,
    time,
    classes,
    arcs,
    width,
    NODES: tl.constexpr,
):
    """Fill one utterance's trellis in one direction. The forward one also stores its total.

    Arcs lead to later nodes. So a block of nodes runs through all frames with its scores and its
    first arcs in registers, and the next block finds its sources in the trellis.
    """
    row = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1)
    is_forward = direction == 0
    frame_count = tl.load(frames + row).to(tl.int32)
    phones += row * width
    node_count, are_known = _survey_nodes(phones, width, classes, NODES)
    if (frame_count < 0) | (frame_count > time) | (are_known == 0):
        tl.store(log_totals + row, float("nan"))
        return

    neighbours += (row * 2 + direction) * arcs * width
    trellis += (row * 2 + direction) * (time + 1) * _PLANES * width
    first_frame = log_probs + (row * time + tl.where(is_forward, 0, frame_count - 1)) * classes
    frame_stride = tl.where(is_forward, classes, -classes)
    for start in range(0, node_count, NODES):
        turns = start + tl.arange(0, NODES)
        nodes = tl.where(is_forward | (turns == 0), turns, node_count - turns)  # node 0 comes first
        is_real = turns < node_count
        phone = tl.load(phones + nodes, mask=is_real, other=0).to(tl.int32)
        slots = neighbours + nodes
        arc_count = _most_arcs(slots, phone, arcs, width)
        source0, weight0 = _arc(0, slots, phone, phones, bigram, classes, arcs, width, is_forward)
        source1, weight1 = _arc(1, slots, phone, phones, bigram, classes, arcs, width, is_forward)
        source2, weight2 = _arc(2, slots, phone, phones, bigram, classes, arcs, width, is_forward)
        source3, weight3 = _arc(3, slots, phone, phones, bigram, classes, arcs, width, is_forward)

        in_phone = tl.full([NODES], -INFINITY, tl.float32)
        in_either = tl.where(turns == 0, 0.0, -INFINITY)  # paths start in the blank of node 0
        frame = first_frame
        scores = trellis
        tl.store(scores + nodes, in_either, mask=is_real)
        tl.store(scores + _EITHER_PLANE * width + nodes, in_either, mask=is_real)
        next_blank_emission = tl.load(frame, mask=frame_count > 0)
        next_emission = tl.load(frame + phone, mask=frame_count > 0)
        for step in range(1, frame_count + 1):
            tl.debug_barrier()  # other threads stored the sources
            by_arc0 = tl.load(scores + source0) + weight0
            by_arc1 = tl.load(scores + source1) + weight1
            by_arc2 = tl.load(scores + source2) + weight2
            by_arc3 = tl.load(scores + source3) + weight3
            blank_emission = next_blank_emission.to(tl.float32)
            emission = next_emission.to(tl.float32)
            # Loading a frame ahead takes the wait for memory out of the chain between frames.
            frame += frame_stride
            next_blank_emission = tl.load(frame, mask=step < frame_count)
            next_emission = tl.load(frame + phone, mask=step < frame_count)

            arrival = _log_add5(in_phone, by_arc0, by_arc1, by_arc2, by_arc3)
            for slot in range(_ARCS_IN_REGISTERS, arc_count):
                source, weight = _arc(
                    slot, slots, phone, phones, bigram, classes, arcs, width, is_forward
                )
                arrival = log_add(arrival, tl.load(scores + source) + weight)
            in_phone = arrival + emission
            in_blank = in_either + blank_emission
            in_either = log_add(in_phone, in_blank)

            factor = tl.where(is_forward, arrival, in_phone)
            tl.store(scores + _FACTOR_PLANE * width + nodes, factor, mask=is_real)
            scores += _PLANES * width
            tl.store(scores + nodes, in_blank, mask=is_real)
            tl.store(scores + _EITHER_PLANE * width + nodes, in_either, mask=is_real)

    tl.debug_barrier()
    if is_forward:
        last_scores = trellis + (frame_count.to(tl.int64) * _PLANES + _EITHER_PLANE) * width
        log_total = _log_total(last_scores, neighbours, phones, bigram, classes, arcs, width)
        is_padding_row = (frame_count == 0) & (node_count == 1)
        tl.store(log_totals + row, tl.where(is_padding_row, 0.0, log_total))


@triton.jit
def _survey_nodes(phones, width, classes, NODES: tl.constexpr):
    """Count a graph's nodes without its padding, and give 1 if all their phones are classes."""
    node_count = 1
    are_known = 1
    for start in range(0, width, NODES):
        nodes = start + tl.arange(0, NODES)
        phone = tl.load(phones + nodes, mask=nodes < width, other=0)
        node_count = tl.maximum(node_count, tl.max(tl.where(phone != 0, nodes + 1, 0), axis=0))
        are_known &= tl.min(((phone >= 0) & (phone < classes)).to(tl.int32), axis=0)
    return node_count, are_known


@triton.jit
def _most_arcs(slots, phone, arcs, width):
    """Count the arcs of the block's node that has the most."""
    counts = tl.zeros_like(phone)
    for slot in range(arcs):
        neighbour = tl.load(slots + slot * width, mask=phone != 0, other=-1)
        counts = tl.where(neighbour >= 0, slot + 1, counts)
    return tl.max(counts, axis=0)


@triton.jit
def _arc(slot, slots, phone, phones, bigram, classes, arcs, width, is_forward):
    """Give one arc into each node's phone: its source's offset in a trellis row, and its weight.

    An arc that does not exist comes from node 0, with a weight of minus infinity.
    """
    neighbour = tl.load(slots + slot * width, mask=(phone != 0) & (slot < arcs), other=-1)
    exists = neighbour >= 0
    neighbour = tl.maximum(neighbour, 0).to(tl.int32)
    other_phone = tl.load(phones + neighbour).to(tl.int32)
    pair = tl.where(is_forward, other_phone * classes + phone, phone * classes + other_phone)
    weight = tl.load(bigram + pair, mask=exists, other=-INFINITY)
    # A phone can follow an equal one only through that one's blank.
    return neighbour + tl.where(other_phone == phone, 0, _EITHER_PLANE * width), weight


@triton.jit
def _log_add5(a, b, c, d, e):
    peak = tl.maximum(tl.maximum(b, c), tl.maximum(d, e))
    peak = tl.maximum(peak, tl.maximum(a, LOWEST_PEAK))
    total = (tl.exp(b - peak) + tl.exp(c - peak)) + (tl.exp(d - peak) + tl.exp(e - peak))
    return peak + tl.log(total + tl.exp(a - peak))


@triton.jit
def _log_total(last_scores, neighbours, phones, bigram, classes, arcs, width):
    """Sum the scores of the nodes before node 0, each with the weight of ending there."""
    log_total = tl.full([], -INFINITY, tl.float32)
    for slot in range(arcs):
        node = tl.load(neighbours + slot * width)
        if node >= 0:
            weight = tl.load(bigram + tl.load(phones + node) * classes)
            log_total = log_add(log_total, tl.load(last_scores + node) + weight)
    return log_total


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _numerator_occupancies(
    occupancies,
    frames,
    phones,
    trellis,
    log_totals,
    losses,
    time,
    classes,
    width,
    FRAMES: tl.constexpr,
    NODES: tl.constexpr,
):
    """Sum the nodes' posteriors by class, for a block of one utterance's frames."""
    row = tl.program_id(1).to(tl.int64)
    frame_count = tl.load(frames + row).to(tl.int32)
    log_total = tl.load(log_totals + row)
    first = tl.program_id(0) * FRAMES
    # A finite total also says that the length and the phones are in range.
    if (first >= frame_count) | (log_total == -INFINITY) | (log_total != log_total):
        return

    steps = first + tl.arange(0, FRAMES)
    is_real = steps < frame_count
    factors = trellis + _FACTOR_PLANE * width
    forward = factors + (row * 2 * (time + 1) + steps) * _PLANES * width
    backward = factors + ((row * 2 + 1) * (time + 1) + frame_count - 1 - steps) * _PLANES * width
    sums = occupancies + (row * time + steps) * classes

    in_any_phone = tl.zeros([FRAMES], tl.float32)
    for start in range(0, width, NODES):
        nodes = start + tl.arange(0, NODES)[None, :]
        phone = tl.load(phones + row * width + nodes, mask=nodes < width, other=0)
        mask = is_real[:, None] & (phone != 0)
        joint = tl.load(forward[:, None] + nodes, mask=mask, other=-INFINITY)
        joint += tl.load(backward[:, None] + nodes, mask=mask, other=0.0)
        posteriors = tl.exp(joint - log_total)
        add_occupancy(sums[:, None] + phone, posteriors, posteriors < _MOST_OCCUPANCY)
        in_any_phone += tl.sum(posteriors, axis=1)

    # A frame is a blank whenever it is no phone.
    is_sound = in_any_phone < _MOST_OCCUPANCY
    add_occupancy(sums, 1.0 - in_any_phone, is_real & is_sound)
    mark_failure(losses + row, ~is_sound)
