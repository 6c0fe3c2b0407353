"""LSTM and GRU cells as functions of whole rows, which is what a CUDA graph can hold.

As in ``cells``, the products ``x`` and ``u`` are in the run's precision and the state is in fp32.
``memory`` is an LSTM's cell state. A GRU's is its hidden state again.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.recurrent.cells import wide

aten = torch.ops.aten


@dataclass(frozen=True)
class DenseCell:
    is_lstm: bool
    is_zoneout: bool


class Forwards:
    """A cell going through one chunk. ``masks`` is ``(steps, rows, width)``, for an LSTM."""

    def __init__(
        self,
        cell: DenseCell,
        weight: Tensor,
        bias: Tensor | None,
        hidden: Tensor,
        memory: Tensor,
        masks: Tensor | None,
    ) -> None:
        self._cell, self._weight, self._bias, self._masks = cell, weight, bias, masks
        self._hidden, self._memory = hidden, memory
        self._output, self._steps = hidden.to(weight.dtype), list[tuple[Tensor, ...]]()

    def step(self, x: Tensor) -> Tensor:
        """The next hidden state, in the run's precision."""
        u, old = F.linear(self._output, self._weight, self._bias), self._memory
        if self._cell.is_lstm:
            gates = u.add_(x)
            _, _, output, _, self._memory = _lstm(gates, old)
            hidden = self._memory.tanh().mul_(output)
            if self._masks is not None:
                mask, keeps = self._masks[len(self._steps)], self._cell.is_zoneout
                hidden = hidden.lerp_(self._hidden, mask) if keeps else hidden.mul_(mask)
        else:
            gates = torch.cat([x, u], 1)
            _, update, _, candidate = _gru(gates)
            hidden = self._memory = candidate.lerp_(old, update)
        self._hidden, self._output = hidden, hidden.to(x.dtype)
        self._steps.append((self._output, gates, old))
        return self._output

    def results(self) -> dict[str, Tensor]:
        """The state, each step's output, and what ``Backwards`` needs of each."""
        outputs, gates, memories = map(torch.stack, zip(*self._steps, strict=True))
        saved = {"outputs": outputs, "gates": gates, "memories": memories}
        return saved | {"hidden": self._hidden, "memory": self._memory}


def _lstm(gates: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
    """The three gates, the candidate and the new memory."""
    gates = gates.to(memory.dtype)
    admit, forget, _, output = gates.sigmoid().chunk(4, -1)
    candidate = gates.chunk(4, -1)[2].tanh()
    return admit, forget, output, candidate, (forget * memory).addcmul_(admit, candidate)


def _gru(gates: Tensor) -> tuple[Tensor, ...]:
    """The two gates, the hidden state's part of the candidate, and the candidate."""
    width = gates.shape[-1] // 6
    x, x_new, u, recalled = gates.to(wide(gates.dtype)).split_with_sizes([2 * width, width] * 2, -1)
    reset, update = (x + u).sigmoid_().chunk(2, -1)
    return reset, update, recalled, torch.addcmul(x_new, reset, recalled).tanh_()


class Backwards:
    """The way back through a chunk. All that does not depend on the gradient is done at once."""

    def __init__(
        self,
        cell: DenseCell,
        weight: Tensor,
        grad_hidden: Tensor,
        grad_memory: Tensor,
        gates: Tensor,
        memories: Tensor,
        masks: Tensor | None,
    ) -> None:
        self._cell, self._weight, self._hidden, self._memory = (
            cell,
            weight,
            grad_hidden,
            grad_memory,
        )
        self._kept = masks if cell.is_zoneout else None
        factors = _lstm_factors(cell, gates, memories, masks) if cell.is_lstm else None
        self._factors = factors or _gru_factors(gates, memories)
        self._x = gates.new_empty(*gates.shape[:2], len(weight))
        self._u = self._x if cell.is_lstm else torch.empty_like(self._x)

    def step(self, t: int, grad: Tensor) -> Tensor:
        """The gradient of ``x`` from the output's, which is in fp32 and is overwritten."""
        grad, (first, second, carried) = grad.add_(self._hidden), (f[t] for f in self._factors)
        if self._cell.is_lstm:
            memory = torch.addcmul(self._memory, grad, second)
            torch.mul(torch.cat([memory, memory, memory, grad], 1), first, out=self._x[t])
        else:
            memory = grad.add_(self._memory)
            for factor, into in ((first, self._x), (second, self._u)):
                torch.mul(memory[:, None], factor, out=into[t].view(factor.shape))
        self._memory, self._hidden = memory * carried, self._u[t] @ self._weight
        if self._kept is not None:
            self._hidden = torch.addcmul(self._hidden, grad, self._kept[t])
        return self._x[t]

    def results(self) -> dict[str, Tensor]:
        found = {"grad_hidden": self._hidden, "grad_memory": self._memory, "grad_x": self._x}
        return found if self._cell.is_lstm else found | {"grad_u": self._u}


def _lstm_factors(
    cell: DenseCell, gates: Tensor, memories: Tensor, masks: Tensor | None
) -> tuple[Tensor, ...]:
    """Towards the gates, from the output to the memory, and to the memory before."""
    admit, forget, output, candidate, memory = _lstm(gates, memories)
    squashed = memory.tanh_()
    to_output, to_memory = (
        aten.sigmoid_backward(squashed, output),
        aten.tanh_backward(output, squashed),
    )
    if masks is not None:
        passed = 1 - masks if cell.is_zoneout else masks
        to_output, to_memory = to_output.mul_(passed), to_memory.mul_(passed)
    to_gates = [
        aten.sigmoid_backward(candidate, admit),
        aten.sigmoid_backward(memories, forget),
        aten.tanh_backward(admit, candidate),
        to_output,
    ]
    return torch.cat(to_gates, 2), to_memory, forget


def _gru_factors(gates: Tensor, memories: Tensor) -> tuple[Tensor, ...]:
    """Towards ``x`` and ``u`` by gate, and to the state before."""
    reset, update, recalled, candidate = _gru(gates)
    new = aten.tanh_backward(1 - update, candidate)
    shared = (
        aten.sigmoid_backward(new * recalled, reset),
        aten.sigmoid_backward(memories - candidate, update),
    )
    return torch.stack([*shared, new], 2), torch.stack([*shared, new * reset], 2), update


def zero_state(like: Tensor, width: int, prefix: str = "") -> dict[str, Tensor]:
    """For a ``(time, rows, ...)`` sequence."""
    zeros = like.new_zeros(like.shape[1], width, dtype=wide(like.dtype))
    return {f"{prefix}hidden": zeros, f"{prefix}memory": zeros}


def weight_gradient(grad: Tensor, inputs: Tensor, lag: int = 0) -> Tensor:
    """Of a product that read ``inputs`` from ``lag`` steps before, as one product over all time."""
    return grad[lag:].flatten(0, 1).T @ inputs[: len(inputs) - lag].flatten(0, 1)


def hidden_gradients(
    found: dict[str, Tensor], outputs: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Of the hidden state's weight and bias, from all the results of ``Backwards``."""
    grad = found.get("grad_u", found["grad_x"])
    bias = grad.sum((0, 1), dtype=wide(grad.dtype)) if has_bias else None
    return weight_gradient(grad, outputs, lag=1), bias
