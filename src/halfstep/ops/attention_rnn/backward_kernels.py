"""The Triton kernels of a step backwards, and the one that sums over the steps after the loop.

``packed`` has the equations, and ``launches`` the tensors' shapes. The activations, by far the
largest tensor, are never stored: each kernel that needs them makes them again.

No program reads what a program of the same launch stores. So what a kernel hands to its own next
launch has two slots, which the steps take in turns.
"""

import triton
import triton.language as tl

from halfstep.ops.attention_rnn.forward_kernels import (
    activate,
    load_by_symbol,
    load_filters,
    load_windows,
)
from halfstep.ops.recurrent.cell_kernels import (
    gru_backward,
    load_fp32,
    load_gates,
    lstm_backward,
    store_gates,
)


@triton.jit
def _add_splits(total, pointers, mask, stride, SPLITS: tl.constexpr):
    """Add the parts of a matmul whose inner dimension was split."""
    for split in tl.static_range(SPLITS):
        total += load_fp32(pointers + split * stride, mask)
    return total


@triton.jit(do_not_specialize=["step", "symbols"])
def attention_context_backward(
    grad_output_contexts,
    grad_output_weights,
    grad_state,
    grad_by_tap,
    values,
    attended_lengths,
    grad_cumulative,
    grad_contexts,
    grad_weights,
    step,
    symbols,
    HIDDEN: tl.constexpr,
    MEMORY: tl.constexpr,
    TAPS: tl.constexpr,
    SPLITS: tl.constexpr,
    SYMBOL_BLOCK: tl.constexpr,
    MEMORY_BLOCK: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
):
    """Gather the gradient of a block of one row's weights. The first also saves the context's."""
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    start = tl.program_id(1) * SYMBOL_BLOCK
    length = tl.load(attended_lengths + row)
    if start >= length:
        return
    frame = step.to(tl.int64) * rows + row
    symbol = start + tl.arange(0, SYMBOL_BLOCK)
    column = tl.arange(0, MEMORY_BLOCK)
    tap = tl.arange(0, TAP_BLOCK)[None, :]
    is_attended = symbol < length
    is_column = column < MEMORY

    value_block = load_by_symbol(values + row * symbols * MEMORY, symbol, column, length, MEMORY)
    grad_context = load_fp32(grad_output_contexts + frame * MEMORY + column, is_column)
    from_next_step = grad_state + row * (MEMORY + HIDDEN) + column
    stride = rows * (MEMORY + HIDDEN)
    grad_context = _add_splits(grad_context, from_next_step, is_column, stride, SPLITS)
    grad_weight = load_fp32(grad_output_weights + frame * symbols + symbol, is_attended)

    # At the next step, each tap of another symbol saw this one.
    viewer = symbol[:, None] + TAPS // 2 - tap
    saw = (viewer >= 0) & (viewer < length) & (tap < TAPS)
    by_tap = grad_by_tap + (2 * row * TAPS + tap) * symbols + viewer
    as_previous = load_fp32(by_tap, saw)
    as_cumulative = load_fp32(by_tap + TAPS * symbols, saw)
    slots = grad_cumulative + 2 * row * symbols + symbol
    grad_summed = load_fp32(slots + (step + 1) % 2 * symbols, is_attended)

    grad_summed += tl.sum(as_cumulative, 1)
    grad_weight += grad_summed + tl.sum(as_previous, 1)
    grad_weight += tl.sum(value_block * grad_context[None, :], 1)
    tl.store(slots + step % 2 * symbols, grad_summed, mask=is_attended)
    tl.store(grad_weights + row * symbols + symbol, grad_weight, mask=is_attended)
    tl.store(grad_contexts + frame * MEMORY + column, grad_context, mask=is_column & (start == 0))


@triton.jit
def _weighted_mean(weights, grad_weights, length, BLOCK: tl.constexpr):
    """Compute the term of the softmax's gradient that all of a row's symbols share."""
    products = tl.zeros((BLOCK,), tl.float32)
    start = 0
    while start < length:
        symbol = start + tl.arange(0, BLOCK)
        weight = load_fp32(weights + symbol, symbol < length)
        products += weight * load_fp32(grad_weights + symbol, symbol < length)
        start += BLOCK
    return tl.sum(products, 0)


