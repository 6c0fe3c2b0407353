"""Triton kernels for one step of a recurrent layer. ``loop`` launches them, and gives the shapes.

A program has a block of the flattened ``(rows, width)``, in one direction. It reads the hidden
matmul's result from ``product``, and leaves what the next step multiplies in ``operand``.

The second direction goes through time backwards. Past a row's length its state is held at zero, so
that direction starts from zero at the row's last frame.
"""

import triton
import triton.language as tl

from halfstep.ops.recurrent.cell_kernels import (
    gru_backward,
    gru_forward,
    load_fp32,
    load_gates,
    lstm_backward,
    lstm_forward,
    store_gates,
)

_SIZES = ["step", "time", "rows"]


@triton.jit
def _store_gru_gates(pointers, reset, update, candidate, mask, WIDTH: tl.constexpr):
    tl.store(pointers, reset, mask=mask)
    tl.store(pointers + WIDTH, update, mask=mask)
    tl.store(pointers + 2 * WIDTH, candidate, mask=mask)


@triton.jit
def _load_gru_gates(pointers, mask, WIDTH: tl.constexpr):
    reset = load_fp32(pointers, mask)
    update = load_fp32(pointers + WIDTH, mask)
    candidate = load_fp32(pointers + 2 * WIDTH, mask)
    return reset, update, candidate


@triton.jit(do_not_specialize=_SIZES)
def recurrence_forward(
    projected,
    biases,
    lengths,
    masks,
    product,
    operand,
    outputs,
    gates,
    cells,
    hiddens,
    step,
    time,
    rows,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    IS_ZONEOUT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fill one step of ``outputs``, ``gates``, ``cells`` and ``hiddens``."""
    direction = tl.program_id(1)
    directions = tl.num_programs(1)
    element = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = element // WIDTH
    unit = element % WIDTH
    is_inside = row < rows
    has_previous = is_inside & (step > 0)

    t = tl.where(direction == 0, step, time - 1 - step)
    frame = (t.to(tl.int64) * rows + row) * directions + direction
    at = frame * WIDTH + unit
    previous_at = at - tl.where(direction == 0, rows, -rows) * directions * WIDTH
    step_row = direction * rows + row
    from_input = projected + frame * (GATES * WIDTH) + unit
    from_hidden = product + step_row * (GATES * WIDTH) + unit
    is_real = is_inside
    if lengths is not None:
        is_real = t < tl.load(lengths + row, mask=is_inside, other=0)
    if hiddens is not None:
        previous_hidden = load_fp32(hiddens + previous_at, has_previous)

    if GATES == 4:
        previous_cell = load_fp32(cells + previous_at, has_previous)
        first, second, third, fourth = load_gates(from_input, is_inside, WIDTH)
        i, f, g, o = load_gates(from_hidden, has_previous, WIDTH)
        first += i
        second += f
        third += g
        fourth += o
        hidden, cell = lstm_forward(first, second, third, fourth, previous_cell)
        tl.store(cells + at, tl.where(is_real, cell, 0.0), mask=is_inside)
    else:
        first, second, third = _load_gru_gates(from_input, is_inside, WIDTH)
        r, z, n = _load_gru_gates(from_hidden, has_previous, WIDTH)
        own_biases = biases + direction * (GATES * WIDTH) + unit
        r_bias, z_bias, n_bias = _load_gru_gates(own_biases, is_inside, WIDTH)
        first += r + r_bias
        second += z + z_bias
        fourth = n + n_bias
        hidden = gru_forward(first, second, third, fourth, previous_hidden)

    if IS_ZONEOUT:
        hidden += load_fp32(masks + at, is_inside) * (previous_hidden - hidden)
    elif masks is not None:
        hidden *= load_fp32(masks + at, is_inside)
    hidden = tl.where(is_real, hidden, 0.0)

    store_gates(gates + frame * (4 * WIDTH) + unit, first, second, third, fourth, is_inside, WIDTH)
    tl.store(outputs + at, hidden, mask=is_inside)
    tl.store(operand + step_row * WIDTH + unit, hidden, mask=is_inside)
    if hiddens is not None:
        tl.store(hiddens + at, hidden, mask=is_inside)


@triton.jit(do_not_specialize=_SIZES)
def recurrence_backward(
    grad_outputs,
    lengths,
    masks,
    gates,
    states,
    product,
    operand,
    grad_from_input,
    grad_from_hidden,
    grad_cells,
    grad_hiddens,
    step,
    time,
    rows,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    IS_ZONEOUT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fill one step of both matmuls' gradients. Step 0 is the forward pass's last."""
    direction = tl.program_id(1)
    directions = tl.num_programs(1)
    element = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = element // WIDTH
    unit = element % WIDTH
    is_inside = row < rows
    has_next = is_inside & (step > 0)

    t = tl.where(direction == 0, time - 1 - step, step)
    frame = (t.to(tl.int64) * rows + row) * directions + direction
    at = frame * WIDTH + unit
    previous_at = at - tl.where(direction == 0, rows, -rows) * directions * WIDTH
    step_row = direction * rows + row
    state_at = step_row * WIDTH + unit
    # Steps take turns with two slots, so that no thread overwrites what another has to read.
    slot_size = directions * rows * WIDTH
    carry_to = state_at + step % 2 * slot_size
    carried_at = state_at + (step + 1) % 2 * slot_size
    is_real = is_inside
    if lengths is not None:
        is_real = t < tl.load(lengths + row, mask=is_inside, other=0)

    first, second, third, fourth = load_gates(gates + frame * (4 * WIDTH) + unit, is_inside, WIDTH)
    previous = load_fp32(states + previous_at, is_inside & (step < time - 1))
    grad_hidden = load_fp32(grad_outputs + at, is_inside) + load_fp32(product + state_at, has_next)
    if grad_hiddens is not None:
        grad_hidden += load_fp32(grad_hiddens + carried_at, has_next)
    grad_hidden = tl.where(is_real, grad_hidden, 0.0)
    if IS_ZONEOUT:
        mask = load_fp32(masks + at, is_inside)
        tl.store(grad_hiddens + carry_to, grad_hidden * mask, mask=is_inside)
        grad_hidden *= 1.0 - mask
    elif masks is not None:
        grad_hidden *= load_fp32(masks + at, is_inside)

    in_gates = frame * (GATES * WIDTH) + unit
    in_operand = operand + step_row * (GATES * WIDTH) + unit
    if GATES == 4:
        grad_cell = tl.where(is_real, load_fp32(grad_cells + carried_at, has_next), 0.0)
        i, f, g, o, grad_previous = lstm_backward(
            grad_hidden, grad_cell, first, second, third, fourth, previous
        )
        tl.store(grad_cells + carry_to, grad_previous, mask=is_inside)
        store_gates(grad_from_input + in_gates, i, f, g, o, is_inside, WIDTH)
        store_gates(in_operand, i, f, g, o, is_inside, WIDTH)
    else:
        r, z, input_n, hidden_n, grad_previous = gru_backward(
            grad_hidden, first, second, third, fourth, previous
        )
        tl.store(grad_hiddens + carry_to, grad_previous, mask=is_inside)
        _store_gru_gates(grad_from_input + in_gates, r, z, input_n, is_inside, WIDTH)
        _store_gru_gates(grad_from_hidden + in_gates, r, z, hidden_n, is_inside, WIDTH)
        _store_gru_gates(in_operand, r, z, hidden_n, is_inside, WIDTH)
