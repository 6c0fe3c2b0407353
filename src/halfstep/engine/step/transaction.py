"""One training step, from top to bottom.

A step is a transaction: it depends only on the saved state and its own number, and it commits whole
or changes nothing. ``Transaction._train`` is its core: forward and backward, vote, recover if
needed, sync gradients, update. It runs once for each objective, of which a GAN has two.
``Transaction.step`` is what happens before and after.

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
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

from halfstep.engine.autotune.tuner import Tuner
from halfstep.engine.events import PendingEvent
from halfstep.engine.recovery import fp16_range
from halfstep.engine.recovery.divergence import DivergenceGuard
from halfstep.engine.recovery.retry import recover
from halfstep.engine.run.batch_source import LoadedStep
from halfstep.engine.run.context import Run
from halfstep.engine.step import terms
from halfstep.engine.step.attempt import DeviceResults
from halfstep.engine.step.device_update import DeviceUpdate
from halfstep.engine.step.gradient_sync import GradientSync, ScaledGradient
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.objective import Objective
from halfstep.engine.step.replayed_step import replay_step
from halfstep.engine.step.report import StepReport, StepReporter, Update, audio_seconds
from halfstep.engine.step.runners import CarriedOver
from halfstep.engine.step.sequence import Outcome, StartAgain, StepPlan, in_turn
from halfstep.engine.step.training_pass import TrainingPass, run_training_pass
from halfstep.logs.journal import Event
from halfstep.runtime import seeding
from halfstep.runtime.errors import Diverged, RankLost, UsageError

_EMPTY_BATCH = PendingEvent("data", "The batch's count is 0, so it was skipped.", {"count": 0})
_NO_GRADIENT = (
    "The loss{of} has no gradient for any of the optimizer's parameters. Check that the "
    "loss function does not detach it, and that the optimizer is this model's."
)


@dataclass(frozen=True)
class _Totals:
    """One objective's passes, summed over the processes."""

    loss: float
    count: float
    audio_seconds: float
    has_terms: bool
    is_used: list[bool]
    """For each parameter, whether any process has a gradient, which layerdrop may prevent."""


