"""Validating a model, stopping early, and choosing the best weights of a finished run."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from halfstep.checkpoint import bundle, weights
from halfstep.checkpoint.bundle import Bundle
from halfstep.checkpoint.codec import Tensors, host_copy
from halfstep.checkpoint.store import BEST, KEEP_LAST, CheckpointStore
from halfstep.engine.recipe import Recipe
from halfstep.engine.run.state import best_scored_step
from halfstep.engine.sharding.model import lending_weights
from halfstep.precision import inference
from halfstep.precision.formats import FP32, Numerics
from halfstep.report.analysis import forgetting
from halfstep.runtime import distributed, seeding
from halfstep.runtime.errors import TrainingError, UsageError
from halfstep.runtime.system.console import say, warn

ScoreHistory = Sequence[tuple[int, float]]
"""The step and the score of each validation, in order. Lower is better."""

_PATIENCE_VALIDATIONS = 8
_SHORT_AVERAGE = 3
_MIN_SECOND_DIFFERENCES = 3

# For normal noise of deviation 1, a second difference has deviation sqrt(1 + 4 + 1), and the median
# of its absolute value is 0.6745 times that.
_MEDIAN_SECOND_DIFFERENCE = 0.6745 * math.sqrt(6)


class _Candidate(NamedTuple):
    """One checkpoint's weights, or the average of several."""

    steps: list[int]
    weights: Tensors


@contextmanager
def _evaluating(recipe: Recipe) -> Iterator[None]:
    """Switch to evaluation mode. What happens inside leaves no trace on the run."""
    model = recipe.model
    was_training = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), seeding.seeded(0, recipe.device), lending_weights(model):
            yield
    finally:
        for module, training in was_training:
            module.training = training


def illustrate(recipe: Recipe) -> Mapping[str, bytes]:
    """Make the recipe's samples, in fp32: generating one step at a time gains nothing from half."""

    def make_samples() -> Mapping[str, bytes]:
        assert recipe.illustrate is not None
        with _evaluating(recipe), FP32.kernels(recipe.model, recipe.device):
            return recipe.illustrate(recipe.model)

    with suppress(torch.OutOfMemoryError):
        return make_samples()
    inference.drop_graphs()
    return make_samples()


def validate(recipe: Recipe, numerics: Numerics = FP32) -> dict[str, float]:
    """Return the model's validation scores, as rank 0 has them. All processes must call it."""
    evaluate = recipe.evaluate
    if evaluate is None:
        return {}

    def score() -> dict[str, float]:
        with _evaluating(recipe):
            raw_scores = evaluate(recipe.model)
        return {
            name: value if isinstance(value, int) else float(value)
            for name, value in raw_scores.items()
        }

    # COLLECTIVE on a GPU, and in half precision.
    scores = inference.run(score, recipe.model, numerics, is_finite=inference.are_finite)
    if scores and recipe.objective not in scores:
        raise UsageError(
            f"The recipe's objective is '{recipe.objective}', but its evaluate gives "
            f"{', '.join(scores)}. Set objective to one of those."
        )
    return distributed.current().all_gather(scores)[0]  # COLLECTIVE if the recipe validates.


def with_penalty(
    recipe: Recipe, scores: dict[str, float], before: Mapping[str, float]
) -> dict[str, float]:
    """Add what the model has forgotten since ``before`` to the objective, and give that apart."""
    if not any(key in scores for key in recipe.protected):
        return scores
    penalty = forgetting.penalty(before, scores, recipe.protected)
    objective = scores[recipe.objective] + penalty
    return scores | {recipe.objective: objective, forgetting.PENALTY: penalty}


def has_stalled(scores: ScoreHistory, total_steps: int) -> bool:
    """Return whether no score was better for a third of the planned run and for 8 validations.

    It takes patience, since much of the gain comes as the learning rate decays.
    """
    if not scores:
        return False
    steps = [step for step, _ in scores]
    values = [value for _, value in scores]
    best = values.index(min(values))
    validations_since = len(scores) - 1 - best
    steps_since = steps[-1] - steps[best]
    return validations_since >= _PATIENCE_VALIDATIONS and steps_since > total_steps / 3


