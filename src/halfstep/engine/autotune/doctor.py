"""``doctor``: what each precision would do to a model, without starting a run."""

import math
import statistics
import time
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from halfstep.engine.autotune import gradient_check, precision_trial
from halfstep.engine.autotune.path_agreement import AgreementCheck
from halfstep.engine.autotune.throughput import padding_share
from halfstep.engine.autotune.timing import Stopwatch
from halfstep.engine.recovery.pinning import PinSearch
from halfstep.engine.step import checks, optimizers
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.engine.step.runners import Losses, make_runners
from halfstep.precision import formats
from halfstep.precision.tracing import FP16_MAX, RangeTracer
from halfstep.report.analysis.diagnosis import Diagnosis, PrecisionMeasurement
from halfstep.runtime import fast_paths, tf32, trees
from halfstep.runtime.cuda import graphs
from halfstep.runtime.cuda.fixed_shapes import FixShapes
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import hardware
from halfstep.runtime.timers import PhaseTimer

_BATCHES_LOADED = 4


class _Prepared(NamedTuple):
    """A precision with the pins, loss scale and fast paths that a real step would end up with."""

    config: PassConfig
    pin_reasons: dict[str, str]
    gradient_error: float
    tolerance: float


def doctor(
    model: nn.Module,
    optimizer: optimizers.OneOrNamed,
    loss_fn: Losses,
    batches: Iterable[Any],
    *,
    fixed_shapes: FixShapes | None = None,
) -> Diagnosis:
    """Measure each precision on a few batches. The model and the optimizer are left as they were.

    Print the result, or take its ``to_json()``. The share of padding is known if a batch has a
    field ``lengths`` or ``attention_mask``. ``fixed_shapes`` is as for ``Stepper``, and so are
    several optimizers and losses: the times are then of all, and the gradient error is the worst.
    """
    checks.require_matching(model, optimizer, loss_fn)
    if any(p.requires_grad and p.dtype in trees.HALF_TYPES for p in model.parameters()):
        memo: dict[int, Any] = {}
        model = deepcopy(model, memo)
        copied = optimizers.copy_of(optimizers.as_one(optimizer), memo)
        formats.to_master_weights(model, copied)
        optimizer = copied.members if isinstance(copied, optimizers.Optimizers) else copied
    runner = make_runners(model, optimizer, loss_fn, fixed_shapes=fixed_shapes).joint
    loaded, wait_seconds = _load(batches)

    with runner.transaction(0):
        sample = _first_that_trains(runner, loaded)
        prepared = {name: _prepare(runner, sample, name) for name in _precisions(runner.device)}
        measured = _measure(runner, sample, prepared)
        ranges = RangeTracer()
        runner.attempt(sample, prepared["fp16"].config.without_paths(), tracer=ranges)
        best = Diagnosis.best_precision_of(measured)
        phase_seconds = _time_phases(runner, sample, prepared[best].config)
    phase_seconds["data"] = _typical_wait(wait_seconds)

    highest_first = sorted(ranges.peaks().items(), key=lambda item: item[1], reverse=True)
    return Diagnosis(
        hardware=hardware.describe(runner.device),
        precisions=measured,
        headroom={module: FP16_MAX / peak for module, peak in highest_first if 0 < peak < math.inf},
        underflow_share=ranges.underflow_share(),
        phase_seconds=phase_seconds,
        padding_share=padding_share(loaded),
        tf32=_describe_tf32(runner.device),
    )


def _load(batches: Iterable[Any]) -> tuple[list[Any], list[float]]:
    """Take the first few batches, and time the wait for each."""
    loaded = []
    wait_seconds = []
    start = time.perf_counter()
    for batch in batches:
        wait_seconds.append(time.perf_counter() - start)
        loaded.append(batch)
        if len(loaded) == _BATCHES_LOADED:
            break
        start = time.perf_counter()
    if not loaded:
        raise UsageError("doctor needs at least one batch.")
    return loaded, wait_seconds


def _typical_wait(wait_seconds: list[float]) -> float:
    if len(wait_seconds) == 2:
        return min(wait_seconds)  # the other one includes the loader's start
    return statistics.median_high(wait_seconds)


