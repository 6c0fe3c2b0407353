"""A recurrent layer's loop over time in Triton. Its reference is ``layer``.

A step is cuBLAS's matmul and one kernel, for both directions at once. The loop is meant for a CUDA
graph: each launch takes longer than its kernel. All that goes from step to step is in fp32, but for
the matmul's operand and result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from halfstep.ops.recurrent import loop_kernels
from halfstep.ops.recurrent.lstm import LSTM
from halfstep.runtime.cuda import kernels

_BLOCK = 256


class _Layer(NamedTuple):
    """The sizes and the kind of cell, which both passes share."""

    time: int
    rows: int
    width: int
    gates: int
    is_zoneout: bool

    @property
    def is_lstm(self) -> bool:
        """Whether the cell is an LSTM's, and not a GRU's."""
        return self.gates == LSTM.gates

    @property
    def reads_hidden(self) -> bool:
        """Whether a step reads the last hidden state itself, beside its matmul."""
        return self.is_zoneout or not self.is_lstm


class Recurrence(torch.autograd.Function):
    """Loops ``hidden[t] = cell(projected[t], hidden[t - 1] @ weights.T + biases)``."""

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        weights: Tensor,
        biases: Tensor | None,
        lengths: Tensor | None,
        masks: Tensor | None,
        is_zoneout: bool,
    ) -> Tensor:
        """Compute the hidden states, ``(time, rows, directions, width)``. All is contiguous.

        Args:
            projected: ``(time, rows, directions, gates * width)``
            weights: ``(directions, gates * width, width)``, in the same dtype.
            biases: A GRU's, ``(directions, gates * width)``.
            lengths: ``(rows,)``
            masks: Of an LSTM's ``StateNoise``, in the result's shape.
        """
        time, rows, directions, _ = projected.shape
        width = weights.shape[2]
        layer = _Layer(time, rows, width, gates=weights.shape[1] // width, is_zoneout=is_zoneout)
        outputs = projected.new_empty(time, rows, directions, width)
        gates = projected.new_empty(time, rows, directions, 4 * width)
        cells = None
        hiddens = None
        if layer.is_lstm:
            cells = torch.empty_like(outputs, dtype=torch.float32)
        if layer.reads_hidden:
            hiddens = torch.empty_like(outputs, dtype=torch.float32)

        inputs = (projected, biases, lengths, masks)
        results = (outputs, gates, cells, hiddens)
        _run_steps(loop_kernels.recurrence_forward, weights.mT, inputs, results, layer)
        states = cells if layer.is_lstm else hiddens
        ctx.save_for_backward(weights, lengths, masks, outputs, gates, states)
        ctx.layer = layer
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate through time, to ``projected``, the weights and the biases."""
        weights, lengths, masks, outputs, gates, states = ctx.saved_tensors
        layer = ctx.layer
        time, rows, directions, width = outputs.shape
        grad_from_input = outputs.new_empty(time, rows, directions, weights.shape[1])
        grad_from_hidden = grad_from_input if layer.is_lstm else torch.empty_like(grad_from_input)
        grad_cells = None
        grad_hiddens = None
        if layer.is_lstm:
            grad_cells = states.new_empty(2, directions, rows, width)
        if layer.reads_hidden:
            grad_hiddens = states.new_empty(2, directions, rows, width)

        inputs = (grad_outputs.contiguous(), lengths, masks, gates, states)
        results = (grad_from_input, grad_from_hidden, grad_cells, grad_hiddens)
        _run_steps(loop_kernels.recurrence_backward, weights, inputs, results, layer)

        grad_weights = None
        grad_biases = None
        if ctx.needs_input_grad[1]:
            grad_weights = _weight_gradients(grad_from_hidden, outputs)
        if ctx.needs_input_grad[2]:
            grad_biases = grad_from_hidden.sum((0, 1), dtype=torch.float32)
        return grad_from_input, grad_weights, grad_biases, None, None, None


def _weight_gradients(grad_from_hidden: Tensor, outputs: Tensor) -> Tensor:
    """Compute each direction's gradient by one matmul, which sums all steps in fp32."""
    _, _, directions, width = outputs.shape
    gradients = outputs.new_empty(directions, grad_from_hidden.shape[3], width)
    but_first = slice(1, None)
    but_last = slice(None, -1)
    for direction in range(directions):
        steps, previous_steps = (but_last, but_first) if direction else (but_first, but_last)
        gradient = grad_from_hidden[steps, :, direction].flatten(0, 1)
        previous_hidden = outputs[previous_steps, :, direction].flatten(0, 1)
        torch.mm(gradient.T, previous_hidden, out=gradients[direction])
    return gradients


def _run_steps(
    kernel: Any,
    matrices: Tensor,
    inputs: Sequence[Tensor | None],
    results: Sequence[Tensor | None],
    layer: _Layer,
) -> None:
    """Launch the kernel for each step, after multiplying what it left before by ``matrices``."""
    directions, operand_width, product_width = matrices.shape
    operand = matrices.new_empty(directions, layer.rows, operand_width)
    product = matrices.new_empty(directions, layer.rows, product_width)
    grid = (cdiv(layer.rows * layer.width, _BLOCK), directions)
    for step in range(layer.time):
        if step > 0:
            torch.bmm(operand, matrices, out=product)
        kernels.launch(
            kernel,
            grid,
            *inputs,
            product,
            operand,
            *results,
            step,
            layer.time,
            layer.rows,
            WIDTH=layer.width,
            GATES=layer.gates,
            IS_ZONEOUT=layer.is_zoneout,
            BLOCK=_BLOCK,
        )
