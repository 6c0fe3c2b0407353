"""Lowering many weights to autocast's dtype by one call, where autocast would make one for each.

The engine does so for a model's parameters. This is for weights that a pass computes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.runtime.autocast import autocast_dtype
from halfstep.runtime.cuda.transfer import copy_together


def for_matmuls(weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """Give fp32 weights in the dtype that autocast multiplies in, or as they are if it is off."""
    dtype = autocast_dtype(weights[0].device)
    if dtype is None:
        return weights
    lowered: Sequence[Tensor] = _Lower.apply(dtype, *weights)  # type: ignore[no-untyped-call]
    return lowered


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    copy_together(copies, tensors)
    return tuple(copies)


class _Lower(torch.autograd.Function):
    """Casts weights together, and widens their gradients together."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        """Return a copy of each weight."""
        return _cast(weights, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return each gradient in fp32."""
        return None, *_cast(gradients, torch.float32)
