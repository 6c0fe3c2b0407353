"""Trying the fast paths that a model offers against its reference implementation, on a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from halfstep.engine.autotune import gradient_check
from halfstep.engine.autotune.timing import timings
from halfstep.engine.events import PendingEvent
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.precision.agreement import without_dropout
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda import graphs
from halfstep.runtime.errors import first_line
from halfstep.runtime.fast_paths import FastPath

_SUMMATION_ORDER_TOLERANCE = 0.005
"""On top of it, a path may round twice as badly as the reference implementation does."""


@dataclass
class Findings:
    """The paths to use, and an event for each path that was tried."""

    accepted: list[str] = field(default_factory=list)
    events: list[PendingEvent] = field(default_factory=list)


def describe_failure(attempt: Attempt) -> str:
    """Say how a pass failed, as the reason for going on without a path."""
    if attempt.error:
        return f'a pass raised "{first_line(attempt.error)}"'
    if attempt.out_of_memory_on:
        return "a pass ran out of memory"
    return "a pass was not finite"


def refusal_event(path: str, reason: str, **figures: float) -> PendingEvent:
    """Return the event for going on without a path."""
    details = {"path": path, "used": False, "reason": reason, **figures}
    return PendingEvent("speed", fast_paths.fallback_message(path, reason), details)


def runnable(
    runner: Runner,
    micro_batches: Sequence[MicroBatch],
    config: PassConfig,
    precisions: Sequence[str],
) -> list[str]:
    """List the paths to time the precisions with: those that start quickly and raise in none.

    Without them the host may set the pace, and hide any difference between the precisions.
    """
    if len(precisions) < 2 or not fast_paths.are_allowed(runner.device):
        return []
    with fast_paths.recording_offers() as offered:
        runner.attempt(micro_batches, config.without_paths().with_precision(precisions[-1]))

    def raises(path: FastPath) -> bool:
        with_path = config.with_paths(path.name)
        return any(
            runner.attempt(micro_batches, with_path.with_precision(precision)).error
            for precision in precisions
        )

    return [path.name for path in offered if not path.least_run_seconds and not raises(path)]


def choose(
    runner: Runner, micro_batches: Sequence[MicroBatch], config: PassConfig, steps_left: int
) -> Findings | None:
    """Try each path on top of those accepted before it. ``None`` if this batch cannot tell."""
    config = config.without_paths()
    with fast_paths.recording_offers() as offered:
        if not runner.attempt(micro_batches, config).forward_ok:
            return None
    findings = Findings()
    if not offered:
        return findings
    with without_dropout(runner.model):
        reference = gradient_check.reference_gradient(runner, micro_batches[:1], config)
        if reference is None:
            return None
        attempt, rounding_error = gradient_check.compare(runner, reference, config)
    if not attempt.ok:
        return None

    trial = _PathTrial(runner, micro_batches, reference, rounding_error)
    for path in sorted(offered, key=lambda path: path.least_run_seconds):
        if trial.is_worth_trying(path, config, steps_left):
            is_accepted, event = trial.run(path, config)
            findings.events.append(event)
            if is_accepted:
                findings.accepted.append(path.name)
                config = config.with_paths(*findings.accepted)
    return findings


@dataclass(frozen=True)
class _PathTrial:
    """Compares a pass with one more fast path to the pass without it."""

    runner: Runner
    micro_batches: Sequence[MicroBatch]
    reference: gradient_check.Reference
    rounding_error: float
    """The gradient error that the precision makes without any fast path."""

    def is_worth_trying(self, path: FastPath, config: PassConfig, steps_left: int) -> bool:
        """Return whether the path could be used, in a run long enough to pay for its start."""
        if path == fast_paths.COMPILED and self.runner.deterministic:
            return False  # which shapes get compiled, and so their dropout, depends on their order
        if not path.least_run_seconds:
            return True
        if not steps_left:
            return False
        [step_seconds] = self._seconds(config)
        return steps_left * step_seconds >= path.least_run_seconds

    def run(self, path: FastPath, config: PassConfig) -> tuple[bool, PendingEvent]:
        """Return whether the path agrees and is faster, and the event that says so."""
        with_path = config.with_paths(*config.paths, path.name)
        with without_dropout(self.runner.model):
            attempt, error = gradient_check.compare(self.runner, self.reference, with_path)
        tolerance = 2 * self.rounding_error + _SUMMATION_ORDER_TOLERANCE
        figures = {
            "gradient_error": error,
            "gradient_error_without": self.rounding_error,
            "tolerance": tolerance,
        }
        speedup = math.nan
        if error <= tolerance:
            figures["seconds_without"], figures["seconds"] = self._seconds(config, with_path)
            speedup = figures["seconds_without"] / figures["seconds"]

        if attempt.ok:
            objection = fast_paths.rejection_reason(error, tolerance, speedup)
        else:
            objection = describe_failure(attempt)
        if objection:
            graphs.release()
            return False, refusal_event(path.name, objection, **figures)
        message = (
            f"Using {path.name}: forward and backward take {1000 * figures['seconds']:.0f} ms "
            f"instead of {1000 * figures['seconds_without']:.0f} ms (gradient error {error:.2%}, "
            f"and {self.rounding_error:.2%} without)."
        )
        return True, PendingEvent("speed", message, {"path": path.name, "used": True, **figures})

    def _seconds(self, *configs: PassConfig) -> list[float]:
        named = {str(number): config for number, config in enumerate(configs)}
        steps = {name: [self.micro_batches] for name in named}
        return list(timings(self.runner, steps, named).seconds.values())
