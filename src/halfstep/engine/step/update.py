"""From a synced gradient to new weights: unscale, clip, and step the optimizer and scheduler."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from halfstep.engine.step.gradient_sync import ScaledGradient
from halfstep.engine.step.optimizers import state_of
from halfstep.engine.step.trainable import Trainable
from halfstep.engine.step.undo import OptimizerSnapshot
from halfstep.runtime import torch_compat
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.signals import HeldSignals

Scheduler = LRScheduler | Callable[[int], float] | None
"""A PyTorch scheduler, or a function from the step number to a factor on the learning rates."""

CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_
_NEGLIGIBLE_RESCALING = 1e-9

_PROVEN_PACKAGES = ("torch.optim.", "halfstep.optim.")
"""Once one of their optimizers has made an update, it is trusted to finish the later ones."""
_MAX_PRECAUTION_BYTES = 256_000_000
"""The most that is copied only in case an optimizer fails. A larger model needs its memory."""


@dataclass
class Updater:
    """An optimizer with its schedule and its gradient clipping.

    It makes collective calls only if it is sharded, and then all processes must use it alike.
    """

    trainable: Trainable
    scheduler: Scheduler = None
    clip_norm: float | None = None
    is_undoable: bool = False
    """Whether every update is preceded by a snapshot, as a later objective may yet fail."""
    signals: HeldSignals = field(default_factory=HeldSignals)
    """Are held from the start of an update, which is not to be left half done."""
    is_torn: bool = False
    """Whether the optimizer has failed half-way through an update that could not be undone."""
    _snapshot: OptimizerSnapshot = field(init=False)
    _has_stepped: bool = False
    _is_too_large_to_copy: bool = False

    def __post_init__(self) -> None:
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise UsageError(f"clip_norm must be positive or None, not {self.clip_norm}.")
        self._snapshot = OptimizerSnapshot(self.trainable.optimizer)

    def unscale_and_clip(
        self, gradient: ScaledGradient, before_clipping: Callable[[], object] | None = None
    ) -> None:
        """Turn ``.grad`` into the true, clipped gradient.

        That takes one multiplication, unless ``before_clipping`` is to see the true gradient.
        """
        if before_clipping:
            self._multiply_gradients(gradient.factor)
            before_clipping()
            gradient = ScaledGradient(factor=1.0, norm=self.trainable.synced_gradient_norm())
            if not math.isfinite(gradient.norm):
                raise UsageError("before_update has left a gradient that is not finite.")
        factor = gradient.factor
        if self.clip_norm is not None:
            factor *= min(self.clip_norm / (gradient.norm + CLIP_EPSILON), 1.0)
        self._multiply_gradients(factor)

    def _multiply_gradients(self, factor: float) -> None:
        if abs(factor - 1) > _NEGLIGIBLE_RESCALING:
            gradients = self.trainable.gradients()
            if gradients:
                torch_compat.foreach_mul_(gradients, factor)

    def step_optimizer(self, step: int, lr_factor: float, **attributes: torch.Tensor) -> float:
        """Update the weights, and return the learning rate that the first group used.

        The optimizer has the ``attributes`` for this update only: no ``undo`` brings them back.
        If the optimizer raises, the weights and its state are as before, or else ``is_torn``.
        """
        if callable(self.scheduler):
            lr_factor = lr_factor * self.scheduler(step)
        optimizer = self.trainable.optimizer
        self.signals.hold()
        has_snapshot = self._take_snapshot_if_needed()
        try:
            with self._scaled_learning_rates(lr_factor), _having(optimizer, attributes):
                used_lr = float(optimizer.param_groups[0].get("lr") or 0)
                with self.trainable.sharding.updating(optimizer):
                    optimizer.step()
        except BaseException:
            self.is_torn = True
            if has_snapshot:
                self.undo()
                self.is_torn = False
            raise
        if not self._has_stepped and not self.is_undoable:
            self._snapshot.release()
        self._has_stepped = True
        return used_lr

    def drop_gradients(self) -> None:
        """Clear the applied gradients, so that a framework's ``optimizer.step()`` does nothing."""
        for parameter in self.trainable.parameters():
            parameter.grad = None

    def undo(self) -> None:
        """Take back the last update of an undoable updater. Its scheduler must not have stepped."""
        self._snapshot.restore()

    def _take_snapshot_if_needed(self) -> bool:
        if self.is_undoable:
            return self._snapshot.take()
        if self.trainable.sharding.name != "none":
            return False  # it is short of memory, and goes on from a checkpoint after a failure
        if self._is_too_large_to_copy:
            return False
        optimizer = self.trainable.optimizer
        # A first update allocates the state, and meets whatever the optimizer does not support.
        is_first = not self._has_stepped and not state_of(optimizer)
        is_proven = type(optimizer).__module__.startswith(_PROVEN_PACKAGES)
        if is_proven and not is_first and not torch_compat.runs_other_code_in_its_step(optimizer):
            return False
        try:
            is_taken = self._snapshot.take(_MAX_PRECAUTION_BYTES, on_host=is_first)
        except torch.OutOfMemoryError:
            self._snapshot.release()
            is_taken = False
        self._is_too_large_to_copy = not is_taken
        return is_taken

    @contextmanager
    def _scaled_learning_rates(self, factor: float) -> Iterator[None]:
        """Scale the learning rates for one update only, so that any scheduler keeps its books."""
        groups = []
        if factor != 1:
            groups = [group for group in self.trainable.optimizer.param_groups if "lr" in group]
        original_lrs = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * factor
        try:
            yield
        finally:
            for group, lr in zip(groups, original_lrs, strict=True):
                group["lr"] = lr

    def step_scheduler(self) -> None:
        """Advance a PyTorch scheduler. A function of the step number has nothing to advance."""
        if self.scheduler is not None and not callable(self.scheduler):
            self.scheduler.step()


@contextmanager
def _having(optimizer: Optimizer, attributes: dict[str, torch.Tensor]) -> Iterator[None]:
    vars(optimizer).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(optimizer)[name]
