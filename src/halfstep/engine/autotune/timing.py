"""Timing forward and backward passes against each other, with a cache on the disk."""

import hashlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files, hardware

MAX_ROUNDS = 4
_TIME_BUDGET_SECONDS = 4.0

SampleSteps = Sequence[Sequence[MicroBatch]]
"""The micro-batches of a few steps: oneDNN pays for each new shape, which one step would hide."""


class Timings(NamedTuple):
    """The seconds of a pass in each variant, infinite if it raises or runs out of memory."""

    seconds: dict[str, float]
    cached: bool


def time_in_turn(passes: Mapping[str, Callable[[], Attempt]]) -> dict[str, float]:
    """Return each pass's median seconds. They take turns, so a drifting machine is fair to all."""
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
    return {name: statistics.median(seconds[1:] or seconds) for name, seconds in samples.items()}


def timings(
    runner: Runner, steps: Mapping[str, SampleSteps], configs: Mapping[str, PassConfig]
) -> Timings:
    """Time some variants of a pass, or look them up. Both mappings have the variants' names."""
    path = _cache_path(runner, steps, configs)
    with suppress(UsageError, KeyError, TypeError, ValueError):  # missing or damaged
        saved = files.read_json(path)
        return Timings({name: float(saved[name]) for name in steps}, cached=True)

    if fast_paths.are_allowed(runner.device):
        # Plans, graphs and compiled code are made once for a shape, and a run repeats its shapes.
        steps = {name: steps[name][:1] for name in steps}
        for name, [micro_batches] in steps.items():
            runner.attempt(micro_batches, configs[name])
    upcoming = {name: itertools.cycle(steps[name]) for name in steps}

    def run_next(name: str) -> Attempt:
        return runner.attempt(next(upcoming[name]), configs[name])

    seconds = time_in_turn({name: partial(run_next, name) for name in steps})
    if all(math.isfinite(value) for value in seconds.values()):
        with suppress(OSError):
            files.write_atomically(path, files.json_bytes(seconds))
    return Timings(seconds, cached=False)


def _cache_path(
    runner: Runner, steps: Mapping[str, SampleSteps], configs: Mapping[str, PassConfig]
) -> Path:
    """Timings are reused for the same hardware, model and settings, at about the same size."""
    sizes = {}
    for name, sample_steps in steps.items():
        micro_batches = sample_steps[0]
        log2_elements = trees.element_count(micro_batches[0].batch).bit_length()
        sizes[name] = (len(micro_batches), log2_elements)
    settings = [
        (config.precision, config.recompute, sorted(config.paths)) for config in configs.values()
    ]
    facts = (hardware.describe(runner.device), runner.signature(), sizes, settings)
    key = hashlib.sha256(repr((facts, runner.memory_limit)).encode()).hexdigest()[:24]
    return files.cache_dir() / "trials" / f"{key}.json"
