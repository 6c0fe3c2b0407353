"""Holding Python's garbage collector back."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Collect no reference cycles inside the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def kept_from_forks() -> Iterator[None]:
    """Let no process that is forked inside the block collect the objects that it inherits.

    It would wait for ever for the threads of a dead FFmpeg resampler, which it does not have, and
    it cannot call CUDA to free a tensor.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
