"""A step that is not finite because of its data: what can still be trained on, and the event."""

from typing import NamedTuple

from halfstep.engine.events import Details, PendingEvent
from halfstep.engine.recovery.bad_batches import SavedBatch
from halfstep.engine.recovery.bisection import find_bad_examples, holds_nan_or_infinity
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.micro_batches import (
    MicroBatch,
    WeightedRows,
    example_names,
    list_names,
    reweighted,
)
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner

SPLIT_REMEDY = "Give split= a function that makes smaller batches which the model accepts"


class Separation(NamedTuple):
    """A step's micro-batches, sorted by what becomes of them."""

    good: list[MicroBatch]
    bad: list[MicroBatch]
    unresolved: list[MicroBatch]
    """These hold a bad example, but their parts cannot be run to find it."""
    advice: str
    """What would have saved the sound examples that are left out, if any are."""


def separate(runner: Runner, micro_batches: list[MicroBatch], config: PassConfig) -> Separation:
    """Find the bad examples by replays in fp32."""

    def attempt(micro_batch: MicroBatch) -> Attempt:
        return runner.attempt([micro_batch], config.with_precision("fp32"))

    good = []
    bad = []
    unresolved = []
    advice = ""
    for micro_batch in micro_batches:
        if len(micro_batches) > 1 and attempt(micro_batch).ok:
            good.append(micro_batch)
            continue
        found = find_bad_examples(micro_batch, runner.split, attempt)
        if found.obstacle:
            unresolved += found.bad
            advice = f"Which example it is cannot be told, since {found.obstacle}. {SPLIT_REMEDY}."
            continue
        bad += found.bad
        if _may_lose_examples(runner, micro_batch):
            good += found.good
        elif found.good and not runner.can_declare_sums:
            advice = "The other examples' losses were not found to be independent of it."
        elif found.good:
            advice = "To train on the other examples, return Loss(total, count), not a mean."
    if not bad and not unresolved:  # only their sum overflows
        return Separation(good=[], bad=micro_batches, unresolved=[], advice="")
    return Separation(reweighted(good), bad, unresolved, advice)


def event(
    found: Separation, whole_step: list[MicroBatch], saved: SavedBatch | None
) -> PendingEvent:
    """Describe what was wrong, and what became of the step."""
    failing = [*found.bad, *found.unresolved]
    in_input = any(holds_nan_or_infinity(micro_batch) for micro_batch in failing)
    if in_input:
        cause = "input holds NaN or infinite values"
    else:
        cause = "loss or gradient is not finite even in fp32"
    places = [list_names(found.bad)] if found.bad else []
    if found.unresolved:
        places.append(f"a batch of {_count_examples(found.unresolved)} examples")
    outcome = "the rest of the batch was trained on" if found.good else "it was skipped"
    message = f"Bad data in {' and in '.join(places)}: the {cause}; {outcome}."
    if found.advice:
        message += f" {found.advice}"
    details: Details = {
        "examples": example_names(found.bad),
        "share": 1 - _count_examples(found.good) / _count_examples(whole_step),
        "in_input": in_input,
    }
    if saved:
        message += f" To reproduce it: {saved.command}"
        details["saved_batch"] = str(saved.folder)
    return PendingEvent("data", message, details)


def _may_lose_examples(runner: Runner, micro_batch: MicroBatch) -> bool:
    """Return whether the batch is still a valid one without some of its examples.

    A ``Loss`` says so. Otherwise the batch must show it, as one of padded utterances does. Rows of
    one size may be pairs or groups, which a missing row would shift. Where no ``Loss`` can be
    returned, it is enough that single rows' losses add up to theirs together.
    """
    if runner.forward_backward.returns_sums is not False or micro_batch.share_of:
        return True
    parts = micro_batch.parts
    has_sequences = bool(parts.padded_axes or (parts.rows and parts.rows.owners))
    if runner.split == "rows" and has_sequences:
        return True
    rule = runner.split_rule
    if runner.can_declare_sums or not isinstance(rule, WeightedRows):
        return False
    weighting = rule.weighting(micro_batch)
    return weighting is not None and weighting.is_exact


def _count_examples(micro_batches: list[MicroBatch]) -> int:
    return sum(len(micro_batch.original_rows) or 1 for micro_batch in micro_batches)
