"""Replaying a failed step until every process has a finite gradient, or nothing to train on."""

import math
from collections.abc import Callable

from halfstep.engine.events import PendingEvent
from halfstep.engine.recovery.bad_batches import SavedBatch
from halfstep.engine.recovery.fp32_checks import Anchor
from halfstep.engine.recovery.triage import Triage
from halfstep.engine.recovery.verdict import Verdict, merge_configs
from halfstep.engine.run.context import Run
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import Runner
from halfstep.engine.step.training_pass import TrainingPass, run_training_pass
from halfstep.runtime.errors import TrainingError

MAX_REPLAYS = 64

# The settings that recovery may lower several times in one step, by their keys in event details.
_LOWERED_SETTINGS = ("scale", "max_elements")


def recover(
    run: Run,
    runner: Runner,
    first_pass: TrainingPass,
    micro_batches: list[MicroBatch],
    anchor: Anchor | None,
    save_bad_batch: Callable[[list[MicroBatch]], SavedBatch | None] | None = None,
) -> tuple[TrainingPass, list[PendingEvent]]:
    """Return a pass that all processes have voted for, and what had to be done to get it.

    All processes call this after a failed vote. In each round, those that failed find the cause
    alone, and then all adopt the merged proposals, replay, and vote again. So they leave together.
    """
    save_bad_batch = save_bad_batch or run.save_bad_batch
    triage = Triage(runner, run.state.losses, anchor, micro_batches, save_bad_batch)
    events: list[PendingEvent] = []
    training_pass = first_pass
    for _ in range(MAX_REPLAYS):
        verdicts = run.world.all_gather(triage.examine(training_pass))  # COLLECTIVE in every round.
        if triage.user_error:
            raise triage.user_error  # the others raise on the next line
        _raise_if_hopeless(verdicts)
        for verdict in verdicts:
            for event in verdict.events:
                _add_if_new(events, event)

        config = merge_configs([verdict.config for verdict in verdicts], training_pass.config)
        training_pass = run_training_pass(
            runner,
            triage.micro_batches,
            config,
            run.timer,
            trace_ranges=first_pass.ranges is not None,
            allow_hidden_overflow=triage.has_examined_hidden_overflow,
        )
        # COLLECTIVE in every round.
        [objections] = run.world.all_reduce_sum([training_pass.needs_recovery])
        if not objections:
            return training_pass, events

    last_diagnosis = f" The last diagnosis was: {events[-1].message}" if events else ""
    raise TrainingError(
        f"The step still fails after {MAX_REPLAYS} replays, so it does not fail the same way "
        f"twice. Check that the loss depends only on the model and the batch.{last_diagnosis}"
    )


def _raise_if_hopeless(verdicts: list[Verdict]) -> None:
    """Raise any rank's error, or else its divergence. A rank with an error cannot roll back."""
    for rank, verdict in enumerate(verdicts):
        if verdict.error:
            raise TrainingError(f"The loss function failed on rank {rank}: {verdict.error}.")
    for verdict in verdicts:
        if verdict.divergence:
            raise verdict.divergence


def _add_if_new(events: list[PendingEvent], event: PendingEvent) -> None:
    """Add an event once. Of several loss scales or sizes in one step, only the lowest is news."""
    for setting in _LOWERED_SETTINGS:
        if setting not in event.details:
            continue
        lowest = min((other.details.get(setting, math.inf) for other in events), default=math.inf)
        if lowest <= event.details[setting]:
            return
        events[:] = [other for other in events if setting not in other.details]
    if event not in events:
        events.append(event)
