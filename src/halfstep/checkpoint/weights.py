"""A model's weights in a bundle: putting them in, checking that they fit, and averaging them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.checkpoint.codec import Tensors, host_copy


def of(model: nn.Module) -> Tensors:
    """Host copies under the state dict's own keys. Tied weights are stored under each name."""
    return {k: host_copy(v) for k, v in model.state_dict().items() if isinstance(v, Tensor)}


def extra_state(model: nn.Module) -> dict[str, Any]:
    """The entries of the state dict that are not tensors, from ``get_extra_state``."""
    return {k: v for k, v in model.state_dict().items() if not isinstance(v, Tensor)}


def mismatch(model: nn.Module, weights: Tensors) -> str | None:
    """How the weights fail to fit the model, in words, if they do."""
    live = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
    problems = [f"'{key}' is not in the checkpoint" for key in live if key not in weights]
    for key, saved in weights.items():
        if key not in live:
            problems.append(f"'{key}' is not in the model")
        elif not nn.parameter.is_lazy(live[key]) and live[key].shape != saved.shape:
            problems.append(f"'{key}' was {tuple(saved.shape)} and is {tuple(live[key].shape)}")
    more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
    return ", ".join(problems[:3]) + more if problems else None


def average(many: Iterable[Tensors]) -> Tensors:
    """The mean, taken in double precision. Integers, such as step counts, are rounded down."""
    sums: Tensors = {}
    count, last = 0, {}
    for last in many:
        count += 1
        for key, value in last.items():
            wide = value.to(torch.float64 if value.is_floating_point() else torch.int64)
            sums[key] = sums[key] + wide if key in sums else wide
    return {
        key: (total / count if total.is_floating_point() else total // count).to(last[key].dtype)
        for key, total in sums.items()
    }
