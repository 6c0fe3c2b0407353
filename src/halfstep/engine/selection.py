"""Validating a model, and choosing the weights that a finished run stands for."""

import math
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
from halfstep.runtime import seeding, world
from halfstep.runtime.console import say
from halfstep.runtime.errors import TrainingError, UsageError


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
    return world.current().gather(scores)[0]


def has_stalled(scores: Sequence[tuple[int, float]], total_steps: int) -> bool:
    """No better score for a third of the planned run, and for at least 8 validations.

    It takes patience, since much of the gain comes as the rate decays.
    """
    if not scores:
        return False
    best = min(range(len(scores)), key=lambda i: scores[i][1])
    return len(scores) - best > 8 and scores[-1][0] - scores[best][0] > total_steps / 3


def keep_best(
    recipe: Recipe, run_dir: Path, scores: Sequence[tuple[int, float]]
) -> dict[str, float]:
    """Score the best checkpoint and averages of the last ones, and save the winner in ``best``.

    Only validated checkpoints take part, since those saved by the clock differ from run to run.
    """
    store, results = Store(run_dir), []
    for steps, candidate in _candidates(store, scores):
        recipe.model.load_state_dict(candidate, strict=False)
        found = validate(recipe)
        score = found[recipe.objective]
        results.append((math.inf if math.isnan(score) else score, -len(steps), steps, found))
        if results[-1] is min(results, key=lambda result: result[:2]):
            winner = candidate
    if not results:
        return {}
    _, _, steps, found = min(results, key=lambda result: result[:2])
    recipe.model.load_state_dict(winner, strict=False)
    if world.current().is_first:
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
