"""Warnings about fp16's range, from a traced step now and then."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from halfstep.engine.events import PendingEvent
from halfstep.engine.run.state import State
from halfstep.engine.step.objective import Objective
from halfstep.precision import scaling
from halfstep.precision.formats import TOP_LEVEL, describe_pin
from halfstep.precision.tracing import FP16_MAX, RangeTracer
from halfstep.report.analysis.thresholds import LOW_HEADROOM, MAX_UNDERFLOW_SHARE
from halfstep.runtime import torch_compat
from halfstep.runtime.distributed import World

_SCALE_BOOST = 16
_UNDERFLOW_MARK = "<underflow>"  # in ``State.warned``

# The next check comes before values that grow by this factor each step could use up the headroom.
_FASTEST_GROWTH = 1.08
_MIN_CHECK_INTERVAL = 20
_MAX_CHECK_INTERVAL = 100


class RangeReview(NamedTuple):
    """What a traced step showed."""

    warnings: list[PendingEvent]
    metrics: dict[str, float]


class _Peak(NamedTuple):
    """The largest finite fp16 magnitude in a module's own operations."""

    value: float
    module: str

    @property
    def headroom(self) -> float:
        """How many times the value could grow before it overflows."""
        return FP16_MAX / max(self.value, 1.0)


def is_due(state: State) -> bool:
    """Return whether the next step is to be traced."""
    if state.precision != "fp16" or state.step < state.next_watch:
        return False
    return torch_compat.TRACING.check()


def review(tracer: RangeTracer, objective: Objective, state: State, world: World) -> RangeReview:
    """Review a traced step of all processes, and schedule the next. It may raise the loss scale."""
    by_rank = world.all_gather((tracer.peaks(), tracer.underflow_share()))  # COLLECTIVE
    peak = _highest_peak([peaks for peaks, _ in by_rank])
    underflow_share = max(share for _, share in by_rank)

    safe_steps = int(math.log(peak.headroom, _FASTEST_GROWTH))
    state.next_watch = state.step + min(max(safe_steps, _MIN_CHECK_INTERVAL), _MAX_CHECK_INTERVAL)

    warnings = []
    if peak.headroom < LOW_HEADROOM and peak.module not in state.warned:
        state.warned.append(peak.module)
        warnings.append(_headroom_warning(peak))
    if underflow_share > MAX_UNDERFLOW_SHARE and _UNDERFLOW_MARK not in state.warned:
        warnings.append(_counter_underflow(underflow_share, objective, state))
    return RangeReview(warnings, {"headroom": peak.headroom, "underflow_share": underflow_share})


def review_all(
    traced: Sequence[tuple[RangeTracer, Objective]], state: State, world: World
) -> RangeReview:
    """Review each objective of a traced step. The worst figures count."""
    reviews = []
    next_watches = []
    for tracer, objective in traced:
        reviews.append(review(tracer, objective, state, world))  # COLLECTIVE
        next_watches.append(state.next_watch)
    state.next_watch = min(next_watches)
    metrics = {
        "headroom": min(each.metrics["headroom"] for each in reviews),
        "underflow_share": max(each.metrics["underflow_share"] for each in reviews),
    }
    return RangeReview([warning for each in reviews for warning in each.warnings], metrics)


def _highest_peak(peaks_by_rank: list[dict[str, float]]) -> _Peak:
    finite_peaks = [
        _Peak(value, module)
        for peaks in peaks_by_rank
        for module, value in peaks.items()
        if value < math.inf
    ]
    return max(finite_peaks, default=_Peak(0.0, TOP_LEVEL))


def _headroom_warning(peak: _Peak) -> PendingEvent:
    message = (
        f"Values in {describe_pin(peak.module)} reach {peak.value:.0f}, which leaves fp16 a "
        f"headroom of {peak.headroom:.1f} times; it will be pinned to fp32 if they overflow."
    )
    details = {"module": peak.module, "headroom": peak.headroom, "peak": peak.value}
    return PendingEvent("headroom", message, details)


def _counter_underflow(share: float, objective: Objective, state: State) -> PendingEvent:
    """Raise the loss scale if it can go higher, and otherwise warn for the last time."""
    message = f"{share:.0%} of the gradients are close to underflow in fp16"
    details = {"share": share}
    loss_scale = objective.loss_scale
    has_just_changed = loss_scale.clean_steps == 0  # as after an overflow
    if not has_just_changed and loss_scale.value < scaling.CEILING:
        raised = min(loss_scale.value * _SCALE_BOOST, scaling.CEILING)
        objective.loss_scale = loss_scale._replace(value=raised)
        message += f", so the loss scale goes up to {raised:g}."
        details["raised_scale"] = raised
    else:
        state.warned.append(_UNDERFLOW_MARK)
        message += ", and the loss scale can go no higher; bf16 would keep them."
    return PendingEvent("underflow", message, details)
