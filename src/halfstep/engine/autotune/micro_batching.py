"""Deciding how a run's planned steps are split into micro-batches, for gradient accumulation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from halfstep.data.batching.loader import Examples
from halfstep.data.batching.plan import MicroBatcher
from halfstep.engine.autotune import path_agreement, path_rules
from halfstep.engine.autotune.batch_size import find_max_duration
from halfstep.engine.autotune.gradient_check import LATER_DRAWS
from halfstep.engine.run.context import Run
from halfstep.engine.step.activation_checkpointing import find_blocks
from halfstep.engine.step.half_weights import HALF_WEIGHTS
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.precision.formats import HALF_DTYPES
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda.graphs import GRAPHS
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import warn

_SAME_MEMORY_AS = {"tf32": "fp32", "fp16": "bf16"}
_PATHS_THAT_COST_MEMORY = (GRAPHS.name, HALF_WEIGHTS.name)
"""In the order in which they give way. They save launches, and nothing of the GPU's own time."""
_MOST_SHRINKING_FOR_A_PATH = 4
"""A path gives way if it shrinks the micro-batches by more. The host keeps up with such a model."""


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
            warn(
                f"The micro-batches stay as they were planned for {parts} process(es), so a "
                "device may idle. A smaller --max-duration gives all of them work."
            )
        return dict.fromkeys(precisions, MicroBatcher(plan["max_duration"], parts))

    def load_next_steps(self, batcher: MicroBatcher, count: int) -> list[list[MicroBatch]]:
        """Load one process's share of the next steps. It is the same whatever the batcher."""
        return list(self._load_steps(batcher, range(count), share=slice(None)))

    def later_micro_batches(self, batcher: MicroBatcher) -> Iterator[MicroBatch]:
        """Load the first micro-batch of a few steps after the next, each as it is asked for."""
        offsets = range(1, len(LATER_DRAWS) + 1)
        for step in self._load_steps(batcher, offsets, share=slice(1)):
            yield from step

    def _load_steps(
        self, batcher: MicroBatcher, offsets: range, share: slice
    ) -> Iterator[list[MicroBatch]]:
        state = self.run.state
        plan = self.examples.plan(self.batch_seconds, state.seed, state.epoch)
        for_one_process = replace(batcher, parts=1)
        for offset in offsets:
            own_examples = plan[(state.index + offset) % len(plan)][:: self.run.world.size]
            micro_batches = for_one_process(own_examples, plan.seconds)
            batches = self.examples.load(micro_batches, state.seed, state.epoch, share)
            yield [MicroBatch(batch, (number,)) for number, batch in enumerate(batches)]

    def _largest_that_fit(self, precisions: list[str]) -> dict[str, MicroBatcher]:
        state = self.run.state
        lengths = self.examples.lengths
        durations = self._max_durations(precisions)
        nothing_fits = not any(durations.values())
        if nothing_fits and not state.recompute and find_blocks(self.run.runner.model):
            warn("The longest utterance does not fit in memory, so activation checkpointing is on.")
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
        own: dict[str, float] = {}
        with runner.transaction(state.seed):
            paths = self._likely_paths(precisions)
            for name in precisions:
                alike = _SAME_MEMORY_AS.get(name)
                if alike in own and runner.device.type == "cuda":
                    own[name] = own[alike]
                    continue
                usable = set(paths) if name in HALF_DTYPES else set(paths) - {HALF_WEIGHTS.name}
                config = state.pass_config.with_precision(name).with_paths(*usable)
                own[name] = self._max_duration(config)
        by_rank = self.run.world.all_gather(own)  # COLLECTIVE
        return {name: min(durations[name] for durations in by_rank) for name in precisions}

    def _max_duration(self, config: PassConfig) -> float:
        """Find the padded seconds that fit with the config's paths, or with those worth keeping.

        The trial of the paths then drops those for which there is no room.
        """
        wanted_seconds = self.batch_seconds / self.run.world.size

        def with_paths(paths: Iterable[str]) -> float:
            return find_max_duration(
                self.run.runner,
                self.examples,
                config.with_paths(*paths),
                wanted_seconds,
                self.run.state.seed,
            )

        paths = list(config.paths)
        duration = with_paths(paths)
        for name in _PATHS_THAT_COST_MEMORY:
            if name in paths and duration < wanted_seconds / _MOST_SHRINKING_FOR_A_PATH:
                paths = path_rules.without(paths, name)
                duration_without = with_paths(paths)
                if duration < duration_without / _MOST_SHRINKING_FOR_A_PATH:
                    duration = duration_without
        if paths and not duration:
            duration = with_paths(())
        return duration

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
        banned = runner.trainable.sharding.unusable_paths.union(state.banned_paths)
        return path_agreement.runnable(runner, [MicroBatch(batch, (0,))], config, banned)
