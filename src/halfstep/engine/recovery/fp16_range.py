"""Warnings about fp16's range, from a traced step now and then."""

import math

from halfstep.engine.recovery.triage import Note
from halfstep.engine.run.state import State
from halfstep.precision import scaling
from halfstep.precision.formats import describe_pin
from halfstep.precision.tracing import FP16_MAX, RangeTracer
from halfstep.report.analysis.thresholds import LOW_HEADROOM
from halfstep.runtime.distributed import World

WARN_ABOVE_UNDERFLOW = 0.5

# The next look comes before values that grow this fast each step could use up the headroom.
_FASTEST_GROWTH = 1.08
_MIN_INTERVAL, _MAX_INTERVAL = 20, 100
_SCALE_BOOST = 16


def review(tracer: RangeTracer, state: State, world: World) -> tuple[list[Note], dict[str, float]]:
    """Warnings and metrics from a traced step. It sets the next one, and may raise the scale."""
    seen = world.gather((tracer.peaks(), tracer.underflow_share()))
    peak, module = max(
        ((peak, name) for peaks, _ in seen for name, peak in peaks.items() if peak < math.inf),
        default=(0.0, ""),
    )
    headroom, underflow = FP16_MAX / max(peak, 1.0), max(share for _, share in seen)
    interval = min(max(int(math.log(headroom, _FASTEST_GROWTH)), _MIN_INTERVAL), _MAX_INTERVAL)
    state.next_watch = state.step + interval

    notes: list[Note] = []
    if headroom < LOW_HEADROOM and module not in state.warned:
        state.warned.append(module)
        message = (
            f"Values in {describe_pin(module)} reach {peak:.0f}, which leaves fp16 a headroom of "
            f"{headroom:.1f} times; it will be pinned to fp32 if they overflow."
        )
        notes.append(("headroom", message, {"module": module, "headroom": headroom}))
    if underflow > WARN_ABOVE_UNDERFLOW and "<underflow>" not in state.warned:
        message = f"{underflow:.0%} of the gradients are close to underflow in fp16"
        if state.clean_steps and state.scale < scaling.CEILING:  # no overflow has just lowered it
            state.scale = min(state.scale * _SCALE_BOOST, scaling.CEILING)
            message += f", so the loss scale goes up to {state.scale:g}."
        else:
            state.warned.append("<underflow>")
            message += ", and the loss scale can go no higher; bf16 would keep them."
        notes.append(("underflow", message, {"share": underflow}))
    return notes, {"headroom": headroom, "underflow_share": underflow}
