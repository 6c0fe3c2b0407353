"""Measuring precisions on real batches, uncommitted, to choose one or to report what one costs."""

import hashlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from halfstep.engine.step.micro_batches import MicroBatch, split
from halfstep.engine.step.runner import Attempt, PassConfig, Runner
from halfstep.precision import agreement, formats, scaling
from halfstep.precision.probe import matmul_rates
from halfstep.report.analysis.thresholds import GRADIENT_TOLERANCE, MIN_SPEEDUP
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files, hardware

RECHECK_EVERY_STEPS = 1000
RECHECK_TOLERANCE = 0.25
"""Wider than the trial's: as training converges the gradient shrinks and rounding does not."""

NOISE_SHARE, MAX_TOLERANCE = 1 / 3, 0.5
"""Some pretrained models amplify any disturbance, dropout far more than rounding. An error of a
third of what the model's own randomness does adds a ninth to the gradient's variance."""

TURNS = 4
_TIMING_SECONDS = 4.0

Steps = Sequence[Sequence[MicroBatch]]
"""Several if they are at hand: oneDNN pays for each new shape, which one would hide."""


@dataclass(frozen=True)
class Decision:
    precision: str
    message: str
    details: dict[str, object] = field(default_factory=dict)


def candidates(device: torch.device) -> list[str]:
    """The precisions that the hardware has instructions for. The others cannot beat fp32."""
    if device.type == "cuda":
        return [name for name in formats.PRECISIONS if formats.has_hardware(name, device)]
    native = [
        name for name, dtype in formats.HALF.items() if hardware.processor().multiplies(dtype)
    ]
    return ["fp32", *native] if device.type == "cpu" else ["fp32"]


def finite_attempt(
    runner: Runner, pieces: Sequence[MicroBatch], choices: PassConfig
) -> tuple[Attempt, float]:
    """An attempt at the highest loss scale that works, as a real step would end up with."""

    def at(scale: float) -> Attempt:
        return runner.attempt(pieces, replace(choices, scale=scale))

    attempt = at(choices.scale)
    if attempt.ok or not attempt.forward_ok or not runner.scale_of(choices):
        return attempt, choices.scale
    scale = scaling.highest_finite(choices.scale, lambda s: at(s).ok) or scaling.FLOOR
    return at(scale), scale


def exact_gradient(
    runner: Runner, pieces: Sequence[MicroBatch], choices: PassConfig
) -> tuple[Sequence[MicroBatch], agreement.Gradient] | None:
    """The plain fp32 path's, with the pieces that it is of. ``None`` if they fail there."""
    # Half precision may win by memory alone, and fewer examples will do for a comparison.
    while (exact := runner.attempt(pieces, choices.taking().at("fp32"))).too_big and (
        fewer := split(pieces[0], runner.split)[:1]
    ):
        pieces = fewer
    return (pieces, runner.mean_gradient(exact)) if exact.ok else None


def distance(
    runner: Runner, pieces: Sequence[MicroBatch], reference: agreement.Gradient, choices: PassConfig
) -> tuple[Attempt, float]:
    """A pass, and its gradient's relative error, which is infinite if it fails."""
    attempt, _ = finite_attempt(runner, pieces, choices)
    if not attempt.ok:
        return attempt, math.inf
    return attempt, agreement.relative_error(runner.mean_gradient(attempt), reference)


def gradient_errors(
    runner: Runner, pieces: Sequence[MicroBatch], choices: PassConfig, precisions: Sequence[str]
) -> tuple[dict[str, float], float] | None:
    """Each precision's distance from fp32, and the distance up to which one agrees.

    ``None`` if these pieces fail in fp32 itself.
    """
    with agreement.without_dropout(runner.model):
        if (exact := exact_gradient(runner, pieces, choices)) is None:
            return None
        pieces, reference = exact
        errors = {name: distance(runner, *exact, choices.at(name))[1] for name in precisions}
    noise = 0.0
    if any(GRADIENT_TOLERANCE < error < math.inf for error in errors.values()):
        redrawn = [replace(piece, key=(*piece.key, -1)) for piece in pieces]
        if (attempt := runner.attempt(redrawn, choices.taking().at("fp32"))).ok:
            noise = agreement.relative_error(runner.mean_gradient(attempt), reference)
    return errors, min(max(GRADIENT_TOLERANCE, NOISE_SHARE * noise), MAX_TOLERANCE)


