"""Users' objects with ``state_dict`` and ``load_state_dict``, as values that need no pickle.

Many schedulers put all their attributes into their state dict: functions, the optimizer, or a
scheduler that they wrap. The program makes those again, so they are taken from the live object.
"""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor

_LIVE = "<made by the program>"
_NESTED = "<state dict>"
_ON_DEVICE = "<on the device>"


class Stateful(Protocol):
    """Anything that can be saved and restored in PyTorch's way."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def is_stateful(value: object) -> TypeGuard[Stateful]:
    """Return whether the value has ``state_dict`` and ``load_state_dict``."""
    if isinstance(value, type):
        return False
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def state_of(owner: Stateful) -> Any:
    """Return the object's state in a form that ``codec`` can encode. Tensors are not copied."""
    return _storable(owner.state_dict(), (owner,))


def load_into(owner: Stateful, saved: Any, device: torch.device) -> None:
    """Load a result of ``state_of``. Tensors that were on an accelerator go to ``device``."""
    owner.load_state_dict(_restored(saved, owner.state_dict(), device))


def _storable(value: Any, owners: tuple[object, ...]) -> Any:
    if isinstance(value, Tensor):
        return value if value.is_cpu else {_ON_DEVICE: value}
    if _is_made_by_the_program(value) or any(value is owner for owner in owners):
        return _LIVE
    if is_stateful(value):
        return {_NESTED: _storable(value.state_dict(), (*owners, value))}
    if type(value) in (dict, OrderedDict):
        return {key: _storable(part, owners) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_storable(part, owners) for part in value)
    return value


def _is_made_by_the_program(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(
        value, functools.partial | type | torch.optim.Optimizer
    )


def _restored(saved: Any, live: Any, device: torch.device) -> Any:
    """Undo ``_storable``, given the same part of the object's present state."""
    if isinstance(saved, Tensor):
        return saved.clone()  # the object may keep it, and change it in place
    if isinstance(saved, str) and saved == _LIVE:
        return live
    if type(saved) is dict:
        if _ON_DEVICE in saved:
            return saved[_ON_DEVICE].to(device, copy=True)
        if _NESTED in saved:
            load_into(live, saved[_NESTED], device)
            return live
        live_parts = live if isinstance(live, Mapping) else {}
        return {key: _restored(part, live_parts.get(key), device) for key, part in saved.items()}
    if type(saved) in (list, tuple):
        live_parts = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
        parts = [_restored(part, live_parts.get(index), device) for index, part in enumerate(saved)]
        return type(saved)(parts)
    return saved
