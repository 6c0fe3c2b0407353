"""CTC's forward-backward algorithm in Triton: four kernels for the loss and its gradient.

An utterance with ``count`` labels has ``count + 1`` positions. Each has two states: a blank, and
the label after it, which the last position lacks. The backward recursion is the forward one over
the reversed frames and labels, and both run at once, in one program each.

The trellis is ``(batch, 2 directions, time, 2 states, positions)``. It holds log-probabilities that
include the frame's emission, in each direction's own order. Its padding is never touched.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.occupancy_kernels import (
    INFINITY,
    LOWEST_PEAK,
    LossWithOccupancies,
    add_occupancy,
    log_add,
    log_add3,
    mark_failure,
)
from halfstep.runtime.cuda import kernels

_RECURSION_POSITIONS = 256
_RECURSION_WARPS = 8
_OCCUPANCY_FRAMES = 8
_OCCUPANCY_POSITIONS = 64

_UNSPECIALISED = ["frames", "labels", "counts", "time", "classes", "units", "blank"]


def ctc_losses(
    log_probs: Tensor, frames: Tensor, labels: Tensor, counts: Tensor, blank: int
) -> Tensor:
    """Compute the losses of ``ctc.ctc_losses`` in fp32, from contiguous tensors on one device.

    A kernel cannot raise, so a length or a label that is out of range gives a loss of NaN.
    """
    compute = functools.partial(_losses_and_occupancies, frames, labels, counts, blank)
    losses: Tensor = LossWithOccupancies.apply(log_probs, compute)
    return losses


def _losses_and_occupancies(
    frames: Tensor,
    labels: Tensor,
    counts: Tensor,
    blank: int,
    log_probs: Tensor,
    wants_gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    batch, time, classes = log_probs.shape
    units = labels.shape[1]
    losses = log_probs.new_empty(batch, dtype=torch.float32)
    trellis = losses.new_empty(batch, 2, time, 2, units + 1)
    problem = (log_probs, frames, labels, counts, trellis, losses, time, classes, units, blank)
    kernels.launch(
        _recursion,
        (batch, 2 if wants_gradient else 1),
        *problem,
        POSITIONS=_RECURSION_POSITIONS,
        num_warps=_RECURSION_WARPS,
    )
    if not wants_gradient:
        return losses, None

    occupancies = torch.zeros_like(log_probs, dtype=torch.int32)
    kernels.launch(
        _sum_occupancies,
        (triton.cdiv(time, _OCCUPANCY_FRAMES), batch),
        occupancies,
        *problem,
        FRAMES=_OCCUPANCY_FRAMES,
        POSITIONS=_OCCUPANCY_POSITIONS,
    )
    return losses, occupancies


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _recursion(
    log_probs,
    frames,
    labels,
    counts,
    trellis,
    losses,
    time,
    classes,
    units,
    blank,
    POSITIONS: tl.constexpr,
):
    """Fill one utterance's trellis in one direction. The forward one also stores the loss.

    A position depends only on itself and on the one before it. So a block of positions runs through
    all frames with its states in registers, and the next block finds its neighbour in the trellis.
    """
    row = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1)
    is_forward = direction == 0
    frame_count = tl.load(frames + row).to(tl.int32)
    count = tl.load(counts + row).to(tl.int32)
    if (frame_count < 0) | (frame_count > time) | (count < 0) | (count > units):
        tl.store(losses + row, float("nan"))
        return

    width = units + 1
    sign = tl.where(is_forward, 1, -1)
    first_frame = log_probs + (row * time + tl.where(is_forward, 0, frame_count - 1)) * classes
    first_label = labels + row * units + tl.where(is_forward, 0, count - 1)
    for start in range(0, count + 1, POSITIONS):
        positions = start + tl.arange(0, POSITIONS)
        is_real = positions <= count
        has_label = positions < count
        has_neighbour = is_real & (positions > 0)
        own_class = tl.load(first_label + sign * positions, mask=has_label, other=0)
        class_before = tl.load(first_label + sign * (positions - 1), mask=has_neighbour, other=0)
        can_skip_blank = own_class != class_before
        is_known = (own_class >= 0) & (own_class < classes)
        penalty = tl.where(is_known, tl.where(has_label, 0.0, -INFINITY), float("nan"))
        own_class = tl.where(is_known, own_class, 0).to(tl.int32)

        in_blank = tl.where(positions == 0, 0.0, -INFINITY)
        in_label = tl.full([POSITIONS], -INFINITY, tl.float32)
        in_label_before = in_label
        frame = first_frame
        states = trellis + (row * 2 + direction) * time * 2 * width
        next_blank_emission = tl.load(frame + blank, mask=frame_count > 0)
        next_emission = tl.load(frame + own_class, mask=frame_count > 0)
        for step in range(1, frame_count + 1):
            blank_emission = next_blank_emission.to(tl.float32)
            emission = next_emission.to(tl.float32) + penalty
            # Loading a frame ahead takes the wait for memory out of the chain between frames.
            frame += sign * classes
            next_blank_emission = tl.load(frame + blank, mask=step < frame_count)
            next_emission = tl.load(frame + own_class, mask=step < frame_count)

            skipping = tl.where(can_skip_blank, in_label_before, -INFINITY)
            in_label = log_add3(in_label, in_blank, skipping) + emission
            in_blank = log_add(in_blank, in_label_before) + blank_emission
            tl.store(states + width + positions, in_label, mask=is_real)
            tl.store(states + positions, in_blank, mask=is_real)
            tl.debug_barrier()  # other threads stored what comes next
            in_label_before = tl.load(
                states + width + positions - 1, mask=has_neighbour, other=-INFINITY
            )
            states += 2 * width

        loss = -log_add(in_blank, in_label_before)
        tl.store(losses + row + 0 * positions, loss, mask=is_forward & (positions == count))


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _sum_occupancies(
    occupancies,
    log_probs,
    frames,
    labels,
    counts,
    trellis,
    losses,
    time,
    classes,
    units,
    blank,
    FRAMES: tl.constexpr,
    POSITIONS: tl.constexpr,
):
    """Sum the states' posteriors by class, for a block of one utterance's frames.

    Each frame is divided by its own total and not by the likelihood. They are equal but for the
    rounding errors that the recursions gather, which so cancel.
    """
    row = tl.program_id(1).to(tl.int64)
    frame_count = tl.load(frames + row).to(tl.int32)
    count = tl.load(counts + row).to(tl.int32)
    first = tl.program_id(0) * FRAMES
    # A finite loss also says that the lengths and the labels are in range.
    is_finite = tl.abs(tl.load(losses + row)) < INFINITY
    if (first >= frame_count) | (frame_count > time) | (count > units):
        return

    steps = first + tl.arange(0, FRAMES)
    is_real = steps < tl.where(is_finite, frame_count, 0)
    width = units + 1
    forward = trellis + (row * 2 * time + steps) * 2 * width
    backward = trellis + ((row * 2 + 1) * time + frame_count - 1 - steps) * 2 * width
    frame_starts = (row * time + steps) * classes
    emissions = log_probs + frame_starts
    labels += row * units

    peak = tl.full([FRAMES], LOWEST_PEAK, tl.float32)
    total = tl.zeros([FRAMES], tl.float32)
    for start in range(0, count + 1, POSITIONS):
        positions = start + tl.arange(0, POSITIONS)
        in_blank, in_label, _ = _joint_scores(
            forward, backward, emissions, labels, is_real, positions, count, width, blank
        )
        new_peak = tl.maximum(peak, tl.max(tl.maximum(in_blank, in_label), axis=1))
        shares = tl.exp(in_blank - new_peak[:, None]) + tl.exp(in_label - new_peak[:, None])
        total = total * tl.exp(peak - new_peak) + tl.sum(shares, axis=1)
        peak = new_peak
    is_sound = total > 0
    mark_failure(losses + row, is_real & ~is_sound)

    sums = occupancies + frame_starts
    blank_share = tl.zeros([FRAMES], tl.float32)
    for start in range(0, count + 1, POSITIONS):
        positions = start + tl.arange(0, POSITIONS)
        in_blank, in_label, own_class = _joint_scores(
            forward, backward, emissions, labels, is_real, positions, count, width, blank
        )
        blank_share += tl.sum(tl.exp(in_blank - peak[:, None]), axis=1)
        posteriors = tl.exp(in_label - peak[:, None]) / total[:, None]
        add_occupancy(sums[:, None] + own_class, posteriors, is_sound[:, None])
    add_occupancy(sums + blank, blank_share / total, is_sound)


@triton.jit
def _joint_scores(forward, backward, emissions, labels, is_real, positions, count, width, blank):
    """Give the log-probabilities of all paths through each blank and each label, and its class."""
    forward = forward[:, None]
    backward = backward[:, None]
    emissions = emissions[:, None]
    is_real = is_real[:, None]
    positions = positions[None, :]
    has_blank = is_real & (positions <= count)
    has_label = is_real & (positions < count)
    own_class = tl.load(labels + positions, mask=positions < count, other=0)

    # Both directions hold the frame's emission, so it is taken out once.
    blank_emission = tl.load(emissions + blank, mask=is_real, other=0.0).to(tl.float32)
    in_blank = tl.load(forward + positions, mask=has_blank, other=-INFINITY)
    in_blank -= tl.maximum(blank_emission, LOWEST_PEAK)
    in_blank += tl.load(backward + count - positions, mask=has_blank, other=0.0)

    emission = tl.load(emissions + own_class, mask=has_label, other=0.0).to(tl.float32)
    in_label = tl.load(forward + width + positions, mask=has_label, other=-INFINITY)
    in_label -= tl.maximum(emission, LOWEST_PEAK)
    in_label += tl.load(backward + width + count - 1 - positions, mask=has_label, other=0.0)
    return in_blank, in_label, own_class
