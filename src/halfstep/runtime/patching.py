"""Temporary wrappers around modules' ``forward``, which leave the state dict as it is."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from halfstep.runtime import torch_compat


@contextmanager
def wrapping_forwards(wrappers: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Make each module run ``wrapper(forward, *args, **kwargs)`` when called inside the block."""
    # A wrapper is an attribute of the instance, which hides the class's method. There may be such
    # an attribute already: another wrapper, or the user's own.
    previous_attributes = []
    try:
        for module, wrapper in wrappers:
            attributes = vars(module)
            previous_attributes.append((module, attributes.get("forward")))
            forward = module.forward
            attributes["forward"] = update_wrapper(partial(wrapper, forward), forward, updated=())
        yield
    finally:
        for module, previous in reversed(previous_attributes):
            del vars(module)["forward"]
            if previous is not None:
                vars(module)["forward"] = previous


def is_intercepted(module: nn.Module) -> bool:
    """Return whether a call of the module runs a wrapper, as a pinned module's does, or a hook.

    A fused kernel must not take such a module's place.
    """
    return "forward" in vars(module) or torch_compat.has_hooks(module)


def has_forward(module: nn.Module) -> bool:
    """Return whether the module can be called, which a ``ModuleList`` or ``ModuleDict`` cannot."""
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def callable_children(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the nearest descendants that have a ``forward``, with their dotted names.

    Lists and dicts of modules are looked through. ``name`` is the module's own dotted name.
    """
    for key, child in module.named_children():
        child_name = f"{name}.{key}" if name else key
        if has_forward(child):
            yield child_name, child
        else:
            yield from callable_children(child, child_name)