@triton.jit(do_not_specialize=["step", "symbols"])
def attention_scores_backward(
    grad_weights,
    scores,
    queries,
    keys,
    weights,
    cumulative,
    location_kernel,
    score_weight,
    attended_lengths,
    scored_lengths,
    grad_scores,
    grad_query_parts,
    grad_by_tap,
    step,
    symbols,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    PRECISION: tl.constexpr,
    SYMBOL_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
):
    """Go back through the softmax and the tanh for a block of one row's symbols."""
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    start = tl.program_id(1) * SYMBOL_BLOCK
    length = tl.load(attended_lengths + row)
    scored_length = tl.load(scored_lengths + row)
    if start >= length:
        return
    frame = step.to(tl.int64) * rows + row
    symbol = start + tl.arange(0, SYMBOL_BLOCK)
    tap = tl.arange(0, TAP_BLOCK)
    previous = load_windows(weights + frame * symbols, symbol, tap, length, TAPS)
    summed = load_windows(cumulative + frame * symbols, symbol, tap, length, TAPS)

    own_weights = weights + (frame + rows) * symbols
    own_gradients = grad_weights + row * symbols
    is_scored = symbol < scored_length
    slope = load_fp32(own_weights + symbol, is_scored)
    if SIGMOID:  # the scores are the sigmoids' logarithms
        slope *= 1.0 - tl.exp(load_fp32(scores + frame * symbols + symbol, is_scored))
    grad_weight = load_fp32(own_gradients + symbol, is_scored)
    grad_score = slope * (
        grad_weight - _weighted_mean(own_weights, own_gradients, length, ROW_BLOCK)
    )

    part = row * tl.num_programs(1) + tl.program_id(1)
    to_previous = tl.zeros((SYMBOL_BLOCK, TAP_BLOCK), tl.float32)
    to_summed = tl.zeros((SYMBOL_BLOCK, TAP_BLOCK), tl.float32)
    for first_column in tl.range(0, WIDTH, WIDTH_BLOCK, num_stages=1):
        column = first_column + tl.arange(0, WIDTH_BLOCK)
        is_column = column < WIDTH
        key_block = load_by_symbol(keys + row * symbols * WIDTH, symbol, column, length, WIDTH)
        query = load_fp32(queries + frame * WIDTH + column, is_column)
        previous_filters, summed_filters = load_filters(location_kernel, tap, column, TAPS, WIDTH)
        weight = load_fp32(score_weight + column, is_column)

        activations = activate(
            key_block, query, previous, previous_filters, summed, summed_filters, PRECISION
        )
        grad_sum = grad_score[:, None] * weight[None, :] * (1.0 - activations * activations)
        tl.store(grad_query_parts + part * WIDTH + column, tl.sum(grad_sum, 0), mask=is_column)
        to_previous = tl.dot(
            grad_sum, tl.trans(previous_filters), to_previous, input_precision=PRECISION
        )
        to_summed = tl.dot(grad_sum, tl.trans(summed_filters), to_summed, input_precision=PRECISION)

    tl.store(grad_scores + frame * symbols + symbol, grad_score, mask=symbol < length)
    by_tap = grad_by_tap + (2 * row * TAPS + tap[None, :]) * symbols + symbol[:, None]
    is_tap = (symbol < length)[:, None] & (tap < TAPS)[None, :]
    tl.store(by_tap, to_previous, mask=is_tap)
    tl.store(by_tap + TAPS * symbols, to_summed, mask=is_tap)


@triton.jit(do_not_specialize=["step", "rows", "parts"])
def attention_cell_backward(
    grad_output_hidden,
    grad_state,
    grad_query_parts,
    masks,
    query_weight,
    gates,
    carried,
    grad_carried,
    grad_queries,
    grad_gates,
    step,
    rows,
    parts,
    HIDDEN: tl.constexpr,
    MEMORY: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    IS_LSTM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    UNIT_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    PART_BLOCK: tl.constexpr,
):
    """Go back through a block of the cell. The first units also save the queries' gradient."""
    row = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    unit = tl.program_id(1) * UNIT_BLOCK + tl.arange(0, UNIT_BLOCK)[None, :]
    column = tl.arange(0, WIDTH_BLOCK)
    frame = step.to(tl.int64) * rows + row
    is_inside = (row < rows) & (unit < HIDDEN)
    is_query = (row < rows) & (column < WIDTH)[None, :]
    in_gates = frame * (4 * HIDDEN) + unit
    in_hidden = frame * HIDDEN + unit

    weight_mask = (column < WIDTH)[:, None] & (unit < HIDDEN)
    weight = load_fp32(query_weight + column[:, None] * HIDDEN + unit, weight_mask)
    first, second, third, fourth = load_gates(gates + in_gates, is_inside, HIDDEN)
    previous = load_fp32(carried + in_hidden, is_inside)
    slots = grad_carried + 2 * row * HIDDEN + unit
    grad_carry = load_fp32(slots + (step + 1) % 2 * HIDDEN, is_inside)
    grad_hidden = load_fp32(grad_output_hidden + in_hidden, is_inside)
    from_next_step = grad_state + row * (MEMORY + HIDDEN) + MEMORY + unit
    stride = rows * (MEMORY + HIDDEN)
    grad_hidden = _add_splits(grad_hidden, from_next_step, is_inside, stride, SPLITS)
    mask = 1.0 if masks is None else load_fp32(masks + in_hidden, is_inside)

    grad_query = tl.zeros((ROW_BLOCK, WIDTH_BLOCK), tl.float32)
    start = 0
    while start < parts:
        for offset in tl.static_range(PART_BLOCK):  # unrolled, so that the loads wait together
            part = start + offset
            in_parts = (row * parts + part) * WIDTH + column[None, :]
            grad_query += load_fp32(grad_query_parts + in_parts, is_query & (part < parts))
        start += PART_BLOCK
    saves_query = is_query & (tl.program_id(1) == 0)
    tl.store(grad_queries + frame * WIDTH + column[None, :], grad_query, mask=saves_query)
    grad_hidden += tl.dot(grad_query, weight, input_precision=PRECISION)

    if IS_LSTM:
        grad0, grad1, grad2, grad3, grad_previous = lstm_backward(
            grad_hidden * mask, grad_carry, first, second, third, fourth, previous
        )
    else:
        grad0, grad1, grad2, grad3, grad_previous = gru_backward(
            grad_hidden + grad_carry, first, second, third, fourth, previous
        )
    store_gates(grad_gates + in_gates, grad0, grad1, grad2, grad3, is_inside, HIDDEN)
    tl.store(slots + step % 2 * HIDDEN, grad_previous, mask=is_inside)


