"""Measuring what a setting that the user insisted on costs on this machine."""

import math
from collections.abc import Sequence

from halfstep.engine.autotune import precision_trial
from halfstep.engine.autotune.timing import Stopwatch
from halfstep.engine.events import PendingEvent
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.report.analysis.thresholds import MIN_SPEEDUP


def of_precision(
    runner: Runner, stopwatch: Stopwatch, micro_batches: Sequence[MicroBatch], config: PassConfig
) -> PendingEvent | None:
    """Return an event if the config's precision is slower than fp32, or is only emulated."""
    precision = config.precision
    configs = {name: config.with_precision(name) for name in ("fp32", precision)}
    seconds, _ = stopwatch.time({name: [micro_batches[:1]] for name in configs}, configs)
    ratio = seconds[precision] / seconds["fp32"]
    device = runner.device
    is_rehearsed = device.type == "cpu" and precision not in precision_trial.candidates(device)
    both_ran = 0 < ratio < math.inf
    if not both_ran or not (is_rehearsed or ratio > MIN_SPEEDUP):
        return None
    how = ""
    if is_rehearsed:
        how = f", emulating a GPU's arithmetic since this processor has no {precision} instructions"
    cost = f"{ratio:.2f} times slower than" if ratio > 1 else f"{ratio:.2f} times as long as"
    message = f"Running in {precision} as asked{how}; a step here measures {cost} in fp32."
    details = {"precision": precision, "rehearsed": is_rehearsed, "time_ratio": ratio}
    return PendingEvent("speed", message, details)


def of_determinism(
    runner: Runner, stopwatch: Stopwatch, micro_batches: Sequence[MicroBatch], config: PassConfig
) -> PendingEvent | None:
    """Return an event that says how much longer deterministic kernels take, if both passes ran."""
    if runner.device.type != "cuda":
        message = "A CPU's kernels are deterministic already, so asking for that costs nothing."
        return PendingEvent("speed", message, {"deterministic": True, "time_ratio": 1.0})

    def seconds_with(deterministic: bool) -> float:
        runner.deterministic = deterministic
        try:
            return stopwatch.time_now({"step": [micro_batches]}, {"step": config})["step"]
        finally:
            runner.deterministic = True

    ratio = seconds_with(deterministic=True) / seconds_with(deterministic=False)
    if not 0 < ratio < math.inf:
        return None
    message = f"Deterministic kernels make a step {ratio:.2f} times as long."
    return PendingEvent("speed", message, {"deterministic": True, "time_ratio": ratio})
