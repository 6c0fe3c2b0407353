"""Which of the fast paths that a pass offers work, and give the reference's gradient."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from halfstep.engine.autotune import gradient_check, path_rules
from halfstep.engine.events import Details, PendingEvent
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.precision.agreement import without_dropout
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.cuda import graphs, kernels
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.cuda.kernels import TRITON
from halfstep.runtime.errors import first_line
from halfstep.runtime.fast_paths import FastPath

_SUMMATION_ORDER_TOLERANCE = 0.005
"""On top of it, a path may round twice as badly as the reference implementation does."""


@dataclass(frozen=True)
class Refusal:
    """Why a run goes on without some paths. The first is at fault, and the others need it."""

    paths: Sequence[str]
    reason: str
    figures: Details = field(default_factory=dict)
    has_raised: bool = False

    @classmethod
    def of_failure(cls, paths: Sequence[str], attempt: Attempt) -> "Refusal":
        """Return the refusal for a pass that failed."""
        return cls(paths, describe_failure(attempt), has_raised=attempt.error is not None)

    def event(self) -> PendingEvent:
        """Return the one line that says so."""
        message = fast_paths.fallback_message(path_rules.describe(self.paths), self.reason)
        details: Details = {"path": self.paths[0], "used": False, "reason": self.reason}
        if len(self.paths) > 1:
            details["paths"] = list(self.paths)
        return PendingEvent("speed", message, details | self.figures)


def describe_failure(attempt: Attempt) -> str:
    """Say how a pass failed, as the reason for going on without a path."""
    if attempt.error:
        return f'a pass raised "{first_line(attempt.error)}"'
    if attempt.out_of_memory_on:
        return "a pass ran out of memory"
    return "a pass was not finite"


@dataclass
class Selection:
    """The paths that work together, and why the others are left out."""

    paths: list[str] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    slow_to_start: list[FastPath] = field(default_factory=list)
    """These were offered too, and have not been tried."""


def runnable(
    runner: Runner, micro_batches: Sequence[MicroBatch], config: PassConfig, banned: Collection[str]
) -> list[str]:
    """List the paths that start quickly and do not raise: those that a run will probably use."""

    def objection(paths: Sequence[str], newest: str) -> Refusal | None:
        attempt = runner.attempt(micro_batches, config.with_paths(*paths, newest))
        return Refusal.of_failure([newest], attempt) if attempt.error else None

    with fast_paths.recording_offers() as offered:
        runner.attempt(micro_batches, config.without_paths())
        selection = _select(runner, config, offered, banned, objection)
    graphs.release()
    return selection.paths


class AgreementCheck:
    """Compares the gradient with fast paths, in one precision, with the reference's in fp32."""

    def __init__(
        self, runner: Runner, reference: gradient_check.Reference, config: PassConfig
    ) -> None:
        self._runner = runner
        self._reference = reference
        self._config = config.without_paths()
        self._rounding_error = math.inf  # the gradient error without any fast path
        self._errors: dict[str, float] = {}  # with each path, on top of those before it

    def select(self, banned: Collection[str]) -> Selection | None:
        """Try each path that starts quickly. ``None`` if this batch fails without them too."""
        with fast_paths.recording_offers() as offered:
            if not self.measure_rounding():
                return None
            return _select(self._runner, self._config, offered, banned, self.objection)

    def measure_rounding(self) -> bool:
        """Run the pass without any path, which sets the tolerance. Return whether it has worked."""
        runner = self._runner
        with without_dropout(runner.model):
            attempt, scale = gradient_check.attempt_at_finite_scale(
                runner, self._reference.micro_batches, self._config
            )
        if attempt.ok:
            self._config = replace(self._config, scale=scale)
            self._rounding_error = self._reference.error_of(runner, attempt)
        return attempt.ok

    def objection(self, paths: Sequence[str], newest: str) -> Refusal | None:
        """Return why one more path is not to be used on top of ``paths``, if it is not."""
        config = self._config.with_paths(*paths, newest)
        with without_dropout(self._runner.model):
            if GRAPHS.name in config.paths:
                self._record_on_other_values(config)
            attempt, error = gradient_check.compare(self._runner, self._reference, config)
        crowds_out_update = newest == GRAPHS.name and not self._runner.trainable.update_would_fit()
        graphs.release()
        self._errors[newest] = error

        figures = self.figures([newest])
        if not attempt.ok:
            return replace(Refusal.of_failure([newest], attempt), figures=figures)
        if crowds_out_update:
            return Refusal([newest], "they leave no memory for the optimizer's update", figures)
        reason = fast_paths.rejection_reason(error, figures["tolerance"], speedup=math.inf)
        if reason and newest == GRAPHS.name:
            reason += ", so the loss depends on more than the tensors that fixed_shapes returns"
        return Refusal([newest], reason, figures) if reason else None

    def figures(self, paths: Sequence[str]) -> dict[str, float]:
        """Return what was measured when the last of these paths was tried, for an event."""
        return {
            "gradient_error": self._errors[paths[-1]],
            "gradient_error_without": self._rounding_error,
            "tolerance": 2 * self._rounding_error + _SUMMATION_ORDER_TOLERANCE,
        }

    def _record_on_other_values(self, config: PassConfig) -> None:
        """Record the graph on another batch, so that whatever it bakes in is wrong for this one."""
        others = [_with_other_values(part) for part in self._reference.micro_batches]
        if not self._runner.attempt(others, config).completed:
            graphs.release()  # the fault may be that batch's, if its rows have to be sorted


