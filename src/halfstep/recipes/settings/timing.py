"""``--time-limit``: turning a time into ``--steps``, once for a run.

The recipe that is timed is thrown away, and the run builds its own. So a run with the limit has the
same bits as one that was given those steps.
"""

import gc
import shutil
import time
from dataclasses import replace
from pathlib import Path

import torch

from halfstep.engine import time_limit
from halfstep.engine.autotune.tuner import Tuning
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.engine.settings import seconds_in
from halfstep.recipes import building
from halfstep.recipes.store import config
from halfstep.recipes.store.config import RunConfig, Timing, digest_of_options
from halfstep.report.analysis import phrases
from halfstep.runtime import distributed, placement
from halfstep.runtime.system import console
from halfstep.runtime.system.console import is_main_process, say, warn

_SCRATCH = ".timing"
_USABLE_SHARE = 0.95
"""The rest is for the report, rechecks of the precision, and a machine that slows down."""
_SLOW_BUILD_SHARE = 0.02
"""A build that takes more of the limit has probably filled a cache, so a second one is timed."""
_EXIT_SHARE = 0.5
"""Leaving Python, with the last report, takes about this share of the time that imports take."""
_LEAST_TRAINING_SHARE = 0.1
"""A run trains for this share of the limit even if that makes it late."""


def timing_for(
    name: str, options: RunOptions, limit: str, *, started: float, earlier: RunConfig | None
) -> tuple[Timing, Tuning | None]:
    """Give the steps that fit: those that the run has stored, or else by timing it now.

    The second result spares the run the trials that its timed copy has held.

    Args:
        name: The recipe's.
        options: The run's.
        limit: The value of ``--time-limit``.
        started: When the command began, by ``time.monotonic``.
        earlier: The run's config, if it is resumed.
    """
    assert options.out is not None
    seconds = seconds_in(limit)
    digest = digest_of_options(options)
    stored = earlier.timing if earlier else _of_unsaved_run(options.out, digest)
    if stored and stored.seconds == seconds:
        return stored, None

    exit_seconds = _EXIT_SHARE * (time.monotonic() - started)
    say(f"Timing the first steps, to see how many fit into {limit}.")
    recipe, build_seconds = _timed_build(name, options)
    world = distributed.current()
    scratch = options.out / _SCRATCH
    _remove(scratch)  # of a timing that was killed
    world.barrier()  # COLLECTIVE
    try:
        with console.muted():
            costs, tuning = time_limit.measure(recipe, options, scratch, seconds)
        world.barrier()  # COLLECTIVE
    finally:
        _remove(scratch)

    with console.muted():
        if build_seconds > _SLOW_BUILD_SHARE * seconds:
            del recipe
            _free_memory()
            recipe, build_seconds = _timed_build(name, options)
        overhead = time.monotonic() - started + build_seconds + exit_seconds
        least = time_limit.run_seconds(1, costs, recipe, options) + _LEAST_TRAINING_SHARE * seconds
        allowed = max(_USABLE_SHARE * seconds - overhead, least)
        steps = max(time_limit.steps_within(allowed, costs, recipe, options), 1)
        steps = world.all_gather(steps)[0]  # COLLECTIVE
        used = min(steps, options.steps or steps)
        expected = overhead + time_limit.run_seconds(used, costs, recipe, options)
    del recipe
    _free_memory()

    parts = (
        f"a step takes {costs.step:.3g} s, a validation {costs.scoring + costs.samples:.3g} s, a "
        f"checkpoint {costs.save:.2g} s, and starting, timing and ending "
        f"{phrases.duration(overhead + costs.start)}"
    )
    if expected <= seconds:
        say(f"{steps:,} steps fit into {limit}: {parts}. The run stores --steps {used}.")
    else:
        warn(
            f"{limit} leaves too little time to train: {parts}. The run stores --steps {used}, and "
            f"takes about {phrases.duration(expected)} in all. Raise --time-limit."
        )
    return Timing(seconds=seconds, steps=steps, options=digest), tuning


def limited(options: RunOptions, timing: Timing) -> RunOptions:
    """Give the options with the steps that fit, unless ``--steps`` asks for fewer."""
    return replace(options, steps=min(timing.steps, options.steps or timing.steps))


def _of_unsaved_run(out: Path, digest: str) -> Timing | None:
    """Give the timing of a start of this same command that ended before its first checkpoint."""
    timing = RunConfig.read(out).timing if (out / config.FILE).exists() else None
    return timing if timing and timing.options == digest else None


def _timed_build(name: str, options: RunOptions) -> tuple[Recipe, float]:
    started = time.monotonic()
    with placement.for_training():
        recipe = building.build(name, options)
    return recipe, max(distributed.current().all_gather(time.monotonic() - started))  # COLLECTIVE


def _remove(scratch: Path) -> None:
    if is_main_process():
        shutil.rmtree(scratch, ignore_errors=True)


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
