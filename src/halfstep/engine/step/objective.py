"""Objectives: what a step lowers. A step trains a sequence of them, in order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from halfstep.engine.run.context import Run
from halfstep.engine.step import checks
from halfstep.engine.step.optimizers import SOLE_NAME
from halfstep.engine.step.runner import Runner
from halfstep.engine.step.runners import Runners
from halfstep.engine.step.update import Scheduler, Updater
from halfstep.precision import scaling
from halfstep.runtime import seeding
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.signals import HeldSignals

Schedulers = Scheduler | Mapping[str, Scheduler]
ClipNorms = float | None | Mapping[str, float | None]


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


@dataclass
class Objective:
    """A loss, with the optimizer that lowers it and the loss scale that it needs."""

    run: Run
    name: str
    """As the user gave it, or ``SOLE_NAME``."""
    runner: Runner
    """The loss: it runs the forward and backward passes."""
    updater: Updater
    """The optimizer, with its schedule and clipping."""

    @property
    def seed(self) -> int:
        """The seed of its passes in the next step. Each objective draws other dropout masks."""
        step_seed = self.run.state.step_seed
        return step_seed if self.name == SOLE_NAME else seeding.derive(step_seed, self.name)

    @property
    def loss_scale(self) -> LossScale:
        """The loss scale in the current state, which a rollback may have replaced."""
        state = self.run.state
        return LossScale(*state.scales.get(self.name, (state.scale, state.clean_steps)))

    @loss_scale.setter
    def loss_scale(self, loss_scale: LossScale) -> None:
        state = self.run.state
        if self.name == SOLE_NAME:
            state.scale, state.clean_steps = loss_scale
        else:
            state.scales[self.name] = (loss_scale.value, loss_scale.clean_steps)
            state.scale = min(value for value, _ in state.scales.values())


def make_updaters(
    runners: Runners, scheduler: Schedulers, clip_norm: ClipNorms, signals: HeldSignals
) -> dict[str, Updater]:
    """Make each objective's updater. A scheduler or a clip norm may be one for all, or by name."""
    names = list(runners.by_name)
    schedulers = _for_each(names, scheduler, "scheduler")
    clip_norms = _for_each(names, clip_norm, "clip_norm")
    updaters = {}
    for name, runner in runners.by_name.items():
        checks.require_scheduler(name, schedulers[name])
        _require_own_scheduler(name, schedulers[name], runners)
        updaters[name] = Updater(
            runner.trainable,
            schedulers[name],
            clip_norms[name],
            is_undoable=name != names[-1],
            signals=signals,
        )
    return updaters


def _for_each(names: list[str], setting: Any, argument: str) -> dict[str, Any]:
    if not isinstance(setting, Mapping):
        return dict.fromkeys(names, setting)
    if names == [SOLE_NAME]:
        raise UsageError(f"There is one optimizer, so give one {argument}, not a dict.")
    unknown = [name for name in setting if name not in names]
    if unknown:
        raise UsageError(f"{argument} has the key {unknown[0]!r}, and the optimizers are {names}.")
    return {name: setting.get(name) for name in names}


def _require_own_scheduler(name: str, scheduler: Scheduler, runners: Runners) -> None:
    scheduled = getattr(scheduler, "optimizer", None)
    for other, runner in runners.by_name.items():
        if other != name and scheduled is runner.trainable.optimizer:
            raise UsageError(
                f"The scheduler given for '{name}' was made for the optimizer '{other}'. Give each "
                f"its own, as in scheduler={{'{other}': ...}}, or one function of the step number."
            )