def _first_that_trains(runner: Runner, batches: Sequence[Any]) -> list[MicroBatch]:
    for batch in batches:
        micro_batches = [MicroBatch(batch, (0,))]
        attempt = runner.attempt(micro_batches, PassConfig())
        if attempt.error:
            raise attempt.error
        if attempt.ok:
            return micro_batches
    cause = "runs out of memory" if attempt.out_of_memory_on else "is not finite"
    raise UsageError(f"The loss {cause} in fp32 on each of {len(batches)} batches. Fix that first.")


def _precisions(device: torch.device) -> list[str]:
    """List the precisions that can run, if only by emulation. Only a CPU can emulate tf32."""
    emulated = [name for name in formats.PRECISIONS if device.type == "cpu" or name != "tf32"]
    return list(dict.fromkeys([*emulated, *precision_trial.candidates(device)]))


def _prepare(runner: Runner, sample: list[MicroBatch], precision: str) -> _Prepared:
    """Find a precision's pins and loss scale, and its gradient error with them."""
    config = PassConfig().with_precision(precision)
    _, scale = gradient_check.attempt_at_finite_scale(runner, sample, config)
    pin_reasons = {}
    if precision in formats.HALF_DTYPES:
        pins = PinSearch(runner, sample, config).run() or {}
        pin_reasons = {pin: reason.describe() for pin, reason in pins.items()}
        config = config.with_pins(frozenset(pins))
        _, scale = gradient_check.attempt_at_finite_scale(runner, sample, config)
    config = replace(config, scale=scale)

    comparison = gradient_check.gradient_errors(runner, sample, config, [precision])
    if comparison is None:
        return _Prepared(config, pin_reasons, gradient_error=math.inf, tolerance=0.0)
    if fast_paths.are_allowed(runner.device):
        selection = AgreementCheck(runner, comparison.reference, config).select(banned=())
        config = config.with_paths(*(selection.paths if selection else ()))
    return _Prepared(config, pin_reasons, comparison.errors[precision], comparison.tolerance)


def _measure(
    runner: Runner, sample: list[MicroBatch], prepared: dict[str, _Prepared]
) -> dict[str, PrecisionMeasurement]:
    """Add each precision's time and peak memory to what is known of it."""
    configs = {name: precision.config for name, precision in prepared.items()}
    seconds = Stopwatch(runner).time_now(dict.fromkeys(configs, (sample,)), configs)
    native = precision_trial.candidates(runner.device)
    measured = {}
    for name, precision in prepared.items():
        # A replay allocates nothing, so the memory is that of the same pass without its graph.
        eager = precision.config.without_path(graphs.GRAPHS.name)
        attempt = runner.attempt(sample, eager, measure_memory=True)
        measured[name] = PrecisionMeasurement(
            seconds=seconds[name],
            peak_bytes=attempt.peak_bytes,
            gradient_error=precision.gradient_error,
            tolerance=precision.tolerance,
            native=name in native,
            pins=precision.pin_reasons,
        )
    return measured


def _time_phases(runner: Runner, sample: list[MicroBatch], config: PassConfig) -> dict[str, float]:
    """Time a step's phases. The update is made on a copy of the optimizer and its parameters."""
    timer = PhaseTimer(runner.device)
    if config.paths:
        runner.attempt(sample, config)  # not timed, since it records the graph
    runner.attempt(sample, config, timer=timer)
    graphs.release()
    optimizer = optimizers.copy_of(runner.trainable.optimizer, memo={})
    copies = optimizers.parameters_of(optimizer)
    for copy, parameter in zip(copies, runner.trainable.parameters(), strict=True):
        copy.grad = parameter.grad
    for member in optimizers.by_name(optimizer).values():
        member.step()  # not timed, since the first one also makes the state
        with timer.device("update"):
            member.step()
    return {phase: seconds for phase, seconds in timer.collect().items() if phase != "saving"}


def _describe_tf32(device: torch.device) -> str:
    if device.type != "cuda" or not formats.has_hardware("tf32", device):
        return "this hardware has none"
    is_on = tf32.in_use().matmul
    return f"{'on' if is_on else 'off'} for matmuls in plain PyTorch; halfstep sets it by precision"
