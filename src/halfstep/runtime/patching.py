"""Temporary wrappers around modules' ``forward``, which leave the state dict as it is."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import nn


@contextmanager
def wrapped(wrappers: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Inside, calling each module runs ``wrapper(forward, *args, **kwargs)``."""
    originals = []
    try:
        for module, wrapper in wrappers:
            originals.append((module, vars(module).get("forward")))
            forward = module.forward
            vars(module)["forward"] = update_wrapper(partial(wrapper, forward), forward, updated=())
        yield
    finally:
        for module, original in reversed(originals):
            del vars(module)["forward"]
            if original is not None:
                vars(module)["forward"] = original


def has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def callable_children(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The nearest descendants that have a ``forward``: lists and dicts are looked through."""
    for key, child in module.named_children():
        path = f"{name}.{key}" if name else key
        if has_forward(child):
            yield path, child
        else:
            yield from callable_children(child, path)
