"""Process groups, their store, and the launcher behind ``torchrun``."""

import importlib
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch

from halfstep.runtime.torch_compat.lookup import Feature, find

KeyValueStore: TypeAlias = Any
"""A store of ``torch.distributed``, through which processes meet. Its class is private."""


def cpu_backend(group: "torch.distributed.ProcessGroup") -> object:
    """Return the object that owns the group's gloo threads, or ``None`` if PyTorch hides it."""
    get_backend = getattr(group, "_get_backend", None)
    return None if get_backend is None else get_backend(torch.device("cpu"))


def rendezvous_store() -> KeyValueStore | None:
    """Return the key-value store of the default process group, or ``None`` if PyTorch hides it."""
    get_store = find("torch.distributed.distributed_c10d:_get_default_store")
    return None if get_store is None else get_store()


class Torchrun(NamedTuple):
    """The parts of ``torchrun`` that start local processes and report how they ended."""

    run: ModuleType
    """``torch.distributed.run``, with ``parse_args`` and ``run``."""
    SignalException: type[Any]
    """Raised in the launcher by a signal, whose number is in ``sigval``."""
    ChildFailedError: type[Any]
    """Raised when a process has failed. ``failures`` maps ranks to how they ended."""


_SIGNAL_EXCEPTION = "torch.distributed.elastic.multiprocessing.api:SignalException"
_CHILD_FAILED_ERROR = "torch.distributed.elastic.multiprocessing.errors:ChildFailedError"

LAUNCHING = Feature(
    "starting several processes",
    (
        "torch.distributed.run:parse_args",
        "torch.distributed.run:run",
        _SIGNAL_EXCEPTION,
        _CHILD_FAILED_ERROR,
    ),
)


def torchrun() -> Torchrun:
    """Return the parts of ``torchrun``, or raise a ``UsageError`` if one is missing."""
    LAUNCHING.require("Pass --devices 1, or start halfstep with the torchrun command")
    return Torchrun(
        run=importlib.import_module("torch.distributed.run"),
        SignalException=find(_SIGNAL_EXCEPTION),
        ChildFailedError=find(_CHILD_FAILED_ERROR),
    )
