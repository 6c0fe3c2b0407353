"""The switch for CUDA graphs, and the way to drop all of them when memory is short."""

from typing import Protocol
from weakref import WeakSet

from halfstep.runtime.fast_paths import FastPath

GRAPHS = FastPath("CUDA graphs")


class Holder(Protocol):
    """Something that keeps recorded graphs."""

    def release(self) -> bool:
        """Drop them with their memory, and return whether there were any."""


_holders: WeakSet[Holder] = WeakSet()


def register(holder: Holder) -> None:
    """Let ``release`` reach the holder's graphs, for as long as the holder lives."""
    _holders.add(holder)


def release() -> bool:
    """Drop all graphs and their memory, and return whether there were any.

    They are recorded again when needed.
    """
    had_graphs = [holder.release() for holder in _holders]
    return any(had_graphs)
