"""LSTM and GRU cells on a fixed number of rows, which is what a CUDA graph can hold.

They go through one chunk of steps, inside a body of ``graphs.scan``, which passes tensors by name.
The equations and names are those of ``lstm`` and ``gru``. Here too the matmuls' results are in the
run's precision, and the state is in fp32.

``cell_state`` is an LSTM's. For a GRU it is the hidden state again, so that both carry the same.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.dtypes import at_least_fp32
from halfstep.runtime.cuda.graphs import Tensors

aten = torch.ops.aten


@dataclass(frozen=True)
class CellSettings:
    """The choices that a recorded graph depends on."""

    is_lstm: bool
    is_zoneout: bool


class _LstmValues(NamedTuple):
    """An LSTM's activations, in fp32."""

    input_gate: Tensor
    forget_gate: Tensor
    output_gate: Tensor
    candidate: Tensor
    cell_state: Tensor


def _activate_lstm(gates: Tensor, previous_cell: Tensor) -> _LstmValues:
    """Activate ``gates (..., 4 * width)``, the sum of both matmuls."""
    gates = gates.to(previous_cell.dtype)
    input_gate, forget_gate, _, output_gate = gates.sigmoid().chunk(4, -1)
    candidate = gates.chunk(4, -1)[2].tanh()
    cell_state = (forget_gate * previous_cell).addcmul_(input_gate, candidate)
    return _LstmValues(input_gate, forget_gate, output_gate, candidate, cell_state)


class _GruValues(NamedTuple):
    """A GRU's activations, in fp32."""

    reset: Tensor
    update: Tensor
    hidden_n: Tensor
    candidate: Tensor


def _activate_gru(gates: Tensor) -> _GruValues:
    """Activate ``gates (..., 6 * width)``, both matmuls side by side."""
    width = gates.shape[-1] // 6
    gates = gates.to(at_least_fp32(gates.dtype))
    sizes = [2 * width, width, 2 * width, width]
    input_rz, input_n, hidden_rz, hidden_n = gates.split_with_sizes(sizes, -1)
    reset, update = (input_rz + hidden_rz).sigmoid_().chunk(2, -1)
    candidate = torch.addcmul(input_n, reset, hidden_n).tanh_()
    return _GruValues(reset, update, hidden_n, candidate)


class ChunkForward:
    """A cell going forwards through one chunk. ``masks (steps, rows, width)`` is for an LSTM."""

    def __init__(
        self,
        cell_settings: CellSettings,
        hidden_weight: Tensor,
        hidden_bias: Tensor | None,
        hidden: Tensor,
        cell_state: Tensor,
        masks: Tensor | None,
    ) -> None:
        self._settings = cell_settings
        self._hidden_weight = hidden_weight
        self._hidden_bias = hidden_bias
        self._masks = masks
        self._hidden = hidden
        self._cell_state = cell_state
        self._output = hidden.to(hidden_weight.dtype)
        self._saved_outputs: list[Tensor] = []
        self._saved_gates: list[Tensor] = []
        self._saved_cell_states: list[Tensor] = []

    def step(self, from_input: Tensor) -> Tensor:
        """Return the next hidden state, ``(rows, width)``, in the run's precision."""
        from_hidden = F.linear(self._output, self._hidden_weight, self._hidden_bias)
        self._saved_cell_states.append(self._cell_state)
        if self._settings.is_lstm:
            gates = from_hidden.add_(from_input)
            self._advance_lstm(gates)
        else:
            gates = torch.cat([from_input, from_hidden], 1)
            self._advance_gru(gates)
        self._output = self._hidden.to(from_input.dtype)
        self._saved_outputs.append(self._output)
        self._saved_gates.append(gates)
        return self._output

    def _advance_lstm(self, gates: Tensor) -> None:
        values = _activate_lstm(gates, self._cell_state)
        hidden = values.cell_state.tanh().mul_(values.output_gate)
        if self._masks is not None:
            mask = self._masks[len(self._saved_outputs)]
            if self._settings.is_zoneout:
                hidden.lerp_(self._hidden, mask)
            else:
                hidden.mul_(mask)
        self._hidden = hidden
        self._cell_state = values.cell_state

    def _advance_gru(self, gates: Tensor) -> None:
        values = _activate_gru(gates)
        self._hidden = values.candidate.lerp_(self._cell_state, values.update)
        self._cell_state = self._hidden

    def results(self) -> Tensors:
        """Return each step's output, what ``ChunkBackward`` needs of each, and the last state."""
        return {
            "outputs": torch.stack(self._saved_outputs),
            "gates": torch.stack(self._saved_gates),
            "previous_cell_states": torch.stack(self._saved_cell_states),
            "hidden": self._hidden,
            "cell_state": self._cell_state,
        }