def time_in_turn(passes: Mapping[str, Callable[[], Attempt]]) -> dict[str, float]:
    """The median seconds of each pass, taking turns so that a drifting machine is fair to all."""
    seconds: dict[str, list[float]] = {name: [] for name in passes}
    start = time.perf_counter()
    for turn in range(TURNS):
        for name, run in passes.items():
            before = time.perf_counter()
            attempt = run()  # which waits for the device
            failed = attempt.error or attempt.too_big
            seconds[name].append(math.inf if failed else time.perf_counter() - before)
        # The first turn pays for warming up, which only a very slow pass makes negligible.
        if time.perf_counter() - start > _TIMING_SECONDS * (1 if turn else len(passes)):
            break
    return {name: statistics.median(times[1:] or times) for name, times in seconds.items()}


def timings(
    runner: Runner, cuts: Mapping[str, Steps], variants: Mapping[str, PassConfig]
) -> tuple[dict[str, float], bool]:
    """Seconds for each variant's pieces, and whether they come from the cache."""
    path = _cache_path(runner, cuts, variants)
    with suppress(UsageError, KeyError, TypeError, ValueError):
        saved = files.read_json(path)
        return {name: float(saved[name]) for name in cuts}, True
    if fast_paths.are_tried(runner.device):
        # Plans, graphs and compiled code are made once for a shape, and a run repeats its shapes.
        cuts = {name: cuts[name][:1] for name in cuts}
        for name, [pieces] in cuts.items():
            runner.attempt(pieces, variants[name])
    steps = {name: itertools.cycle(cuts[name]) for name in cuts}

    def run(name: str) -> Attempt:
        return runner.attempt(next(steps[name]), variants[name])

    seconds = time_in_turn({name: partial(run, name) for name in cuts})
    if all(map(math.isfinite, seconds.values())):
        with suppress(OSError):
            files.write_atomically(path, files.json_bytes(seconds))
    return seconds, False


def _cache_path(
    runner: Runner, cuts: Mapping[str, Steps], variants: Mapping[str, PassConfig]
) -> Path:
    sizes = {
        name: (len(pieces), trees.element_count(pieces[0].batch).bit_length())
        for name, [pieces, *_] in cuts.items()
    }
    how = [(c.numerics.precision, c.recompute, sorted(c.paths)) for c in variants.values()]
    facts = (hardware.describe(runner.device), runner.signature(), sizes, how)
    key = hashlib.sha256(repr((facts, runner.memory_limit)).encode()).hexdigest()[:24]
    return files.cache_dir() / "trials" / f"{key}.json"


