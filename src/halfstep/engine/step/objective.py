"""Objectives: what a step lowers. A step trains a sequence of them, in order."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from halfstep.engine.run.context import Run
from halfstep.engine.step.runner import Runner
from halfstep.engine.step.update import Updater
from halfstep.precision import scaling


class LossScale(NamedTuple):
    """A dynamic loss scale, as in ``GradScaler``."""

    value: float
    clean_steps: int = 0
    """The updates since the scale last overflowed or was doubled."""

    def after_update(self, used: float) -> "LossScale":
        """Return the scale that follows an update at ``used``. It doubles after many clean ones."""
        clean_steps = self.clean_steps + 1 if used == self.value else 0
        if clean_steps >= scaling.GROWTH_STEPS and used < scaling.CEILING:
            return LossScale(used * 2)
        return LossScale(used, clean_steps)


class Objective(Protocol):
    """A loss, with the optimizer that lowers it and the loss scale that it needs."""

    name: str
    """The key of its loss in ``metrics.jsonl``."""
    runner: Runner
    """The loss: it runs the forward and backward passes."""
    updater: Updater
    """The optimizer, with its schedule and clipping."""
    loss_scale: LossScale
    """Read before the step, and assigned after an update."""


@dataclass
class MainObjective:
    """The objective of a ``Stepper``. Its loss scale is saved in the run's state."""

    run: Run
    runner: Runner
    updater: Updater
    name: str = "loss"

    @property
    def loss_scale(self) -> LossScale:
        """The loss scale in the current state, which a rollback may have replaced."""
        return LossScale(self.run.state.scale, self.run.state.clean_steps)

    @loss_scale.setter
    def loss_scale(self, loss_scale: LossScale) -> None:
        self.run.state.scale = loss_scale.value
        self.run.state.clean_steps = loss_scale.clean_steps
