"""Measuring what a setting that the user insisted on costs on this machine."""

import math
from collections.abc import Sequence
from functools import partial

from halfstep.engine.autotune import precision_trial
from halfstep.engine.autotune.timing import time_in_turn, timings
from halfstep.engine.events import PendingEvent
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.report.analysis.thresholds import MIN_SPEEDUP


def of_precision(
    runner: Runner, micro_batches: Sequence[MicroBatch], config: PassConfig
) -> PendingEvent | None:
    """Return an event if the config's precision is slower than fp32, or is only emulated."""
    precision = config.precision
    configs = {name: config.with_precision(name) for name in ("fp32", precision)}
    seconds, _ = timings(runner, {name: [micro_batches[:1]] for name in configs}, configs)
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
    runner: Runner, micro_batches: Sequence[MicroBatch], config: PassConfig
) -> PendingEvent:
    """Return an event that says how much longer deterministic kernels take."""
    if runner.device.type != "cuda":
        message = "A CPU's kernels are deterministic already, so asking for that costs nothing."
        return PendingEvent("speed", message, {"deterministic": True, "time_ratio": 1.0})

    def run_pass(deterministic: bool) -> Attempt:
        runner.deterministic = deterministic
        try:
            return runner.attempt(micro_batches, config)
        finally:
            runner.deterministic = True

    seconds = time_in_turn({"on": partial(run_pass, True), "off": partial(run_pass, False)})
    ratio = seconds["on"] / seconds["off"]
    message = f"Deterministic kernels make a step {ratio:.2f} times as long."
    return PendingEvent("speed", message, {"deterministic": True, "time_ratio": ratio})
