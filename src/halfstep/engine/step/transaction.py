"""One training step, from top to bottom.

A step is a transaction: it depends only on the saved state and its own number, and it commits whole
or changes nothing. ``Transaction._train`` is its core: forward and backward, vote, recover if
needed, sync gradients, update. ``Transaction.step`` is what happens before and after.

With several processes, all of them must make the same collective calls in the same order, or they
wait for each other for ever. So every line here that leads to one is marked COLLECTIVE, with the
condition under which it does. A condition may rest only on what is the same on every process:

- the installed software and halfstep's environment variables, the arguments of ``Stepper``, and the
  weights;
- the result of an earlier collective;
- the run's ``State``, which changes only by those.

What a process knows alone, such as its batches or how its pass went, never decides whether it makes
a collective call. It only goes into one. The collectives between steps, for saving and stopping,
are marked in ``run/batch_loop.py``.

The one exception is a ``UsageError``, such as for a loss of the wrong shape. It ends the process
that meets it at once, and the others then end with a message that names the lost rank.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from halfstep.engine.autotune.tuner import Tuner
from halfstep.engine.events import PendingEvent
from halfstep.engine.recovery import fp16_range
from halfstep.engine.recovery.divergence import DivergenceGuard
from halfstep.engine.recovery.retry import recover
from halfstep.engine.run.batch_source import LoadedStep
from halfstep.engine.run.context import Run
from halfstep.engine.step.device_update import DeviceUpdate
from halfstep.engine.step.gradient_sync import GradientSync, ScaledGradient
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.objective import Objective
from halfstep.engine.step.report import StepReport, StepReporter, Update, audio_seconds
from halfstep.engine.step.training_pass import TrainingPass, run_training_pass
from halfstep.runtime.errors import Diverged, UsageError

_EMPTY_BATCH = PendingEvent("data", "The batch's count is 0, so it was skipped.", {"count": 0})
_NO_GRADIENT = (
    "The loss has no gradient for any of the optimizer's parameters. Check that the "
    "loss function does not detach it, and that the optimizer is this model's."
)


class _Outcome(NamedTuple):
    """What became of one objective in a step."""

    training_pass: TrainingPass
    """The pass that all processes voted for."""
    events: list[PendingEvent]
    """What recovery did, on any process."""
    update: Update | None
    """``None`` if no process had anything left to train on."""


@dataclass
class Transaction:
    """Runs the steps of one run."""

    run: Run
    objectives: Sequence[Objective]
    """The first is the one that is autotuned and watched for divergence.

    An update is never undone, so a step is all-or-nothing only if there is a single objective.
    """
    gradient_sync: GradientSync
    tuner: Tuner
    guard: DivergenceGuard
    reporter: StepReporter
    announcements: list[PendingEvent] = field(default_factory=list)
    """Events to log with the next step."""

    def step(self, micro_batches: list[MicroBatch], loaded: LoadedStep | None) -> StepReport:
        """Train on this process's micro-batches, which may be none.

        ``loaded`` is given if they come from a batch source.
        """
        run = self.run
        state = run.state
        planned_seconds = loaded.planned_seconds if loaded else 0.0

        # COLLECTIVE if the state says that a trial or a periodic recheck is due.
        events = self.tuner.before_step(micro_batches)
        events += run.log_events(state.step + 1, self.announcements)
        self.announcements = []

        start_time = time.perf_counter()
        outcomes: list[_Outcome] = []
        updates: dict[str, Update] = {}
        try:
            # COLLECTIVE if the state shows an exploded loss or too many skips, or lacks the
            # checkpoint that a rollback would need.
            self.guard.before_step()
            for objective in self.objectives:
                # COLLECTIVE always.
                outcome = self._train(objective, micro_batches, planned_seconds)
                if outcome.update is None:
                    reasons = outcome.events or [_EMPTY_BATCH]
                    events += run.log_events(state.step + 1, reasons)
                    # COLLECTIVE if the state counts too many skips, which ends the run.
                    self.guard.record_skip(reasons[-1])
                    self._move_past(loaded)
                    return StepReport(state.step, applied=False, events=events)
                outcomes.append(outcome)
                updates[objective.name] = outcome.update
        except Diverged as divergence:
            # COLLECTIVE. Divergence is concluded from what all share, so all are here or none.
            events.append(self.guard.roll_back_or_raise(divergence))
            return StepReport(run.state.step, applied=False, events=events)

        state.step += 1
        self._move_past(loaded)
        if state.step == 1:
            run.check_saveable()  # state that cannot be saved should fail now, not hours later
        first_loss = updates[self.objectives[0].name].loss
        self.guard.record_update(first_loss, outcomes[0].training_pass, outcomes[0].events)

        range_metrics: dict[str, float] = {}
        for objective, outcome in zip(self.objectives, outcomes, strict=True):
            events += run.log_events(state.step, outcome.events)
            ranges = outcome.training_pass.ranges
            if ranges is not None:
                # COLLECTIVE if the step was traced, which the state decided.
                review = fp16_range.review(ranges, objective, state, run.world)
                events += run.log_events(state.step, review.warnings)
                range_metrics = review.metrics
        return self.reporter.report_applied(
            updates, micro_batches, events, range_metrics, start_time
        )

    def _train(
        self, objective: Objective, micro_batches: list[MicroBatch], planned_seconds: float
    ) -> _Outcome:
        """Make one objective's update from the micro-batches of all processes."""
        state = self.run.state
        world = self.run.world
        timer = self.run.timer
        runner = objective.runner
        trainable = runner.trainable
        config = replace(state.pass_config, scale=objective.loss_scale.value)

        # Leaving this block before ``commit``, by any route, undoes what the passes did.
        with runner.transaction(state.step_seed):
            # 1. Forward and backward. ``Runner.attempt`` accumulates the micro-batches' gradients.
            # It returns a failure instead of raising it, so this process still comes to the vote.
            # A lone GPU has no vote to wait for, so the update is queued behind the pass at once.
            # The device skips it if the pass fails.
            self.gradient_sync.begin(trainable)
            device_update = DeviceUpdate(objective.updater, state.step, state.lr_factor, timer)
            training_pass = run_training_pass(
                runner,
                micro_batches,
                config,
                timer,
                trace_ranges=fp16_range.is_due(state),
                device_update=device_update if world.size == 1 else None,
            )

            # 2. Vote. No gradient counts until every process is known to have a good one.
            # COLLECTIVE always.
            [objections] = world.all_reduce_sum([training_pass.needs_recovery])

            # 3. Recover. A healthy step pays nothing for this.
            events: list[PendingEvent] = []
            if objections:
                self.gradient_sync.abort()
                # COLLECTIVE if the vote failed. Those that did not fail take part too.
                training_pass, events = recover(
                    self.run, runner, training_pass, micro_batches, self.guard.anchor
                )
                config = training_pass.config
                state.adopt_memory_settings(config)  # these hold even if the batch is skipped
            attempt = training_pass.attempt
            own_seconds = audio_seconds(training_pass.micro_batches, planned_seconds)

            with timer.device("update"):
                # 4. Sync gradients. The loss is a mean over the counts of all processes. Which
                # parameters have a gradient differs among them, as it does under layerdrop.
                has_gradient = [parameter.grad is not None for parameter in trainable.parameters()]
                own_sums = [attempt.total, attempt.count, own_seconds, *has_gradient]
                # COLLECTIVE always.
                total, count, seconds, *ranks_using = world.all_reduce_sum(own_sums)
                if not count > 0:
                    self.gradient_sync.abort()
                    return _Outcome(training_pass, events, update=None)
                is_used = [ranks > 0 for ranks in ranks_using]
                if not any(is_used):
                    raise UsageError(_NO_GRADIENT)
                to_mean = 1 / (attempt.factor * count)
                local = ScaledGradient(factor=to_mean, norm=attempt.norm * to_mean)
                # COLLECTIVE if the summed count is positive.
                gradient = self.gradient_sync.finish(trainable, local, is_used)

                # 5. Update. Every process makes the same one, so the weights stay the same.
                lr = None if objections else device_update.lr
                if lr is None:  # the device has not made it already
                    objective.updater.unscale_and_clip(gradient)
                    lr = objective.updater.step_optimizer(state.step, state.lr_factor)
                runner.commit()
                objective.updater.step_scheduler()

        # Only a step that was applied may change the precision, the pins and the loss scale.
        state.adopt_numerics(config)
        objective.loss_scale = objective.loss_scale.after_update(config.scale)
        update = Update(loss=total / count, grad_norm=gradient.norm, lr=lr, audio_seconds=seconds)
        return _Outcome(training_pass, events, update)

    def _move_past(self, loaded: LoadedStep | None) -> None:
        """Record that the batch source's step is used up, so that a save resumes after it."""
        if loaded:
            self.run.state.position = loaded.next_position
