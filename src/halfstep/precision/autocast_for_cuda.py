"""In a rehearsal, what a model says to CUDA's autocast or asks of it goes to the CPU's.

That covers ``torch.autocast("cuda")`` as a block and as a decorator, ``torch.amp.custom_fwd`` and
``custom_bwd``, and ``torch.is_autocast_enabled()``. PyTorch's functions are replaced for the whole
process while any thread rehearses, and act as they always do in the other threads.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from halfstep.runtime import torch_compat

Function = Callable[..., Any]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.stand_ins: list[tuple[torch.autocast, torch.autocast]] = []
        """The open regions that were made for CUDA, each with the one for the CPU in its place."""


_thread = _ThreadState()
_patching = threading.Lock()
_rehearsing: list[int] = []
"""A thread's id for each rehearsal in progress."""
_originals: list[tuple[object, str, Function]] = []


@contextmanager
def cuda_autocast_on_cpu() -> Iterator[None]:
    """Redirect this thread's uses of CUDA's autocast inside the block."""
    with _patching:
        if not _rehearsing:
            _patch()
        _rehearsing.append(threading.get_ident())
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
        with _patching:
            _rehearsing.remove(threading.get_ident())
            while _originals and not _rehearsing:
                setattr(*_originals.pop())


def _patch() -> None:
    replacements: list[tuple[object, str, Callable[[Function], Function]]] = [
        (torch.autocast, "__init__", _with_device_second),
        (torch.autocast, "__enter__", _entering),
        (torch.autocast, "__exit__", _exiting),
        (torch, "is_autocast_enabled", _asking_the_cpu),
        (torch, "get_autocast_dtype", _asking_the_cpu),
        (torch, "get_autocast_gpu_dtype", _asking_for_the_dtype),
        (torch.amp.autocast_mode, torch_compat.CUSTOM_FWD_CAST, _with_device_second),
    ]
    for owner, name, replace in replacements:
        original = getattr(owner, name, None)
        if original is not None:
            _originals.append((owner, name, original))
            setattr(owner, name, wraps(original)(replace(original)))


def _redirected(device_type: str) -> str:
    return "cpu" if device_type == "cuda" and _thread.depth else device_type


def _with_device_second(original: Function) -> Function:
    def call(first: Any, device_type: str, *args: Any, **kwargs: Any) -> Any:
        return original(first, _redirected(device_type), *args, **kwargs)

    return call


def _asking_the_cpu(original: Function) -> Function:
    return lambda device_type="cuda": original(_redirected(device_type))


def _asking_for_the_dtype(original: Function) -> Function:
    return lambda: torch.get_autocast_dtype("cpu") if _thread.depth else original()


def _entering(original: Function) -> Function:
    def enter(region: torch.autocast) -> Any:
        if _redirected(region.device) == region.device:
            return original(region)
        # It was made before the rehearsal, as a decorator is.
        is_enabled = torch_compat.is_autocast_region_enabled(region)
        stand_in = torch.autocast("cpu", region.fast_dtype if is_enabled else None, is_enabled)
        original(stand_in)
        _thread.stand_ins.append((region, stand_in))
        return region

    return enter


def _exiting(original: Function) -> Function:
    def leave(region: torch.autocast, *exception: Any) -> Any:
        if _thread.stand_ins and _thread.stand_ins[-1][0] is region:
            _, region = _thread.stand_ins.pop()
        return original(region, *exception)

    return leave
