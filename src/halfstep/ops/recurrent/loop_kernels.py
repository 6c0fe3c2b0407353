"""Triton kernels for the steps of a recurrent layer. ``loop`` launches them, and gives the shapes.

A program has a tile of ``ROWS`` rows and ``UNITS`` hidden units, in one direction. It takes the
hidden matmul for that tile, unless it is given cuBLAS's ``product``, and then the cell. A step
reads all units of the step before, so a launch has several steps only if a tile has all units.

The second direction goes through time backwards. Past a row's length its state is held at zero, so
that direction starts from zero at the row's last frame.
"""

import triton
import triton.language as tl

from halfstep.ops.recurrent.cell_kernels import (
    gru_backward,
    gru_forward,
    lstm_backward,
    lstm_forward,
)

_SIZES = ["first_step", "end_step", "time", "rows"]


@triton.jit
def _load(tensor, offsets, mask):
    return tl.load(tensor + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _wait_for_earlier_kernels():
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def _let_next_kernel_start():
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
    )


@triton.jit
def _own_counter(arrivals):
    return arrivals + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * 32


@triton.jit
def _arrive(arrivals):
    """Tell the programs of the same rows that this one has stored a step."""
    tl.debug_barrier()
    tl.atomic_add(_own_counter(arrivals), 1, sem="release")


@triton.jit
def _wait_for_other_units(arrivals, step):
    """Wait until all programs of the same rows have stored the steps before this one."""
    while tl.atomic_add(_own_counter(arrivals), 0, sem="acquire") < step * tl.num_programs(0):
        pass
    tl.debug_barrier()


