"""Calling a recipe's ``build`` function, the same way for every command."""

from dataclasses import replace
from typing import Any

from halfstep.checkpoint.store import CheckpointStore
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.recipes import registry
from halfstep.recipes.store import saved
from halfstep.runtime import distributed, flags, seeding
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import hardware


def with_defaults(name: str, options: RunOptions) -> Any:
    """Give the options as the recipe's own class, with the defaults that its runs store."""
    own_options = registry.options_for(name, flags.changed(options))
    return registry.spec(name).defaults(own_options)


def build(name: str, options: RunOptions) -> Recipe:
    """Build a recipe on its device, with the random generators seeded from ``options.seed``."""
    spec = registry.spec(name)
    device = hardware.pick_device(options.device)
    seed = options.seed or 0
    options = replace(with_defaults(name, options), device=str(device), seed=seed)

    # Rank 0 goes first, so that it alone downloads models and fills the feature cache.
    world = distributed.join(device)
    with world.main_process_first(), seeding.seeded(seeding.derive(seed), device):
        recipe = spec.build(options)
    if not isinstance(recipe, Recipe):
        raise UsageError(f"{name} must return a halfstep.Recipe, not {type(recipe).__name__}.")
    if next(recipe.model.parameters(), None) is None:
        raise UsageError(f"The model of {name} has no parameters.")
    recipe.model.to(device)

    is_resumed = options.out is not None and bool(CheckpointStore(options.out).steps())
    if options.start_from and not is_resumed and not spec.handles_start_from:
        saved.find(options.start_from).load_into(recipe.model)
    return recipe
