"""Activation checkpointing for any model: its repeated blocks run again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from halfstep.runtime import torch_compat
from halfstep.runtime.patching import callable_children, wrapping_forwards
from halfstep.runtime.seeding import RandomState, preserved


class _NamedBuffer(NamedTuple):
    """A buffer, and the place where it belongs."""

    module: nn.Module
    name: str
    tensor: Tensor


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Find what to checkpoint: the composite members of the outermost lists and sequences."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        members = [member for _, member in callable_children(module)]
        composite = [member for member in members if next(member.children(), None)]
        if composite:
            return composite
    blocks = [block for child in module.children() for block in find_blocks(child)]
    return list(dict.fromkeys(blocks))  # a shared block counts once


def recomputing(model: nn.Module, device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which the model's blocks are checkpointed."""
    return wrapping_forwards(
        (block, partial(_checkpointed, block, device)) for block in find_blocks(model)
    )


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
    buffers_before = _buffers_of(block, clone=True)

    @contextmanager
    def as_in_the_forward_pass() -> Iterator[None]:
        buffers_after = _buffers_of(block, clone=False)
        with preserved(device):
            random_state.restore()
            _assign(buffers_before)
            try:
                yield
            finally:
                _assign(buffers_after)

    return checkpoint(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), as_in_the_forward_pass()),
    )


def _buffers_of(block: nn.Module, clone: bool) -> list[_NamedBuffer]:
    return [
        _NamedBuffer(module, name, buffer.clone() if clone else buffer)
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]


def _assign(buffers: list[_NamedBuffer]) -> None:
    for buffer in buffers:
        torch_compat.set_buffer(buffer.module, buffer.name, buffer.tensor)
