"""Timing forward and backward passes against each other."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from halfstep.engine.autotune import timing_cache
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.cuda import graphs
from halfstep.runtime.system import hardware

MAX_ROUNDS = 4
_TIME_BUDGET_SECONDS = 4.0

# For timing one variant after another.
_LEAST_PASSES = 3
_MOST_PASSES = 9
_SECONDS_PER_VARIANT = 0.2
_HOPELESS_RATIO = 1.5
"""A variant that takes this many times as long as the best is not timed any more closely."""

SampleSteps = Sequence[Sequence[MicroBatch]]
"""The micro-batches of a few steps: oneDNN pays for each new shape, which one step would hide."""


class Timings(NamedTuple):
    """The seconds of a pass in each variant, infinite if it raises or runs out of memory."""

    seconds: dict[str, float]
    cached: bool


class Stopwatch:
    """Times variants of a pass. It remembers them, so use it only while the model stays as it is.

    The mappings that its methods take have the variants' names.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._samples: dict[Hashable, list[float]] = {}
        self._failures: dict[PassConfig, Attempt] = {}
        self._own_cache_files: set[Path] = set()

    def time(self, steps: Mapping[str, SampleSteps], configs: Mapping[str, PassConfig]) -> Timings:
        """Time a step's passes in each variant, or look that up on the disk."""
        path = timing_cache.path_for(self._circumstances(steps, configs))
        saved = timing_cache.read(path, steps)
        if saved is not None:
            return Timings(saved, cached=path not in self._own_cache_files)
        self._own_cache_files.add(path)
        samples = self._sample(steps, configs)
        seconds = {name: statistics.median(samples[name]) for name in steps}
        if all(0 < value < math.inf for values in samples.values() for value in values):
            timing_cache.write_if_clear(path, seconds, samples)
        return Timings(seconds, cached=False)

    def time_now(
        self, steps: Mapping[str, SampleSteps], configs: Mapping[str, PassConfig]
    ) -> dict[str, float]:
        """Time a step's passes in each variant, whatever is on the disk."""
        samples = self._sample(steps, configs)
        return {name: statistics.median(samples[name]) for name in steps}

    def failure(self, config: PassConfig) -> Attempt | None:
        """Return the pass that made a variant's time infinite, if one did."""
        return self._failures.get(config)

    def _sample(
        self, steps: Mapping[str, SampleSteps], configs: Mapping[str, PassConfig]
    ) -> dict[str, list[float]]:
        if fast_paths.are_allowed(self._runner.device):
            return self._one_after_another(steps, configs)
        upcoming = {name: itertools.cycle(steps[name]) for name in steps}

        def run_next(name: str) -> Attempt:
            return self._runner.attempt(next(upcoming[name]), configs[name])

        return _in_turn({name: partial(run_next, name) for name in steps})

    def _one_after_another(
        self, steps: Mapping[str, SampleSteps], configs: Mapping[str, PassConfig]
    ) -> dict[str, list[float]]:
        """Time each variant alone, as one's graphs would hold the memory that the next one needs.

        Plans, graphs and compiled code are made once for a shape, and a run repeats its shapes. So
        one micro-batch, warmed up, stands for the whole step.
        """
        samples = {}
        best_seconds = math.inf
        for name, [micro_batches, *_] in steps.items():
            sizes = [max(trees.element_count(part.batch), 1) for part in micro_batches]
            largest = micro_batches[sizes.index(max(sizes))]
            share = max(sizes) / sum(sizes)
            key = (largest, configs[name], self._runner.deterministic)
            if key not in self._samples:
                self._samples[key] = self._repeat(largest, configs[name], best_seconds * share)
                graphs.release()
            samples[name] = [seconds / share for seconds in self._samples[key]]
            best_seconds = min(best_seconds, *samples[name])
        return samples

    def _repeat(self, micro_batch: MicroBatch, config: PassConfig, to_beat: float) -> list[float]:
        """Return the seconds of a few passes after the first, in ascending order."""
        samples: list[float] = []
        attempt = self._runner.attempt([micro_batch], config)
        while attempt.completed and not _are_enough(samples, to_beat):
            before = time.perf_counter()
            attempt = self._runner.attempt([micro_batch], config)  # which waits for the device
            samples.append(time.perf_counter() - before)
        if not attempt.completed:
            self._failures[config] = attempt
            return [math.inf]
        # A disturbance only ever adds time, so the slowest third is left out.
        return sorted(samples)[: len(samples) - len(samples) // 3]

    def _circumstances(
        self, steps: Mapping[str, SampleSteps], configs: Mapping[str, PassConfig]
    ) -> object:
        """Return the timings' cache key: the hardware, model and settings, and the rough size."""
        runner = self._runner
        sizes = {}
        for name, [micro_batches, *_] in steps.items():
            log2_elements = trees.element_count(micro_batches[0].batch).bit_length()
            sizes[name] = (len(micro_batches), log2_elements)
        settings = [
            (config.precision, config.recompute, sorted(config.pins), sorted(config.paths))
            for config in configs.values()
        ]
        machine = (hardware.describe(runner.device), runner.memory_limit, runner.deterministic)
        return machine, runner.signature(), sizes, settings


def _are_enough(samples: Sequence[float], to_beat: float) -> bool:
    if len(samples) >= _MOST_PASSES:
        return True
    if sum(samples) < _SECONDS_PER_VARIANT:
        return False
    return len(samples) >= _LEAST_PASSES or min(samples) > _HOPELESS_RATIO * to_beat


def _in_turn(passes: Mapping[str, Callable[[], Attempt]]) -> dict[str, list[float]]:
    """Return each pass's seconds by round. They take turns, so a drifting machine is fair."""
    samples: dict[str, list[float]] = {name: [] for name in passes}
    start = time.perf_counter()
    for round_number in range(MAX_ROUNDS):
        for name, run_pass in passes.items():
            before = time.perf_counter()
            attempt = run_pass()  # which waits for the device
            samples[name].append(time.perf_counter() - before if attempt.completed else math.inf)
        budget = _TIME_BUDGET_SECONDS
        if round_number == 0:
            # It pays for warming up, so it is the only one only if the passes are very slow.
            budget *= len(passes)
        if time.perf_counter() - start > budget:
            break
    return {name: seconds[1:] or seconds for name, seconds in samples.items()}
