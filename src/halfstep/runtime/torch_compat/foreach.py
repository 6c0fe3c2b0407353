"""One operation on a list of tensors, which on a GPU is one kernel launch instead of many."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.runtime.torch_compat.lookup import find


def foreach_mul_(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """Multiply each tensor by the scalar ``factor``, in place."""
    multiply = find("torch:_foreach_mul_")
    if multiply is not None:
        multiply(tensors, factor)
        return
    for tensor in tensors:
        tensor.mul_(factor)


def foreach_add_(tensors: Sequence[Tensor], others: Sequence[Tensor], alpha: float = 1) -> None:
    """Add ``alpha * others[i]`` to each ``tensors[i]``, in place."""
    add = find("torch:_foreach_add_")
    if add is not None:
        add(tensors, others, alpha=alpha)
        return
    for tensor, other in zip(tensors, others, strict=True):
        tensor.add_(other, alpha=alpha)


def foreach_lerp_(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    """Move each ``tensors[i]`` the fraction ``weight`` of the way to ``ends[i]``, in place."""
    lerp = find("torch:_foreach_lerp_")
    if lerp is not None:
        lerp(tensors, ends, weight)
        return
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end, weight)


def foreach_copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each ``sources[i]`` into ``targets[i]``."""
    copy = find("torch:_foreach_copy_")
    if copy is not None:
        copy(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def foreach_zero_(tensors: Sequence[Tensor]) -> None:
    """Fill each tensor with zeros."""
    zero = find("torch:_foreach_zero_")
    if zero is not None:
        zero(tensors)
        return
    for tensor in tensors:
        tensor.zero_()


def foreach_norm(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return each tensor's L2 norm, as a scalar on that tensor's device."""
    norm = find("torch:_foreach_norm")
    if norm is None:
        return [torch.linalg.vector_norm(tensor) for tensor in tensors]
    norms: Sequence[Tensor] = norm(tensors)
    return norms
