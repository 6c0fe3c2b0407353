"""``--shard optimizer``: each parameter's optimizer state lives on one process, its owner.

Passes, recovery and gradient sync are as without sharding. The optimizer stays the user's own
object, with all its parameter groups. Only during ``step`` does it see just this process's
parameters, and each owner then broadcasts their new values.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from halfstep.engine.sharding.base import Sharding
from halfstep.engine.step.optimizers import parameters_of
from halfstep.runtime.distributed import World

_divided: WeakSet[torch.optim.Optimizer] = WeakSet()


def has_partial_state(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the optimizer holds only this process's share of its state."""
    return optimizer in _divided


class ShardedOptimizers(Sharding):
    """Divides the state of some optimizers among the processes, by whole parameters."""

    name = "optimizer"

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], world: World) -> None:
        self.ranks = world.size
        self._world = world
        self._owners: dict[Tensor, int] = {}
        self._bytes_by_rank = [0] * world.size
        for optimizer in optimizers:
            _divided.add(optimizer)
            self._assign(optimizer)
            for parameter in list(optimizer.state):  # as Adagrad's, or one that was loaded
                if not self._is_own(parameter):
                    del optimizer.state[parameter]
            optimizer.register_load_state_dict_pre_hook(self._own_state_only)

    @contextmanager
    def updating(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Show the optimizer this process's parameters only, and share their new values."""
        self._assign(optimizer)  # groups may have been added
        groups = optimizer.param_groups
        lists = [group["params"] for group in groups]
        changing = [p for p in parameters_of(optimizer) if p.requires_grad or p.grad is not None]
        for group in groups:
            group["params"] = [p for p in group["params"] if self._is_own(p)]
        try:
            yield
        finally:
            for group, parameters in zip(groups, lists, strict=True):
                group["params"] = parameters
        for rank in range(self._world.size):
            of_rank = [parameter for parameter in changing if self._owners[parameter] == rank]
            self._world.broadcast(of_rank, source=rank)  # COLLECTIVE

    def _assign(self, optimizer: torch.optim.Optimizer) -> None:
        """Give each new parameter to the rank with the least, the largest first.

        Frozen ones come last, so that they do not upset the balance of those that have state.
        """
        new = [p for p in dict.fromkeys(parameters_of(optimizer)) if p not in self._owners]
        for parameter in sorted(new, key=lambda p: (not p.requires_grad, -p.nbytes)):
            rank = self._bytes_by_rank.index(min(self._bytes_by_rank))
            self._owners[parameter] = rank
            self._bytes_by_rank[rank] += parameter.nbytes

    def _is_own(self, key: Any) -> bool:
        """Return whether this process keeps a key's state. All keep that of no parameter."""
        return not isinstance(key, Tensor) or self._owners.get(key) == self._world.rank

    def _own_state_only(
        self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]
    ) -> dict[str, Any]:
        """Take the other processes' state out of a state dict, before it reaches the device."""
        self._assign(optimizer)
        parameters = saved_parameters(optimizer, saved)
        state = {
            key: value for key, value in saved["state"].items() if self._is_own(parameters.get(key))
        }
        return {**saved, "state": state}


def saved_parameters(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[Any, Tensor]:
    """Return the optimizer's parameters by their keys in a state dict."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    return dict(zip(keys, parameters_of(optimizer), strict=False))  # loading refuses a mismatch
