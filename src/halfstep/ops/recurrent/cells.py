"""What the LSTM and GRU cells share. They run on packed steps, without autograd.

At each step a cell gets the results of two matmuls, ``(rows, gates * width)`` in the run's
precision: ``from_input`` and ``from_hidden``. It computes and carries its state in fp32, and saves
its gates in the run's precision.

Going back, every gradient is the hidden state's times a *factor* that is known already, so the
factors are computed for a block of many steps at once. What goes from step to step stays in fp32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops.dtypes import at_least_fp32
from halfstep.ops.recurrent.steps import PackedSteps

_CPU_BLOCK_ELEMENTS = 1 << 18
"""Elements of the hidden state in a block. On a CPU, its factors should stay in the cache."""
_GPU_BLOCK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class StateNoise:
    """Dropout or zoneout on an LSTM's hidden state."""

    mask: Tensor
    """``(frames, width)``: dropout's scaled mask, or zoneout's, which is 1 where a unit keeps its
    previous value."""
    is_zoneout: bool = False

    def apply(self, mask: Tensor, hidden: Tensor, previous_hidden: Tensor) -> Tensor:
        """Apply one step's part of the mask to the new hidden state."""
        if self.is_zoneout:
            return torch.lerp(hidden, previous_hidden, mask.to(hidden.dtype))
        return hidden * mask


class CellActivations(NamedTuple):
    """What a cell saves of all steps for the backward pass."""

    gates: Tensor
    """``(frames, gates * width)``"""
    hidden: Tensor
    """A state, ``(batch + frames, width)``."""
    inner: Tensor
    """Another state: an LSTM's cell state, or a GRU's candidate."""


class ForwardCell(ABC):
    """A cell going forwards through all steps, which fills ``activations``."""

    def __init__(
        self, steps: PackedSteps, projected: Tensor, width: int, inner_dtype: torch.dtype
    ) -> None:
        self.width = width
        self.state_dtype = at_least_fp32(projected.dtype)
        self.activations = CellActivations(
            hidden=steps.new_state(projected, width),
            inner=steps.new_state(projected, width, inner_dtype),
            gates=torch.empty_like(projected),
        )
        self._saved_gates = steps.split(self.activations.gates)
        self._saved_hidden = steps.after(self.activations.hidden)
        self._saved_inner = steps.after(self.activations.inner)
        self._hidden = projected.new_zeros(steps.batch, width, dtype=self.state_dtype)

    @abstractmethod
    def step(self, t: int, from_input: Tensor, from_hidden: Tensor) -> Tensor:
        """Return the hidden state after step ``t``. This may overwrite ``from_hidden``."""


class BackwardCell(ABC):
    """A cell going backwards through all steps, which fills the two gradients below."""

    grad_from_input: Tensor
    """``(frames, gates * width)``"""
    grad_from_hidden: Tensor
    """``(frames, gates * width)``"""

    def __init__(self, steps: PackedSteps, activations: CellActivations) -> None:
        self.steps = steps
        self.activations = activations
        self.width = activations.hidden.shape[1]
        self.state_dtype = at_least_fp32(activations.hidden.dtype)
        block_elements = _CPU_BLOCK_ELEMENTS if activations.gates.is_cpu else _GPU_BLOCK_ELEMENTS
        self._blocks_left = steps.blocks(most_frames=block_elements // self.width)
        self._factors_left: list[tuple[Tensor, ...]] = []

    @abstractmethod
    def step(self, t: int, grad_hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of ``from_input`` and ``from_hidden`` at step ``t``.

        Call it for every step, the last first. It overwrites ``grad_hidden``, which is in fp32.
        """

    @abstractmethod
    def _compute_factors(self, frames: slice) -> Sequence[Tensor]:
        """Compute the factors of a block, each as a packed tensor."""

    def _pop_factors(self) -> tuple[Tensor, ...]:
        """Return the factors of the last step that has not had them, computing a block if due."""
        if not self._factors_left:
            block = self._blocks_left.pop()
            factors = self._compute_factors(block.frames)
            by_step = [factor.split_with_sizes(block.sizes) for factor in factors]
            self._factors_left = list(zip(*by_step, strict=True))
        return self._factors_left.pop()

    def hidden_gradients(self, needs_bias: bool) -> tuple[Tensor, Tensor | None]:
        """Compute the gradients of the hidden weight and bias, each as one operation."""
        grad_bias = self.grad_from_hidden.sum(0) if needs_bias else None
        grad_weight = self.grad_from_hidden.T @ self.steps.previous(self.activations.hidden)
        return grad_weight, grad_bias


@dataclass(frozen=True)
class CellType:
    """A kind of cell: ``lstm.LSTM`` or ``gru.GRU``."""

    gates: int
    forward: Callable[[PackedSteps, StateNoise | None, Tensor], ForwardCell]
    """Starts a forward pass, given ``from_input`` of all frames."""
    backward: Callable[[PackedSteps, StateNoise | None, CellActivations], BackwardCell]
