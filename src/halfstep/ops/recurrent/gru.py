"""The GRU cell on packed steps, forwards and backwards. Its reference is ``nn.GRUCell``.

Forwards, in PyTorch's order of the gates::

    input_r, input_z, input_n = from_input
    hidden_r, hidden_z, hidden_n = from_hidden
    reset = sigmoid(input_r + hidden_r)
    update = sigmoid(input_z + hidden_z)
    candidate = tanh(input_n + reset * hidden_n)
    hidden = (1 - update) * candidate + update * previous_hidden

Backwards, where ``grad_hidden`` includes ``next_grad_hidden * next_update``::

    grad_input_n = grad_hidden * (1 - update) * (1 - candidate^2)
    grad_hidden_n = grad_input_n * reset
    grad_input_r = grad_hidden_r = grad_input_n * hidden_n * reset * (1 - reset)
    grad_input_z = grad_hidden_z = grad_hidden * (previous_hidden - candidate) * update (1 - update)

This cell takes no noise on its state.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops.recurrent.cells import (
    BackwardCell,
    CellActivations,
    CellType,
    ForwardCell,
    StateNoise,
)
from halfstep.ops.recurrent.steps import PackedSteps, add_to_first_rows, first_rows
from halfstep.ops.tanh import tanh

_GATES = 3

# Each takes a gradient and the function's output, and writes to ``grad_input``.
_sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
_tanh_backward = torch.ops.aten.tanh_backward.grad_input


class _GateViews:
    """A step's two matmul results, split by gate. A loop keeps one, as views take long to make."""

    def __init__(self, from_input: Tensor, from_hidden: Tensor) -> None:
        self.from_input = from_input
        self.from_hidden = from_hidden
        width = from_input.shape[1] // _GATES
        sizes = [2 * width, width]
        self.hidden_rz, self.hidden_n = from_hidden.split_with_sizes(sizes, 1)
        self.input_rz, self.input_n = from_input.split_with_sizes(sizes, 1)
        self.reset, self.update = self.hidden_rz.chunk(2, 1)

    def next_state(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new hidden state and the candidate.

        Afterwards ``from_hidden`` holds ``reset``, ``update`` and ``hidden_n``.
        """
        self.hidden_rz.add_(self.input_rz).sigmoid_()
        candidate = torch.addcmul(self.input_n, self.reset, self.hidden_n)
        tanh(candidate, out=candidate)
        return torch.lerp(candidate, hidden, self.update), candidate


def gru_step(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> Tensor:
    """Compute the next hidden state, ``(rows, width)``. This overwrites ``from_hidden``."""
    hidden, _ = _GateViews(from_input, from_hidden).next_state(hidden)
    return hidden


class GruForward(ForwardCell):
    """A GRU going forwards. It saves ``reset``, ``update``, ``hidden_n`` and the candidate."""

    def __init__(self, steps: PackedSteps, noise: StateNoise | None, projected: Tensor) -> None:
        width = projected.shape[1] // _GATES
        super().__init__(steps, projected, width, inner_dtype=projected.dtype)
        self._gates = self._new_buffers(steps.batch)

    def _new_buffers(self, rows: int) -> _GateViews:
        buffer = self._hidden.new_empty(rows, _GATES * self.width)
        return _GateViews(from_input=torch.empty_like(buffer), from_hidden=buffer)

    def step(self, t: int, from_input: Tensor, from_hidden: Tensor) -> Tensor:
        """Return the hidden state after step ``t``."""
        rows = from_input.shape[0]
        if self._gates.from_input.shape[0] != rows:
            self._gates = self._new_buffers(rows)
        gates = self._gates
        gates.from_input.copy_(from_input)
        gates.from_hidden.copy_(from_hidden)
        self._hidden, candidate = gates.next_state(first_rows(self._hidden, rows))
        self._saved_gates[t].copy_(gates.from_hidden)
        self._saved_inner[t].copy_(candidate)
        return self._saved_hidden[t].copy_(self._hidden)


class _Factors(NamedTuple):
    """What turns the hidden state's gradient into the others.

    The first two are in the run's precision, and wait in their gradients' own place.
    """

    to_from_input: Tensor
    """``(frames, 3, width)``"""
    to_from_hidden: Tensor
    """``(frames, 3, width)``"""
    rounded_grad: Tensor
    """Room for the hidden state's gradient in the run's precision, ``(frames, width)``."""
    rounded_grad_by_gate: Tensor
    """The same, viewed as ``(frames, 1, width)``."""
    update: Tensor
    """In fp32."""


class GruBackward(BackwardCell):
    """A GRU going backwards."""

    def __init__(
        self, steps: PackedSteps, noise: StateNoise | None, activations: CellActivations
    ) -> None:
        super().__init__(steps, activations)
        self.grad_from_input = torch.empty_like(activations.gates)
        self.grad_from_hidden = torch.empty_like(activations.gates)
        self._grad_from_input_by_step = steps.split(self.grad_from_input)
        self._grad_from_hidden_by_step = steps.split(self.grad_from_hidden)
        self._carried_grad_hidden: Tensor | None = None

    def _compute_factors(self, frames: slice) -> _Factors:
        reset, update, hidden_n = self.activations.gates[frames].chunk(_GATES, 1)
        candidate = self.activations.inner[self.steps.batch :][frames]
        to_from_input = self.grad_from_input[frames].view(-1, _GATES, self.width)
        to_from_hidden = self.grad_from_hidden[frames].view(-1, _GATES, self.width)

        to_r, to_z, to_input_n = to_from_input.unbind(1)
        _tanh_backward(1 - update, candidate, grad_input=to_input_n)
        _sigmoid_backward(to_input_n * hidden_n, reset, grad_input=to_r)
        difference = self.steps.previous(self.activations.hidden, frames) - candidate
        _sigmoid_backward(difference, update, grad_input=to_z)
        to_from_hidden[:, :2] = to_from_input[:, :2]
        torch.mul(to_input_n, reset, out=to_from_hidden[:, 2])

        rounded_grad = torch.empty_like(difference)
        return _Factors(
            to_from_input=to_from_input,
            to_from_hidden=to_from_hidden,
            rounded_grad=rounded_grad,
            rounded_grad_by_gate=rounded_grad[:, None],
            update=update.to(self.state_dtype),
        )

    def step(self, t: int, grad_hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of ``from_input`` and ``from_hidden`` at step ``t``."""
        to_from_input, to_from_hidden, rounded_grad, grad_by_gate, update = self._pop_factors()
        add_to_first_rows(grad_hidden, self._carried_grad_hidden)
        rounded_grad.copy_(grad_hidden)
        to_from_input.mul_(grad_by_gate)
        to_from_hidden.mul_(grad_by_gate)
        self._carried_grad_hidden = grad_hidden.mul_(update)
        return self._grad_from_input_by_step[t], self._grad_from_hidden_by_step[t]


GRU = CellType(gates=_GATES, forward=GruForward, backward=GruBackward)
