"""``--time-limit``: timing a recipe that is then thrown away, and finding how many steps fit."""

import bisect
import itertools
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from halfstep.engine import fit
from halfstep.engine.autotune.tuner import Tuning
from halfstep.engine.options import RunOptions
from halfstep.engine.plan import plan_of, with_validation_on_a_gpu
from halfstep.engine.recipe import Recipe
from halfstep.engine.run.selection import validate
from halfstep.engine.run.validation import Validator
from halfstep.engine.stepper import Stepper
from halfstep.logs.board import Board
from halfstep.report.live import LiveReport
from halfstep.report.summary import Summary
from halfstep.runtime import distributed, fast_paths
from halfstep.runtime.system.console import is_main_process

_TIMING_SHARE = 0.03
_MOST_TIMING_SECONDS = 120.0
_PLACES = 10
"""At how many places of the run the steps are timed, if ``Recipe.prepare`` may change them."""
_AMPLE_PLACES = 6
"""So many are timed even beyond ``_TIMING_SHARE``, as long as ``_MOST_TIMING_SHARE`` allows."""
_MOST_TIMING_SHARE = 0.1
_LEAST_STEPS_AT_A_PLACE = 2
_OUTLIER_FACTOR = 3
_LONG_RUN = 10**6
"""The length of the timed run as its schedule knows it, which is then still warming up."""
_MOST_STEPS = 10**10
_CANDIDATES = 3
"""The best model is chosen from this many, each of which is validated."""


@dataclass(frozen=True, kw_only=True)
class Costs:
    """What the parts of a run take, in seconds."""

    start: float
    """What the first steps take beyond others, with the trials that the run has to repeat."""
    step: float
    scoring: float
    samples: float
    """Making the audio and the images that a validation logs beside its scores."""
    save: float


def measure(
    recipe: Recipe, options: RunOptions, folder: Path, limit: float
) -> tuple[Costs, Tuning | None]:
    """Train, validate and save in a scratch folder, which uses the recipe up.

    It also gives the trials' results, if the run can take them over. All processes must call it,
    and get the same result.
    """
    options = replace(options, out=folder, rollbacks=0)
    plan = plan_of(recipe, options)
    started = time.monotonic()
    # Compiling for a CPU would take up all the steps that are timed.
    with fast_paths.none_on_a_cpu(), fit.make_stepper(recipe, options, _LONG_RUN) as stepper:
        batches = stepper.batches(
            recipe.data,
            batch_seconds=plan.batch_seconds,
            max_duration=options.max_duration,
            workers=fit.choose_workers(recipe, options),
            save_every_seconds=None,
        )
        setup = _since(started)
        with closing(batches):
            started = time.monotonic()
            first_batch = next(batches)
            trials = _since(started)
            tuning = stepper._transaction.tuner.tuning_for_a_copy()
            timer = _StepTimer(recipe, stepper, itertools.chain([first_batch], batches))
            first_step = timer.time_step(0, _LONG_RUN)
            step = timer.mean_over_a_run(limit)
        start = setup + max(first_step - step, 0) + timer.first_uses
        if tuning is None:
            start += trials

        scoring, samples = _time_validation(recipe, stepper, options, folder)
        started = time.monotonic()
        stepper.save()
        save = _since(started)
    return Costs(start=start, step=step, scoring=scoring, samples=samples, save=save), tuning


def _time_validation(
    recipe: Recipe, stepper: Stepper, options: RunOptions, folder: Path
) -> tuple[float, float]:
    """Give the seconds of a validation's scores, and those of its samples."""
    precision = options.valid_precision or "auto"
    # A real board imports TensorBoard now, while the time that this takes is still counted.
    board = Board(folder if is_main_process() else None, 0)
    with closing(board), LiveReport(None, Summary()) as page:
        only_samples = replace(recipe, evaluate=None)
        validator = Validator(only_samples, stepper, board, page, _LONG_RUN, precision)
        started = time.monotonic()
        validate(recipe, validator.numerics)
        scoring = _since(started)
        started = time.monotonic()
        validator.validate_and_log()
        return scoring, _since(started)


