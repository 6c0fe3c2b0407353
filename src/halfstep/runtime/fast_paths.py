"""Optional fast paths on a GPU. Code offers one by asking whether it is on::

    FUSED = FastPath("fused attention")
    ...
    context = fused(q, k, v) if FUSED.is_on else plain(q, k, v)

The engine notes which paths a pass asks for, tries each against the plain code, and turns on those
that agree and are faster. All are off on a CPU, outside training, and in replays for a verdict.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

TRIED_ON = {"cuda"}
"""Not on a CPU, where no bit of a result may rest on a timing."""


@dataclass(frozen=True)
class FastPath:
    name: str
    """It completes "Going on without ...", and checkpoints record it."""
    least_run_seconds: float = 0.0
    """For a path that is slow to start: it is tried only if this much training lies ahead."""

    @property
    def is_on(self) -> bool:
        if _NOW.asked is not None and self not in _NOW.asked:
            _NOW.asked.append(self)
        return self.name in _NOW.on


@dataclass
class _Switches:
    """Shared by all threads: on a GPU, the backward pass recomputes blocks in one of its own."""

    on: frozenset[str] = frozenset()
    asked: list[FastPath] | None = None


_NOW = _Switches()

COMPILED = FastPath("compilation", least_run_seconds=3600)


def are_tried(device: torch.device) -> bool:
    return device.type in TRIED_ON and os.environ.get("HALFSTEP_FAST_PATHS") != "off"


@contextmanager
def taking(names: frozenset[str]) -> Iterator[None]:
    before, _NOW.on = _NOW.on, names
    try:
        yield
    finally:
        _NOW.on = before


@contextmanager
def listening() -> Iterator[list[FastPath]]:
    """The paths that the code inside asks for, in order."""
    before, asked = _NOW.asked, list[FastPath]()
    _NOW.asked = asked
    try:
        yield asked
    finally:
        _NOW.asked = before


def compilable(function: Callable[P, T]) -> Callable[P, T]:
    """Offer ``torch.compile`` for a function, such as the ``forward`` of a repeated block."""

    @functools.cache
    def compiled() -> Callable[P, T]:
        return torch.compile(function, dynamic=True)

    @functools.wraps(function)
    def either(*args: P.args, **kwargs: P.kwargs) -> T:
        return (compiled() if COMPILED.is_on else function)(*args, **kwargs)

    return either


def objection(error: float, tolerance: float, speedup: float) -> str | None:
    """Why a path that ran is not to be used, if there is a reason."""
    if not error <= tolerance:
        return f"the result is off by {error:.2%}, where {tolerance:.2%} is allowed"
    if not speedup > 0:
        return "a timed pass failed"
    return None if speedup > 1 else f"the plain path is {1 / speedup:.2f} times as fast"


def refusal(name: str, reason: str) -> str:
    return f"Going on without {name}: {reason}."
