"""A model's weights in a bundle: copying them out, checking that they fit, and averaging them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.checkpoint.codec import Tensors, host_copy

_MAX_PROBLEMS_NAMED = 3


def host_copies(model: nn.Module) -> Tensors:
    """Copy the state dict's tensors to the host. Tied weights are stored under each name."""
    return {key: host_copy(tensor) for key, tensor in state_tensors(model).items()}


def extra_state(model: nn.Module) -> dict[str, Any]:
    """Return the entries of the state dict that are not tensors, from ``get_extra_state``."""
    state = model.state_dict()
    return {key: value for key, value in state.items() if not isinstance(value, Tensor)}


def state_tensors(model: nn.Module) -> Tensors:
    """Return the state dict's tensors, without copying them."""
    return {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}


def mismatch(model: nn.Module, weights: Tensors) -> str | None:
    """Describe how the weights fail to fit the model, or return ``None`` if they fit."""
    current = state_tensors(model)
    problems = [f"'{key}' is not in the checkpoint" for key in current if key not in weights]
    for key, saved in weights.items():
        if key not in current:
            problems.append(f"'{key}' is not in the model")
        elif not nn.parameter.is_lazy(current[key]) and current[key].shape != saved.shape:
            problems.append(f"'{key}' was {tuple(saved.shape)} and is {tuple(current[key].shape)}")
    if not problems:
        return None
    description = ", ".join(problems[:_MAX_PROBLEMS_NAMED])
    if len(problems) > _MAX_PROBLEMS_NAMED:
        description += f", and {len(problems) - _MAX_PROBLEMS_NAMED} more"
    return description


def average(checkpoints: Iterable[Tensors]) -> Tensors:
    """Average the weights in double precision. Integers, such as step counts, are rounded down."""
    sums: Tensors = {}
    dtypes: dict[str, torch.dtype] = {}
    count = 0
    for weights in checkpoints:
        count += 1
        for key, tensor in weights.items():
            wide = tensor.to(_sum_dtype(tensor))
            sums[key] = sums[key] + wide if key in sums else wide
            dtypes[key] = tensor.dtype

    means = {}
    for key, total in sums.items():
        mean = total // count if total.dtype == torch.int64 else total / count
        means[key] = mean.to(dtypes[key])
    return means


def _sum_dtype(tensor: Tensor) -> torch.dtype:
    if tensor.is_complex():
        return torch.complex128
    return torch.float64 if tensor.is_floating_point() else torch.int64
