"""Timing the precisions, each with the fast paths that it would train with.

Without them the host may set the pace, and hide any difference between the precisions. But a trial
of the paths records graphs and may compile, so only the precisions that could win get one.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from halfstep.engine.autotune.fast_path_trial import Findings, PathTrial, TrialSetup
from halfstep.engine.autotune.gradient_check import Reference
from halfstep.engine.autotune.timing import SampleSteps, Timings
from halfstep.engine.step.pass_config import PassConfig
from halfstep.precision.formats import HALF_DTYPES
from halfstep.report.analysis.adviser import fastest_precision


class Race(NamedTuple):
    """The precisions' timings, and the fastest one's paths, if this batch could tell them."""

    timings: Timings
    findings: Findings | None


def race(
    setup: TrialSetup, reference: Reference, steps: Mapping[str, SampleSteps], config: PassConfig
) -> Race:
    """Time the precisions that ``steps`` names, and try the paths of the fastest."""
    trials: dict[str, PathTrial | None] = {}

    def try_paths(precision: str) -> None:
        trial = PathTrial(setup, reference, steps[precision], config.with_precision(precision))
        trials[precision] = trial if trial.try_quick_paths() else None

    def paths_of(precision: str) -> list[str]:
        """Return a precision's paths. One without a trial is presumed to get the favourite's."""
        trial = trials.get(precision, trials[favourite])
        return trial.findings.accepted if trial else []

    def time_all() -> Timings:
        configs = {name: config.with_precision(name).with_paths(*paths_of(name)) for name in steps}
        return setup.stopwatch.time(steps, configs)

    half = [name for name in steps if name in HALF_DTYPES]
    favourite = half[0] if half else list(steps)[-1]
    precision = favourite
    while precision not in trials:
        try_paths(precision)
        seconds, cached = time_all()
        # One that failed with presumed paths may work with its own.
        failed = [name for name in steps if math.isinf(seconds[name]) and name not in trials]
        precision = failed[0] if failed else fastest_precision(seconds)

    # Compilation fuses casts away, so half precision may win with it and lose without.
    finalists = [precision]
    leader = trials[precision]
    if half and precision not in half and leader and leader.has_time_for_slow_starters():
        finalists.append(fastest_precision({name: seconds[name] for name in half}))
        if finalists[-1] not in trials:
            try_paths(finalists[-1])
            seconds, cached = time_all()
    for name in finalists:
        finalist = trials[name]
        if finalist:
            seconds[name] /= finalist.try_slow_starters()

    winner = trials.get(fastest_precision(seconds))
    return Race(Timings(seconds, cached), winner.findings if winner else None)
