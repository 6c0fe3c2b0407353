"""Helpers for code that autocast does not cover, or covers wastefully."""

import torch
from torch import Tensor


def to_autocast_dtype(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast the tensors as autocast would for a matmul. Outside autocast they stay as they are.

    A custom autograd function needs this, since PyTorch does not cast its inputs.
    """
    device_type = tensors[0].device.type
    if not torch.is_autocast_enabled(device_type):
        return tensors
    half_dtype = torch.get_autocast_dtype(device_type)
    return tuple(tensor.to(half_dtype) for tensor in tensors)


def softmax(scores: Tensor) -> Tensor:
    """Take the softmax over the last dimension in the scores' own dtype, for a matmul to read.

    Autocast would make a copy in fp32 for nothing: the kernel sums in fp32 by itself, and the
    matmul rounds the result again.
    """
    return scores.softmax(-1, dtype=scores.dtype)