@triton.jit(do_not_specialize=["time", "rows", "symbols"])
def attention_sums_backward(
    grad_scores,
    queries,
    keys,
    weights,
    cumulative,
    location_kernel,
    score_weight,
    attended_lengths,
    grad_keys,
    grad_location_kernel,
    grad_score_weight,
    time,
    rows,
    symbols,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    PRECISION: tl.constexpr,
    SYMBOL_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
):
    """Sum the gradients of what all steps read, over a block of one row's symbols and columns.

    Several programs share a row's steps in turns, and each stores its own sums.
    """
    row = tl.program_id(0) % rows
    start = tl.program_id(1) * SYMBOL_BLOCK
    length = tl.load(attended_lengths + row)
    if start >= length:
        return
    symbol = start + tl.arange(0, SYMBOL_BLOCK)
    column = tl.program_id(2) * WIDTH_BLOCK + tl.arange(0, WIDTH_BLOCK)
    tap = tl.arange(0, TAP_BLOCK)
    is_column = column < WIDTH
    key_block = load_by_symbol(keys + row * symbols * WIDTH, symbol, column, length, WIDTH)
    previous_filters, summed_filters = load_filters(location_kernel, tap, column, TAPS, WIDTH)

    to_keys = tl.zeros((SYMBOL_BLOCK, WIDTH_BLOCK), tl.float32)
    to_weight = tl.zeros((SYMBOL_BLOCK, WIDTH_BLOCK), tl.float32)
    to_previous = tl.zeros((TAP_BLOCK, WIDTH_BLOCK), tl.float32)
    to_summed = tl.zeros((TAP_BLOCK, WIDTH_BLOCK), tl.float32)
    frame = tl.program_id(0).to(tl.int64)
    while frame < time * rows:
        grad_score = load_fp32(grad_scores + frame * symbols + symbol, symbol < length)[:, None]
        query = load_fp32(queries + frame * WIDTH + column, is_column)
        previous = load_windows(weights + frame * symbols, symbol, tap, length, TAPS)
        summed = load_windows(cumulative + frame * symbols, symbol, tap, length, TAPS)
        activations = activate(
            key_block, query, previous, previous_filters, summed, summed_filters, PRECISION
        )
        to_weight += grad_score * activations
        grad_sum = grad_score * (1.0 - activations * activations)  # but for ``score_weight``
        to_keys += grad_sum
        to_previous = tl.dot(tl.trans(previous), grad_sum, to_previous, input_precision=PRECISION)
        to_summed = tl.dot(tl.trans(summed), grad_sum, to_summed, input_precision=PRECISION)
        frame += tl.num_programs(0)

    weight = load_fp32(score_weight + column, is_column)[None, :]
    in_keys = (tl.program_id(0) * symbols + symbol[:, None]) * WIDTH + column[None, :]
    is_key = (symbol < length)[:, None] & is_column[None, :]
    tl.store(grad_keys + in_keys, to_keys * weight, mask=is_key)
    part = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(grad_score_weight + part * WIDTH + column, tl.sum(to_weight, 0), mask=is_column)
    filters = grad_location_kernel + (2 * part * TAPS + tap[:, None]) * WIDTH + column[None, :]
    is_filter = (tap < TAPS)[:, None] & is_column[None, :]
    tl.store(filters, to_previous * weight, mask=is_filter)
    tl.store(filters + TAPS * WIDTH, to_summed * weight, mask=is_filter)
