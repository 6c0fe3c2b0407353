"""Helpers for code that autocast does not cover, or covers wastefully."""

import torch
from torch import Tensor


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype to which autocast lowers matmuls, or ``None`` while it is off."""
    if not torch.is_autocast_enabled(device.type):
        return None
    return torch.get_autocast_dtype(device.type)


def to_autocast_dtype(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast the tensors as autocast would for a matmul. Outside autocast they stay as they are.

    A custom autograd function needs this, since PyTorch does not cast its inputs.
    """
    half_dtype = autocast_dtype(tensors[0].device)
    if half_dtype is None:
        return tensors
    return tuple(tensor.to(half_dtype) for tensor in tensors)


def softmax(scores: Tensor) -> Tensor:
    """Take the softmax over the last dimension in the scores' own dtype, for a matmul to read.

    Autocast would make a copy in fp32 for nothing: the kernel sums in fp32 by itself, and the
    matmul rounds the result again.
    """
    return scores.softmax(-1, dtype=scores.dtype)