def selection_bias(scores: ScoreHistory) -> float:
    """Estimate how far chance alone puts the best of many scores ahead: twice their scatter.

    The scatter is that of the run's second half, by second differences, which a trend leaves alone.
    """
    second_half = scores[len(scores) // 2 :]
    values = [value for _, value in second_half if math.isfinite(value)]
    second_differences = [
        abs(values[i - 1] - 2 * values[i] + values[i + 1]) for i in range(1, len(values) - 1)
    ]
    if len(second_differences) < _MIN_SECOND_DIFFERENCES:
        return 0.0
    return 2 * statistics.median(second_differences) / _MEDIAN_SECOND_DIFFERENCE


def keep_best(
    recipe: Recipe,
    run_dir: Path,
    history: ScoreHistory,
    numerics: Numerics,
    before: Mapping[str, float],
    known: Mapping[int, dict[str, float]],
    keep_last: int = KEEP_LAST,
) -> dict[str, float]:
    """Score the best checkpoint and averages of the last ones, and save the winner in ``best``.

    The model is left with the winner's weights, and its scores are returned.
    Only validated checkpoints take part, since those saved by the clock differ from run to run.
    ``before`` has the starting model's scores, which tell what a candidate has forgotten.
    ``known`` has the scores, by step, of the checkpoints that need not be validated again.
    """
    store = CheckpointStore(run_dir)
    store.keep_last = keep_last
    winner = None
    winner_rank = (math.inf, math.inf)
    winner_scores: dict[str, float] = {}
    penalised: list[dict[str, float]] = []
    final_settings = {
        name: host_copy(recipe.model.get_buffer(name)) for name in recipe.scheduled_buffers
    }
    has_validated = False
    for candidate in _candidates(store, history, final_settings):
        scores = known.get(candidate.steps[0]) if len(candidate.steps) == 1 else None
        if scores is None:
            if not has_validated:
                say("Choosing the best model, which takes up to three more validations.")
            has_validated = True
            recipe.model.load_state_dict(candidate.weights, strict=False)
            scores = with_penalty(recipe, validate(recipe, numerics), before)
        if scores.get(forgetting.PENALTY):
            penalised.append(scores)
        rank = _rank(scores[recipe.objective], len(candidate.steps), history)
        if rank < winner_rank:
            winner = candidate
            winner_rank = rank
            winner_scores = scores
    if winner is None:
        return {}

    recipe.model.load_state_dict(winner.weights, strict=False)
    if distributed.current().is_main:
        _write_best(run_dir, winner, run_step=store.steps()[-1])
    steps = ", ".join(map(str, winner.steps))
    if len(winner.steps) > 1:
        say(f"The best model is the average of steps {steps}.")
    else:
        say(f"The best checkpoint is step {steps}.")
    _say_what_forgetting_decided(recipe.objective, winner_scores, penalised)
    return winner_scores


def _say_what_forgetting_decided(
    objective: str, winner: Mapping[str, float], penalised: Sequence[Mapping[str, float]]
) -> None:
    def without_penalty(scores: Mapping[str, float]) -> float:
        return scores[objective] - scores.get(forgetting.PENALTY, 0.0)

    for scores in penalised:
        has_forgotten_more = scores[forgetting.PENALTY] > winner[forgetting.PENALTY]
        if has_forgotten_more and without_penalty(scores) < without_penalty(winner):
            say(
                "Other weights do better on the validation data, but have forgotten more. A run "
                "with --narrow goes by the validation data alone."
            )
            return


def _rank(score: float, checkpoint_count: int, history: ScoreHistory) -> tuple[float, float]:
    """Return a candidate's sort key. Of equal scores, the average of more checkpoints wins."""
    if checkpoint_count == 1:
        # It was picked by these same scores, so it must win by more than chance.
        score += selection_bias(history)
    return math.inf if math.isnan(score) else score, -checkpoint_count


def _write_best(run_dir: Path, winner: _Candidate, run_step: int) -> None:
    state = {"steps": winner.steps, "run_step": run_step}
    try:
        bundle.recover(run_dir)
        bundle.write(run_dir / BEST, Bundle(state, {"model": winner.weights}))
    except OSError as error:
        raise TrainingError(
            f"Cannot write {run_dir / BEST} ({error}). The checkpoints are intact: make room, "
            "and run the same command again."
        ) from None


def _candidates(
    store: CheckpointStore, history: ScoreHistory, final_settings: Tensors
) -> Iterator[_Candidate]:
    """Yield the best checkpoint, and a short and a long average of the last ones.

    An average leaves out the checkpoints whose buffers differ from ``final_settings``.
    """
    if not history:
        return
    on_disk = distributed.current().all_gather(store.steps())[0]  # COLLECTIVE
    newest_first = [step for step, _ in reversed(history)][: store.averaged_count]
    # An earlier start may have kept fewer.
    last_steps = tuple(step for step in reversed(newest_first) if step in on_disk)
    groups = [(best_scored_step(history),), last_steps[-_SHORT_AVERAGE:], last_steps]
    damaged: set[int] = set()

    def read(steps: Sequence[int], settings: Tensors, used: list[int]) -> Iterator[Tensors]:
        """Yield the sound checkpoints' weights one at a time, since each may take gigabytes."""
        for step in steps:
            if step in damaged:
                continue
            try:
                tensors = bundle.read(store.path(step), ("model",)).tensors["model"]
            except bundle.DamagedError as damage:
                warn(f"Skipping {store.path(step)}: {damage}.")
                damaged.add(step)
                continue
            if all(torch.equal(tensors[name], value) for name, value in settings.items()):
                used.append(step)
                yield tensors

    for steps in filter(None, dict.fromkeys(groups)):  # in a short run, some are the same
        used: list[int] = []
        if len(steps) == 1:
            tensors = next(read(steps, {}, used), None)
        else:
            tensors = weights.average(read(steps, final_settings, used))
        if tensors:
            yield _Candidate(used, tensors)
