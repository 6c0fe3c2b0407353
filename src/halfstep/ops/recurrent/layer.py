"""Whole recurrent layers on packed frames, from the parameters of PyTorch's own modules."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from halfstep.ops.matmul import PackedMatmul
from halfstep.ops.recurrent.cells import CellActivations, CellType, StateNoise
from halfstep.ops.recurrent.gru import GRU
from halfstep.ops.recurrent.lstm import LSTM
from halfstep.ops.recurrent.steps import PackedSteps, add_to_first_rows
from halfstep.runtime.autocast import to_autocast_dtype

_JOIN_DIRECTIONS_UP_TO = 128
"""Up to this width, a step's cost is in its calls, so both directions share one loop."""


@dataclass(frozen=True)
class Weights:
    """The parameters of one direction of one recurrent layer."""

    cell_type: CellType
    input_weight: Tensor
    """``(gates * width, inputs)``"""
    input_bias: Tensor
    """An LSTM has both of its biases here."""
    hidden_weight: Tensor
    """``(gates * width, width)``"""
    hidden_bias: Tensor | None

    @classmethod
    def of(cls, module: nn.Module, suffix: str = "") -> Self:
        """Take them from a PyTorch cell, or from the layer that a suffix such as ``_l0`` names."""
        input_weight = getattr(module, f"weight_ih{suffix}")
        input_bias = getattr(module, f"bias_ih{suffix}")
        hidden_weight = getattr(module, f"weight_hh{suffix}")
        hidden_bias = getattr(module, f"bias_hh{suffix}")
        if isinstance(module, nn.LSTM | nn.LSTMCell):
            return cls(LSTM, input_weight, input_bias + hidden_bias, hidden_weight, None)
        return cls(GRU, input_weight, input_bias, hidden_weight, hidden_bias)

    def project(self, x: Tensor) -> Tensor:
        """Run the input's matmul: ``(frames, inputs)`` to ``(frames, gates * width)``."""
        return F.linear(x, self.input_weight, self.input_bias)

    def unroll(
        self, projected: Tensor, steps: PackedSteps, noise: StateNoise | None = None
    ) -> Tensor:
        """Compute the hidden states, ``(frames, width)``, from the result of ``project``."""
        projected, hidden_weight = to_autocast_dtype(projected, self.hidden_weight)
        with torch.autocast(projected.device.type, enabled=False):
            hidden: Tensor = _Recurrence.apply(  # type: ignore[no-untyped-call]
                projected, hidden_weight, self.hidden_bias, self.cell_type, steps, noise
            )
        return hidden


def run_rnn(
    module: nn.RNNBase, x: Tensor, steps: PackedSteps, use_reference: bool = False
) -> Tensor:
    """Run an ``nn.LSTM`` or ``nn.GRU``: packed ``(frames, inputs)`` to ``(frames, outputs)``.

    The reference implementation is the module itself. A GPU always uses it, since it has cuDNN.
    """
    if use_reference or not x.is_cpu:
        output: PackedSequence = module(PackedSequence(x, torch.tensor(steps.sizes)))[0]
        return output.data
    for layer in range(module.num_layers):
        weights = Weights.of(module, f"_l{layer}")
        if module.bidirectional:
            x = _run_both_directions(weights, Weights.of(module, f"_l{layer}_reverse"), x, steps)
        else:
            x = weights.unroll(weights.project(x), steps)
    return x


def _run_both_directions(
    forward: Weights, reverse: Weights, x: Tensor, steps: PackedSteps
) -> Tensor:
    forward_input = forward.project(x)
    reverse_input = reverse.project(x.index_select(0, steps.reversed_frames))
    width = forward.hidden_weight.shape[1]
    if width <= _JOIN_DIRECTIONS_UP_TO:
        joined = _join_directions(forward, reverse)
        gates = forward.cell_type.gates
        hidden = joined.unroll(_concatenate_by_gate(forward_input, reverse_input, gates), steps)
        forward_hidden, reverse_hidden = hidden.chunk(2, 1)
    else:
        forward_hidden = forward.unroll(forward_input, steps)
        reverse_hidden = reverse.unroll(reverse_input, steps)
    return torch.cat([forward_hidden, reverse_hidden.index_select(0, steps.reversed_frames)], 1)


def _join_directions(forward: Weights, reverse: Weights) -> Weights:
    """Make one recurrence of twice the width, with block-diagonal gates, for ``unroll`` alone."""
    gates = forward.cell_type.gates
    pairs = zip(forward.hidden_weight.chunk(gates), reverse.hidden_weight.chunk(gates), strict=True)
    hidden_weight = torch.cat([torch.block_diag(*pair) for pair in pairs])
    hidden_bias = None
    if forward.hidden_bias is not None and reverse.hidden_bias is not None:
        hidden_bias = _concatenate_by_gate(forward.hidden_bias, reverse.hidden_bias, gates)
    return replace(forward, hidden_weight=hidden_weight, hidden_bias=hidden_bias)


def _concatenate_by_gate(first: Tensor, second: Tensor, gates: int) -> Tensor:
    """Join two ``(..., gates * width)`` tensors so that each gate's two halves are adjacent."""
    first = torch.unflatten(first, -1, (gates, -1))
    second = torch.unflatten(second, -1, (gates, -1))
    return torch.cat([first, second], -1).flatten(-2)


class _Recurrence(torch.autograd.Function):
    """Loops ``hidden[t] = cell(projected[t], hidden[t - 1] @ hidden_weight.T + hidden_bias)``."""

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        hidden_weight: Tensor,
        hidden_bias: Tensor | None,
        cell_type: CellType,
        steps: PackedSteps,
        noise: StateNoise | None,
    ) -> Tensor:
        """Map ``projected (frames, gates * width)`` to the hidden states, ``(frames, width)``."""
        cell = cell_type.forward(steps, noise, projected)
        hidden_matmul = PackedMatmul(hidden_weight, steps.batch, hidden_bias)
        by_step = zip(steps.split(projected), steps.before(cell.activations.hidden), strict=True)
        for t, (from_input, previous_hidden) in enumerate(by_step):
            cell.step(t, from_input, hidden_matmul(previous_hidden))
        ctx.save_for_backward(hidden_weight, *cell.activations)
        ctx.cell_type = cell_type
        ctx.steps = steps
        ctx.noise = noise
        return cell.activations.hidden[steps.batch :]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate through time, to ``projected`` and the hidden weight and bias."""
        hidden_weight, *activations = ctx.saved_tensors
        steps: PackedSteps = ctx.steps
        cell = ctx.cell_type.backward(steps, ctx.noise, CellActivations(*activations))
        hidden_backward = PackedMatmul(hidden_weight.T, steps.batch)
        grad_outputs = steps.split(grad_output)
        grad_from_next_step = None
        for t in reversed(range(steps.time)):
            grad_hidden = grad_outputs[t].to(cell.state_dtype, copy=True)
            add_to_first_rows(grad_hidden, grad_from_next_step)
            _, grad_from_hidden = cell.step(t, grad_hidden)
            grad_from_next_step = hidden_backward(grad_from_hidden)
        grad_weight, grad_bias = cell.hidden_gradients(needs_bias=ctx.needs_input_grad[2])
        return cell.grad_from_input, grad_weight, grad_bias, None, None, None
