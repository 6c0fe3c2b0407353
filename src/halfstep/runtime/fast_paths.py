"""Fast paths: optional, optimised code, mostly for a GPU, beside a reference implementation.

Code offers a fast path by asking whether it is on::

    FUSED = FastPath("fused attention")
    ...
    context = fused(q, k, v) if FUSED.is_on else reference(q, k, v)

The engine records which paths a pass asks about, tries each against the reference implementation,
and turns on those that agree with it and are faster. A CPU takes a few of them, by rule. All are
off outside training, and in the replays that diagnose a failed step.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import torch

from halfstep.runtime import cpu_compilation

P = ParamSpec("P")
T = TypeVar("T")

TRIED_ON = {"cuda"}
"""The device types that try fast paths. Not a CPU, where no bit may depend on a timing."""

_VARIABLE = "HALFSTEP_FAST_PATHS"
_GPU_ONLY = "gpu"


@dataclass(frozen=True)
class FastPath:
    """The switch for one fast path."""

    name: str
    """It completes "Going on without ...", and checkpoints record it."""
    least_run_seconds: float = 0.0
    """For a path that is slow to start: it is tried only if this much training lies ahead."""

    @property
    def is_on(self) -> bool:
        """Whether to take the fast path now. Asking also tells the engine that it exists."""
        if _SWITCHES.offered is not None and self not in _SWITCHES.offered:
            _SWITCHES.offered.append(self)
        return self.name in _SWITCHES.enabled


@dataclass
class _Switches:
    """The state of all fast paths.

    All threads share it: on a GPU, the backward pass recomputes blocks in a thread of its own.
    """

    enabled: frozenset[str] = frozenset()
    offered: list[FastPath] | None = None
    """The paths whose ``is_on`` has been read, or ``None`` while nobody records them."""


_SWITCHES = _Switches()

COMPILED = FastPath("compilation", least_run_seconds=3600)


def are_allowed(device: torch.device) -> bool:
    """Return whether fast paths may be timed on this device, and used if they are faster."""
    return device.type in TRIED_ON and _setting() != "off"


def are_chosen_by_rule(device: torch.device) -> bool:
    """Return whether this device may take some fast paths without timing them."""
    is_untimed_cpu = device.type == "cpu" and device.type not in TRIED_ON
    return is_untimed_cpu and _setting() not in ("off", _GPU_ONLY)


def are_asked_for() -> bool:
    """Return whether the user wants a CPU's fast paths, whether or not they repay."""
    return _setting() == "on"


@contextmanager
def none_on_a_cpu() -> Iterator[None]:
    """Keep a CPU's runs to the reference implementations inside the block, in its children too."""
    previous = _setting()
    if previous != "off":
        os.environ[_VARIABLE] = _GPU_ONLY
    try:
        yield
    finally:
        os.environ[_VARIABLE] = previous


def _setting() -> str:
    return os.environ.get(_VARIABLE, "")


@contextmanager
def enabled(names: frozenset[str]) -> Iterator[None]:
    """Turn on the fast paths with these names inside the block, and no others."""
    previous = _SWITCHES.enabled
    _SWITCHES.enabled = names
    try:
        yield
    finally:
        _SWITCHES.enabled = previous


@contextmanager
def recording_offers() -> Iterator[list[FastPath]]:
    """Collect the fast paths that the code inside the block asks about, in order."""
    previous = _SWITCHES.offered
    offered: list[FastPath] = []
    _SWITCHES.offered = offered
    try:
        yield offered
    finally:
        _SWITCHES.offered = previous


def compilable(function: Callable[P, T]) -> Callable[P, T]:
    """Offer ``torch.compile`` for a function, such as the ``forward`` of a repeated block."""

    @functools.cache
    def compiled(for_each_shape: bool) -> Callable[P, T]:
        if for_each_shape:
            return cpu_compilation.compile_for_each_shape(function)
        return torch.compile(function, dynamic=True)

    @functools.wraps(function)
    def compiled_or_eager(*args: P.args, **kwargs: P.kwargs) -> T:
        if COMPILED.is_on:
            return compiled(cpu_compilation.is_active())(*args, **kwargs)
        return function(*args, **kwargs)

    return compiled_or_eager


def rejection_reason(error: float, tolerance: float, speedup: float) -> str | None:
    """Return why a fast path that ran is not to be used, or ``None`` if it is good."""
    # The comparisons are negated so that NaN fails them.
    if not error <= tolerance:
        return f"the result is off by {error:.2%}, where {tolerance:.2%} is allowed"
    if not speedup > 0:
        return "a timed pass failed"
    if not speedup > 1:
        return f"the reference implementation is {1 / speedup:.2f} times as fast"
    return None


def fallback_message(name: str, reason: str) -> str:
    """Return the line that tells the user that a fast path is not used."""
    return f"Going on without {name}: {reason}."


# Other names of these functions, which ``halfstep.runtime.paths`` promises to users' code.
are_tried = are_allowed
taking = enabled
listening = recording_offers
objection = rejection_reason
refusal = fallback_message
