"""Ending the loops of ``over`` and ``batches`` that a program has left, but still refers to.

A ``break`` or an exception ends a generator only if no variable holds it. Otherwise it would keep
its workers and go on catching the stop signals, until Python tears down the modules that it needs.
"""

import inspect
import weakref
from collections.abc import Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")
Loops = weakref.WeakSet[Generator[Any, None, None]]


class OpenLoops:
    """One ``Stepper``'s loops. They are closed with it, or else when the program ends."""

    def __init__(self) -> None:
        self._loops = Loops()
        weakref.finalize(self, _close, self._loops)

    def follow(self, start: Callable[[], Generator[T, None, None]]) -> Generator[T, None, None]:
        """Yield from a loop. If the program asks for more after ``close``, it starts again."""
        while True:
            loop = start()
            self._loops.add(loop)
            yield from loop
            if loop in self._loops:  # it has come to its own end
                return

    def close(self) -> None:
        """End the loops, as a ``break`` does."""
        _close(self._loops)


def _close(loops: Loops) -> None:
    for loop in list(loops):
        if inspect.getgeneratorstate(loop) == inspect.GEN_SUSPENDED:
            loops.remove(loop)
            loop.close()
