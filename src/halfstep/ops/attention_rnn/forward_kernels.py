"""The Triton kernels of a step forwards: the cell, the scores, and the context.

``launches`` gives the tensors' shapes. A kernel takes the tensors of all steps and the step's
number, so that the loop makes no views. No program reads what a program of the same launch stores.
"""

import triton
import triton.language as tl

from halfstep.ops.recurrent.cell_kernels import (
    gru_forward,
    load_fp32,
    load_gates,
    lstm_forward,
    store_gates,
    tanh,
)


@triton.jit
def load_windows(history, symbol, tap, length, TAPS: tl.constexpr):
    """Load what each symbol's taps see of one row of a history: ``(symbols, taps)``."""
    seen = symbol[:, None] + tap[None, :] - TAPS // 2
    return load_fp32(history + seen, (seen >= 0) & (seen < length) & (tap < TAPS)[None, :])


@triton.jit
def load_filters(location_kernel, tap, column, TAPS: tl.constexpr, WIDTH: tl.constexpr):
    """Load the filters of the previous and of the cumulative weights, each ``(taps, columns)``."""
    pointers = location_kernel + tap[:, None] * WIDTH + column[None, :]
    mask = (tap < TAPS)[:, None] & (column < WIDTH)[None, :]
    return load_fp32(pointers, mask), load_fp32(pointers + TAPS * WIDTH, mask)


@triton.jit
def load_by_symbol(matrix, symbol, column, length, WIDTH: tl.constexpr):
    """Load ``(symbols, columns)`` of one row's keys or values."""
    mask = (symbol < length)[:, None] & (column < WIDTH)[None, :]
    return load_fp32(matrix + symbol[:, None] * WIDTH + column[None, :], mask)


@triton.jit
def activate(
    keys, query, previous, previous_filters, cumulative, cumulative_filters, PRECISION: tl.constexpr
):
    """Compute what is scored, ``(symbols, columns)``, from the windows of both histories."""
    total = keys + query[None, :]
    total = tl.dot(previous, previous_filters, total, input_precision=PRECISION)
    total = tl.dot(cumulative, cumulative_filters, total, input_precision=PRECISION)
    return tanh(total)


@triton.jit(do_not_specialize=["step", "rows"])
def attention_cell_forward(
    projected,
    from_state,
    masks,
    query_weight,
    gates,
    carried,
    states,
    query_parts,
    step,
    rows,
    HIDDEN: tl.constexpr,
    MEMORY: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_LSTM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    UNIT_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
):
    """Advance a block of the cell's rows and units, and store those units' part of the queries."""
    row = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    unit = tl.program_id(1) * UNIT_BLOCK + tl.arange(0, UNIT_BLOCK)
    column = tl.arange(0, WIDTH_BLOCK)[None, :]
    frame = step.to(tl.int64) * rows + row
    is_inside = (row < rows) & (unit < HIDDEN)[None, :]
    in_gates = frame * (4 * HIDDEN) + unit[None, :]
    in_hidden = frame * HIDDEN + unit[None, :]

    weight_mask = (unit < HIDDEN)[:, None] & (column < WIDTH)
    weight = load_fp32(query_weight + column * HIDDEN + unit[:, None], weight_mask)
    previous = load_fp32(carried + in_hidden, is_inside)
    first, second, third, fourth = load_gates(projected + in_gates, is_inside, HIDDEN)
    recurrent = from_state + row * (4 * HIDDEN) + unit[None, :]
    first += load_fp32(recurrent, is_inside)
    second += load_fp32(recurrent + HIDDEN, is_inside)
    third += load_fp32(recurrent + 2 * HIDDEN, is_inside)
    fourth += load_fp32(recurrent + 3 * HIDDEN, is_inside)

    if IS_LSTM:
        hidden, to_carry = lstm_forward(first, second, third, fourth, previous)
        if masks is not None:
            hidden *= load_fp32(masks + in_hidden, is_inside)
    else:
        hidden = gru_forward(first, second, third, fourth, previous)
        to_carry = hidden

    store_gates(gates + in_gates, first, second, third, fourth, is_inside, HIDDEN)
    tl.store(carried + in_hidden + rows * HIDDEN, to_carry, mask=is_inside)
    in_states = (frame + rows) * (MEMORY + HIDDEN) + MEMORY + unit[None, :]
    tl.store(states + in_states, hidden, mask=is_inside)

    # A sum of one term, or Triton has each warp compute the whole cell as the matmul's operand.
    hidden = tl.sum(hidden[:, :, None], 2)
    query_part = tl.dot(hidden, weight, input_precision=PRECISION)
    part = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(query_parts + part * WIDTH + column, query_part, mask=(row < rows) & (column < WIDTH))


