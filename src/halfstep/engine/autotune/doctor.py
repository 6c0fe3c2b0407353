"""``doctor``: what each precision would do to a model, without starting a run."""

import math
import time
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from halfstep.engine.autotune import fast_path_trial, precision_trial
from halfstep.engine.autotune.throughput import padding_share
from halfstep.engine.loss import LossFunction
from halfstep.engine.recovery.pinning import PinSearch
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import PassConfig, Runner
from halfstep.precision import formats
from halfstep.precision.tracing import FP16_MAX, RangeTracer
from halfstep.report.analysis.diagnosis import Diagnosis, Measured
from halfstep.runtime import trees
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import hardware
from halfstep.runtime.timers import PhaseTimer

_BATCHES = 4


def doctor(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_fn: LossFunction,
    batches: Iterable[Any],
) -> Diagnosis:
    """Measure each precision on a few batches. The model and the optimizer are left as they were.

    Print the result, or take its ``to_json()``. The share of padding is known if a batch has a
    field ``lengths`` or ``attention_mask``.
    """
    model, optimizer = _in_fp32(model, optimizer)
    runner = Runner(model, optimizer, loss_fn)
    device = runner.device
    loaded, waits = _load(batches)
    with runner.transaction(0):
        pieces = _first_that_trains(runner, loaded)
        usable = [n for n in formats.PRECISIONS if device.type == "cpu" or n != "tf32"]
        names = list(dict.fromkeys([*usable, *precision_trial.candidates(device)]))
        choices, errors, reasons = {}, {}, {}
        for name in names:
            choices[name], reasons[name] = _heal(runner, pieces, PassConfig().at(name))
            found = precision_trial.gradient_errors(runner, pieces, choices[name], [name])
            errors[name] = (found[0][name], found[1]) if found else (math.inf, 0.0)
        fast = fast_path_trial.runnable(runner, pieces, PassConfig(), names)
        seconds = precision_trial.time_in_turn(
            {n: partial(runner.attempt, pieces, choices[n].taking(*fast)) for n in names}
        )
        measured = {
            name: Measured(
                seconds[name],
                runner.attempt(pieces, choices[name], measure_memory=True).peak_bytes,
                *errors[name],
                name in precision_trial.candidates(device),
                reasons[name],
            )
            for name in names
        }
        ranges = RangeTracer()
        runner.attempt(pieces, choices["fp16"], tracer=ranges)
        phases = _phases(runner, pieces, choices[Diagnosis.best_of(measured)])
    peaks = sorted(ranges.peaks().items(), key=lambda item: -item[1])
    return Diagnosis(
        hardware=hardware.describe(device),
        precisions=measured,
        headroom={name: FP16_MAX / peak for name, peak in peaks if 0 < peak < math.inf},
        underflow_share=ranges.underflow_share(),
        phase_seconds=phases | {"data": sorted(waits)[len(waits) // 2 - (len(waits) == 2)]},
        padding_share=padding_share(loaded),
        tf32=_tf32_state(device),
    )


def _in_fp32(model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
    if any(parameter.dtype in trees.HALF_TYPES for parameter in model.parameters()):
        model, optimizer = deepcopy((model, optimizer))
        formats.to_master_weights(model, optimizer)
    return model, optimizer


def _load(batches: Iterable[Any]) -> tuple[list[Any], list[float]]:
    loaded, waits, start = [], [], time.perf_counter()
    for batch in batches:
        waits.append(time.perf_counter() - start)
        loaded.append(batch)
        if len(loaded) == _BATCHES:
            break
        start = time.perf_counter()
    if not loaded:
        raise UsageError("doctor needs at least one batch.")
    return loaded, waits


def _first_that_trains(runner: Runner, batches: Sequence[Any]) -> list[MicroBatch]:
    for batch in batches:
        attempt = runner.attempt(pieces := [MicroBatch(batch, (0,))], PassConfig())
        if attempt.error:
            raise attempt.error
        if attempt.ok:
            return pieces
    cause = "runs out of memory" if attempt.too_big else "is not finite"
    raise UsageError(
        f"The loss {cause} in fp32 on each of {len(batches)} batches. Mend that first."
    )


def _heal(
    runner: Runner, pieces: list[MicroBatch], choices: PassConfig
) -> tuple[PassConfig, dict[str, str]]:
    """The pins and the loss scale that a real step would end up with, and the pins' reasons."""
    _, scale = precision_trial.finite_attempt(runner, pieces, choices)
    reasons: dict[str, str] = {}
    if choices.numerics.precision in formats.HALF:
        reasons = PinSearch(runner, pieces, choices).run() or {}
        choices = choices.pinning(frozenset(reasons))
        _, scale = precision_trial.finite_attempt(runner, pieces, choices)
    return replace(choices, scale=scale), reasons


def _phases(runner: Runner, pieces: list[MicroBatch], choices: PassConfig) -> dict[str, float]:
    """The update is timed on a copy of the optimizer and its parameters."""
    timer = PhaseTimer(runner.device)
    runner.attempt(pieces, choices, timer=timer)
    twin = deepcopy(runner.optimizer)
    copies = (parameter for group in twin.param_groups for parameter in group["params"])
    for copy, parameter in zip(copies, runner.parameters(), strict=True):
        copy.grad = parameter.grad
    twin.step()  # the first one also makes the state
    with timer.device("update"):
        twin.step()
    return {phase: s for phase, s in timer.collect().items() if phase != "saving"}


def _tf32_state(device: torch.device) -> str:
    if device.type != "cuda" or not formats.has_hardware("tf32", device):
        return "this hardware has none"
    cublas = torch.backends.cuda.matmul
    on = getattr(cublas, "fp32_precision", None) == "tf32" or cublas.allow_tf32
    return f"{'on' if on else 'off'} for products in plain PyTorch; halfstep sets it by precision"