@triton.jit
def _load_block(
    matrix, row, has_row, start, LENGTH: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr
):
    if SPLITS == 1:
        column = start + tl.arange(0, DEPTH)[None, :]
        pointers = matrix + row[:, None] * LENGTH + column
        mask = has_row[:, None]
    else:
        column = (
            start + tl.arange(0, SPLITS)[:, None, None] * DEPTH + tl.arange(0, DEPTH)[None, None, :]
        )
        pointers = matrix + row[None, :, None] * LENGTH + column
        mask = has_row[None, :, None]
    if LENGTH % (DEPTH * SPLITS) != 0:
        mask = mask & (column < LENGTH)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _matmul(
    x, x_row, has_x_row, weights, weight_row, has_weight_row, resident,
    LENGTH: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    if SPLITS == 1:
        product = tl.zeros((x_row.shape[0], weight_row.shape[0]), tl.float32)
    else:
        product = tl.zeros((SPLITS, x_row.shape[0], weight_row.shape[0]), tl.float32)
    for start in range(0, LENGTH, DEPTH * SPLITS):
        left = _load_block(x, x_row, has_x_row, start, LENGTH, DEPTH, SPLITS)
        if DEPTH * SPLITS >= LENGTH:
            right = resident
        else:
            right = _load_block(weights, weight_row, has_weight_row, start, LENGTH, DEPTH, SPLITS)
        if SPLITS == 1:
            product = tl.dot(left, tl.trans(right), product)
        else:
            product = tl.dot(left, tl.permute(right, (0, 2, 1)), product)
    if SPLITS == 1:
        result = product
    else:
        parts = tl.reshape(
            tl.permute(product, (1, 2, 0)), (x_row.shape[0], weight_row.shape[0], 2, 2)
        )
        even, odd = tl.split(parts)
        first, second = tl.split(even + odd)
        result = first + second
    return result


@triton.jit(do_not_specialize=_SIZES)
def forward_steps(
    projected, weights, biases, lengths, masks, product, outputs, gates, cells, hiddens,
    arrivals, first_step, end_step, time, rows,
    WIDTH: tl.constexpr, DIRECTIONS: tl.constexpr, GATES: tl.constexpr, IS_ZONEOUT: tl.constexpr,
    ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Fill ``outputs``, ``gates``, ``cells`` and ``hiddens`` for some steps."""
    if OVERLAPS:  # noqa: SIM102
        if first_step == 0:
            _wait_for_earlier_kernels()
    direction = tl.program_id(2)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :]
    has_row = row < rows
    inside = has_row[:, None] & (unit < WIDTH)

    # The product's columns hold a unit's four gates side by side. A GRU leaves the last empty.
    column = tl.program_id(0) * 4 * UNITS + tl.arange(0, 4 * UNITS)
    weight_row = (direction * GATES + column % 4) * WIDTH + column // 4
    has_weight_row = (column % 4 < GATES) & (column // 4 < WIDTH)
    resident = 0
    if product is None:  # noqa: SIM102
        if DEPTH * SPLITS >= WIDTH:
            resident = _load_block(weights, weight_row, has_weight_row, 0, WIDTH, DEPTH, SPLITS)
    if biases is not None:
        bias_at = direction * GATES * WIDTH + unit
        bias0 = _load(biases, bias_at, unit < WIDTH)
        bias1 = _load(biases, bias_at + WIDTH, unit < WIDTH)
        bias2 = _load(biases, bias_at + 2 * WIDTH, unit < WIDTH)
    if lengths is not None:
        length = tl.load(lengths + row, mask=has_row, other=0)[:, None]

    if UNITS < WIDTH and arrivals is None:
        end_step = first_step + 1
    for step in tl.range(first_step, end_step, num_stages=1):
        t = tl.where(direction == 0, step, time - 1 - step)
        frame = (t.to(tl.int64) * rows + row) * DIRECTIONS + direction
        previous_frame = frame - tl.where(direction == 0, rows, -rows) * DIRECTIONS
        at = frame[:, None] * WIDTH + unit
        previous_at = previous_frame[:, None] * WIDTH + unit
        has_previous = inside & (step > 0)

        input_at = frame[:, None] * (GATES * WIDTH) + unit
        input0 = _load(projected, input_at, inside)
        input1 = _load(projected, input_at + WIDTH, inside)
        input2 = _load(projected, input_at + 2 * WIDTH, inside)
        if GATES == 4:
            input3 = _load(projected, input_at + 3 * WIDTH, inside)
        if masks is not None:
            mask = _load(masks, at, inside)
        if OVERLAPS:
            _wait_for_earlier_kernels()
            _let_next_kernel_start()
        if arrivals is not None:
            _wait_for_other_units(arrivals, step)
        if cells is not None:
            previous_cell = _load(cells, previous_at, has_previous)
        if hiddens is not None:
            previous_hidden = _load(hiddens, previous_at, has_previous)

        if product is None:
            by_unit = _matmul(
                outputs, previous_frame, has_row & (step > 0), weights, weight_row, has_weight_row,
                resident, WIDTH, DEPTH, SPLITS,
            )  # fmt: skip
            even, odd = tl.split(tl.reshape(by_unit, (ROWS, UNITS, 2, 2)))
            product0, product2 = tl.split(even)
            product1, product3 = tl.split(odd)
        else:
            product_at = (direction * rows + row[:, None]) * (GATES * WIDTH) + unit
            product0 = _load(product, product_at, has_previous)
            product1 = _load(product, product_at + WIDTH, has_previous)
            product2 = _load(product, product_at + 2 * WIDTH, has_previous)
            if GATES == 4:
                product3 = _load(product, product_at + 3 * WIDTH, has_previous)

        if GATES == 4:
            gate0 = input0 + product0
            gate1 = input1 + product1
            gate2 = input2 + product2
            gate3 = input3 + product3
            hidden, cell = lstm_forward(gate0, gate1, gate2, gate3, previous_cell)
            if lengths is not None:
                cell = tl.where(t < length, cell, 0.0)
            tl.store(cells + at, cell, mask=inside)
        else:
            gate0 = input0 + product0 + bias0
            gate1 = input1 + product1 + bias1
            gate2 = input2
            gate3 = product2 + bias2
            hidden = gru_forward(gate0, gate1, gate2, gate3, previous_hidden)
        if IS_ZONEOUT:
            hidden += mask * (previous_hidden - hidden)
        elif masks is not None:
            hidden *= mask
        if lengths is not None:
            hidden = tl.where(t < length, hidden, 0.0)

        tl.store(outputs + at, hidden, mask=inside)
        if hiddens is not None:
            tl.store(hiddens + at, hidden, mask=inside)
        gate_at = frame[:, None] * (4 * WIDTH) + unit
        tl.store(gates + gate_at, gate0, mask=inside)
        tl.store(gates + gate_at + WIDTH, gate1, mask=inside)
        tl.store(gates + gate_at + 2 * WIDTH, gate2, mask=inside)
        tl.store(gates + gate_at + 3 * WIDTH, gate3, mask=inside)
        if arrivals is not None:
            _arrive(arrivals)
        elif UNITS >= WIDTH:
            tl.debug_barrier()  # the next step reads what other threads have stored


@triton.jit(do_not_specialize=_SIZES)
def backward_steps(
    grad_outputs, weights, lengths, masks, product, gates, states,
    grad_from_input, grad_from_hidden, grad_cells, grad_hiddens,
    arrivals, first_step, end_step, time, rows,
    WIDTH: tl.constexpr, DIRECTIONS: tl.constexpr, GATES: tl.constexpr, IS_ZONEOUT: tl.constexpr,
    ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Fill the gradients of both matmuls for some steps, which count from the last one forwards."""
    if OVERLAPS:  # noqa: SIM102
        if first_step == 0:
            _wait_for_earlier_kernels()
    direction = tl.program_id(2)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) * UNITS + tl.arange(0, UNITS)
    unit = column[None, :]
    has_row = row < rows
    inside = has_row[:, None] & (unit < WIDTH)
    state_at = (direction * rows + row[:, None]) * WIDTH + unit

    weight_row = direction * WIDTH + column
    resident = 0
    if product is None:  # noqa: SIM102
        if DEPTH * SPLITS >= GATES * WIDTH:
            resident = _load_block(
                weights, weight_row, column < WIDTH, 0, GATES * WIDTH, DEPTH, SPLITS
            )
    if lengths is not None:
        length = tl.load(lengths + row, mask=has_row, other=0)[:, None]

    if UNITS < WIDTH and arrivals is None:
        end_step = first_step + 1
    for step in tl.range(first_step, end_step, num_stages=1):
        t = tl.where(direction == 0, time - 1 - step, step)
        frame = (t.to(tl.int64) * rows + row) * DIRECTIONS + direction
        to_next_frame = tl.where(direction == 0, rows, -rows) * DIRECTIONS
        at = frame[:, None] * WIDTH + unit
        has_next = inside & (step > 0)
        # Steps take turns with two halves, so that no thread overwrites what another has to read.
        carry_to = state_at + step % 2 * (DIRECTIONS * rows * WIDTH)
        carried_at = state_at + (step + 1) % 2 * (DIRECTIONS * rows * WIDTH)

        gate_at = frame[:, None] * (4 * WIDTH) + unit
        gate0 = _load(gates, gate_at, inside)
        gate1 = _load(gates, gate_at + WIDTH, inside)
        gate2 = _load(gates, gate_at + 2 * WIDTH, inside)
        gate3 = _load(gates, gate_at + 3 * WIDTH, inside)
        previous = _load(states, at - to_next_frame * WIDTH, inside & (step < time - 1))
        grad_hidden = _load(grad_outputs, at, inside)
        if masks is not None:
            mask = _load(masks, at, inside)
        if OVERLAPS:
            _wait_for_earlier_kernels()
            _let_next_kernel_start()
        if arrivals is not None:
            _wait_for_other_units(arrivals, step)
        if grad_cells is not None:
            grad_cell = _load(grad_cells, carried_at, has_next)
        if grad_hiddens is not None:
            carried = _load(grad_hiddens, carried_at, has_next)

        if product is None:
            grad_hidden += _matmul(
                grad_from_hidden, frame + to_next_frame, has_row & (step > 0), weights, weight_row,
                column < WIDTH, resident, GATES * WIDTH, DEPTH, SPLITS,
            )  # fmt: skip
        else:
            grad_hidden += _load(product, state_at, has_next)
        if grad_hiddens is not None:
            grad_hidden += carried

        if lengths is not None:
            grad_hidden = tl.where(t < length, grad_hidden, 0.0)
        if IS_ZONEOUT:
            tl.store(grad_hiddens + carry_to, grad_hidden * mask, mask=inside)
            grad_hidden *= 1.0 - mask
        elif masks is not None:
            grad_hidden *= mask

        grad_at = frame[:, None] * (GATES * WIDTH) + unit
        if GATES == 4:
            if lengths is not None:
                grad_cell = tl.where(t < length, grad_cell, 0.0)
            grad0, grad1, grad2, grad3, grad_previous = lstm_backward(
                grad_hidden, grad_cell, gate0, gate1, gate2, gate3, previous
            )
            tl.store(grad_cells + carry_to, grad_previous, mask=inside)
            tl.store(grad_from_input + grad_at + 3 * WIDTH, grad3, mask=inside)
        else:
            grad0, grad1, grad2, grad3, grad_previous = gru_backward(
                grad_hidden, gate0, gate1, gate2, gate3, previous
            )
            tl.store(grad_hiddens + carry_to, grad_previous, mask=inside)
            tl.store(grad_from_hidden + grad_at, grad0, mask=inside)
            tl.store(grad_from_hidden + grad_at + WIDTH, grad1, mask=inside)
            tl.store(grad_from_hidden + grad_at + 2 * WIDTH, grad3, mask=inside)
        tl.store(grad_from_input + grad_at, grad0, mask=inside)
        tl.store(grad_from_input + grad_at + WIDTH, grad1, mask=inside)
        tl.store(grad_from_input + grad_at + 2 * WIDTH, grad2, mask=inside)
        if arrivals is not None:
            _arrive(arrivals)
        elif UNITS >= WIDTH:
            tl.debug_barrier()  # the next step reads what other threads have stored
