"""How long a recipe's run is, and how often it validates."""

import math
from dataclasses import replace
from typing import NamedTuple, TypeVar

from halfstep.data.batching.plan import steps_per_epoch
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.runtime.system.console import say

_VALIDATION_INTERVAL_LIMITS = (50, 2000)
"""A run validates once an epoch, but with no fewer and no more steps than these in between."""

# On a GPU an epoch may take a second, and validating and saving several.
_VALIDATIONS_ON_A_GPU = 20
_MAX_INTERVAL_ON_A_GPU = 10_000
_STEPS_PER_SAVED_GIGABYTE = 300
_LEAST_VALIDATIONS = 5
"""However large the checkpoints are, since the best model is chosen among these."""

OptionsT = TypeVar("OptionsT", bound=RunOptions)


class RunPlan(NamedTuple):
    """How long a run is, and how often it validates."""

    batch_seconds: float
    epochs: int | None
    total_steps: int
    validate_every_steps: int
    may_stop_early: bool


def plan_of(recipe: Recipe, options: RunOptions) -> RunPlan:
    """Plan a run from its flags and the recipe's defaults."""
    batch_seconds = options.batch_seconds or recipe.batch_seconds
    epoch_steps = steps_per_epoch(recipe.data.lengths, batch_seconds)
    length_is_given = bool(options.steps or options.epochs)
    epochs = options.epochs if length_is_given else recipe.epochs

    step_limits = []
    if options.steps:
        step_limits.append(options.steps)
    if epochs:
        step_limits.append(epochs * epoch_steps)
    fewest_steps, most_steps = _VALIDATION_INTERVAL_LIMITS
    interval = max(epoch_steps, fewest_steps, recipe.validate_every_steps or 0)
    return RunPlan(
        batch_seconds=batch_seconds,
        epochs=epochs,
        total_steps=min(step_limits),
        validate_every_steps=options.validate_every_steps or min(interval, most_steps),
        may_stop_early=not length_is_given,
    )


def with_validation_on_a_gpu(recipe: Recipe, options: OptionsT) -> OptionsT:
    """Fill in how often and in which precision a new run on a GPU validates, for it to store."""
    options = replace(options, valid_precision=options.valid_precision or "auto")
    if options.validate_every_steps or recipe.evaluate is None:
        return options
    plan = plan_of(recipe, options)
    parameters = list(recipe.model.parameters())
    trained_bytes = sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    saved_bytes = sum(parameter.nbytes for parameter in parameters) + 2 * trained_bytes  # by Adam

    by_length = min(plan.total_steps / _VALIDATIONS_ON_A_GPU, _MAX_INTERVAL_ON_A_GPU)
    by_size = _STEPS_PER_SAVED_GIGABYTE * saved_bytes / 1e9
    by_size = min(by_size, plan.total_steps / _LEAST_VALIDATIONS)
    interval = math.ceil(max(plan.validate_every_steps, by_length, by_size))
    say(f"Validating and saving every {interval:,} steps. --validate-every-steps changes that.")
    return replace(options, validate_every_steps=interval)