@dataclass
class Transaction:
    """Runs the steps of one run."""

    run: Run
    objectives: Sequence[Objective]
    gradient_sync: GradientSync
    tuner: Tuner
    guard: DivergenceGuard
    reporter: StepReporter
    announcements: list[PendingEvent] = field(default_factory=list)
    """Events to log with the next step."""
    carried: CarriedOver | None = None
    before_update: Callable[[], object] | None = None
    """Called before each optimizer's update, with its true, unclipped gradient in place."""
    after_update: Callable[[], object] | None = None
    """Called once after an applied step."""

    def step(self, micro_batches: list[MicroBatch], loaded: LoadedStep | None) -> StepReport:
        """Train on this process's micro-batches, which may be none.

        ``loaded`` is given if they come from a batch source.
        """
        run = self.run
        state = run.state
        run.require_whole()

        # COLLECTIVE if the state says that a trial or a periodic recheck is due.
        events = self.tuner.before_step(micro_batches)
        events += run.log_events(state.step + 1, self.announcements)
        self.announcements = []

        start_time = time.perf_counter()
        plan = StepPlan(micro_batches, state.pass_config, loaded.planned_seconds if loaded else 0.0)
        try:
            # COLLECTIVE if the state shows an exploded loss or too many skips, or lacks the
            # checkpoint that a rollback would need.
            self.guard.before_step()
            replay = partial(self._replay, plan)
            # COLLECTIVE always. It calls ``_train`` for each objective.
            outcomes = in_turn(run, self.objectives, plan, self._train, self.carried, replay)
            if not outcomes:
                reasons = plan.events or [_EMPTY_BATCH]
                events += run.log_events(state.step + 1, reasons)
                # COLLECTIVE if the state counts too many skips, which ends the run.
                self.guard.record_skip(reasons[-1])
                self._move_past(loaded)
                return StepReport(state.step, applied=False, events=events)
        except Diverged as divergence:
            # COLLECTIVE. Divergence is concluded from what all share, so all are here or none.
            events.append(self.guard.roll_back_or_raise(divergence))
            return StepReport(run.state.step, applied=False, events=events)

        state.step += 1
        self._move_past(loaded)
        # The step counts from here on. So a scheduler that raises finds the run in a whole state,
        # and does not hold the other schedulers back.
        with ExitStack() as on_leaving:
            for objective in reversed(self.objectives):
                on_leaving.callback(objective.updater.step_scheduler)
            # COLLECTIVE if the step was traced, which the state decided.
            range_metrics = self._record(outcomes, plan, events)
            updates = {outcome.objective.name: outcome.update for outcome in outcomes}
            report = self.reporter.report_applied(
                updates, micro_batches, events, range_metrics, start_time
            )
        if self.after_update:
            with run.runner.trainable.sharding.editing():
                self._call_hook(self.after_update, "after_update")
        if state.step == 1:
            run.check_saveable()  # state that cannot be saved should fail now, not hours later
        return report

    @property
    def _can_queue_updates(self) -> bool:
        """Whether no vote and no hook stands between a pass and its update."""
        return self.run.world.size == 1 and not self.before_update

    def _replay(self, plan: StepPlan) -> list[Outcome]:
        """Train several objectives with one wait for the GPU, if their graphs are recorded."""
        if self.carried is None or not self._can_queue_updates:
            return []
        return replay_step(self.run, self.objectives, plan, self.carried.linked_graphs)

    def _train(self, objective: Objective, plan: StepPlan) -> Outcome | None:
        """Make one objective's update from the micro-batches of all processes, if they count."""
        state = self.run.state
        world = self.run.world
        timer = self.run.timer
        runner = objective.runner
        trainable = runner.trainable
        updater = objective.updater

        # Leaving this block before ``commit``, by any route, undoes what the passes did.
        with runner.transaction(objective.seed):
            # 1. Forward and backward. A failure is returned, not raised, so that this process
            # still comes to the vote. Several processes send the gradient while it is made, in the
            # hope that it will count. A lone GPU has no vote to wait for, so its update is queued
            # behind the pass at once, and the device skips it if the pass fails.
            overlap = self.gradient_sync.begin(trainable)
            device_update = DeviceUpdate(updater, state.step, state.lr_factor, timer)
            # COLLECTIVE if an earlier step has left buckets to send the gradient in.
            training_pass = run_training_pass(
                runner,
                plan.micro_batches,
                plan.config_for(objective),
                timer,
                trace_ranges=fp16_range.is_due(state),
                queue_update=partial(self._queue_update, device_update, objective, plan),
                overlap=overlap,
            )

            # 2. Vote. No gradient counts until every process is known to have a good one.
            must_send_again = overlap is not None and overlap.is_void
            votes = [training_pass.needs_recovery, must_send_again]
            failures, void_buckets = world.all_reduce_sum(votes)  # COLLECTIVE always.

            # 3. Recover. A healthy step pays nothing for this.
            events: list[PendingEvent] = []
            is_healthy = not failures and not void_buckets
            if not is_healthy:
                self.gradient_sync.abort()
                if failures:
                    # COLLECTIVE if this is not the first objective, and CUDA graphs are on.
                    plan.begin_recovery(self.carried, world)
                training_pass, events = self._recover(objective, plan, training_pass)  # COLLECTIVE
            try:
                # COLLECTIVE if this is not the first objective.
                plan.follow(objective, training_pass, events, world)
            except StartAgain:
                self.gradient_sync.abort()
                raise

            attempt = training_pass.attempt
            with timer.device("update"):
                # 4. Sync gradients. The loss is a mean over the counts of all processes.
                totals = self._sum_over_processes(objective, plan, training_pass)  # COLLECTIVE
                if not totals.count > 0:
                    self.gradient_sync.abort()
                    return None
                own_part = ScaledGradient.of(attempt, totals.count)
                # COLLECTIVE if the summed count is positive.
                gradient = self.gradient_sync.finish(trainable, own_part, totals.is_used)
                # COLLECTIVE if the loss has named terms on any process.
                term_sums = world.all_gather(attempt.terms) if totals.has_terms else []

                # 5. Update. Every process makes the same one, so the weights stay the same.
                lr = device_update.lr if is_healthy else None
                if lr is None:  # the device has not made it already
                    # COLLECTIVE if the run is sharded, both of them.
                    updater.unscale_and_clip(gradient, self._seeded_before_update())
                    lr = updater.step_optimizer(state.step, state.lr_factor)
                runner.commit()
                updater.drop_gradients()

        update = Update(
            loss=totals.loss / totals.count,
            grad_norm=gradient.norm,
            lr=lr,
            audio_seconds=totals.audio_seconds,
            terms=terms.means(term_sums),
        )
        return Outcome(objective, training_pass, update)

    def _recover(
        self, objective: Objective, plan: StepPlan, first_pass: TrainingPass
    ) -> tuple[TrainingPass, list[PendingEvent]]:
        """Replay until all processes have a good pass. Those that did not fail take part too."""
        run = self.run
        save_bad_batch = partial(run.save_bad_batch, seed=objective.seed, loss=objective.name)
        training_pass, events = recover(
            run, objective.runner, first_pass, plan.micro_batches, self.guard.anchor, save_bad_batch
        )
        # These hold even if the batch is skipped.
        run.state.adopt_memory_settings(training_pass.config)
        return training_pass, events

    def _sum_over_processes(
        self, objective: Objective, plan: StepPlan, training_pass: TrainingPass
    ) -> _Totals:
        """Add up the processes' losses and counts, and find the parameters that have a gradient."""
        attempt = training_pass.attempt
        parameters = objective.runner.trainable.parameters()
        has_gradient = [parameter.grad is not None for parameter in parameters]
        own_seconds = audio_seconds(training_pass.micro_batches, plan.planned_seconds)
        own = [attempt.total, attempt.count, own_seconds, len(attempt.terms), *has_gradient]
        # COLLECTIVE always.
        loss, count, seconds, term_count, *ranks_using = self.run.world.all_reduce_sum(own)
        is_used = [ranks > 0 for ranks in ranks_using]
        if count > 0 and not any(is_used):
            of = f" '{objective.name}'" if objective.name else ""
            raise UsageError(_NO_GRADIENT.format(of=of))
        return _Totals(loss, count, seconds, has_terms=term_count > 0, is_used=is_used)

    def _queue_update(
        self, update: DeviceUpdate, objective: Objective, plan: StepPlan, results: DeviceResults
    ) -> None:
        if self._can_queue_updates and not plan.is_wrongly_split(objective):
            update.queue(results)

    def _record(
        self, outcomes: list[Outcome], plan: StepPlan, events: list[Event]
    ) -> dict[str, float]:
        """Bring an applied step into the state, add to its events, and return its range metrics."""
        run = self.run
        state = run.state
        # Only a step that was applied may change the precision, the pins and the loss scales.
        state.adopt_numerics(plan.config)
        for objective, training_pass, _ in outcomes:
            objective.loss_scale = objective.loss_scale.after_update(training_pass.config.scale)
        self.guard.record_update(
            [outcome.update.loss for outcome in outcomes],
            [outcome.training_pass for outcome in outcomes],
            plan.events,
        )
        events += run.log_events(state.step, plan.events)

        traced = [
            (training_pass.ranges, objective)
            for objective, training_pass, _ in outcomes
            if training_pass.ranges is not None
        ]
        if not traced:
            return {}
        with suppress(RankLost):  # the step is applied and must be logged; the next call raises
            review = fp16_range.review_all(traced, state, run.world)  # COLLECTIVE
            events += run.log_events(state.step, review.warnings)
            return review.metrics
        return {}

    def _seeded_before_update(self) -> Callable[[], None] | None:
        if self.before_update is None:
            return None
        return partial(self._call_hook, self.before_update, "before_update")

    def _call_hook(self, hook: Callable[[], object], name: str) -> None:
        """Call a hook so that it draws the same numbers on every process, and after a resume."""
        seed = seeding.derive(self.run.state.step_seed, name)
        with seeding.seeded(seed, self.run.runner.device):
            hook()

    def _move_past(self, loaded: LoadedStep | None) -> None:
        """Record that the batch source's step is used up, so that a save resumes after it."""
        if loaded:
            self.run.state.position = loaded.next_position
