"""Whole recurrent layers on packed frames, from the parameters of PyTorch's own modules."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from halfstep.ops.matmul import PackedMatmul
from halfstep.ops.recurrent.cells import Cell, Gru, Lstm, Noise, add_rows
from halfstep.ops.recurrent.steps import Steps
from halfstep.runtime.autocast import to_autocast_dtype

_JOIN_DIRECTIONS_UP_TO = 128
"""Up to this width, a step's cost is in its calls, so both directions share one loop."""


@dataclass(frozen=True)
class Weights:
    """One direction of one layer. An LSTM has both of its biases in ``input_bias``."""

    cell: type[Cell]
    input: Tensor
    input_bias: Tensor
    hidden: Tensor
    hidden_bias: Tensor | None

    @classmethod
    def of(cls, module: nn.Module, suffix: str = "") -> Self:
        names = ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
        w_ih, b_ih, w_hh, b_hh = (getattr(module, name + suffix) for name in names)
        if isinstance(module, nn.LSTM | nn.LSTMCell):
            return cls(Lstm, w_ih, b_ih + b_hh, w_hh, None)
        return cls(Gru, w_ih, b_ih, w_hh, b_hh)

    def project(self, x: Tensor) -> Tensor:
        return F.linear(x, self.input, self.input_bias)

    def recur(self, projected: Tensor, steps: Steps, noise: Noise | None = None) -> Tensor:
        """The hidden states, ``(frames, width)``, from the input's product."""
        projected, weight = to_autocast_dtype(projected, self.hidden)
        given = projected, weight, self.hidden_bias, self.cell, steps, noise
        with torch.autocast(projected.device.type, enabled=False):
            hidden: Tensor = _Recurrence.apply(*given)  # type: ignore[no-untyped-call]
        return hidden


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kind: type[Cell],
        steps: Steps,
        noise: Noise | None,
    ) -> Tensor:
        cell, product = (
            kind.forwards(steps, noise, projected),
            PackedMatmul(weight, steps.batch, bias),
        )
        inputs = zip(steps.split(projected), steps.before(cell.hidden), strict=True)
        for t, (x, hidden) in enumerate(inputs):
            cell.step(t, x, product(hidden))
        ctx.save_for_backward(weight, *cell.saved)
        ctx.parts = kind, steps, noise
        return cell.hidden[steps.batch :]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *saved), (kind, steps, noise) = ctx.saved_tensors, ctx.parts
        cell, product = kind.backwards(steps, noise, saved), PackedMatmul(weight.T, steps.batch)
        grads, passed = steps.split(grad), None
        for t in reversed(range(steps.time)):
            passed = product(cell.back(t, add_rows(grads[t].to(cell.wide, copy=True), passed))[1])
        return cell.grad_x, *hidden_gradients(cell, ctx.needs_input_grad[2]), None, None, None


def hidden_gradients(cell: Cell, has_bias: bool) -> tuple[Tensor, Tensor | None]:
    """Of the hidden state's weight and bias, each as one operation over all steps."""
    bias = cell.grad_u.sum(0) if has_bias else None
    return cell.grad_u.T @ cell.steps.previous(cell.hidden), bias


def run(module: nn.RNNBase, x: Tensor, steps: Steps, plain: bool = False) -> Tensor:
    """What the module gives for packed frames. A GPU has cuDNN, which is also the plain twin."""
    if plain or not x.is_cpu:
        out: Tensor = module(PackedSequence(x, torch.tensor(steps.sizes)))[0].data
        return out
    for layer in range(module.num_layers):
        ahead = Weights.of(module, f"_l{layer}")
        if module.bidirectional:
            x = _both_ways(ahead, Weights.of(module, f"_l{layer}_reverse"), x, steps)
        else:
            x = ahead.recur(ahead.project(x), steps)
    return x


def _both_ways(ahead: Weights, back: Weights, x: Tensor, steps: Steps) -> Tensor:
    inputs, gates = (
        (ahead.project(x), back.project(x.index_select(0, steps.mirrored))),
        ahead.cell.GATES,
    )

    def by_gate(*both: Tensor) -> Tensor:
        return torch.cat([torch.unflatten(part, -1, (gates, -1)) for part in both], -1).flatten(-2)

    if ahead.hidden.shape[1] <= _JOIN_DIRECTIONS_UP_TO:
        pairs = zip(ahead.hidden.chunk(gates), back.hidden.chunk(gates), strict=True)
        weight = torch.cat([torch.block_diag(*pair) for pair in pairs])
        biases = [part.hidden_bias for part in (ahead, back) if part.hidden_bias is not None]
        both = replace(ahead, hidden=weight, hidden_bias=by_gate(*biases) if biases else None)
        first, second = both.recur(by_gate(*inputs), steps).chunk(2, 1)
    else:
        first, second = ahead.recur(inputs[0], steps), back.recur(inputs[1], steps)
    return torch.cat([first, second.index_select(0, steps.mirrored)], 1)
