"""The inputs and outputs of the attention's recurrence, which both of its versions share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from halfstep.ops.recurrent.cells import CellType, StateNoise
from halfstep.ops.recurrent.steps import PackedSteps

Padding = Literal["masked", "zero", "ignored"]
"""What a padded symbol's score becomes: minus infinity, 0, or what it is."""


class Operands(NamedTuple):
    """The tensors that get gradients. The batch's rows are longest first.

    The first four are in the run's precision, and the others in fp32.
    """

    projected: Tensor
    """``(frames, gates * hidden)``: the input's matmul, with the cell's input bias."""
    context_weight: Tensor
    """``(gates * hidden, memory)``"""
    hidden_weight: Tensor
    """``(gates * hidden, hidden)``"""
    query_weight: Tensor
    """``(width, hidden)``"""
    hidden_bias: Tensor | None
    keys: Tensor
    """``(batch, symbols, width)``, with all of the attention's biases added."""
    values: Tensor
    """``(batch, symbols, memory)``"""
    location_kernel: Tensor
    """``(width, 2, taps)``, over the previous and the cumulative weights."""
    score_weight: Tensor
    """``(width,)``"""

    @property
    def needs_bias_gradient(self) -> bool:
        """Whether there is a hidden bias that is being trained."""
        return self.hidden_bias is not None and self.hidden_bias.requires_grad


@dataclass(frozen=True)
class Settings:
    """All that the recurrence needs and that gets no gradient."""

    cell_type: CellType
    steps: PackedSteps
    noise: StateNoise | None
    is_padding: Tensor
    """``(batch, symbols)``, with the rows longest first."""
    normalise: Callable[[Tensor, Tensor], Tensor]
    """Turns scores and ``is_padding`` into weights, in the way that the next two describe."""
    padding: Padding
    sigmoid: bool
    """Whether the weights are normalised sigmoids instead of a softmax."""


class Attended(NamedTuple):
    """The results of all steps, packed."""

    hidden: Tensor
    """``(frames, hidden)``: the cell's states, from which the queries are made."""
    contexts: Tensor
    """``(frames, memory)``"""
    weights: Tensor
    """``(frames, symbols)``"""
