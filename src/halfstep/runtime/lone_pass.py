"""Refusing a model that talks to other processes in its forward pass.

A rank replays, measures and splits its passes alone, so such a collective would wait for ever.
"""

import functools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from halfstep.runtime.errors import UsageError

_COLLECTIVE = re.compile("reduce|gather|scatter|broadcast|barrier|all_?to_?all|send|recv")

_WRAPPER_REMEDY = "Use the module without that wrapper: Stepper shares gradients itself."


def require_no_wrapper(model: nn.Module) -> None:
    """Refuse a model with a part that is wrapped in ``DistributedDataParallel``."""
    for name, module in model.named_modules():
        if isinstance(module, DistributedDataParallel):
            raise UsageError(
                f"The model's '{name}' is a DistributedDataParallel. {_WRAPPER_REMEDY}"
            )


@contextmanager
def refusing_collectives() -> Iterator[None]:
    """Make a collective raise a ``UsageError`` if this thread calls it inside the block."""
    thread = threading.get_ident()

    def refusing(method: Callable[..., Any], message: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                raise UsageError(message)
            return method(*args, **kwargs)

        return call

    originals = [(owner, name, vars(owner)[name]) for owner, name in _messages()]
    try:
        for owner, name, method in originals:
            setattr(owner, name, refusing(method, _messages()[owner, name]))
        yield
    finally:
        for owner, name, method in originals:
            setattr(owner, name, method)


@functools.cache
def _messages() -> dict[tuple[type, str], str]:
    """Return what to say about each method that communicates, by its class and name."""
    messages: dict[tuple[type, str], str] = {}
    for name in filter(_COLLECTIVE.search, vars(dist.ProcessGroup)):
        messages[dist.ProcessGroup, name] = (
            f"The model or the loss calls a collective ({name.strip('_')}) in its forward pass, "
            "which one process must be able to replay alone. Return Loss(total, count) for a mean "
            "over all processes, replace SyncBatchNorm, and communicate between steps."
        )
    messages[DistributedDataParallel, "forward"] = (
        f"The loss calls a DistributedDataParallel. {_WRAPPER_REMEDY}"
    )
    return messages
