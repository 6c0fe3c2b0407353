"""Replaying a step until every process has a finite gradient, or nothing left to train on."""

import math
from dataclasses import dataclass, field

from halfstep.engine.recovery.triage import Note, Triage, Verdict, merge
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import Attempt, PassConfig
from halfstep.precision.tracing import RangeTracer
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import Diverged, TrainingError
from halfstep.runtime.timers import PhaseTimer

MAX_ROUNDS = 64


@dataclass
class Outcome:
    """The pass that all processes have agreed on. Its gradient is in place, not yet shared."""

    attempt: Attempt
    pieces: list[MicroBatch]
    choices: PassConfig
    ranges: RangeTracer | None
    notes: list[Note] = field(default_factory=list)


def heal(
    judge: Triage, choices: PassConfig, world: World, timer: PhaseTimer, watch: bool
) -> Outcome:
    """No process talks to another during a pass, so one that fails there strands nobody.

    After each pass they vote. Those that failed find their verdict alone, all adopt the merged
    choices, and all replay.
    """
    runner, notes, examined = judge.runner, list[Note](), False
    for _ in range(MAX_ROUNDS):
        ranges = RangeTracer() if watch else None
        rule, pieces = runner.split_rule, judge.cut(choices)
        attempt = None if watch else runner.last_if(pieces, choices)
        attempt = attempt or runner.attempt(pieces, choices, tracer=ranges, timer=timer)
        # Memory ran out before the loss function had shown that it returns a mean, not a sum.
        wrongly_split = rule != runner.split_rule and pieces != judge.pieces
        # A tanh, a clamp or a norm can turn an infinity into a finite and wrong result.
        swallowed = not examined and ranges is not None and math.inf in ranges.peaks().values()
        if not world.add_up([wrongly_split or swallowed or not attempt.ok])[0]:
            return Outcome(attempt, pieces, choices, ranges, notes)

        if wrongly_split or (attempt.ok and not swallowed):
            mine = Verdict(choices)
        elif attempt.ok:
            mine, examined = judge.swallowed_overflow(pieces, choices), True
        else:
            mine = judge.judge(attempt, pieces, choices)
        verdicts = world.gather(mine)
        if judge.error:
            raise judge.error
        for rank, verdict in enumerate(verdicts):
            if verdict.error:
                raise TrainingError(f"The loss function failed on rank {rank}: {verdict.error}.")
            if verdict.divergence:
                raise Diverged(verdict.divergence)
            for note in verdict.notes:
                _add(notes, note)
        choices = merge(verdicts, choices)
    last = f" The last verdict was: {notes[-1][1]}" if notes else ""
    raise TrainingError(
        f"The step still fails after {MAX_ROUNDS} replays, so it does not fail the same way twice. "
        f"Check that the loss depends only on the model and the batch.{last}"
    )


def _add(notes: list[Note], note: Note) -> None:
    """Of several scales or budgets tried in one step, only the lowest is news."""
    for setting in ("scale", "max_elements"):
        if setting in note[2]:
            if any(other[2].get(setting, math.inf) <= note[2][setting] for other in notes):
                return
            notes[:] = [other for other in notes if setting not in other[2]]
    if note not in notes:
        notes.append(note)
