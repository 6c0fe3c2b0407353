"""The learning rate of a run in stages."""

from dataclasses import dataclass

from halfstep.optim.schedules import Schedule
from halfstep.recipes.vits.stages import Stage, Training

_RAMP_STEPS = 20
_POSTERIOR_LR_FACTOR = 8.0
_POSTERIOR_SCHEDULE = Schedule("wsd", warmup=0)


@dataclass(frozen=True, kw_only=True)
class StagedSchedule(Schedule):
    """A schedule whose shape and warm-up begin after the posteriors' stage.

    That stage trains only new weights, at a higher rate. Each stage ramps up, since Adam's first
    steps on the weights that join in are of full size.
    """

    training: Training

    def __call__(self, step: int, total: int) -> float:
        first_steps = self.training.first_steps(total)
        stage = self.training.stage_at(step, total)
        ramp = (step - first_steps[stage] + 1) / _RAMP_STEPS
        posterior_steps = first_steps[Stage.WARM_UP]
        if stage == Stage.POSTERIOR:
            return _POSTERIOR_LR_FACTOR * min(ramp, _POSTERIOR_SCHEDULE(step, posterior_steps))
        return min(ramp, self.factor(step, total, first_step=posterior_steps))
