"""Activation checkpointing for any model: its repeated blocks run again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfstep.runtime.patching import callable_children, wrapped
from halfstep.runtime.seeding import RandomState, preserved


def blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists and sequences that hold composite modules."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        members = [member for _, member in callable_children(module)]
        if composite := [member for member in members if next(member.children(), None)]:
            return composite
    return list(dict.fromkeys(block for child in module.children() for block in blocks(child)))


def recomputing(model: nn.Module, device: torch.device) -> AbstractContextManager[None]:
    return wrapped((block, partial(_checkpointed, block, device)) for block in blocks(model))


def _checkpointed(
    block: nn.Module,
    device: torch.device,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # PyTorch's own checkpoint would restore neither NumPy's generator nor the buffers.
    random_state = RandomState(device)
    before = _buffers(block, copies=True)

    @contextmanager
    def as_before() -> Iterator[None]:
        after = _buffers(block, copies=False)
        with preserved(device):
            random_state.restore()
            _assign(before)
            try:
                yield
            finally:
                _assign(after)

    return checkpoint(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), as_before()),
    )


def _buffers(block: nn.Module, copies: bool) -> list[tuple[nn.Module, str, torch.Tensor]]:
    return [
        (module, name, buffer.clone() if copies else buffer)
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]


def _assign(buffers: list[tuple[nn.Module, str, torch.Tensor]]) -> None:
    for module, name, buffer in buffers:
        module._buffers[name] = buffer