def _with_other_values(micro_batch: MicroBatch) -> MicroBatch:
    """Return a micro-batch of the same shape: with its rows reversed, or else its floats halved."""
    row_count = trees.row_count(micro_batch.batch) or 0
    if row_count > 1:
        reversed_rows = trees.take_rows(micro_batch.batch, range(row_count)[::-1])
        return MicroBatch(reversed_rows, micro_batch.key)

    def halve(tensor: Tensor) -> Tensor:
        return tensor / 2 if tensor.is_floating_point() else tensor

    return MicroBatch(trees.map_tensors(halve, micro_batch.batch), micro_batch.key)


def _select(
    runner: Runner,
    config: PassConfig,
    offered: list[FastPath],
    banned: Collection[str],
    objection: Callable[[Sequence[str], str], Refusal | None],
) -> Selection:
    """Try each path on top of those that passed before it. Those passes may add to ``offered``."""
    selection = Selection()
    seen = set(banned)
    if config.recompute:  # a pass with activation checkpointing is never recorded
        seen.update(path_rules.WHOLE_PASS)
    while True:
        unseen = [path for path in offered if path.name not in seen]
        waiting = path_rules.in_order(path.name for path in unseen if not path.least_run_seconds)
        if not waiting:
            break
        name = waiting[0]
        seen.add(name)
        if name == GRAPHS.name and FIXED_SHAPES.name not in selection.paths:
            continue
        missing = kernels.unavailable_reason(runner.device) if name == TRITON.name else None
        refusal = Refusal([name], missing) if missing else objection(selection.paths, name)
        if refusal is None:
            selection.paths.append(name)
        elif name == GRAPHS.name and refusal.has_raised and TRITON in offered:
            _refuse_graphs(selection, refusal)
        else:
            selection.refusals.append(refusal)

    selection.slow_to_start = sorted(unseen, key=lambda path: path.least_run_seconds)
    if GRAPHS.name not in selection.paths:
        selection.paths = path_rules.without(selection.paths, GRAPHS.name)
    return selection


def _refuse_graphs(selection: Selection, refusal: Refusal) -> None:
    """Note that a pass which offers Triton kernels cannot be recorded, and blame their absence."""
    if TRITON.name in selection.paths:
        selection.refusals.append(refusal)
        return
    figures = {"recording_failure": refusal.reason}
    for place, earlier in enumerate(selection.refusals):
        if TRITON.name in earlier.paths:
            paths = [TRITON.name, GRAPHS.name]
            selection.refusals[place] = Refusal(paths, earlier.reason, earlier.figures | figures)
            return
    reason = f"this pass cannot be recorded without {TRITON.name}"
    selection.refusals.append(Refusal([GRAPHS.name], reason, figures))