class _LstmFactors(NamedTuple):
    """What turns the gradients of an LSTM's states into the others, ``(steps, rows, ...)``."""

    to_gates: Tensor
    """From the cell state to ``i``, ``f`` and ``g``, and from the hidden state to ``o``."""
    hidden_to_cell: Tensor
    forget_gate: Tensor


def _lstm_factors(
    gates: Tensor, previous_cells: Tensor, masks: Tensor | None, is_zoneout: bool
) -> _LstmFactors:
    values = _activate_lstm(gates, previous_cells)
    tanh_cell = values.cell_state.tanh_()
    to_o = aten.sigmoid_backward(tanh_cell, values.output_gate)
    hidden_to_cell = aten.tanh_backward(values.output_gate, tanh_cell)
    if masks is not None:
        through_noise = 1 - masks if is_zoneout else masks
        to_o.mul_(through_noise)
        hidden_to_cell.mul_(through_noise)
    to_i = aten.sigmoid_backward(values.candidate, values.input_gate)
    to_f = aten.sigmoid_backward(previous_cells, values.forget_gate)
    to_g = aten.tanh_backward(values.input_gate, values.candidate)
    return _LstmFactors(torch.cat([to_i, to_f, to_g, to_o], 2), hidden_to_cell, values.forget_gate)


class _GruFactors(NamedTuple):
    """What turns the gradient of a GRU's hidden state into the others."""

    to_from_input: Tensor
    """``(steps, rows, 3, width)``"""
    to_from_hidden: Tensor
    """``(steps, rows, 3, width)``"""
    update: Tensor


def _gru_factors(gates: Tensor, previous_hidden: Tensor) -> _GruFactors:
    reset, update, hidden_n, candidate = _activate_gru(gates)
    to_input_n = aten.tanh_backward(1 - update, candidate)
    to_r = aten.sigmoid_backward(to_input_n * hidden_n, reset)
    to_z = aten.sigmoid_backward(previous_hidden - candidate, update)
    return _GruFactors(
        to_from_input=torch.stack([to_r, to_z, to_input_n], 2),
        to_from_hidden=torch.stack([to_r, to_z, to_input_n * reset], 2),
        update=update,
    )


