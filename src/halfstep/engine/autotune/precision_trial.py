"""The precision trial: choosing a precision by uncommitted passes on real batches."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from halfstep.engine.autotune import combinations
from halfstep.engine.autotune.fast_path_trial import Findings, TrialSetup
from halfstep.engine.autotune.gradient_check import gradient_errors
from halfstep.engine.autotune.timing import SampleSteps
from halfstep.engine.events import PendingEvent
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.precision import formats
from halfstep.precision.probe import matmul_gflops
from halfstep.report.analysis import adviser
from halfstep.report.analysis.thresholds import GRADIENT_TOLERANCE
from halfstep.runtime import fast_paths
from halfstep.runtime.system import hardware

RECHECK_EVERY_STEPS = 1000
RECHECK_TOLERANCE = 0.25
"""Wider than the trial's: as training converges the gradient shrinks and rounding does not."""
_RECHECK_WIDENING = 1.5
"""Of a noisy model's tolerance. It keeps that below 100%, the error of a gradient that is zero."""

_WIDENING_WORTH_EXPLAINING = 0.005

Rejection = Literal["disagrees", "out_of_memory", "not_finite"]


class Decision(NamedTuple):
    """The precision to train in, and the event that says why."""

    precision: str
    event: PendingEvent
    paths: Findings | None = None
    """The fast paths to go with it, if they have been tried too."""


@dataclass(frozen=True)
class _Trial:
    """What a trial measured, by precision. Without passes, there are only the matmul rates."""

    gflops: dict[str, float]
    tried: Sequence[str] = ()
    errors: dict[str, float] = field(default_factory=dict)
    """Of the precisions below fp32."""
    tolerance: float | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    """Of the precisions that agree with fp32, and infinite for those that do not fit."""
    cached: bool = False

    def rejection(self, precision: str) -> Rejection | None:
        """Return why a precision that was tried is out of the running, if it is."""
        if precision in self.seconds:
            return "out_of_memory" if math.isinf(self.seconds[precision]) else None
        return "not_finite" if math.isinf(self.errors[precision]) else "disagrees"

    def describe(self, precision: str) -> str:
        """Say how a precision did, for the message."""
        rejection = self.rejection(precision)
        if rejection == "out_of_memory":
            return f"{precision} runs out of memory"
        if rejection == "not_finite":
            return f"{precision} fails or is not finite"
        result = "disagrees" if rejection else f"{1000 * self.seconds[precision]:.0f} ms"
        if precision == "fp32":
            return f"fp32 {result}"
        return f"{precision} {result} (gradient error {self.errors[precision]:.2%})"

    def decide(self, precision: str, device: torch.device, ending: str) -> Decision:
        """Return the decision for a precision. ``ending`` completes its message."""
        rates = ", ".join(f"{name} {rate:.0f}" for name, rate in self.gflops.items())
        machine = f"On {hardware.device_name(device)}, matmuls run at {rates} GFLOP/s"
        details = {
            "precision": precision,
            "device": hardware.device_name(device),
            "gflops": self.gflops,
            "seconds": _finite(self.seconds),
            "gradient_errors": _finite(self.errors),
            "rejected": {name: self.rejection(name) for name in self.tried if self.rejection(name)},
            "tolerance": self.tolerance,
            "cached": self.cached,
        }
        message = f"Precision {precision}. {machine}{ending}."
        return Decision(precision, PendingEvent("trial", message, details))


def candidates(device: torch.device) -> list[str]:
    """List the precisions that the hardware has instructions for. The others cannot beat fp32."""
    if device.type == "cuda":
        return [name for name in formats.PRECISIONS if formats.has_hardware(name, device)]
    if device.type != "cpu":
        return ["fp32"]
    processor = hardware.processor()
    return [
        "fp32",
        *(
            name
            for name, dtype in formats.HALF_DTYPES.items()
            if processor.has_matmul_instructions(dtype)
        ),
    ]


def choose(
    setup: TrialSetup,
    steps: Mapping[str, SampleSteps],
    config: PassConfig,
    spares: Iterable[MicroBatch] = (),
) -> Decision | None:
    """Choose the fastest precision that agrees with fp32. ``None`` if this batch cannot tell.

    ``steps`` holds the same examples for each candidate, in the micro-batches that suit it.
    ``spares`` are other micro-batches, which are drawn on if a noisy model's first disagrees.
    """
    runner = setup.runner
    device = runner.device
    config = config.without_paths()
    probed = [*steps, *formats.HALF_DTYPES] if device.type == "cpu" else [*steps]
    gflops = matmul_gflops(probed, device)
    tried = list(steps)
    if device.type != "cuda":
        # There, a format whose matmuls are no faster has only its casts to offer.
        tried = [name for name in tried if name == "fp32" or gflops[name] > gflops["fp32"]]
    if len(tried) == 1:
        why = "half precision is no faster" if len(steps) > 1 else "it has no half-precision units"
        return _Trial(gflops).decide("fp32", device, f"; {why}")

    lower = [name for name in tried if name != "fp32"]
    first_step = steps["fp32"][0]
    comparison = gradient_errors(runner, first_step[:1], config, lower, spares)
    if comparison is None:
        return None
    errors, tolerance, reference, out_of_memory = comparison
    agreeing = ["fp32", *(name for name, error in errors.items() if error <= tolerance)]
    steps = {name: steps[name] for name in agreeing}
    findings = None
    if fast_paths.are_allowed(device):
        (seconds, cached), findings = combinations.race(setup, reference, steps, config)
    else:
        configs = {name: config.with_precision(name) for name in steps}
        seconds, cached = setup.stopwatch.time(steps, configs)
    if not _finite(seconds):
        return None  # until a step has found what fits in memory

    seconds = seconds | dict.fromkeys(out_of_memory, math.inf)
    trial = _Trial(gflops, tried, errors, tolerance, seconds, cached)
    when = "timed earlier" if cached else "timed now"
    results = ", ".join(trial.describe(name) for name in tried)
    ending = f". Forward and backward, {when}: {results}; the tolerance is {100 * tolerance:.4g}%"
    if tolerance > GRADIENT_TOLERANCE + _WIDENING_WORTH_EXPLAINING:
        ending += ", widened because the model's gradient is noisy"
    precision, event, _ = trial.decide(adviser.fastest_precision(seconds), device, ending)
    return Decision(precision, event, findings)


def give_up(device: torch.device) -> Decision:
    """Decide for fp32, since a trial in every step would cost more than any precision gains."""
    gflops = matmul_gflops(["fp32"], device)
    return _Trial(gflops).decide("fp32", device, "; no batch so far could be compared with fp32")


def recheck(
    runner: Runner, micro_batches: Sequence[MicroBatch], config: PassConfig
) -> Decision | None:
    """Decide for fp32 if the gradient has drifted from fp32's. Overflow is left to recovery."""
    precision = config.precision
    comparison = gradient_errors(runner, micro_batches[:1], config, [precision], micro_batches[1:])
    if comparison is None:
        return None
    error = comparison.errors[precision]
    tolerance = max(RECHECK_TOLERANCE, _RECHECK_WIDENING * comparison.tolerance)
    if not tolerance < error < math.inf:
        return None
    message = (
        f"The gradient in {precision} is now {error:.0%} away from fp32's, "
        "so the run goes on in fp32."
    )
    details = {
        "precision": "fp32",
        "failed_precision": precision,
        "gradient_error": error,
        "tolerance": tolerance,
    }
    return Decision("fp32", PendingEvent("precision", message, details))


def _finite(values: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if math.isfinite(value)}
