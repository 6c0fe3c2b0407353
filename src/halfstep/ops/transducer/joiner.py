"""The part of a transducer that is computed for every pair of a frame and a label."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
}


class Joiner(NamedTuple):
    """An activation of the sum of two vectors, and then a linear layer."""

    weight: Tensor
    """``(outputs, width)``: a row for each class, the blank too, and then one for each duration."""
    bias: Tensor | None
    activation: str
    """A key of ``ACTIVATIONS``."""

    def logits(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """Map two tensors that broadcast to ``(..., width)`` to ``(..., outputs)``."""
        return F.linear(ACTIVATIONS[self.activation](encoded + predicted), self.weight, self.bias)

    def to(self, dtype: torch.dtype) -> "Joiner":
        """Return the joiner with its weight and its bias in this dtype."""
        bias = None if self.bias is None else self.bias.to(dtype)
        return Joiner(self.weight.to(dtype), bias, self.activation)