@triton.jit(do_not_specialize=["step", "symbols"])
def attention_scores_forward(
    query_parts,
    keys,
    weights,
    cumulative,
    location_kernel,
    score_weight,
    attended_lengths,
    scored_lengths,
    queries,
    scores,
    step,
    symbols,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    PARTS: tl.constexpr,
    SIGMOID: tl.constexpr,
    PRECISION: tl.constexpr,
    SYMBOL_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
    PART_BLOCK: tl.constexpr,
):
    """Score a block of one row's symbols for the softmax. The first block also saves the query."""
    row = tl.program_id(0)
    start = tl.program_id(1) * SYMBOL_BLOCK
    length = tl.load(attended_lengths + row)
    scored_length = tl.load(scored_lengths + row)
    if start >= length:
        return
    frame = step.to(tl.int64) * tl.num_programs(0) + row
    symbol = start + tl.arange(0, SYMBOL_BLOCK)
    tap = tl.arange(0, TAP_BLOCK)
    part = tl.arange(0, PART_BLOCK)[:, None]
    previous = load_windows(weights + frame * symbols, symbol, tap, length, TAPS)
    summed = load_windows(cumulative + frame * symbols, symbol, tap, length, TAPS)

    score = tl.zeros((SYMBOL_BLOCK,), tl.float32)
    for first_column in tl.range(0, WIDTH, WIDTH_BLOCK, num_stages=1):
        column = first_column + tl.arange(0, WIDTH_BLOCK)
        is_column = column < WIDTH
        in_parts = (row * PARTS + part) * WIDTH + column[None, :]
        parts = load_fp32(query_parts + in_parts, (part < PARTS) & is_column[None, :])
        key_block = load_by_symbol(keys + row * symbols * WIDTH, symbol, column, length, WIDTH)
        previous_filters, summed_filters = load_filters(location_kernel, tap, column, TAPS, WIDTH)
        weight = load_fp32(score_weight + column, is_column)

        query = tl.sum(parts, 0)
        tl.store(queries + frame * WIDTH + column, query, mask=is_column & (start == 0))
        activations = activate(
            key_block, query, previous, previous_filters, summed, summed_filters, PRECISION
        )
        score += tl.sum(activations * weight[None, :], 1)
    if SIGMOID:  # its logarithm, so that the softmax normalises the sigmoids
        score = tl.minimum(score, 0.0) - tl.log(1.0 + tl.exp(-tl.abs(score)))
    score = tl.where(symbol < scored_length, score, 0.0)
    tl.store(scores + frame * symbols + symbol, score, mask=symbol < length)


@triton.jit(do_not_specialize=["step", "symbols"])
def attention_context_forward(
    scores,
    values,
    attended_lengths,
    states,
    weights,
    cumulative,
    step,
    symbols,
    HIDDEN: tl.constexpr,
    MEMORY: tl.constexpr,
    SYMBOL_BLOCK: tl.constexpr,
    MEMORY_BLOCK: tl.constexpr,
):
    """Take one row's softmax, and compute a block of its context.

    One more program for each row has no such block, and stores the weights and their running sum.
    """
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    frame = step.to(tl.int64) * rows + row
    length = tl.load(attended_lengths + row)
    column = tl.program_id(1) * MEMORY_BLOCK + tl.arange(0, MEMORY_BLOCK)
    scores += frame * symbols
    values += row * symbols * MEMORY

    # The sums are rescaled whenever the peak rises, so one pass over the symbols is enough.
    peak = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    context = tl.zeros((MEMORY_BLOCK,), tl.float32)
    start = 0
    while start < length:
        symbol = start + tl.arange(0, SYMBOL_BLOCK)
        score = tl.load(scores + symbol, mask=symbol < length, other=float("-inf"))
        value_block = load_by_symbol(values, symbol, column, length, MEMORY)
        new_peak = tl.maximum(peak, tl.max(score, 0))
        rescale = tl.exp(peak - new_peak)
        share = tl.exp(score - new_peak)
        total = total * rescale + tl.sum(share, 0)
        context = context * rescale + tl.sum(share[:, None] * value_block, 0)
        peak = new_peak
        start += SYMBOL_BLOCK
    in_states = (frame + rows) * (MEMORY + HIDDEN) + column
    tl.store(states + in_states, context / total, mask=column < MEMORY)

    if tl.program_id(1) == tl.num_programs(1) - 1:
        start = 0
        while start < length:
            symbol = start + tl.arange(0, SYMBOL_BLOCK)
            is_attended = symbol < length
            weight = tl.exp(load_fp32(scores + symbol, is_attended) - peak) / total
            summed = load_fp32(cumulative + frame * symbols + symbol, is_attended)
            in_next = (frame + rows) * symbols + symbol
            tl.store(weights + in_next, weight, mask=is_attended)
            tl.store(cumulative + in_next, summed + weight, mask=is_attended)
            start += SYMBOL_BLOCK
