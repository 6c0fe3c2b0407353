"""The fast paths of a CPU: fixed shapes, weight copies and compiled blocks, all or none.

They are chosen by rule, so that no bit of a run depends on a timing. The rule is applied when the
run's batches are first planned, since fixed shapes need a plan of their own.
"""

from collections.abc import Sequence

import torch

from halfstep.engine.autotune import gradient_check, path_rules
from halfstep.engine.autotune.fast_path_trial import Findings, refusal_event
from halfstep.engine.autotune.path_agreement import AgreementCheck
from halfstep.engine.events import Details, PendingEvent
from halfstep.engine.run.context import Run
from halfstep.engine.step.half_weights import HALF_WEIGHTS
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.precision import formats
from halfstep.runtime import cpu_compilation, fast_paths
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES
from halfstep.runtime.fast_paths import COMPILED
from halfstep.runtime.system import hardware

PLAN_KEY = "compiled"
"""It is true in the saved plan of a run that the rule has chosen the paths for."""

_MOST_BATCH_SECONDS = 30
"""The gain was measured at 24 s. At 200 s, padding costs as much as compiling saves."""
_LEAST_STEPS = 200_000
"""A step saves 4 to 9 ms, and compiling a corpus's shapes takes about ten minutes."""
_LEAST_STEPS_IN_BF16 = 50_000
"""In bf16 a step saves over 10 ms, and compiling takes about seven minutes."""


def are_chosen(run: Run, batch_seconds: float, steps_left: int) -> bool:
    """Return whether the rule chooses the paths, and log any obstacle. All processes call it."""
    runner = run.runner
    if not fast_paths.are_chosen_by_rule(runner.device) or runner.eager.fixed_shapes is None:
        return False
    least_steps = _least_steps(run)  # COLLECTIVE
    repays = (
        getattr(runner.model, "gains_by_compiling_on_a_cpu", False)
        and batch_seconds <= _MOST_BATCH_SECONDS
        and steps_left >= least_steps
    )
    if not (repays or fast_paths.are_asked_for()):
        return False
    reason = obstacle(run)  # COLLECTIVE
    if reason:
        run.log_event(run.state.step, refusal_event(COMPILED.name, reason))
    return reason is None


def _least_steps(run: Run) -> int:
    """Return how long a run must be to repay compiling. All processes must call it.

    The precision trial is still to come, so the processors and the asked precision decide.
    """
    has_bf16 = hardware.processor().has_matmul_instructions(torch.bfloat16)
    all_have_bf16 = all(run.world.all_gather(has_bf16))  # COLLECTIVE
    if all_have_bf16 and run.state.asked_precision in ("auto", "bf16"):
        return _LEAST_STEPS_IN_BF16
    return _LEAST_STEPS


def decline(run: Run, reason: str) -> None:
    """Log why the rule is not applied, if the user has asked for the paths."""
    if fast_paths.are_asked_for() and fast_paths.are_chosen_by_rule(run.runner.device):
        run.log_event(run.state.step, refusal_event(COMPILED.name, reason))


def are_planned(run: Run) -> bool:
    """Return whether the rule has chosen the paths for this run, and still applies."""
    was_chosen = bool(run.state.plan.get(PLAN_KEY))
    return was_chosen and fast_paths.are_chosen_by_rule(run.runner.device)


def obstacle(run: Run) -> str | None:
    """Return why any process cannot run compiled blocks, if one cannot. All must call it."""
    reasons = run.world.all_gather(_own_obstacle(run))  # COLLECTIVE
    return next(filter(None, reasons), None)


def _own_obstacle(run: Run) -> str | None:
    runner = run.runner
    precision = run.state.precision or "fp32"  # the trial chooses none that must be emulated
    if formats.cpu_must_emulate(precision):
        return f"compiled code cannot emulate {precision}"
    if run.state.pins:
        return "compiled code would not hold a pinned module in fp32"
    if runner.memory_limit is not None:
        return "a memory limit cannot count what compiled code allocates"
    if COMPILED.name in runner.trainable.sharding.unusable_paths:
        return "the model is sharded"
    return cpu_compilation.unavailable_reason()


def check(run: Run, micro_batches: Sequence[MicroBatch]) -> Findings | None:
    """Hold the paths against the reference implementation. ``None`` if this batch cannot tell."""
    runner = run.runner
    config = run.state.pass_config
    reference = gradient_check.reference_gradient(runner, micro_batches[:1], config)
    if reference is None:
        return None
    agreement = AgreementCheck(runner, reference, config)
    with fast_paths.recording_offers() as offered:
        if not agreement.measure_rounding():
            return None
    if COMPILED not in offered:
        event = refusal_event(COMPILED.name, "this model has no blocks that offer it")
        return Findings(events=[event])

    paths = [path.name for path in (FIXED_SHAPES, HALF_WEIGHTS) if path in offered]
    refusal = agreement.objection(paths, COMPILED.name)
    if refusal:
        return Findings(events=[refusal.event()])
    paths.append(COMPILED.name)
    return Findings(accepted=paths, events=[_use_event(paths, agreement.figures(paths))])


def _use_event(paths: list[str], figures: dict[str, float]) -> PendingEvent:
    message = (
        f"Using {path_rules.describe(paths)} (gradient error {figures['gradient_error']:.2%}). "
        "Each new shape of batch is compiled first, so the run starts slowly. "
        "HALFSTEP_FAST_PATHS=off goes without."
    )
    details: Details = {"paths": paths, "used": True}
    return PendingEvent("speed", message, details | figures)
