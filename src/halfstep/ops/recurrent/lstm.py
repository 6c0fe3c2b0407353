"""The LSTM cell on packed steps, forwards and backwards. Its reference is ``nn.LSTMCell``.

Forwards, in PyTorch's order of the gates::

    i, f, g, o = from_input + from_hidden
    input_gate, forget_gate, output_gate = sigmoid(i), sigmoid(f), sigmoid(o)
    candidate = tanh(g)
    cell = forget_gate * previous_cell + input_gate * candidate
    hidden = output_gate * tanh(cell)

Backwards::

    grad_cell = grad_hidden * output_gate * tanh'(cell) + next_grad_cell * next_forget_gate
    grad_i = grad_cell * candidate * sigmoid'(i)
    grad_f = grad_cell * previous_cell * sigmoid'(f)
    grad_g = grad_cell * input_gate * tanh'(g)
    grad_o = grad_hidden * tanh(cell) * sigmoid'(o)
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops.dtypes import at_least_fp32
from halfstep.ops.recurrent.cells import (
    BackwardCell,
    CellActivations,
    CellType,
    ForwardCell,
    StateNoise,
)
from halfstep.ops.recurrent.steps import PackedSteps, add_to_first_rows, first_rows
from halfstep.ops.tanh import tanh

_GATES = 4

# Each takes a gradient and the function's output, and writes to ``grad_input``.
_sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
_tanh_backward = torch.ops.aten.tanh_backward.grad_input


class _GateBuffer(NamedTuple):
    """One step's gates in fp32, with views that are kept because they take long to make."""

    all: Tensor
    input_and_forget: Tensor
    input: Tensor
    forget: Tensor
    candidate: Tensor
    output: Tensor


class LstmForward(ForwardCell):
    """An LSTM going forwards. It saves the activated gates and the cell state."""

    def __init__(self, steps: PackedSteps, noise: StateNoise | None, projected: Tensor) -> None:
        width = projected.shape[1] // _GATES
        super().__init__(steps, projected, width, inner_dtype=at_least_fp32(projected.dtype))
        self._noise = noise
        self._masks = steps.split(noise.mask) if noise else ()
        self._cell = self._hidden  # zeros
        self._gates = self._new_buffer(steps.batch)

    def _new_buffer(self, rows: int) -> _GateBuffer:
        gates = self._hidden.new_empty(rows, _GATES * self.width)
        return _GateBuffer(gates, gates[:, : 2 * self.width], *gates.chunk(_GATES, 1))

    def step(self, t: int, from_input: Tensor, from_hidden: Tensor) -> Tensor:
        """Return the hidden state after step ``t``. This overwrites ``from_hidden``."""
        rows = from_input.shape[0]
        if self._gates.all.shape[0] != rows:
            self._gates = self._new_buffer(rows)
        gates = self._gates
        gates.all.copy_(from_hidden.add_(from_input))
        gates.input_and_forget.sigmoid_()
        cell = torch.mul(gates.forget, first_rows(self._cell, rows), out=self._saved_inner[t])
        self._cell = cell.addcmul_(gates.input, tanh(gates.candidate, out=gates.candidate))
        hidden = tanh(cell).mul_(gates.output.sigmoid_())
        if self._noise:
            hidden = self._noise.apply(self._masks[t], hidden, first_rows(self._hidden, rows))
            self._hidden = hidden
        self._saved_gates[t].copy_(gates.all)
        return self._saved_hidden[t].copy_(hidden)


class _Factors(NamedTuple):
    """What turns the gradients of the cell and hidden states into the others, in fp32."""

    to_gates: Tensor
    """``(frames, 4 * width)``, of which the next two are views."""
    cell_to_gates: Tensor
    """``(frames, 3, width)``: to ``i``, ``f`` and ``g``."""
    hidden_to_output_gate: Tensor
    hidden_to_cell: Tensor
    hidden_to_cell_by_gate: Tensor
    """The same, viewed as ``(frames, 1, width)``."""
    forget_gate: Tensor


class LstmBackward(BackwardCell):
    """An LSTM going backwards. Its two matmuls are added, so they have the same gradient."""

    def __init__(
        self, steps: PackedSteps, noise: StateNoise | None, activations: CellActivations
    ) -> None:
        super().__init__(steps, activations)
        self._noise = noise
        self._masks = steps.split(noise.mask) if noise else ()
        self.grad_from_input = self.grad_from_hidden = torch.empty_like(activations.gates)
        self._grad_gates = steps.split(self.grad_from_input)
        # What the next step passes back: through the cell state, and through zoneout.
        self._carried_grad_cell: Tensor | None = None
        self._carried_grad_hidden: Tensor | None = None

    def _compute_factors(self, frames: slice) -> _Factors:
        gates = self.activations.gates[frames].to(self.state_dtype)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(_GATES, 1)
        cells = self.activations.inner
        tanh_cell = tanh(cells[self.steps.batch :][frames])

        to_gates = gates.new_empty(len(gates), _GATES, self.width)
        to_i, to_f, to_g, to_o = to_gates.unbind(1)
        _sigmoid_backward(candidate, input_gate, grad_input=to_i)
        _sigmoid_backward(self.steps.previous(cells, frames), forget_gate, grad_input=to_f)
        _tanh_backward(input_gate, candidate, grad_input=to_g)
        _sigmoid_backward(tanh_cell, output_gate, grad_input=to_o)
        hidden_to_cell = _tanh_backward(output_gate, tanh_cell, grad_input=tanh_cell)
        if self._noise:
            mask = self._noise.mask[frames]
            through_noise = 1 - mask if self._noise.is_zoneout else mask
            to_o.mul_(through_noise)
            hidden_to_cell.mul_(through_noise)
        return _Factors(
            to_gates=to_gates.flatten(1),
            cell_to_gates=to_gates[:, :3],
            hidden_to_output_gate=to_o,
            hidden_to_cell=hidden_to_cell,
            hidden_to_cell_by_gate=hidden_to_cell[:, None],
            forget_gate=forget_gate,
        )

    def step(self, t: int, grad_hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gates' gradient at step ``t``, once for each matmul."""
        # Each of the ``_Factors`` is multiplied in place, and so becomes the gradient named here.
        grad_gates, grad_ifg, grad_o, grad_cell, grad_cell_by_gate, forget = self._pop_factors()
        if self._noise and self._noise.is_zoneout:
            add_to_first_rows(grad_hidden, self._carried_grad_hidden)
            self._carried_grad_hidden = grad_hidden * self._masks[t]
        grad_cell.mul_(grad_hidden)
        add_to_first_rows(grad_cell, self._carried_grad_cell)
        grad_ifg.mul_(grad_cell_by_gate)
        grad_o.mul_(grad_hidden)
        self._carried_grad_cell = grad_cell.mul_(forget)
        grad_gates = self._grad_gates[t].copy_(grad_gates)
        return grad_gates, grad_gates


LSTM = CellType(gates=_GATES, forward=LstmForward, backward=LstmBackward)
