"""The Triton kernels around the joiner's matmuls, which ``fused_cells`` launches.

They work on a block: ``size`` frames of the flattened ``(batch, time)`` from ``first`` on, with all
positions. A block's tensors have a row for each of these cells. Padding counts for nothing: its
rows are written as 0, which adds nothing to a matmul.
"""

import triton
import triton.language as tl

from halfstep.ops.dropout_kernels import activate as activate_with_gate
from halfstep.ops.occupancy_kernels import INFINITY, LOWEST_PEAK
from halfstep.ops.recurrent.cell_kernels import sigmoid, tanh
from halfstep.ops.transducer.lattice_kernels import BLANK, FIRST_DURATION, LABEL

_UNSPECIALISED = ["frames", "counts", "first", "size", "time", "positions"]


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    """Return an activation of ``x``, and its slope."""
    if ACTIVATION == "relu":
        value = tl.where(x <= 0, 0.0, x)  # ``maximum`` would lose a NaN
        slope = tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "tanh":
        value = tanh(x)
        slope = 1.0 - value * value
    elif ACTIVATION == "sigmoid":
        value = sigmoid(x)
        slope = value * (1.0 - value)
    else:
        value, slope = activate_with_gate(x, ACTIVATION)
    return value, slope


@triton.jit(do_not_specialize=_UNSPECIALISED)
def join(
    hidden,
    grad_encoded,
    encoded,
    predicted,
    frames,
    counts,
    first,
    time,
    positions,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write some columns of the activations of one frame's cells to ``hidden``.

    Given ``grad_encoded``, ``hidden`` holds their gradient instead. That is taken back through the
    activation in place, and summed into the frame's gradient.
    """
    frame = first + tl.program_id(0).to(tl.int64)
    row = frame // time
    last_real = tl.where(frame % time < tl.load(frames + row), tl.load(counts + row), -1)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_column = columns < WIDTH
    of_frame = tl.load(encoded + frame * WIDTH + columns, mask=is_column).to(tl.float32)
    predicted += row * positions * WIDTH
    hidden += (frame - first) * positions * WIDTH

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, positions, ROWS):
        u = start + tl.arange(0, ROWS)[:, None]
        at = u * WIDTH + columns
        is_inside = (u < positions) & is_column
        is_real = is_inside & (u <= last_real)
        of_position = tl.load(predicted + at, mask=is_real, other=0.0).to(tl.float32)
        value, slope = _activate(of_frame + of_position, ACTIVATION)
        if grad_encoded is not None:
            value = slope * tl.load(hidden + at, mask=is_real, other=0.0).to(tl.float32)
        value = tl.where(is_real, value, 0.0)
        total += value
        tl.store(hidden + at, value, mask=is_inside)
    if grad_encoded is not None:
        tl.store(grad_encoded + frame * WIDTH + columns, tl.sum(total, axis=0)[None, :], is_column)


@triton.jit(do_not_specialize=["first", "size", "time", "positions"])
def sum_over_frames(
    grad_predicted,
    grad_summed,
    first,
    size,
    time,
    positions,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Add the block's share to some columns of the gradient of one utterance's position."""
    u = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < WIDTH
    row = first // time + tl.program_id(2)
    end = tl.minimum((row + 1) * time - first, size)

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(tl.maximum(row * time - first, 0), end, ROWS):
        steps = start + tl.arange(0, ROWS)[:, None]
        at = (steps.to(tl.int64) * positions + u) * WIDTH + columns[None, :]
        is_inside = (steps < end) & is_column[None, :]
        total += tl.load(grad_summed + at, mask=is_inside, other=0.0).to(tl.float32)
    gradient = grad_predicted + (row.to(tl.int64) * positions + u) * WIDTH + columns
    tl.store(gradient, tl.load(gradient, mask=is_column) + tl.sum(total, axis=0), mask=is_column)


@triton.jit
def _locate(in_block, frames, labels, counts, first, size, time, positions, BLANK_CLASS):
    """Say of some cells whether they are real, whether a label follows, and the label or blank."""
    frame = first + in_block // positions
    row = frame // time
    u = in_block % positions
    is_inside = in_block < size * positions
    count = tl.load(counts + row, mask=is_inside, other=-1)
    is_real = (frame % time < tl.load(frames + row, mask=is_inside, other=0)) & (u <= count)
    has_label = is_real & (u < count) & (u < positions - 1)
    label = tl.load(labels + row * (positions - 1) + u, mask=has_label, other=BLANK_CLASS)
    return is_real, has_label, label


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "labels"])
def score_cells(
    scores,
    log_sums,
    logits,
    frames,
    labels,
    counts,
    first,
    size,
    time,
    positions,
    BLANK_CLASS: tl.constexpr,
    CLASSES: tl.constexpr,
    DURATIONS: tl.constexpr,
    ARCS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write some cells' scores, and the logarithms of their softmaxes' denominators."""
    in_block = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_real, has_label, label = _locate(
        in_block, frames, labels, counts, first, size, time, positions, BLANK_CLASS
    )
    logits += in_block.to(tl.int64) * OUTPUTS

    peak = tl.full([ROWS], LOWEST_PEAK, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    for start in range(0, CLASSES, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        # A mask that ends with the padded row lets neighbours be loaded together.
        values = tl.load(logits[:, None] + columns, is_real[:, None] & (columns < OUTPUTS), 0.0)
        values = tl.where(columns < CLASSES, values.to(tl.float32), -INFINITY)
        new_peak = tl.maximum(peak, tl.max(values, axis=1))
        total *= tl.exp(peak - new_peak)
        total += tl.sum(tl.exp(values - new_peak[:, None]), axis=1)
        peak = new_peak
    log_total = tl.log(total)

    is_known = (label >= 0) & (label < CLASSES) & (label != BLANK_CLASS)
    of_blank = tl.load(logits + BLANK_CLASS, mask=is_real, other=0.0).to(tl.float32)
    of_label = tl.load(logits + label, mask=is_known, other=float("nan")).to(tl.float32)
    cells = first.to(tl.int64) * positions + in_block
    scores += cells * (FIRST_DURATION + DURATIONS)
    tl.store(log_sums + cells, peak + log_total, mask=is_real)
    tl.store(scores + BLANK, of_blank - peak - log_total, mask=is_real)
    tl.store(scores + LABEL, of_label - peak - log_total, mask=has_label)
    if DURATIONS > 0:
        arcs = tl.arange(0, ARCS)[None, :]
        is_duration = is_real[:, None] & (arcs < DURATIONS)
        durations = tl.load(logits[:, None] + CLASSES + arcs, is_duration, -INFINITY).to(tl.float32)
        durations -= tl.maximum(tl.max(durations, axis=1), LOWEST_PEAK)[:, None]
        durations -= tl.log(tl.sum(tl.exp(durations), axis=1))[:, None]
        tl.store(scores[:, None] + FIRST_DURATION + arcs, durations, mask=is_duration)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "labels"])
def logit_gradients(
    grad_scores,
    scores,
    log_sums,
    logits,
    frames,
    labels,
    counts,
    first,
    size,
    time,
    positions,
    BLANK_CLASS: tl.constexpr,
    CLASSES: tl.constexpr,
    DURATIONS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Overwrite a tile of the logits with their gradient."""
    in_block = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_real, _, label = _locate(
        in_block, frames, labels, counts, first, size, time, positions, BLANK_CLASS
    )
    cells = first.to(tl.int64) * positions + in_block
    cell_start = cells * (FIRST_DURATION + DURATIONS)
    grad_blank = tl.load(grad_scores + cell_start + BLANK, mask=is_real, other=0.0)
    grad_label = tl.load(grad_scores + cell_start + LABEL, mask=is_real, other=0.0)
    total = grad_blank + grad_label

    logits += in_block.to(tl.int64) * OUTPUTS + columns
    is_inside = (in_block < size * positions) & (columns < OUTPUTS)
    values = tl.load(logits, mask=is_inside & is_real, other=0.0).to(tl.float32)
    probabilities = tl.exp(values - tl.load(log_sums + cells, mask=is_real, other=0.0))
    gradients = tl.where(columns == BLANK_CLASS, grad_blank, 0.0) - total * probabilities
    gradients += tl.where(columns == label, grad_label, 0.0)
    gradients = tl.where(columns < CLASSES, gradients, 0.0)
    if DURATIONS > 0:
        is_duration = is_real & (columns >= CLASSES) & (columns < CLASSES + DURATIONS)
        at = cell_start + FIRST_DURATION + columns - CLASSES
        gradients += tl.load(grad_scores + at, mask=is_duration, other=0.0)
        gradients -= total * tl.exp(tl.load(scores + at, mask=is_duration, other=-INFINITY))
    tl.store(logits, gradients, mask=is_inside)
