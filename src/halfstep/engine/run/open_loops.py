"""Ending the loops of ``over`` and ``batches`` that are still open when the program ends.

A ``break`` or an exception ends a generator only if no variable holds it. Otherwise Python would
end it while it tears down the modules that the loop needs, and print a traceback.
"""

import atexit
import inspect
from collections.abc import Generator
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_loops: WeakSet[Generator[Any, None, None]] = WeakSet()


def closed_at_exit(loop: Generator[T, None, None]) -> Generator[T, None, None]:
    """Take note of a loop, and return it."""
    _loops.add(loop)
    return loop


@atexit.register
def _close_all() -> None:
    for loop in list(_loops):
        if inspect.getgeneratorstate(loop) == inspect.GEN_SUSPENDED:
            loop.close()
