"""Choosing among the fast paths that a model offers, in one precision, on a real batch.

The paths that agree with the reference implementation are timed together, since none shows its
worth alone: a faster kernel gains nothing while the host sets the pace. So a path stays unless the
pass is clearly faster without it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from halfstep.engine.autotune import gradient_check, path_rules
from halfstep.engine.autotune.path_agreement import AgreementCheck, Refusal, describe_failure
from halfstep.engine.autotune.timing import SampleSteps, Stopwatch
from halfstep.engine.events import Details, PendingEvent
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.runtime import fast_paths
from halfstep.runtime.fast_paths import FastPath

_CLEAR_MARGIN = 1.05
"""How many times as fast a pass must be to count as faster, and not as the noise of a timing."""


@dataclass(frozen=True)
class TrialSetup:
    """What the trials that are held at one time share."""

    runner: Runner
    stopwatch: Stopwatch
    steps_left: int = 0
    """The steps that the run has ahead of it, or 0 if that is not known."""
    banned: frozenset[str] = frozenset()
    """The paths that are not even to be tried."""


@dataclass
class Findings:
    """The paths to use, and the events that say why."""

    accepted: list[str] = field(default_factory=list)
    events: list[PendingEvent] = field(default_factory=list)


def refusal_event(path: str, reason: str) -> PendingEvent:
    """Return the event for going on without a path."""
    return Refusal([path], reason).event()


def choose(setup: TrialSetup, steps: SampleSteps, config: PassConfig) -> Findings | None:
    """Hold the whole trial in the config's precision. ``None`` if this batch cannot tell."""
    runner = setup.runner
    micro_batches = steps[0][:1]
    with fast_paths.recording_offers() as offered:
        attempt = runner.attempt(micro_batches, config.without_paths())
    if attempt.forward_ok and not offered:
        return Findings()
    reference = gradient_check.reference_gradient(runner, micro_batches, config)
    if reference is None:
        return None
    trial = PathTrial(setup, reference, steps, config)
    if not trial.try_quick_paths():
        return None
    trial.try_slow_starters()
    return trial.findings


class PathTrial:
    """The trial in one precision. ``findings`` holds what it has found so far."""

    def __init__(
        self,
        setup: TrialSetup,
        reference: gradient_check.Reference,
        steps: SampleSteps,
        config: PassConfig,
    ) -> None:
        self.findings = Findings()
        self._setup = setup
        self._check = AgreementCheck(setup.runner, reference, config)
        self._steps = steps
        self._config = config
        self._slow_to_start: list[FastPath] = []

    def try_quick_paths(self) -> bool:
        """Choose among the paths that start quickly. Return whether this batch could tell."""
        selection = self._check.select(self._setup.banned)
        if selection is None:
            return False
        self._slow_to_start = selection.slow_to_start
        self.findings.events += [refusal.event() for refusal in selection.refusals]
        paths = selection.paths
        while paths:
            fewer = [path_rules.without(paths, name) for name in paths]
            seconds, *seconds_of_fewer = self._seconds(paths, *fewer, [])
            best_seconds = min(seconds_of_fewer)
            if math.isinf(seconds) and math.isinf(best_seconds):
                return False  # until a step has found what fits in memory
            if seconds <= best_seconds * _CLEAR_MARGIN:
                self._accept(paths, seconds, seconds_without=seconds_of_fewer[-1])
                break
            best = [*fewer, []][seconds_of_fewer.index(best_seconds)]
            self._refuse(paths, best, seconds, seconds_without=best_seconds)
            paths = best
        return True

    def has_time_for_slow_starters(self) -> bool:
        """Return whether the run is long enough to pay for the start of any other path."""
        return any(self._is_worth_trying(path) for path in self._slow_to_start)

    def try_slow_starters(self) -> float:
        """Add the paths that are slow to start if they clearly gain. Return the speedup by them."""
        speedup = 1.0
        for path in self._slow_to_start:
            if not self._is_worth_trying(path):
                continue
            before = list(self.findings.accepted)
            refusal = self._check.objection(before, path.name)
            if refusal:
                self.findings.events.append(refusal.event())
                continue
            seconds_without, seconds = self._seconds(before, [*before, path.name])
            if seconds * _CLEAR_MARGIN < seconds_without:
                self._accept([path.name], seconds, seconds_without)
                speedup *= seconds_without / seconds
            else:
                self._refuse([*before, path.name], before, seconds, seconds_without)
        return speedup

    def _is_worth_trying(self, path: FastPath) -> bool:
        if path == fast_paths.COMPILED and self._setup.runner.deterministic:
            return False  # which shapes get compiled, and so their dropout, depends on their order
        if not self._setup.steps_left:
            return False
        [step_seconds] = self._seconds(self.findings.accepted)
        return path.least_run_seconds <= self._setup.steps_left * step_seconds < math.inf

    def _accept(self, paths: Sequence[str], seconds: float, seconds_without: float) -> None:
        figures = self._check.figures(paths)
        alternative = f"{1000 * seconds_without:.0f} ms"
        if math.isinf(seconds_without):
            alternative = "running out of memory"
        message = (
            f"Using {path_rules.describe(paths)}: forward and backward take "
            f"{1000 * seconds:.0f} ms instead of {alternative} (gradient error "
            f"{figures['gradient_error']:.2%}, and {figures['gradient_error_without']:.2%} "
            "without)."
        )
        details: Details = {"path": paths[0]} if len(paths) == 1 else {"paths": list(paths)}
        details |= {"used": True, "seconds": seconds, "seconds_without": seconds_without}
        self.findings.accepted += paths
        self.findings.events.append(PendingEvent("speed", message, details | figures))

    def _refuse(
        self, paths: Sequence[str], kept: Sequence[str], seconds: float, seconds_without: float
    ) -> None:
        """Say why the pass is better off with ``kept`` than with all of ``paths``."""
        dropped = [name for name in paths if name not in kept]
        failure = self._setup.stopwatch.failure(self._config.with_paths(*paths))
        if failure:
            reason = describe_failure(failure)
        elif seconds > seconds_without * _CLEAR_MARGIN:
            reason = (
                f"the reference implementation is {seconds / seconds_without:.2f} times as fast"
            )
        else:
            reason = "the reference implementation is about as fast"
        figures = self._check.figures(dropped)
        figures |= {"seconds": seconds, "seconds_without": seconds_without}
        self.findings.events.append(Refusal(dropped, reason, figures).event())

    def _seconds(self, *path_lists: Sequence[str]) -> list[float]:
        configs = {repr(paths): self._config.with_paths(*paths) for paths in path_lists}
        timings = self._setup.stopwatch.time(dict.fromkeys(configs, self._steps), configs)
        return [timings.seconds[repr(paths)] for paths in path_lists]
