"""Validating a model, and choosing the weights that a finished run stands for."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from halfstep.checkpoint import bundle, weights
from halfstep.checkpoint.bundle import Bundle
from halfstep.checkpoint.codec import Tensors
from halfstep.checkpoint.store import BEST, KEEP_LAST, Store
from halfstep.engine.recipe import Recipe
from halfstep.precision.formats import FP32
from halfstep.runtime import distributed, seeding
from halfstep.runtime.errors import TrainingError, UsageError
from halfstep.runtime.system.console import say


@contextmanager
def evaluating(recipe: Recipe) -> Iterator[None]:
    """fp32 and evaluation mode. What happens inside leaves no trace on the run."""
    model = recipe.model
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), seeding.seeded(0, recipe.device), FP32.kernels(model, recipe.device):
            yield
    finally:
        for module, training in modes:
            module.training = training


def validate(recipe: Recipe) -> dict[str, float]:
    if recipe.evaluate is None:
        return {}
    with evaluating(recipe):
        found = recipe.evaluate(recipe.model)
    scores = {name: v if isinstance(v, int) else float(v) for name, v in found.items()}
    if scores and recipe.objective not in scores:
        raise UsageError(
            f"The recipe's objective is '{recipe.objective}', but its evaluate gives "
            f"{', '.join(scores)}. Set objective to one of those."
        )
    return distributed.current().gather(scores)[0]


def has_stalled(scores: Sequence[tuple[int, float]], total_steps: int) -> bool:
    """No better score for a third of the planned run, and for at least 8 validations.

    It takes patience, since much of the gain comes as the rate decays.
    """
    if not scores:
        return False
    best = min(range(len(scores)), key=lambda i: scores[i][1])
    return len(scores) - best > 8 and scores[-1][0] - scores[best][0] > total_steps / 3


def luck(scores: Sequence[tuple[int, float]]) -> float:
    """How far chance alone puts the best of many scores ahead: about twice their scatter.

    The scatter is that of the run's second half, by second differences, which a trend leaves alone.
    """
    late = [score for _, score in scores[len(scores) // 2 :] if math.isfinite(score)]
    bends = [abs(a - 2 * b + c) for a, b, c in zip(late, late[1:], late[2:], strict=False)]
    return 2 * statistics.median(bends) / (0.6745 * math.sqrt(6)) if len(bends) >= 3 else 0.0


def keep_best(
    recipe: Recipe, run_dir: Path, scores: Sequence[tuple[int, float]]
) -> dict[str, float]:
    """Score the best checkpoint and averages of the last ones, and save the winner in ``best``.

    The best one was picked by these same scores, so it must win by more than luck.
    Only validated checkpoints take part, since those saved by the clock differ from run to run.
    """
    store, results = Store(run_dir), []
    for steps, candidate in _candidates(store, scores):
        recipe.model.load_state_dict(candidate, strict=False)
        found = validate(recipe)
        score = found[recipe.objective] + luck(scores) * (len(steps) == 1)
        results.append((math.inf if math.isnan(score) else score, -len(steps), steps, found))
        if results[-1] is min(results, key=lambda result: result[:2]):
            winner = candidate
    if not results:
        return {}
    _, _, steps, found = min(results, key=lambda result: result[:2])
    recipe.model.load_state_dict(winner, strict=False)
    if distributed.current().is_first:
        state = {"steps": steps, "run_step": store.steps()[-1]}
        try:
            bundle.recover(run_dir)
            bundle.write(run_dir / BEST, Bundle(state, {"model": winner}))
        except OSError as error:
            raise TrainingError(
                f"Cannot write {run_dir / BEST} ({error}). The checkpoints are intact: make room, "
                "and run the same command again."
            ) from None
    which = "the average of steps" if len(steps) > 1 else "step"
    say(f"The run stands for {which} {', '.join(map(str, steps))}.")
    return found


def _candidates(
    store: Store, scores: Sequence[tuple[int, float]]
) -> Iterator[tuple[list[int], Tensors]]:
    best = [step for step, _ in sorted(scores, key=lambda score: score[::-1])[:1]]
    last = [step for step, _ in scores[-KEEP_LAST:]]
    damaged: set[int] = set()

    def read(steps: Sequence[int]) -> Iterator[Tensors]:
        """One at a time, since a model may take gigabytes."""
        for step in (step for step in steps if step not in damaged):
            try:
                yield bundle.read(store.path(step), ("model",)).tensors["model"]
            except bundle.Damaged as damage:
                say(f"Passing over {store.path(step)}: {damage}.")
                damaged.add(step)

    for steps in dict.fromkeys(map(tuple, (best, last[-3:], last))):
        if mean := next(read(steps), None) if len(steps) == 1 else weights.average(read(steps)):
            yield [step for step in steps if step not in damaged], mean
