"""Learning rate schedules: a linear warm-up, and a named shape after it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_WARMUP_SHARE = 0.08
_MAX_WARMUP_STEPS = 5000
_DECAY_SHARE = 0.6
_FINAL_FACTOR = 0.02


@dataclass(frozen=True)
class Schedule:
    """Called with ``(step, total_steps)``, it gives a factor on the peak learning rate."""

    name: str
    """One of ``--schedule``'s choices, or any name for ``after_warmup``."""
    after_warmup: Callable[[int, int], float] | None = None
    """A recipe's own shape: a function of ``(step, total_steps)``."""
    warmup: float | None = None
    """Steps, or under 1 a share of the run. By default 8% of it, and at most 5,000 steps."""

    def warmup_steps(self, total: int) -> float:
        """Give the length of the warm-up in a run of so many steps."""
        if self.warmup is None:
            return min(_WARMUP_SHARE * total, _MAX_WARMUP_STEPS)
        return self.warmup * total if self.warmup < 1 else self.warmup

    def __call__(self, step: int, total: int) -> float:
        return self.factor(step, total)

    def factor(self, step: int, total: int, first_step: int = 0) -> float:
        """Give the factor at a step, if the warm-up begins at ``first_step``."""
        warmup = self.warmup_steps(total)
        done = step - first_step
        if self.after_warmup:
            factor = self.after_warmup(step, total)
        elif self.name == "wsd":  # whose fall is a share of the whole run
            factor = _warmup_stable_decay(step, total)
        else:
            factor = _SHAPES[self.name](done, total - first_step, warmup)
        return min((done + 1) / warmup, factor) if done + 1 < warmup else factor


DEFAULT = Schedule("wsd")


def _warmup_stable_decay(step: int, total: int) -> float:
    steps_left = max(total - step - 1, 0)
    return min(1.0, steps_left / (_DECAY_SHARE * total) + _FINAL_FACTOR)


def _progress(step: int, total: int, warmup: float) -> float:
    """Give the share of the steps after the warm-up that are done. The last step's is under 1."""
    return min(max(step - warmup, 0) / max(total - warmup, 1), 1.0)


def _cosine(step: int, total: int, warmup: float) -> float:
    return (1 + math.cos(math.pi * _progress(step, total, warmup))) / 2


def _linear(step: int, total: int, warmup: float) -> float:
    return 1 - _progress(step, total, warmup)


def _inverse_sqrt(step: int, _total: int, warmup: float) -> float:
    return min(math.sqrt(max(warmup, 1) / (step + 1)), 1.0)


_SHAPES: dict[str, Callable[[int, int, float], float]] = {
    "cosine": _cosine,
    "linear": _linear,
    "inverse-sqrt": _inverse_sqrt,
    "constant": lambda _step, _total, _warmup: 1.0,
}
