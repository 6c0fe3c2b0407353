"""A pass whose gradient is meant for the update, unlike those that only diagnose or measure."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from halfstep.engine.step.attempt import Attempt, DeviceResults
from halfstep.engine.step.micro_batches import MicroBatch, split_to_fit
from halfstep.engine.step.overlap import Overlap
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.precision.tracing import RangeTracer
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.errors import UsageError
from halfstep.runtime.timers import PhaseTimer


@dataclass(frozen=True)
class TrainingPass:
    """This process's pass on its share of a step. Its gradient is in place, not yet synced."""

    attempt: Attempt
    micro_batches: list[MicroBatch]
    """What was run, after splitting to fit in memory."""
    config: PassConfig
    ranges: RangeTracer | None
    """How much of fp16's range was used, if this pass was traced."""
    wrongly_split: bool
    """Whether a batch was split before the loss had shown itself to need weights for that."""
    hidden_overflow: bool
    """Whether the tracer saw an infinity. A tanh, a clamp or a norm can turn one into a finite and
    wrong result."""

    @property
    def needs_recovery(self) -> bool:
        """This process's vote: whether it objects to training on this pass."""
        return not self.attempt.ok or self.wrongly_split or self.hidden_overflow


def run_training_pass(
    runner: Runner,
    micro_batches: list[MicroBatch],
    config: PassConfig,
    timer: PhaseTimer,
    *,
    trace_ranges: bool,
    allow_hidden_overflow: bool = False,
    queue_update: Callable[[DeviceResults], None] | None = None,
    overlap: Overlap | None = None,
) -> TrainingPass:
    """Run forward and backward over the micro-batches, split to the size that is known to fit.

    ``queue_update`` is called once the pass is queued, unless the host may find reason to object.
    An ``overlap`` has sent all of its buckets or none when this returns, however the pass went.
    """
    rule_before = runner.split_rule
    fitting = split_to_fit(micro_batches, rule_before, config.max_elements)

    def is_wrongly_split() -> bool:
        return runner.split_rule != rule_before and fitting != micro_batches

    def before_waiting(results: DeviceResults) -> None:
        if queue_update and not trace_ranges and not is_wrongly_split():
            queue_update(results)

    ranges = RangeTracer() if trace_ranges else None
    if overlap and not _can_overlap(runner, config, trace_ranges):
        overlap.turn_off()

    def run() -> Attempt:
        try:
            return runner.attempt(
                fitting,
                config,
                tracer=ranges,
                timer=timer,
                before_waiting=before_waiting,
                overlap=overlap,
            )
        except UsageError as error:
            return Attempt(error=error)  # it is raised once the other processes have heard of it

    # In recovery, this process may just have run this very pass, or may not have failed at all.
    sharding = runner.trainable.sharding
    must_run = trace_ranges or sharding.reduces_in_the_pass
    attempt = None if must_run else runner.reusable_attempt(fitting, config)
    if attempt is None:
        attempt = sharding.train(run)  # COLLECTIVE if the model is sharded.
    if overlap:
        overlap.send_rest()  # COLLECTIVE if it is on.

    hidden_overflow = False
    if ranges is not None and not allow_hidden_overflow:
        hidden_overflow = math.inf in ranges.peaks().values()
    return TrainingPass(attempt, fitting, config, ranges, is_wrongly_split(), hidden_overflow)


def _can_overlap(runner: Runner, config: PassConfig, trace_ranges: bool) -> bool:
    """Return whether the pass may send its gradient. The answer is the same on all processes.

    No hook fires in a CUDA graph. A tracer and a CPU's memory limit follow every tensor of a pass.
    """
    counts_memory = runner.memory_limit is not None and runner.device.type != "cuda"
    return not (GRAPHS.name in config.paths or trace_ranges or counts_memory)
