"""A recurrent layer's loop over time, as launches of ``loop_kernels``. Its reference is ``layer``.

The loop is meant for a CUDA graph: launched one by one, its kernels take the host ten times as long
as the GPU. All that goes from step to step is in fp32, but for the hidden matmul's operand.
"""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from halfstep.ops.recurrent import loop_kernels, tiling
from halfstep.ops.recurrent.lstm import LSTM
from halfstep.runtime.cuda import kernels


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
        is_lstm = weights.shape[1] == LSTM.gates * width
        outputs = projected.new_empty(time, rows, directions, width)
        gates = projected.new_empty(time, rows, directions, 4 * width)
        cells = None
        hiddens = None
        if is_lstm:
            cells = torch.empty_like(outputs, dtype=torch.float32)
        if is_zoneout or not is_lstm:
            hiddens = torch.empty_like(outputs, dtype=torch.float32)

        loop = _Loop(weights, outputs, is_zoneout, is_backward=False)
        loop.run(
            loop_kernels.forward_steps,
            projected, weights, biases, lengths, masks, loop.product,
            outputs, gates, cells, hiddens,
        )  # fmt: skip
        ctx.save_for_backward(
            weights, lengths, masks, outputs, gates, cells if is_lstm else hiddens
        )
        ctx.is_lstm = is_lstm
        ctx.is_zoneout = is_zoneout
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate through time, to ``projected``, the weights and the biases."""
        weights, lengths, masks, outputs, gates, states = ctx.saved_tensors
        time, rows, directions, width = outputs.shape
        grad_from_input = outputs.new_empty(time, rows, directions, weights.shape[1])
        grad_from_hidden = grad_from_input if ctx.is_lstm else torch.empty_like(grad_from_input)
        grad_cells = None
        grad_hiddens = None
        if ctx.is_lstm:
            grad_cells = states.new_empty(2, directions, rows, width)
        if ctx.is_zoneout or not ctx.is_lstm:
            grad_hiddens = states.new_empty(2, directions, rows, width)

        loop = _Loop(weights, grad_from_hidden, ctx.is_zoneout, is_backward=True)
        loop.run(
            loop_kernels.backward_steps,
            grad_outputs.contiguous(), loop.weights, lengths, masks, loop.product, gates, states,
            grad_from_input, grad_from_hidden, grad_cells, grad_hiddens,
        )  # fmt: skip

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


class _Loop:
    """The launches of one pass. Each step multiplies what the one before wrote to ``operand``."""

    def __init__(
        self, weights: Tensor, operand: Tensor, is_zoneout: bool, is_backward: bool
    ) -> None:
        directions, gate_rows, width = weights.shape
        time, rows, _, _ = operand.shape
        tile = tiling.choose(weights, rows, is_backward)
        self.weights = weights.mT.contiguous() if is_backward else weights
        """With the summed dimension last, as tensor cores read it."""
        self.product = None
        """Where cuBLAS leaves a step's matmul, unless the kernel takes it."""
        if not tile.depth:
            self.product = operand.new_empty(directions, rows, self.weights.shape[1])
        self._operand = operand
        self._is_backward = is_backward
        self._steps_per_launch = time if tile.depth and tile.units >= width else 1
        self._grid = (cdiv(width, tile.units), cdiv(rows, tile.rows), directions)
        self._constants = {
            "WIDTH": width,
            "DIRECTIONS": directions,
            "GATES": gate_rows // width,
            "IS_ZONEOUT": is_zoneout,
            "ROWS": tile.rows,
            "UNITS": tile.units,
            "DEPTH": tile.depth,
            "SPLITS": tile.splits,
            "OVERLAPS": tile.overlaps,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }
        self._arrivals = None
        if tile.persists:
            self._steps_per_launch = time
            self._arrivals = operand.new_zeros(directions, self._grid[1], 32, dtype=torch.int32)
            self._constants["launch_cooperative_grid"] = True
        if tile.overlaps:
            self._constants["launch_pdl"] = True

    def run(self, kernel: Any, *tensors: Tensor | None) -> None:
        """Launch the kernel for all steps."""
        time, rows, _, _ = self._operand.shape
        for step in range(0, time, self._steps_per_launch):
            if self.product is not None and step > 0:
                self._multiply(step - 1, self.product)
            end = step + self._steps_per_launch
            sizes = (step, end, time, rows)
            kernels.launch(kernel, self._grid, *tensors, self._arrivals, *sizes, **self._constants)

    def _multiply(self, step: int, product: Tensor) -> None:
        for direction, weight in enumerate(self.weights):
            goes_back_in_time = bool(direction) != self._is_backward
            t = -1 - step if goes_back_in_time else step
            torch.mm(self._operand[t, :, direction], weight.T, out=product[direction])
