"""The objectives of a step, one after another, as one transaction.

Each is trained on the weights that the one before has left. If a later one fails, the earlier
updates are undone. If its recovery changes what the step trains on, or in which precision, the step
starts again, so that it ends as a healthy step with those settings would have.

Collective calls are marked as in ``transaction.py``.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from halfstep.engine.autotune import fast_path_trial, path_rules
from halfstep.engine.events import PendingEvent
from halfstep.engine.run.context import TORN, Run
from halfstep.engine.step.buffers import BufferSnapshot
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.objective import Objective
from halfstep.engine.step.optimizers import SOLE_NAME
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.report import Update
from halfstep.engine.step.runner import Runner
from halfstep.engine.step.runners import CarriedOver
from halfstep.engine.step.training_pass import TrainingPass
from halfstep.runtime import torch_compat
from halfstep.runtime.cuda import graphs
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import TrainingError

MAX_STARTS = 64

_CARRIED_OVER = (
    "A loss may be run again, so it cannot take a tensor from another loss's call. Compute that "
    "tensor in a function of the model and the batch, and decorate it with halfstep.shared."
)


class Outcome(NamedTuple):
    """An objective that was updated in a step."""

    objective: Objective
    training_pass: TrainingPass
    """The pass that all processes voted for."""
    update: Update


class StartAgain(Exception):
    """A later objective has changed the plan that the earlier ones were trained by."""


@dataclass
class StepPlan:
    """What the step in progress trains on, and how, with all that recovery has learnt so far."""

    micro_batches: list[MicroBatch]
    config: PassConfig
    planned_seconds: float
    events: list[PendingEvent] = field(default_factory=list)
    """What recovery did, on any process."""
    _scales: dict[str, float] = field(default_factory=dict)
    _followed_count: int = 0
    _could_split: bool = False
    _has_left_graphs: bool = False
    _has_failed_without_graphs: bool = False

    def __post_init__(self) -> None:
        self._given = self.micro_batches

    def start(self, can_split: bool) -> None:
        """Begin, or begin again, with the first objective."""
        self._followed_count = 0
        self._could_split = can_split

    def config_for(self, objective: Objective) -> PassConfig:
        """Return the config with the objective's own loss scale."""
        scale = self._scales.get(objective.name, objective.loss_scale.value)
        return replace(self.config, scale=scale)

    def is_wrongly_split(self, objective: Objective) -> bool:
        """Return whether a later loss has just shown itself to be a mean, of a batch in parts."""
        was_split = self._could_split and self.micro_batches != self._given
        return was_split and not _splits_freely(objective.runner)

    def begin_recovery(self, carried: CarriedOver | None, world: World) -> None:
        """Make sure that the objective whose vote has failed can be replayed.

        Raises:
            StartAgain: On all processes and without CUDA graphs, if any has run an earlier
                objective as one. The activations that this left have been used up.
        """
        if carried is None or self._followed_count == 0:
            return
        if GRAPHS.name not in self.config.paths:
            self._has_failed_without_graphs = True
            return
        [chains] = world.all_reduce_sum([carried.linked_graphs.has_begun])  # COLLECTIVE
        if chains:
            self.config = self.config.without_path(GRAPHS.name)
            self._has_left_graphs = True
            raise StartAgain

    def finish(self) -> None:
        """Take up the CUDA graphs that the step has left, unless they were at fault."""
        if not self._has_left_graphs:
            return
        if not self._has_failed_without_graphs:
            reason = "a later loss failed in its graph, and not without it"
            self.events.append(fast_path_trial.refusal_event(GRAPHS.name, reason))
            kept = path_rules.without(sorted(self.config.paths), GRAPHS.name)
            self.config = self.config.with_paths(*kept)
            graphs.release()
        elif FIXED_SHAPES.name in self.config.paths:
            self.config = self.config.with_paths(*self.config.paths, GRAPHS.name)

    def follow(
        self,
        objective: Objective,
        training_pass: TrainingPass,
        events: list[PendingEvent],
        world: World,
    ) -> None:
        """Adopt the micro-batches and the config of a pass that all processes have voted for.

        Raises:
            StartAgain: On all processes, if an earlier objective was trained otherwise on any.
        """
        has_other_examples = training_pass.micro_batches != self.micro_batches
        has_other_numerics = training_pass.config.numerics != self.config.numerics
        is_wrongly_split = self.is_wrongly_split(objective)
        self.micro_batches = training_pass.micro_batches
        self.config = training_pass.config
        self._scales[objective.name] = training_pass.config.scale
        self.events += [_about(objective.name, event) for event in events]
        self._followed_count += 1
        if self._followed_count == 1:
            return

        votes = [has_other_examples or has_other_numerics, is_wrongly_split]
        changes, wrong_splits = world.all_reduce_sum(votes)  # COLLECTIVE
        if wrong_splits:
            self.micro_batches = self._given
            self.events = [event for event in self.events if not _left_examples_out(event)]
        if changes or wrong_splits:
            raise StartAgain


