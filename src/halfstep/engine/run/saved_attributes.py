"""In a checkpoint: what forward passes have changed in a model, and its state dict lacks."""

from typing import Any

import torch
from torch import Tensor, nn

from halfstep.checkpoint import codec
from halfstep.engine.step.forward_state import ForwardState
from halfstep.engine.step.held_state import Slot, is_helper
from halfstep.runtime import torch_compat, trees
from halfstep.runtime.system.console import warn

Saved = list[dict[str, Any]]


def collect(state: ForwardState) -> Saved:
    """Return the values of the attributes and non-persistent buffers that steps have changed."""
    if not state.resets:
        return []
    modules = dict(state.model.named_modules())
    saved = []
    incomplete = set()
    for slot in sorted(state.resets):
        module = modules.get(slot.module)
        if module is None or not _is_outside_state_dict(module, slot.name):
            continue
        value = getattr(module, slot.name)
        is_object = is_helper(value, type(module).__module__.partition(".")[0])
        value = dict(vars(value)) if is_object else value
        tensors = list(trees.tensors(value))
        if any(tensor.grad_fn is not None for tensor in tensors):
            continue  # an activation, which the next pass computes again
        if not _can_be_stored(value):
            incomplete.add(slot.module)
            _warn_once(state, slot)
            continue
        entry = {
            "module": slot.module,
            "name": slot.name,
            "value": list(value) if isinstance(value, set) else value,
            "is_object": is_object,
            "is_set": isinstance(value, set),
            "is_buffer": slot.name in torch_compat.own_buffers(module),
            "on_host": [tensor.is_cpu for tensor in tensors],
        }
        saved.append(entry)
    # Half of a module's state, such as a cache's length without the cache, is worse than none.
    return [entry for entry in saved if entry["module"] not in incomplete]


def load(state: ForwardState, saved: Saved, device: torch.device) -> None:
    """Give the model the saved values. What has first changed since then goes back to its start."""
    modules = dict(state.model.named_modules())
    for slot, resets in state.resets.items():
        if slot.module in modules and _is_outside_state_dict(modules[slot.module], slot.name):
            for reset in resets:
                reset()
    for entry in saved:
        module = modules.get(entry["module"])
        if module is not None:
            _assign(module, entry, device)
            slot = Slot(entry["module"], entry["name"])
            state.resets.setdefault(slot, [])
            state.changing.add(slot)
    state.inventory = None


def _assign(module: nn.Module, entry: dict[str, Any], device: torch.device) -> None:
    on_host = iter(entry["on_host"])
    value = trees.map_tensors(lambda x: x if next(on_host) else x.to(device), entry["value"])
    name = entry["name"]
    current: Any = getattr(module, name, None)
    if entry["is_object"]:
        if current is not None:
            vars(current).update(value)
    elif _can_copy_into(current, value):  # others may share it, as a CUDA graph does
        current.detach().copy_(value)
    elif entry["is_buffer"]:
        module.register_buffer(name, value, persistent=False)
    elif isinstance(current, dict) and isinstance(value, dict):  # it may be a defaultdict
        current.clear()
        current.update(value)
    else:
        vars(module)[name] = set(value) if entry["is_set"] else value


def _can_copy_into(current: Any, value: Any) -> bool:
    if not (isinstance(current, Tensor) and isinstance(value, Tensor) and current.is_contiguous()):
        return False
    is_same_kind = current.dtype == value.dtype and current.device == value.device
    return is_same_kind and current.shape == value.shape


def _is_outside_state_dict(module: nn.Module, name: str) -> bool:
    buffers = torch_compat.own_buffers(module)
    if name in buffers:
        return all(buffers[name] is not other for other in torch_compat.persistent_buffers(module))
    return name in vars(module)


def _can_be_stored(value: Any) -> bool:
    try:
        codec.encode(list(value) if isinstance(value, set) else value, codec.Uncopied(), "")
    except TypeError:
        return False
    return True


def _warn_once(state: ForwardState, slot: Slot) -> None:
    if slot not in state.unsaveable:
        state.unsaveable.add(slot)
        warn(
            f"The forward pass changes '{slot}', which a checkpoint cannot hold, so a resumed run "
            "starts that module's attributes afresh. Use get_extra_state if they matter."
        )
