"""LF-MMI's denominator in Triton: the forward-backward algorithm over all phone sequences.

Any class can come next in any state, so no path is ever far behind the best, and probabilities in
fp32 serve if they are rescaled at each frame. With ``P`` for the bigram's, a frame is::

    entering = (in_phone + in_blank) @ P
    arrival = entering + in_phone * (1 - diagonal(P))    # a phone that is repeated just goes on
    in_blank = (in_phone + in_blank) * blank_emission
    in_phone = arrival * emission

The trellis is ``(batch, 2 directions, time + 1, 4 planes, classes)``. Each direction has its own
order of frames, and row ``t`` has those four after ``t`` of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.occupancy_kernels import INFINITY, mark_failure, to_fixed_point
from halfstep.runtime.cuda import kernels
from halfstep.runtime.cuda.shapes import round_up

_PLANES = tl.constexpr(4)
_BLANK_PLANE = tl.constexpr(1)  # the phones' is the first
_ARRIVAL_PLANE = tl.constexpr(2)
_ENTERING_PLANE = tl.constexpr(3)

_CLASS_BLOCK = 64
_RECURSION_WARPS = 4
_OCCUPANCY_FRAMES = 8


def run_recursions(
    log_probs: Tensor, frames: Tensor, bigram: Tensor, directions: int
) -> tuple[Tensor, Tensor]:
    """Return the logarithm of each utterance's total score, ``(batch,)``, and the trellis."""
    batch, time, classes = log_probs.shape
    width = round_up(classes, _CLASS_BLOCK)
    transitions = bigram.new_empty(2, width, width)
    kernels.launch(
        _lay_out_transitions,
        (width // _CLASS_BLOCK, width // _CLASS_BLOCK),
        bigram,
        transitions,
        classes,
        WIDTH=width,
        BLOCK=_CLASS_BLOCK,
        num_warps=8,
    )

    log_totals = bigram.new_empty(batch)
    trellis = bigram.new_empty(batch, 2, time + 1, _PLANES.value, width)
    kernels.launch(
        _denominator_recursion,
        (batch, directions),
        log_probs,
        log_probs.amax(2),
        frames,
        transitions,
        trellis,
        log_totals,
        time,
        classes,
        WIDTH=width,
        BLOCK=_CLASS_BLOCK,
        num_warps=_RECURSION_WARPS,
    )
    return log_totals, trellis


def weighted_occupancies(
    log_probs: Tensor, frames: Tensor, trellis: Tensor, losses: Tensor, weight: float
) -> Tensor:
    """Return ``weight`` times the denominator's occupancies, ``(batch, time, classes)``."""
    batch, time, classes = log_probs.shape
    occupancies = torch.empty_like(log_probs, dtype=torch.int32)
    kernels.launch(
        _denominator_occupancies,
        (triton.cdiv(time, _OCCUPANCY_FRAMES), batch),
        occupancies,
        frames,
        trellis,
        losses,
        float(weight),
        time,
        classes,
        WIDTH=trellis.shape[-1],
        BLOCK=_CLASS_BLOCK,
        FRAMES=_OCCUPANCY_FRAMES,
    )
    return occupancies


@triton.jit(do_not_specialize=["classes"])
def _lay_out_transitions(bigram, transitions, classes, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Store the bigram's probabilities as ``(direction, target, source)``, padded with zeros."""
    before = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    after = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists = (before < classes) & (after < classes)
    weights = tl.exp(tl.load(bigram + before * classes + after, mask=exists, other=-INFINITY))
    tl.store(transitions + after * WIDTH + before, weights)
    tl.store(transitions + (WIDTH + before) * WIDTH + after, weights)


@triton.jit(do_not_specialize=["frames", "time", "classes"])
def _denominator_recursion(
    log_probs,
    peaks,
    frames,
    transitions,
    trellis,
    log_totals,
    time,
    classes,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fill one utterance's trellis in one direction. The forward one also stores its total."""
    row = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1)
    is_forward = direction == 0
    frame_count = tl.load(frames + row).to(tl.int32)
    if (frame_count <= 0) | (frame_count > time):
        tl.store(log_totals + row, 0.0)  # the numerator says what such a row's loss is
        return

    block = tl.arange(0, BLOCK)
    transitions += direction * WIDTH * WIDTH
    scores = trellis + (row * 2 + direction) * (time + 1) * _PLANES * WIDTH
    for start in range(0, WIDTH, BLOCK):
        targets = start + block
        tl.store(scores + targets, tl.zeros([BLOCK], tl.float32))
        # Paths start in the blank of class 0.
        tl.store(scores + _BLANK_PLANE * WIDTH + targets, tl.where(targets == 0, 1.0, 0.0))

    frame = row * time + tl.where(is_forward, 0, frame_count - 1)
    log_scale = 0.0
    for _ in range(frame_count):
        peak = tl.load(peaks + frame).to(tl.float32)
        emissions = log_probs + frame * classes
        blank_emission = tl.load(emissions).to(tl.float32)
        next_scores = scores + _PLANES * WIDTH
        total = 1.0
        tl.debug_barrier()  # other threads stored the scores
        for start in range(0, WIDTH, BLOCK):
            targets = start + block
            is_phone = (targets > 0) & (targets < classes)
            emission = tl.load(emissions + targets, mask=is_phone, other=-INFINITY).to(tl.float32)
            repeating = tl.load(transitions + targets * (WIDTH + 1))
            in_phone = tl.load(scores + targets)
            in_blank = tl.load(scores + _BLANK_PLANE * WIDTH + targets)
            entering, total = _entering(scores, transitions, targets, WIDTH, BLOCK)

            scale = 1.0 / total
            arrival = (entering + in_phone * (1.0 - repeating)) * scale
            in_blank = (in_phone + in_blank) * scale * tl.exp(blank_emission - peak)
            tl.store(next_scores + targets, arrival * tl.exp(emission - peak))
            tl.store(next_scores + _BLANK_PLANE * WIDTH + targets, in_blank)
            tl.store(next_scores + _ARRIVAL_PLANE * WIDTH + targets, arrival)
            tl.store(next_scores + _ENTERING_PLANE * WIDTH + targets, entering * scale)
        log_scale += tl.log(total) + peak
        scores = next_scores
        frame += tl.where(is_forward, 1, -1)

    tl.debug_barrier()
    entering, total = _entering(scores, transitions, block, WIDTH, BLOCK)
    is_the_end = is_forward & (block == 0)
    tl.store(log_totals + row + block, log_scale + tl.log(entering), mask=is_the_end)


@triton.jit
def _entering(scores, transitions, targets, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Give the probability of entering each of the targets from any state, and all states' sum."""
    by_source = tl.zeros([BLOCK, BLOCK], tl.float32)
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        sources = start + tl.arange(0, BLOCK)
        in_either = tl.load(scores + sources) + tl.load(scores + _BLANK_PLANE * WIDTH + sources)
        weights = tl.load(transitions + targets[:, None] * WIDTH + sources[None, :])
        by_source += weights * in_either[None, :]
        totals += in_either
    return tl.sum(by_source, axis=1), tl.sum(totals, axis=0)


@triton.jit(do_not_specialize=["frames", "time", "classes"])
def _denominator_occupancies(
    occupancies,
    frames,
    trellis,
    losses,
    weight,
    time,
    classes,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FRAMES: tl.constexpr,
):
    """Store the classes' posteriors times ``weight``, for a block of one utterance's frames.

    Each frame is divided by its own total, so that the recursions' scales cancel.
    """
    row = tl.program_id(1).to(tl.int64)
    frame_count = tl.load(frames + row).to(tl.int32)
    steps = tl.program_id(0) * FRAMES + tl.arange(0, FRAMES)
    is_real = (steps < frame_count) & (frame_count <= time)
    forward = trellis + (row * 2 * (time + 1) + steps + 1) * _PLANES * WIDTH
    backward = trellis + ((row * 2 + 1) * (time + 1) + frame_count - steps) * _PLANES * WIDTH

    in_any_blank = tl.zeros([FRAMES], tl.float32)
    in_any_phone = tl.zeros([FRAMES], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        targets = start + tl.arange(0, BLOCK)[None, :]
        # A blank lies between the phones before it and the one that it comes before.
        in_blank = _joint(
            forward + _ENTERING_PLANE * WIDTH, backward + _BLANK_PLANE * WIDTH, targets, is_real
        )
        in_phone = _joint(forward + _ARRIVAL_PLANE * WIDTH, backward, targets, is_real)
        in_any_blank += tl.sum(in_blank, axis=1)
        in_any_phone += tl.sum(in_phone, axis=1)
    total = in_any_blank + in_any_phone
    is_sound = total > 0
    mark_failure(losses + row, is_real & ~is_sound)

    sums = occupancies + (row * time + steps[:, None]) * classes
    for start in range(0, WIDTH, BLOCK):
        targets = start + tl.arange(0, BLOCK)[None, :]
        in_phone = _joint(forward + _ARRIVAL_PLANE * WIDTH, backward, targets, is_real)
        posteriors = tl.where(targets == 0, in_any_blank[:, None], in_phone) / total[:, None]
        amounts = to_fixed_point(tl.where(is_sound[:, None], weight * posteriors, 0.0))
        tl.store(sums + targets, amounts, mask=(steps[:, None] < time) & (targets < classes))


@triton.jit
def _joint(forward, backward, targets, is_real):
    """Multiply a plane of each direction, as ``(frames, targets)``."""
    before = tl.load(forward[:, None] + targets, mask=is_real[:, None], other=0.0)
    after = tl.load(backward[:, None] + targets, mask=is_real[:, None], other=0.0)
    return before * after
