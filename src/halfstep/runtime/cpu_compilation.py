"""``torch.compile`` as a CPU's training passes use it: once for each shape.

Code for any shape is slower than the eager pass there. It is also tuned to the first shape that
it sees, which is another in a resumed run. Code for one shape depends on that shape alone.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch

from halfstep.runtime import torch_compat
from halfstep.runtime.system import signals

P = ParamSpec("P")
T = TypeVar("T")

_MOST_SHAPES = 1024


@dataclass
class _Mode:
    is_active: bool = False


_MODE = _Mode()


def unavailable_reason() -> str | None:
    """Return why this machine cannot compile for its CPU, if it cannot."""
    if sys.platform != "linux":
        return "a CPU compiles only on Linux"
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        return f"there is no C++ compiler named {compiler} (install g++, or set CXX)"
    return None


def is_active() -> bool:
    """Return whether the pass in progress compiles its blocks once for each shape."""
    return _MODE.is_active


@contextmanager
def active() -> Iterator[None]:
    """Have the pass inside the block compile once for each shape."""
    was_active = _MODE.is_active
    _MODE.is_active = True
    try:
        # Ctrl-C reaches the C++ compiler too, and its death would pass for a fault of the path.
        with torch_compat.compiling_up_to(_MOST_SHAPES), signals.children_shielded():
            yield
    finally:
        _MODE.is_active = was_active


def compile_for_each_shape(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a function whole. What cannot be compiled raises, and never runs eagerly instead."""
    options: dict[str, Any] = {
        # Inductor would draw a row's random number again for each of its elements.
        "fallback_random": True,
        # And it would check a row's index for each of them.
        "assert_indirect_indexing": False,
    }
    return torch.compile(function, dynamic=False, fullgraph=True, options=options)
