"""The arithmetic of LSTM and GRU cells, forwards and backwards, without autograd.

A cell gets two products at each step, ``x`` of the input and ``u`` of the hidden state, in the
run's precision. It computes and carries its state in fp32, and saves its gates in the run's
precision. Going back, every gradient is the hidden state's times a factor that is known already,
so the factors are computed for many steps at once. A GRU's are in the run's precision, and wait in
their gradients' own place. What goes from step to step stays in fp32.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from halfstep.ops.recurrent.steps import Steps, head
from halfstep.ops.tanh import tanh

_sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
_tanh_backward = torch.ops.aten.tanh_backward.grad_input

_BLOCK_ELEMENTS = {"cpu": 1 << 18}
"""Of the hidden state. On a CPU, a block's factors should stay in the cache."""


@dataclass(frozen=True)
class Noise:
    """Dropout's scaled mask on the hidden state, or zoneout's, which is 1 where a unit keeps its
    old value. ``(frames, width)``."""

    mask: Tensor
    is_zoneout: bool = False

    def apply(self, mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
        """With one step's part of the mask."""
        return torch.lerp(new, old, mask.to(new.dtype)) if self.is_zoneout else new * mask


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def add_rows(total: Tensor, part: Tensor | None) -> Tensor:
    """Add what a later step passes back, which may have fewer rows."""
    if part is not None:
        head(total, part.shape[0]).add_(part)
    return total


class Cell(ABC):
    GATES: ClassVar[int]

    def __init__(self, steps: Steps, noise: Noise | None, saved: Sequence[Tensor]) -> None:
        self.steps, self.noise, self.saved = steps, noise, saved
        self.gates, self.hidden, self.extra = saved
        """``hidden`` is a state. ``extra`` is an LSTM's cell state, or a GRU's candidate."""
        self.width, self.wide = self.hidden.shape[1], wide(self.hidden.dtype)
        self._masks = steps.split(noise.mask) if noise else ()

    @classmethod
    def forwards(cls, steps: Steps, noise: Noise | None, projected: Tensor) -> Self:
        """A cell with room for all steps."""
        width = projected.shape[1] // cls.GATES
        like = projected.new_empty(0, dtype=wide(projected.dtype)) if cls is Lstm else projected
        states = steps.new_state(projected, width), steps.new_state(like, width)
        cell = cls(steps, noise, (torch.empty_like(projected), *states))
        cell._gates, cell._hidden = steps.split(cell.gates), steps.after(cell.hidden)
        cell._extra = steps.after(cell.extra)
        cell._h = cell._c = projected.new_zeros(steps.batch, width, dtype=cell.wide)
        cell._room = ()
        return cell

    @classmethod
    def backwards(cls, steps: Steps, noise: Noise | None, saved: Sequence[Tensor]) -> Self:
        """A cell whose ``back`` fills ``grad_x`` and ``grad_u``, the last step first."""
        cell = cls(steps, noise, saved)
        cell.grad_x = torch.empty_like(cell.gates)
        cell.grad_u = cell.grad_x if cls is Lstm else torch.empty_like(cell.gates)
        cell._grad_x, cell._grad_u = steps.split(cell.grad_x), steps.split(cell.grad_u)
        # Through a proxy, or a cycle would keep all of its tensors until the collector next runs.
        cell._factors, cell._carry, cell._kept = cls._all_factors(weakref.proxy(cell)), None, None
        return cell

    grad_x: Tensor
    grad_u: Tensor
    _gates: Sequence[Tensor]
    _hidden: Sequence[Tensor]
    _extra: Sequence[Tensor]
    _grad_x: Sequence[Tensor]
    _grad_u: Sequence[Tensor]
    _h: Tensor
    _c: Tensor
    _room: Sequence[Tensor]
    _factors: Iterator[tuple[Tensor, ...]]
    _carry: Tensor | None
    _kept: Tensor | None

    def _room_for(self, x: Tensor) -> Sequence[Tensor]:
        """Buffers for one step, and views of them, which take as long to make as to fill."""
        if not self._room or self._room[0].shape != x.shape:
            self._room = self._new_room(torch.empty_like(x, dtype=self.wide))
        return self._room

    @abstractmethod
    def _new_room(self, gates: Tensor) -> Sequence[Tensor]: ...

    def _all_factors(self) -> Iterator[tuple[Tensor, ...]]:
        most = _BLOCK_ELEMENTS.get(self.gates.device.type, 1 << 22) // self.width
        for frames, sizes in self.steps.blocks_backwards(most):
            parts = (factor.split_with_sizes(sizes) for factor in self._factors_of(frames))
            yield from reversed(list(zip(*parts, strict=True)))

    @abstractmethod
    def _factors_of(self, frames: slice) -> Sequence[Tensor]: ...

    @abstractmethod
    def step(self, t: int, x: Tensor, u: Tensor) -> Tensor:
        """The hidden state after step ``t``. It overwrites ``u``."""

    @abstractmethod
    def back(self, t: int, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of ``x`` and ``u`` from the hidden state's, which it overwrites."""


class Lstm(Cell):
    GATES = 4

    def _new_room(self, gates: Tensor) -> Sequence[Tensor]:
        return gates, gates[:, : 2 * self.width], *gates.chunk(4, 1)

    def step(self, t: int, x: Tensor, u: Tensor) -> Tensor:
        (gates, first_two, i, f, g, o), rows = self._room_for(x), x.shape[0]
        gates.copy_(u.add_(x))
        first_two.sigmoid_()
        c = torch.mul(f, head(self._c, rows), out=self._extra[t])
        self._c = c.addcmul_(i, tanh(g, g))
        h = tanh(c).mul_(o.sigmoid_())
        if self.noise:
            h = self._h = self.noise.apply(self._masks[t], h, head(self._h, rows))
        self._gates[t].copy_(gates)
        return self._hidden[t].copy_(h)

    def _factors_of(self, frames: slice) -> Sequence[Tensor]:
        i, f, g, o = self.gates[frames].to(self.wide).chunk(4, 1)
        squashed = tanh(self.extra[self.steps.batch :][frames])
        factors = i.new_empty(len(i), 4, self.width)
        _sigmoid_backward(g, i, grad_input=factors[:, 0])
        _sigmoid_backward(self.steps.previous(self.extra, frames), f, grad_input=factors[:, 1])
        _tanh_backward(i, g, grad_input=factors[:, 2])
        output = _sigmoid_backward(squashed, o, grad_input=factors[:, 3])
        to_cell = _tanh_backward(o, squashed, grad_input=squashed)
        if self.noise:
            mask = self.noise.mask[frames]
            passed = 1 - mask if self.noise.is_zoneout else mask
            output, to_cell = output.mul_(passed), to_cell.mul_(passed)
        return factors.flatten(1), factors[:, :3], output, to_cell, to_cell[:, None], f

    def back(self, t: int, grad: Tensor) -> tuple[Tensor, Tensor]:
        factors, of_cell, output, to_cell, as_column, forget = next(self._factors)
        if self.noise and self.noise.is_zoneout:
            self._kept = add_rows(grad, self._kept) * self._masks[t]
        add_rows(to_cell.mul_(grad), self._carry)
        of_cell.mul_(as_column)
        output.mul_(grad)
        self._carry = to_cell.mul_(forget)
        return self._grad_x[t].copy_(factors), self._grad_x[t]


class Gru(Cell):
    GATES = 3

    def _new_room(self, gates: Tensor) -> Sequence[Tensor]:
        return (x := torch.empty_like(gates)), gates, *_gru_parts(x, gates)

    def step(self, t: int, x: Tensor, u: Tensor) -> Tensor:
        wide_x, gates, *parts = self._room_for(x)
        wide_x.copy_(x)
        gates.copy_(u)
        self._h, candidate = _gru(parts, head(self._h, x.shape[0]))
        self._gates[t].copy_(gates)
        self._extra[t].copy_(candidate)
        return self._hidden[t].copy_(self._h)

    def _factors_of(self, frames: slice) -> Sequence[Tensor]:
        reset, update, recalled = self.gates[frames].chunk(3, 1)
        candidate = self.extra[self.steps.batch :][frames]
        to_x, to_u = (grad[frames].view(-1, 3, self.width) for grad in (self.grad_x, self.grad_u))
        direct = _tanh_backward(1 - update, candidate, grad_input=to_x[:, 2])
        _sigmoid_backward(direct * recalled, reset, grad_input=to_x[:, 0])
        gap = self.steps.previous(self.hidden, frames) - candidate
        _sigmoid_backward(gap, update, grad_input=to_x[:, 1])
        to_u[:, :2] = to_x[:, :2]
        torch.mul(direct, reset, out=to_u[:, 2])
        narrow = torch.empty_like(gap)
        return to_x, to_u, narrow, narrow[:, None], update.to(self.wide)

    def back(self, t: int, grad: Tensor) -> tuple[Tensor, Tensor]:
        to_x, to_u, narrow, as_column, update = next(self._factors)
        narrow.copy_(add_rows(grad, self._carry))
        to_x.mul_(as_column)
        to_u.mul_(as_column)
        self._carry = grad.mul_(update)
        return self._grad_x[t], self._grad_u[t]


def _gru_parts(x: Tensor, u: Tensor) -> Sequence[Tensor]:
    sizes = [x.shape[1] // 3 * 2, x.shape[1] // 3]
    gates, recalled = u.split_with_sizes(sizes, 1)
    return *x.split_with_sizes(sizes, 1), gates, *gates.chunk(2, 1), recalled


def _gru(parts: Sequence[Tensor], hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The new hidden state and the candidate. It leaves the two gates at the start of ``u``."""
    x_gates, x_new, gates, reset, update, recalled = parts
    gates.add_(x_gates).sigmoid_()
    candidate = torch.addcmul(x_new, reset, recalled)
    return torch.lerp(tanh(candidate, candidate), hidden, update), candidate


def gru_step(x: Tensor, u: Tensor, hidden: Tensor) -> Tensor:
    """The next hidden state. It overwrites ``u``."""
    return _gru(_gru_parts(x, u), hidden)[0]