def in_turn(
    run: Run,
    objectives: Sequence[Objective],
    plan: StepPlan,
    train: Callable[[Objective, StepPlan], Outcome | None],
    carried: CarriedOver | None,
    replay: Callable[[], list[Outcome]],
) -> list[Outcome]:
    """Call ``train`` for each objective, and return its results for those that it has updated.

    ``replay`` is tried first. It trains them all at once, or returns nothing and changes nothing.

    If it raises, the model and the optimizers are as they were, or else the run is marked as torn.
    """
    for start in range(MAX_STARTS):
        plan.start(can_split=_splits_freely(run.runner))
        try:
            outcomes = replay() if start == 0 else []
            outcomes = outcomes or _all_or_none(run, objectives, plan, train)  # COLLECTIVE
            plan.finish()
            return outcomes
        except StartAgain:
            continue
        except BaseException as error:
            if len(objectives) > 1 and "through the graph a second time" in str(error):
                error.add_note(_CARRIED_OVER)
            for objective in objectives:
                objective.updater.drop_gradients()
                if objective.updater.is_torn:
                    objective.updater.is_torn = False  # the run knows it from here on
                    run.is_torn = True
                    error.add_note(TORN)
            raise
        finally:
            if carried:
                carried.clear()
    raise TrainingError(
        f"The step was started {MAX_STARTS} times, and a later loss failed each time. Check that "
        "the losses depend only on the model and the batch."
    )


def _all_or_none(
    run: Run,
    objectives: Sequence[Objective],
    plan: StepPlan,
    train: Callable[[Objective, StepPlan], Outcome | None],
) -> list[Outcome]:
    results = []
    with ExitStack() as undoing:
        if len(objectives) > 1:
            undoing.callback(BufferSnapshot(torch_compat.all_modules(run.runner.model)).restore)
        for objective in objectives:
            result = train(objective, plan)  # COLLECTIVE
            if result is None:
                continue
            results.append(result)
            if len(objectives) > 1 and objective.runner.committed:
                undoing.callback(objective.runner.committed.restore)
            if objective.updater.is_undoable:
                undoing.callback(objective.updater.undo)
        undoing.pop_all()
    for objective in objectives[:-1]:
        objective.updater.drop_gradients()  # which a later loss may have had to compute
    return results


def _splits_freely(runner: Runner) -> bool:
    """Return whether batches are split without weights, as when no loss is known to be a mean."""
    return bool(runner.split) and runner.forward_backward.returns_sums is not False


def _left_examples_out(event: PendingEvent) -> bool:
    return event.kind == "data" or (event.kind == "memory" and "examples" in event.details)


def _about(name: str, event: PendingEvent) -> PendingEvent:
    """Say in an event which objective it is about."""
    if name == SOLE_NAME:
        return event
    return PendingEvent(event.kind, f"[{name}] {event.message}", event.details | {"loss": name})
