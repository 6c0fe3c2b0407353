"""Moving a model to its device, unless it is so large that it must be sharded on the way."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn

from halfstep.runtime import distributed
from halfstep.runtime.system import memory

_MOST_OF_A_DEVICE = 0.5
"""Weights that take more of a device than this wait on the host."""

_is_for_training = ContextVar("is_for_training", default=False)


@contextmanager
def for_training() -> Iterator[None]:
    """Say that a ``Stepper`` will get the models that are placed inside the block."""
    token = _is_for_training.set(True)
    try:
        yield
    finally:
        _is_for_training.reset(token)


def place(model: nn.Module, device: str | torch.device | None) -> None:
    """Move the model to the device, or leave that to the ``Stepper`` that may shard it."""
    if device is not None and _is_for_training.get() and distributed.current().size > 1:
        parameters = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
        weight_bytes = sum(parameter.nbytes for parameter in parameters)
        if weight_bytes > _MOST_OF_A_DEVICE * memory.capacity(torch.device(device), limit=None):
            return
    model.to(device)
