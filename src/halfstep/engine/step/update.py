"""From a synced gradient to new weights: unscale, clip, and step the optimizer and scheduler."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from halfstep.engine.step.gradient_sync import ScaledGradient
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import torch_compat
from halfstep.runtime.errors import UsageError

Scheduler = LRScheduler | Callable[[int], float] | None
"""A PyTorch scheduler, or a function from the step number to a factor on the learning rates."""

CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_
_NEGLIGIBLE_RESCALING = 1e-9


@dataclass(frozen=True)
class Updater:
    """An optimizer with its schedule and its gradient clipping. It makes no collective call."""

    trainable: Trainable
    scheduler: Scheduler = None
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            raise UsageError(
                "ReduceLROnPlateau needs a validation score, so step it yourself after validating, "
                "and pass scheduler=None."
            )
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise UsageError(f"clip_norm must be positive or None, not {self.clip_norm}.")

    def unscale_and_clip(self, gradient: ScaledGradient) -> None:
        """Turn ``.grad`` into the true, clipped gradient, with one multiplication."""
        factor = gradient.factor
        if self.clip_norm is not None:
            factor *= min(self.clip_norm / (gradient.norm + CLIP_EPSILON), 1.0)
        if abs(factor - 1) > _NEGLIGIBLE_RESCALING:
            torch_compat.foreach_mul_(self.trainable.gradients(), factor)

    def step_optimizer(self, step: int, lr_factor: float) -> float:
        """Update the weights, and return the learning rate that the first group used.

        The learning rates are scaled for this update only, so that any scheduler keeps its own
        books.
        """
        optimizer = self.trainable.optimizer
        if callable(self.scheduler):
            lr_factor = lr_factor * self.scheduler(step)
        scaled_groups = []
        if lr_factor != 1:
            scaled_groups = [group for group in optimizer.param_groups if "lr" in group]
        original_lrs = [group["lr"] for group in scaled_groups]
        for group in scaled_groups:
            group["lr"] = group["lr"] * lr_factor
        used_lr = float(optimizer.param_groups[0].get("lr") or 0)
        try:
            optimizer.step()
        finally:
            for group, lr in zip(scaled_groups, original_lrs, strict=True):
                group["lr"] = lr
        return used_lr

    def step_scheduler(self) -> None:
        """Advance a PyTorch scheduler. A function of the step number has nothing to advance."""
        if self.scheduler is not None and not callable(self.scheduler):
            self.scheduler.step()
