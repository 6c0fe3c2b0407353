"""An optimizer on a sharded model: it updates this process's rows, as plain tensors.

Between updates its parameters and its state are ``DTensor``s, as with any FSDP2 model.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.sharding.optimizer import saved_parameters
from halfstep.optim.muon import Muon
from halfstep.runtime import row_shards, trees
from halfstep.runtime.errors import UsageError


def adopt(optimizer: torch.optim.Optimizer, sharded: Mapping[Tensor, Tensor]) -> None:
    """Exchange an optimizer's parameters for their sharded ones, and shard its state likewise."""
    for group in optimizer.param_groups:
        group["params"] = [sharded.get(parameter, parameter) for parameter in group["params"]]
    for parameter in [key for key in optimizer.state if key in sharded]:
        state = optimizer.state.pop(parameter)
        optimizer.state[sharded[parameter]] = _sharded_state(state, sharded[parameter])
    optimizer.register_load_state_dict_pre_hook(_shard_saved_state)


@contextmanager
def on_own_rows(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Exchange the optimizer's sharded parameters and state for views of this process's rows."""
    # Muon's matrices stay sharded, since it joins their rows.
    is_muon = isinstance(optimizer, Muon)
    groups = [group for group in optimizer.param_groups if not (is_muon and group["orthogonal"])]
    lists = [group["params"] for group in groups]
    views = {p: _view_of(p) for parameters in lists for p in parameters if row_shards.is_sharded(p)}
    for group in groups:
        group["params"] = [views.get(parameter, parameter) for parameter in group["params"]]
    for parameter, view in views.items():
        if parameter in optimizer.state:
            state = optimizer.state.pop(parameter)
            optimizer.state[view] = trees.map_tensors(row_shards.local, state)
    try:
        yield
    finally:
        for group, parameters in zip(groups, lists, strict=True):
            group["params"] = parameters
        for parameter, view in views.items():
            if view in optimizer.state:
                optimizer.state[parameter] = _wrapped_state(optimizer.state.pop(view), parameter)


def _view_of(parameter: Tensor) -> nn.Parameter:
    view = nn.Parameter(row_shards.local(parameter).detach(), parameter.requires_grad)
    if parameter.grad is not None:
        view.grad = row_shards.local(parameter.grad)
    return view


def _wrapped_state(state: Any, parameter: Tensor) -> Any:
    """Make the tensors of a view's state sharded ones. Scalars are the same on every process."""

    def wrap(tensor: Tensor) -> Tensor:
        if tensor.ndim == 0:
            return tensor
        if tensor.shape != row_shards.local(parameter).shape:
            raise UsageError(
                "--shard model needs an optimizer whose state is scalars and tensors of a "
                "parameter's shape. Use --shard optimizer."
            )
        return row_shards.from_rows(tensor, parameter)

    return trees.map_tensors(wrap, state)


def _sharded_state(state: Any, parameter: Tensor) -> Any:
    def shard(tensor: Tensor) -> Tensor:
        is_whole = tensor.shape == parameter.shape and not row_shards.is_sharded(tensor)
        return row_shards.from_whole(tensor, parameter) if is_whole else tensor

    return trees.map_tensors(shard, state) if row_shards.is_sharded(parameter) else state


def _shard_saved_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    parameters = saved_parameters(optimizer, saved)
    state = {
        key: _sharded_state(value, parameters[key]) if key in parameters else value
        for key, value in saved["state"].items()
    }
    return {**saved, "state": state}
