"""Deciding how a run's planned steps are split into micro-batches, for gradient accumulation."""

from dataclasses import dataclass, replace

import numpy as np

from halfstep.data.batching.loader import Examples
from halfstep.data.batching.plan import MicroBatcher
from halfstep.engine.autotune import path_agreement
from halfstep.engine.autotune.batch_size import find_max_duration
from halfstep.engine.run.context import Run
from halfstep.engine.step.activation_checkpointing import find_blocks
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.precision.formats import HALF_DTYPES
from halfstep.runtime import fast_paths
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_SAME_MEMORY_AS = {"tf32": "fp32", "fp16": "bf16"}


@dataclass(frozen=True)
class MicroBatchPlanner:
    """Finds a ``MicroBatcher`` for each precision, and loads a few steps to try them on."""

    run: Run
    examples: Examples
    batch_seconds: float

    def batchers(
        self, precisions: list[str], max_duration: float | None
    ) -> dict[str, MicroBatcher]:
        """Return each precision's batcher: as given, as saved, or the largest that fits."""
        plan = self.run.state.plan
        if max_duration is not None:
            return dict.fromkeys(precisions, MicroBatcher(max_duration))
        if "max_duration" not in plan:
            return self._largest_that_fit(precisions)  # COLLECTIVE
        parts = plan["parts"]
        if parts < self.run.world.size:
            say(
                f"The micro-batches stay as they were planned for {parts} process(es), so a "
                "device may idle. A smaller --max-duration gives all of them work."
            )
        return dict.fromkeys(precisions, MicroBatcher(plan["max_duration"], parts))

    def load_next_steps(self, batcher: MicroBatcher, count: int) -> list[list[MicroBatch]]:
        """Load one process's share of the next steps. It is the same whatever the batcher."""
        state = self.run.state
        plan = self.examples.plan(self.batch_seconds, state.seed, state.epoch)
        for_one_process = replace(batcher, parts=1)
        steps = []
        for index in range(state.index, state.index + count):
            own_examples = plan[index % len(plan)][:: self.run.world.size]
            batches = self.examples.load(
                for_one_process(own_examples, plan.seconds), state.seed, state.epoch
            )
            steps.append([MicroBatch(batch, (number,)) for number, batch in enumerate(batches)])
        return steps

    def _largest_that_fit(self, precisions: list[str]) -> dict[str, MicroBatcher]:
        state = self.run.state
        lengths = self.examples.lengths
        durations = self._max_durations(precisions)
        nothing_fits = not any(durations.values())
        if nothing_fits and not state.recompute and find_blocks(self.run.runner.model):
            say("The longest utterance does not fit in memory, so activation checkpointing is on.")
            state.recompute = True
            durations = self._max_durations(precisions)
        if not any(durations.values()):
            raise UsageError(
                f"The longest utterance, of {lengths.max():.1f} s, does not fit in memory by "
                "itself. Raise the memory limit, leave long clips out, or use a smaller model."
            )
        # A precision in which the longest does not fit gets one utterance at a time.
        shortest = float(lengths.min())
        return {
            name: MicroBatcher(duration or shortest, self.run.world.size)
            for name, duration in durations.items()
        }

    def _max_durations(self, precisions: list[str]) -> dict[str, float]:
        """Find the padded seconds that fit on every process, in each precision."""
        runner = self.run.runner
        state = self.run.state
        wanted_seconds = self.batch_seconds / self.run.world.size
        own: dict[str, float] = {}
        with runner.transaction(state.seed):
            paths = self._likely_paths(precisions)
            for name in precisions:
                alike = _SAME_MEMORY_AS.get(name)
                if alike in own and runner.device.type == "cuda":
                    own[name] = own[alike]
                    continue
                config = state.pass_config.with_precision(name).with_paths(*paths)
                own[name] = find_max_duration(
                    runner, self.examples, config, wanted_seconds, state.seed
                )
                if paths and not own[name]:  # a path that does not fit will not be used
                    own[name] = find_max_duration(
                        runner, self.examples, config.without_paths(), wanted_seconds, state.seed
                    )
        by_rank = self.run.world.all_gather(own)  # COLLECTIVE
        return {name: min(durations[name] for durations in by_rank) for name in precisions}

    def _likely_paths(self, precisions: list[str]) -> list[str]:
        """List the fast paths whose memory counts. Compiled code needs no more than eager code."""
        runner = self.run.runner
        state = self.run.state
        if not fast_paths.are_allowed(runner.device):
            return []
        if state.paths is not None:
            return [name for name in state.paths if name != fast_paths.COMPILED.name]
        shortest_twice = np.full(2, self.examples.lengths.argmin())
        [batch] = self.examples.load([shortest_twice], state.seed, 0)
        # Half precision offers the most paths.
        precision = next((name for name in precisions if name in HALF_DTYPES), precisions[-1])
        config = state.pass_config.with_precision(precision)
        return path_agreement.runnable(
            runner, [MicroBatch(batch, (0,))], config, state.banned_paths
        )