def choose(runner: Runner, cuts: Mapping[str, Steps], choices: PassConfig) -> Decision | None:
    """The fastest precision that agrees with fp32, or ``None`` if this batch cannot tell.

    ``cuts`` holds the same examples for each candidate, in the micro-batches that suit it.
    """
    device = runner.device
    rates = matmul_rates([*cuts, *(formats.HALF if device.type == "cpu" else ())], device)
    # On a CPU, a format whose products are no faster has only its casts to offer.
    tried = [n for n in cuts if n == "fp32" or device.type == "cuda" or rates[n] > rates["fp32"]]
    listed = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
    machine = f"On {hardware.device_name(device)}, matrix products run at {listed} GFLOP/s"
    details: dict[str, object] = {
        "precision": "fp32",
        "gflops": rates,
        "seconds": {},
        "gradient_errors": {},
        "rejected": {},
        "tolerance": None,
        "cached": False,
    }
    if len(tried) == 1:
        why = "half precision is no faster" if len(cuts) > 1 else "it has no half-precision units"
        return Decision("fp32", f"Precision fp32. {machine}; {why}.", details)

    lower = [name for name in tried if name != "fp32"]
    found = gradient_errors(runner, cuts["fp32"][0][:1], choices.taking(), lower)
    if found is None:
        return None
    errors, tolerance = found
    agreeing = ["fp32", *(name for name in errors if errors[name] <= tolerance)]
    variants = {name: choices.at(name) for name in agreeing}
    seconds, cached = timings(runner, {name: cuts[name] for name in agreeing}, variants)
    if not any(map(math.isfinite, seconds.values())):
        return None  # until a step has found what fits
    best = min(seconds, key=lambda name: seconds[name] * (1 if name == "fp32" else MIN_SPEEDUP))

    rejected = {}
    for name in tried:
        if seconds.get(name) == math.inf:
            rejected[name] = "out_of_memory"
        elif name not in seconds:
            rejected[name] = "not_finite" if math.isinf(errors[name]) else "disagrees"
    details |= {
        "precision": best,
        "seconds": {name: value for name, value in seconds.items() if math.isfinite(value)},
        "gradient_errors": {name: value for name, value in errors.items() if math.isfinite(value)},
        "rejected": rejected,
        "tolerance": tolerance,
        "cached": cached,
    }

    def result(name: str) -> str:
        if seconds.get(name) == math.inf:
            return f"{name} runs out of memory"
        if name == "fp32":
            return f"fp32 {1000 * seconds[name]:.0f} ms"
        if math.isinf(errors[name]):
            return f"{name} fails or is not finite"
        took = f"{1000 * seconds[name]:.0f} ms" if name in seconds else "disagrees"
        return f"{name} {took} (gradient error {errors[name]:.2%})"

    why = ", by the model's own randomness" * (tolerance > GRADIENT_TOLERANCE + 0.005)
    when = "timed earlier" if cached else "timed now"
    return Decision(
        best,
        f"Precision {best}. {machine}. Forward and backward, {when}: "
        f"{', '.join(map(result, tried))}; the tolerance is {100 * tolerance:.4g}%{why}.",
        details,
    )


def slowdown(runner: Runner, pieces: Sequence[MicroBatch], choices: PassConfig) -> str | None:
    """One line if the precision that the user asked for is slower than fp32."""
    precision = choices.numerics.precision
    variants = {name: choices.at(name) for name in ("fp32", precision)}
    seconds, _ = timings(runner, {name: [pieces[:1]] for name in variants}, variants)
    ratio = seconds[precision] / seconds["fp32"]
    rehearsed = precision not in candidates(runner.device) and runner.device.type == "cpu"
    if not (0 < ratio < math.inf and (rehearsed or ratio > MIN_SPEEDUP)):
        return None
    how = ", rehearsing a GPU's arithmetic" if rehearsed else ""
    cost = f"{ratio:.2f} times slower than" if ratio > 1 else f"{ratio:.2f} times as long as"
    return f"Running in {precision} as asked{how}; a step here measures {cost} in fp32."


def determinism_cost(runner: Runner, pieces: Sequence[MicroBatch], choices: PassConfig) -> str:
    if runner.device.type != "cuda":
        return "A CPU's kernels are deterministic already, so asking for that costs nothing."

    def run(deterministic: bool) -> Attempt:
        runner.deterministic = deterministic
        try:
            return runner.attempt(pieces, choices)
        finally:
            runner.deterministic = True

    seconds = time_in_turn({"on": partial(run, True), "off": partial(run, False)})
    return f"Deterministic kernels make a step {seconds['on'] / seconds['off']:.2f} times as long."


def recheck(runner: Runner, pieces: Sequence[MicroBatch], choices: PassConfig) -> Decision | None:
    """Back to fp32 if the chosen precision has drifted from it. Overflow is left to healing."""
    precision = choices.numerics.precision
    errors, tolerance = gradient_errors(runner, pieces[:1], choices, [precision]) or ({}, 0)
    if not max(RECHECK_TOLERANCE, 2 * tolerance) < errors.get(precision, 0) < math.inf:
        return None
    return Decision(
        "fp32",
        f"The gradient in {precision} is now {errors[precision]:.0%} away from fp32's, "
        "so the run goes on in fp32.",
    )
