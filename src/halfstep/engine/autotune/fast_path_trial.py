"""Trying the fast paths that a model offers against its plain code, on a real batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from halfstep.engine.autotune import precision_trial
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import Attempt, PassConfig, Runner
from halfstep.precision.agreement import without_dropout
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda import graphs
from halfstep.runtime.errors import first_line

_LEAST_TOLERANCE = 0.005
"""For another order of sums. On top of it, a path may round twice as badly as the plain one."""


@dataclass
class Findings:
    taken: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    """One for each path that was tried."""


def failure(attempt: Attempt) -> str:
    if attempt.error:
        return f'a pass raised "{first_line(attempt.error)}"'
    return "a pass ran out of memory" if attempt.too_big else "a pass was not finite"


def runnable(
    runner: Runner, pieces: Sequence[MicroBatch], choices: PassConfig, precisions: Sequence[str]
) -> list[str]:
    """The paths to time the precisions with. Without them the host may hide any difference."""
    if len(precisions) < 2 or not fast_paths.are_tried(runner.device):
        return []
    with fast_paths.listening() as asked:
        runner.attempt(pieces, choices.taking().at(precisions[-1]))
    return [
        path.name
        for path in asked
        if not path.least_run_seconds
        and not any(
            runner.attempt(pieces, choices.taking(path.name).at(p)).error for p in precisions
        )
    ]


def choose(
    runner: Runner, pieces: Sequence[MicroBatch], choices: PassConfig, steps_left: int
) -> Findings | None:
    """Each path is tried on top of those taken before it. ``None`` if this batch cannot tell."""
    plain, found = choices.taking(), Findings()
    with fast_paths.listening() as asked:
        if not runner.attempt(pieces, plain).forward_ok:
            return None
    if not asked:
        return found
    with without_dropout(runner.model):
        if (exact := precision_trial.exact_gradient(runner, pieces[:1], plain)) is None:
            return None
        attempt, rounding = precision_trial.distance(runner, *exact, plain)
    if not attempt.ok:
        return None
    tolerance = 2 * rounding + _LEAST_TOLERANCE

    def seconds(*variants: PassConfig) -> list[float]:
        named = {str(number): variant for number, variant in enumerate(variants)}
        return list(
            precision_trial.timings(runner, {name: [pieces] for name in named}, named)[0].values()
        )

    for path in sorted(asked, key=lambda path: path.least_run_seconds):
        without, with_it = plain.taking(*found.taken), plain.taking(*found.taken, path.name)
        if path == fast_paths.COMPILED and runner.deterministic:
            continue  # which shapes get compiled, and so their dropout, depends on their order
        if path.least_run_seconds and (
            not steps_left or steps_left * seconds(without)[0] < path.least_run_seconds
        ):
            continue
        with without_dropout(runner.model):
            attempt, error = precision_trial.distance(runner, *exact, with_it)
        before, after = seconds(without, with_it) if error <= tolerance else (math.nan, math.nan)
        reason = (
            fast_paths.objection(error, tolerance, before / after)
            if attempt.ok
            else failure(attempt)
        )
        if reason:
            graphs.release()
            found.messages.append(fast_paths.refusal(path.name, reason))
        else:
            found.taken.append(path.name)
            found.messages.append(
                f"Using {path.name}: forward and backward take {1000 * after:.0f} ms instead of "
                f"{1000 * before:.0f} ms (gradient error {error:.2%}, and {rounding:.2%} without)."
            )
    return found