def _since(started: float) -> float:
    """Give the seconds that the slowest process has taken."""
    return max(distributed.current().all_gather(time.monotonic() - started))  # COLLECTIVE


@dataclass
class _StepTimer:
    """Times steps, with the loading of their batches."""

    recipe: Recipe
    stepper: Stepper
    batches: Iterator[tuple[Any, ...]]
    first_uses: float = 0.0
    """The seconds that steps have taken beyond their mean, as for recording a graph."""

    def time_step(self, step: int, total_steps: int) -> float:
        """Take a step as a run of ``total_steps`` would at ``step``, and give its seconds."""
        started = time.monotonic()
        fit.train_step(self.recipe, self.stepper, next(self.batches), step, total_steps)
        return _since(started)

    def mean_over_a_run(self, limit: float) -> float:
        """Give the seconds of a mean step, in a run of about ``limit`` seconds."""
        budget = min(_TIMING_SHARE * limit, _MOST_TIMING_SECONDS)
        first = self.time_step(1, _LONG_RUN)
        rough_total = max(int(limit / first), _PLACES)
        if not self.recipe.prepare:
            return self._time_place(0, rough_total, budget)

        affordable = int(budget / (_LEAST_STEPS_AT_A_PLACE * first))
        places = min(max(affordable, _AMPLE_PLACES), _PLACES)
        costs: dict[float, float] = {}  # by the share of the run that is done
        started = time.monotonic()
        while len(costs) < places:
            share = _next_place(costs)
            step = round(share * (rough_total - 1))
            costs[share] = self._time_place(step, rough_total, budget / places)
            if len(costs) > 1 and _since(started) > _MOST_TIMING_SHARE * limit:
                break
        shares = sorted(costs)
        return sum((b - a) * (costs[a] + costs[b]) / 2 for a, b in itertools.pairwise(shares))

    def _time_place(self, step: int, total_steps: int, budget: float) -> float:
        seconds: list[float] = []
        while len(seconds) < _LEAST_STEPS_AT_A_PLACE or sum(seconds) < budget:
            seconds.append(self.time_step(step, total_steps))
        mean = _steady_mean(seconds)
        self.first_uses += max(sum(seconds) - len(seconds) * mean, 0)
        return mean


def _next_place(costs: dict[float, float]) -> float:
    """Choose a share of the run to time: its ends and middle, then where the cost changes most."""
    for share in (0.0, 1.0, 0.5):
        if share not in costs:
            return share

    def uncertainty(between: tuple[float, float]) -> float:
        start, end = between
        return (end - start) * abs(costs[end] - costs[start])

    return statistics.fmean(max(itertools.pairwise(sorted(costs)), key=uncertainty))


def _steady_mean(seconds: list[float]) -> float:
    """Average the later steps, without those that recorded a graph or were replayed."""
    later = seconds[len(seconds) // 3 :]
    most = _OUTLIER_FACTOR * statistics.median_low(later)
    return statistics.fmean(one for one in later if one <= most)


def run_seconds(steps: int, costs: Costs, recipe: Recipe, options: RunOptions) -> float:
    """Predict how long a run of so many steps takes, once its recipe is built."""
    options = replace(options, steps=steps, epochs=None)
    if recipe.device.type == "cuda":
        options = with_validation_on_a_gpu(recipe, options)
    validations = math.ceil(steps / plan_of(recipe, options).validate_every_steps)
    saves = validations + int(steps * costs.step / options.save_every_seconds)
    if options.save_every_steps:
        saves += steps // options.save_every_steps
    candidates = min(validations, _CANDIDATES)
    if recipe.scores_first:
        validations += 1
    validating = validations * (costs.scoring + costs.samples) + candidates * costs.scoring
    return costs.start + steps * costs.step + validating + saves * costs.save


def steps_within(seconds: float, costs: Costs, recipe: Recipe, options: RunOptions) -> int:
    """Give the most steps of a run that takes no longer than this. It may be 0."""
    most = min(int(max(seconds, 0) / costs.step), _MOST_STEPS)
    seconds_of = partial(run_seconds, costs=costs, recipe=recipe, options=options)
    return bisect.bisect_right(range(1, most + 1), seconds, key=seconds_of)