class ChunkBackward:
    """A cell going backwards through one chunk. Its factors are computed for all steps at once."""

    def __init__(
        self,
        cell_settings: CellSettings,
        hidden_weight: Tensor,
        grad_hidden: Tensor,
        grad_cell_state: Tensor,
        gates: Tensor,
        previous_cell_states: Tensor,
        masks: Tensor | None,
    ) -> None:
        self._hidden_weight = hidden_weight
        self._grad_hidden = grad_hidden
        self._grad_cell_state = grad_cell_state
        self._zoneout_masks = masks if cell_settings.is_zoneout else None
        self._factors: _LstmFactors | _GruFactors
        gradient_shape = (*gates.shape[:2], len(hidden_weight))
        if cell_settings.is_lstm:
            is_zoneout = cell_settings.is_zoneout
            self._factors = _lstm_factors(gates, previous_cell_states, masks, is_zoneout)
            self._grad_from_input = gates.new_empty(gradient_shape)
            self._grad_from_hidden = self._grad_from_input
        else:
            self._factors = _gru_factors(gates, previous_cell_states)
            self._grad_from_input = gates.new_empty(gradient_shape)
            self._grad_from_hidden = gates.new_empty(gradient_shape)

    def step(self, t: int, grad_output: Tensor) -> Tensor:
        """Return the gradient of ``from_input``. This overwrites ``grad_output``, an fp32 one."""
        grad_hidden = grad_output.add_(self._grad_hidden)
        if isinstance(self._factors, _LstmFactors):
            self._lstm_step(t, grad_hidden, self._factors)
        else:
            self._gru_step(t, grad_hidden, self._factors)
        self._grad_hidden = self._grad_from_hidden[t] @ self._hidden_weight
        if self._zoneout_masks is not None:
            mask = self._zoneout_masks[t]
            self._grad_hidden = torch.addcmul(self._grad_hidden, grad_hidden, mask)
        return self._grad_from_input[t]

    def _lstm_step(self, t: int, grad_hidden: Tensor, factors: _LstmFactors) -> None:
        grad_cell = torch.addcmul(self._grad_cell_state, grad_hidden, factors.hidden_to_cell[t])
        by_gate = torch.cat([grad_cell, grad_cell, grad_cell, grad_hidden], 1)
        torch.mul(by_gate, factors.to_gates[t], out=self._grad_from_input[t])
        self._grad_cell_state = grad_cell * factors.forget_gate[t]

    def _gru_step(self, t: int, grad_hidden: Tensor, factors: _GruFactors) -> None:
        by_gate = grad_hidden.add_(self._grad_cell_state)[:, None]
        shape = factors.to_from_input.shape[1:]
        torch.mul(by_gate, factors.to_from_input[t], out=self._grad_from_input[t].view(shape))
        torch.mul(by_gate, factors.to_from_hidden[t], out=self._grad_from_hidden[t].view(shape))
        self._grad_cell_state = grad_hidden * factors.update[t]

    def results(self) -> Tensors:
        """Return the gradients of the state before the chunk, and of each step's matmuls."""
        results = {
            "grad_hidden": self._grad_hidden,
            "grad_cell_state": self._grad_cell_state,
            "grad_from_input": self._grad_from_input,
        }
        if isinstance(self._factors, _GruFactors):  # an LSTM's is the same as the input's
            results["grad_from_hidden"] = self._grad_from_hidden
        return results


def initial_state(sequence: Tensor, width: int) -> Tensors:
    """Make the zero state of ``ChunkForward``, for a ``(time, rows, ...)`` sequence."""
    zeros = sequence.new_zeros(sequence.shape[1], width, dtype=at_least_fp32(sequence.dtype))
    return {"hidden": zeros, "cell_state": zeros}


def initial_gradients(sequence: Tensor, width: int) -> Tensors:
    """Make the zero state of ``ChunkBackward``, for a ``(time, rows, ...)`` sequence."""
    return {f"grad_{name}": zeros for name, zeros in initial_state(sequence, width).items()}


def weight_gradient(grad_output: Tensor, inputs: Tensor, lag: int = 0) -> Tensor:
    """Compute the weight gradient of a matmul that read ``inputs`` from ``lag`` steps before.

    Both tensors are ``(time, rows, ...)``, and all of time takes one matmul.
    """
    return grad_output[lag:].flatten(0, 1).T @ inputs[: len(inputs) - lag].flatten(0, 1)


def hidden_gradients(
    backward_results: Tensors, outputs: Tensor, needs_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute the gradients of the hidden weight and bias, from all of ``ChunkBackward``'s."""
    grad_from_hidden = backward_results.get("grad_from_hidden", backward_results["grad_from_input"])
    grad_bias = None
    if needs_bias:
        grad_bias = grad_from_hidden.sum((0, 1), dtype=at_least_fp32(grad_from_hidden.dtype))
    return weight_gradient(grad_from_hidden, outputs, lag=1), grad_bias
