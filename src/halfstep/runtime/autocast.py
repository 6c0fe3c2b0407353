"""Autocast for custom autograd functions, which PyTorch does not cast for."""

import torch
from torch import Tensor


def to_autocast_dtype(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors as a matrix product would receive them here: lowered if autocast is on."""
    device_type = tensors[0].device.type
    if not torch.is_autocast_enabled(device_type):
        return tensors
    return tuple(tensor.to(torch.get_autocast_dtype(device_type)) for tensor in tensors)


def softmax(scores: Tensor) -> Tensor:
    """Over the last dimension, for a product to read. Autocast would make a copy in fp32 for
    nothing: the kernel sums in fp32 by itself, and the product rounds the result again."""
    return scores.softmax(-1, dtype=scores.dtype)
