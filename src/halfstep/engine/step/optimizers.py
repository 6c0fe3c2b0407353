"""Several named optimizers, seen as one by the code that measures, sizes and saves a run."""

import itertools
from collections.abc import Iterator, Mapping, MutableMapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

OneOrNamed = Optimizer | Mapping[str, Optimizer]

SOLE_NAME = ""
"""Stands for the name of an optimizer that was given without one."""


class Optimizers(Optimizer):
    """The parameter groups and the state of all its members, in their order. It never steps."""

    def __init__(self, members: Mapping[str, Optimizer]) -> None:
        self.members = dict(members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The members' own groups, which they may add to at any time."""
        return [group for member in self.members.values() for group in member.param_groups]

    @property
    def state(self) -> MutableMapping[Tensor, Any]:  # type: ignore[override]
        """Each parameter's state, in whichever member trains it."""
        return _JointState(list(self.members.values()))


class _JointState(MutableMapping[Tensor, Any]):
    """A view of the entries that exist in several optimizers' ``state``."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._states = [state_of(optimizer) for optimizer in optimizers]

    def _holder_of(self, parameter: Tensor) -> MutableMapping[Tensor, Any]:
        for state in self._states:
            if parameter in state:
                return state
        raise KeyError(parameter)

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._holder_of(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, value: Any) -> None:
        self._holder_of(parameter)[parameter] = value

    def __delitem__(self, parameter: Tensor) -> None:
        del self._holder_of(parameter)[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for state in self._states for parameter in state)

    def __len__(self) -> int:
        return sum(len(state) for state in self._states)


def as_one(optimizer: OneOrNamed) -> Optimizer:
    """Return a lone optimizer as it is, and named ones as ``Optimizers``."""
    return Optimizers(optimizer) if isinstance(optimizer, Mapping) else optimizer


def by_name(optimizer: OneOrNamed) -> dict[str, Optimizer]:
    """Return the optimizers by name. A lone one is under ``SOLE_NAME``."""
    joint = as_one(optimizer)
    return joint.members if isinstance(joint, Optimizers) else {SOLE_NAME: joint}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the optimizer's parameters, in its order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Optimizer) -> MutableMapping[Tensor, Any]:
    """Return each parameter's state. A wrapper, like ESPnet's ``NoamOpt``, has none of its own."""
    for owner in (optimizer, *vars(optimizer).values()):
        if hasattr(owner, "param_groups") and hasattr(owner, "state"):
            state: MutableMapping[Tensor, Any] = owner.state
            return state
    return {}


def spans(optimizer: Optimizer) -> list[slice]:
    """Return where each member's parameters lie among all of them.

    The last has no end, since inside a framework a pass also covers parameters of no optimizer.
    """
    counts = [len(parameters_of(member)) for member in by_name(optimizer).values()]
    edges = [*itertools.accumulate(counts[:-1], initial=0), None]
    return [slice(start, end) for start, end in itertools.pairwise(edges)]


def copy_of(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """Copy an optimizer with its parameters and its own attributes, but without its hooks.

    ``deepcopy`` alone would leave out the attributes. ``memo`` is as for that function.
    """
    if id(optimizer) in memo:
        known: Optimizer = memo[id(optimizer)]
        return known
    copied = object.__new__(type(optimizer))
    memo[id(optimizer)] = copied
    fresh = vars(SGD([torch.zeros(())]))  # which has PyTorch's tables of hooks, all empty
    attributes = vars(copied)
    for name, value in vars(optimizer).items():
        if name in ("defaults", "state", "param_groups") or name not in fresh:
            if not hasattr(type(optimizer), name) or not callable(value):  # no patched methods
                attributes[name] = _copy_attribute(value, memo)
        else:
            attributes[name] = fresh[name]
    return copied


def _copy_attribute(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, Optimizer):
        return copy_of(value, memo)
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            if isinstance(part, Optimizer):
                copy_of(part, memo)
    try:
        return deepcopy(value, memo)
    except (TypeError, RuntimeError):  # a file, a lock, or a model with ``weight_norm``
        memo.pop(id(value), None)
        return value


def describe(name: str, role: str = "optimizer") -> str:
    """Name an objective's optimizer, or its scheduler, as messages do."""
    return f"the {role}" if name == SOLE_NAME else f"the {role} '{name}'"
