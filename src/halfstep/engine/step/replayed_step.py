"""A healthy step of several objectives on a lone GPU, with one wait.

All graphs and updates are queued before any result is read. If a pass turns out to have failed, the
device has skipped its update and the later ones. The earlier ones are undone, and the step is left
to ``Transaction``, whose healthy steps give the same bits.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from halfstep.engine.recovery import fp16_range
from halfstep.engine.run.context import Run
from halfstep.engine.step import environment, terms
from halfstep.engine.step.attempt import Attempt, DeviceResults
from halfstep.engine.step.buffers import BufferSnapshot
from halfstep.engine.step.chain import Chain, Link
from halfstep.engine.step.device_update import DeviceUpdate
from halfstep.engine.step.forward_backward import LossSums
from halfstep.engine.step.gradient_sync import ScaledGradient
from halfstep.engine.step.linked_graphs import LinkedGraphs
from halfstep.engine.step.micro_batches import MicroBatch, split_to_fit
from halfstep.engine.step.objective import Objective
from halfstep.engine.step.report import Update, audio_seconds
from halfstep.engine.step.sequence import Outcome, StepPlan
from halfstep.engine.step.training_pass import TrainingPass
from halfstep.runtime import seeding, torch_compat
from halfstep.runtime.cuda import transfer
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.timers import GRAPH_PHASE


def replay_step(
    run: Run, objectives: Sequence[Objective], plan: StepPlan, linked_graphs: LinkedGraphs
) -> list[Outcome]:
    """Train all objectives from recorded graphs. If that cannot be done, change nothing."""
    chain = _recorded_chain(run, objectives[0], plan, linked_graphs)
    if chain is None:
        return []
    state = run.state
    updates = [
        DeviceUpdate(objective.updater, state.step, state.lr_factor, run.timer)
        for objective in objectives
    ]
    try:
        for link in chain.links:
            link.set_gradients()
        if not all(update.is_possible() for update in updates):
            return []
        return _all_or_none(run, objectives, plan, chain, updates)
    finally:
        for objective in objectives:
            objective.updater.drop_gradients()


def _recorded_chain(
    run: Run, first: Objective, plan: StepPlan, linked_graphs: LinkedGraphs
) -> Chain | None:
    """Return the step's chain, with its inputs filled, if the step needs nothing else."""
    runner = first.runner
    config = plan.config
    if GRAPHS.name not in config.paths or len(plan.micro_batches) != 1:
        return None
    if fp16_range.is_due(run.state) or runner.trainable.sharding.name != "none":
        return None
    if runner.eager.forward_state.changing:  # only a runner's pass can undo those changes
        return None
    fitting = split_to_fit(plan.micro_batches, runner.split_rule, config.max_elements)
    if fitting != plan.micro_batches:
        return None

    [micro_batch] = plan.micro_batches
    try:
        with (
            seeding.preserved(runner.device),
            environment.configured(runner.trainable, config, None, runner.deterministic),
        ):
            chain = linked_graphs.recorded_chain(micro_batch.inputs, config, run.timer)
    except Exception as error:
        runner.crash_watch.raise_if_fatal(error)
        return None  # the runner's pass will meet it again, and find the cause
    has_idle_loss = chain is not None and not all(link.gradients for link in chain.links)
    return None if has_idle_loss else chain


def _all_or_none(
    run: Run,
    objectives: Sequence[Objective],
    plan: StepPlan,
    chain: Chain,
    updates: Sequence[DeviceUpdate],
) -> list[Outcome]:
    runner = run.runner
    [micro_batch] = plan.micro_batches
    with ExitStack() as undoing, seeding.preserved(runner.device):
        undoing.callback(BufferSnapshot(torch_compat.all_modules(runner.model)).restore)
        runner.crash_watch.begin_pass(plan.config.paths)
        results = []
        for objective, link, update in zip(objectives, chain.links, updates, strict=True):
            with run.timer.device(GRAPH_PHASE):
                results.append(_queue_pass(objective, link, micro_batch, plan))
            if link is chain.links[-1]:
                fetch = transfer.Fetch(chain.numbers)
            update.queue(results[-1], link.must_skip)
            if objective.updater.is_undoable:
                undoing.callback(objective.updater.undo)

        try:
            rows = fetch.wait()  # the one wait for the device
        except RuntimeError as error:  # of a kernel, which surfaces only now
            runner.crash_watch.raise_if_fatal(error)
            raise
        runner.crash_watch.end_pass()

        attempts = [Attempt() for _ in objectives]
        for attempt, numbers, own_results in zip(attempts, rows, results, strict=True):
            attempt.fill_in(numbers, own_results)
        if not all(attempt.ok and attempt.count > 0 for attempt in attempts):
            return []
        undoing.pop_all()

    return [
        _outcome(objective, attempt, update, plan)
        for objective, attempt, update in zip(objectives, attempts, updates, strict=True)
    ]


def _queue_pass(
    objective: Objective, link: Link, micro_batch: MicroBatch, plan: StepPlan
) -> DeviceResults:
    runner = objective.runner
    loss_scale = runner.loss_scale(plan.config_for(objective)) or 1.0
    seeding.reseed(seeding.derive(objective.seed, *micro_batch.key), runner.device)
    link.run(LossSums(1, loss_scale))
    return replace(link.results, loss_scale=loss_scale)


def _outcome(
    objective: Objective, attempt: Attempt, device_update: DeviceUpdate, plan: StepPlan
) -> Outcome:
    assert device_update.lr is not None
    training_pass = TrainingPass(
        attempt,
        plan.micro_batches,
        plan.config_for(objective),
        ranges=None,
        wrongly_split=False,
        hidden_overflow=False,
    )
    update = Update(
        loss=attempt.loss,
        grad_norm=ScaledGradient.of(attempt, attempt.count).norm,
        lr=device_update.lr,
        audio_seconds=audio_seconds(plan.micro_batches, plan.planned_seconds),
        terms=terms.means([attempt.terms]),
    )
    return Outcome(objective, training_pass, update)
