"""From agreed gradients to new weights: share, average, clip, and step the optimizer."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from halfstep.engine.step.runner import Attempt, Runner, total_norm
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import Diverged, UsageError

Scheduler = LRScheduler | Callable[[int], float] | None


@dataclass(frozen=True)
class Update:
    loss: float
    count: float
    grad_norm: float
    lr: float
    audio_seconds: float


@dataclass
class Updater:
    runner: Runner
    world: World
    scheduler: Scheduler
    clip_norm: float | None

    def __post_init__(self) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            raise UsageError(
                "ReduceLROnPlateau needs a validation score, so step it yourself after validating, "
                "and pass scheduler=None."
            )
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise UsageError(f"clip_norm must be positive or None, not {self.clip_norm}.")

    def apply(
        self, attempt: Attempt, audio_seconds: float, step: int, rate_factor: float
    ) -> Update | None:
        """Commit the attempt, unless no process had anything to train on."""
        runner, parameters = self.runner, self.runner.parameters()
        total, count, audio_seconds, *users = self.world.add_up(
            [attempt.total, attempt.count, audio_seconds, *(p.grad is not None for p in parameters)]
        )
        if not count > 0:
            return None
        if not any(users):
            raise UsageError(
                "The loss has no gradient for any of the optimizer's parameters. Check that the "
                "loss function does not detach it, and that the optimizer is this model's."
            )
        factor = 1 / (attempt.factor * count)
        norm = attempt.norm * factor
        if self.world.size > 1:
            norm, factor = self._share(factor, users), 1.0
        if self.clip_norm is not None:
            factor *= min(self.clip_norm / (norm + 1e-6), 1.0)
        if abs(factor - 1) > 1e-9:
            torch._foreach_mul_(runner.gradients(), factor)
        return Update(total / count, count, norm, self._step(step, rate_factor), audio_seconds)

    def _share(self, factor: float, users: list[float]) -> float:
        """A parameter that no rank used keeps ``None``: a zero gradient would move its weights."""
        runner = self.runner
        if gradients := runner.gradients():
            torch._foreach_mul_(gradients, factor)
        for parameter, used in zip(runner.parameters(), users, strict=True):
            if used and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad is not None and parameter.grad.is_sparse:
                raise UsageError("Sparse gradients work on one process only. Use sparse=False.")
        self.world.sum_tensors(runner.gradients())
        self.world.copy_from_first(runner.changing_buffers())
        norm = total_norm(runner.gradients(), runner.device).item()
        if not math.isfinite(norm):
            raise Diverged("the sum of the processes' gradients is not finite")
        return norm

    def _step(self, step: int, rate_factor: float) -> float:
        """The rates are scaled for the update only, so that any scheduler keeps its own books."""
        groups = self.runner.optimizer.param_groups
        factor = rate_factor * (self.scheduler(step) if callable(self.scheduler) else 1.0)
        scaled = [(group, group["lr"]) for group in groups if factor != 1 and "lr" in group]
        for group, rate in scaled:
            group["lr"] = rate * factor
        used = float(groups[0].get("lr") or 0)
        try:
            self.runner.optimizer.step()
        finally:
            for group, rate in scaled:
                group["lr"] = rate
        self.runner.commit()
        if self.scheduler is not None and not callable(self.scheduler):
            self.scheduler.step()
        return used
