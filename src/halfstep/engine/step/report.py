"""The figures of a step: its ``StepReport``, and its line in ``metrics.jsonl``."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from halfstep.engine.autotune.throughput import StepTiming, ThroughputMonitor, padding_share
from halfstep.engine.run.context import Run
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.optimizers import SOLE_NAME
from halfstep.logs.journal import Event
from halfstep.runtime import trees
from halfstep.runtime.system.console import warn


@dataclass(frozen=True)
class StepReport:
    """What became of one call of ``Stepper.step``. The figures cover all processes."""

    step: int
    """The number of updates applied so far."""
    applied: bool
    events: list[Event]
    loss: float = math.nan
    """With several optimizers, the sum of their losses."""
    grad_norm: float = math.nan
    """Of all gradients together, before clipping."""
    lr: float = math.nan
    """Of the first optimizer's first group."""
    audio_seconds: float = 0.0
    step_seconds: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=dict)
    padding_share: float | None = None
    """Of this process's batches, if they have ``lengths``, ``seconds`` or an ``attention_mask``."""
    parts: dict[str, float] = field(default_factory=dict)
    """The loss of each named optimizer, and the mean of each named term.

    A name that two losses give to a term is told apart as in ``"d/real"`` and ``"g/real"``.
    """


@dataclass(frozen=True)
class Update:
    """The figures of one objective's update, over all processes."""

    loss: float
    grad_norm: float
    lr: float
    audio_seconds: float
    terms: Mapping[str, float]


def _parts(updates: Mapping[str, Update]) -> dict[str, float]:
    parts = {name: update.loss for name, update in updates.items() if name != SOLE_NAME}
    uses = Counter([*parts, *(term for update in updates.values() for term in update.terms)])
    for name, update in updates.items():
        for term, mean in update.terms.items():
            parts[term if uses[term] == 1 else f"{name}/{term}"] = mean
    return parts


def _as_one(updates: Mapping[str, Update]) -> Update:
    first, *others = updates.values()
    if not others:
        return first
    loss = sum(update.loss for update in updates.values())
    grad_norm = math.hypot(*(update.grad_norm for update in updates.values()))
    return Update(loss, grad_norm, first.lr, first.audio_seconds, terms={})


def audio_seconds(micro_batches: Sequence[MicroBatch], planned: float) -> float:
    """Add up the batches' field ``seconds``, or return ``planned`` if one of them lacks it.

    The field is preferred because augmentation changes lengths.
    """
    sums = []
    for micro_batch in micro_batches:
        seconds = trees.column(micro_batch.batch, "seconds")
        if seconds is None:
            return planned
        sums.append(sum(seconds))
    return float(sum(sums))


class StepReporter:
    """Logs and reports applied steps, and watches their speed. It makes no collective call."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._throughput = ThroughputMonitor(run.runner)

    def report_applied(
        self,
        updates: Mapping[str, Update],
        micro_batches: Sequence[MicroBatch],
        events: list[Event],
        range_metrics: Mapping[str, float],
        start_time: float,
    ) -> StepReport:
        """Write the step's line of metrics, and return its report."""
        run = self._run
        update = _as_one(updates)
        parts = _parts(updates) if update.terms or SOLE_NAME not in updates else {}
        phases = run.timer.collect(wait=False)
        # Loading and saving happen between steps, and count towards the next one.
        step_seconds = time.perf_counter() - start_time + phases["data"] + phases["saving"]

        metrics: dict[str, object] = {"loss": update.loss}
        metrics["grad_norm"] = update.grad_norm
        metrics["lr"] = update.lr
        metrics["audio_seconds"] = update.audio_seconds
        metrics["step_seconds"] = step_seconds
        metrics.update(range_metrics)
        loss_scale = run.loss_scale
        if loss_scale != 1:
            metrics["loss_scale"] = loss_scale
        if parts:
            metrics["parts"] = parts
        if SOLE_NAME not in updates:
            metrics["optimizers"] = self._by_optimizer(updates)
        if run.world.size > 1:
            metrics["processes"] = run.world.size
        for phase, seconds in phases.items():
            metrics[f"{phase}_seconds"] = seconds
        run.log_metrics(metrics)

        batches = [micro_batch.batch for micro_batch in micro_batches]
        timing = StepTiming(
            work=update.audio_seconds / run.world.size or trees.element_count(batches),
            seconds=step_seconds - phases["saving"],
            waiting_seconds=phases["data"],
            padding_share=padding_share(batches),
        )
        self._throughput.add(timing)
        if self._throughput.is_review_due:
            self.review_speed()

        return StepReport(
            step=run.state.step,
            applied=True,
            events=events,
            loss=update.loss,
            grad_norm=update.grad_norm,
            lr=update.lr,
            audio_seconds=update.audio_seconds,
            step_seconds=step_seconds,
            phase_seconds=phases,
            padding_share=timing.padding_share,
            parts=parts,
        )

    def _by_optimizer(self, updates: Mapping[str, Update]) -> dict[str, dict[str, float]]:
        state = self._run.state
        is_scaled = self._run.runner.loss_scale(state.pass_config) is not None
        figures = {}
        for name, update in updates.items():
            figures[name] = {"grad_norm": update.grad_norm, "lr": update.lr}
            if is_scaled:
                figures[name]["loss_scale"], _ = state.scales[name]
        return figures

    def review_speed(self) -> None:
        """Print what slows the run. It is not logged, as the logs must not depend on a timing."""
        for finding in self._throughput.review(self._run.state.pass_config):
            warn(finding, "slow")
