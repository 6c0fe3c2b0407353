"""Calling a recipe's ``build`` function, the same way for every command."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from halfstep.data.batching.loader import Examples
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.engine.settings import Settings
from halfstep.engine.step import environment
from halfstep.recipes import registry
from halfstep.recipes.common import ordering
from halfstep.recipes.function_options import Options
from halfstep.recipes.settings import applying, optimizer
from halfstep.recipes.store import saved
from halfstep.recipes.store.config import RunConfig
from halfstep.runtime import distributed, flags, placement, seeding
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say


def with_defaults(name: str, options: RunOptions) -> Any:
    """Give the options as the recipe's own class, with the defaults that its runs store."""
    own_options = registry.options_for(name, flags.changed(options))
    return registry.spec(name).defaults(own_options)


def with_preset_for_the_device(name: str, options: RunOptions) -> RunOptions:
    """On a GPU, fill in ``--preset`` from the corpus. It comes before ``with_defaults``."""
    spec = registry.spec(name)
    if spec.on_gpus.base_from_hours is None or hardware.pick_device(options.device).type != "cuda":
        return options
    from halfstep.recipes import gpu_defaults  # which imports the audio libraries

    own_options: RunOptions = registry.options_for(name, flags.changed(options))
    return gpu_defaults.with_preset(spec.on_gpus, own_options, spec.needs_text)


def with_flags_of_source(name: str, options: RunOptions, given: Collection[str]) -> RunOptions:
    """Take the recipe's ``"fixed"`` flags from the model in ``--from``, whose weights must fit.

    The fields in ``given`` stay as they are.
    """
    spec = registry.spec(name)
    is_plain_function = spec.options is Options  # whose use of its flags is not known
    if options.start_from is None or spec.handles_start_from or is_plain_function:
        return options
    source = RunConfig.read(saved.folder_of(options.start_from)).options_as(spec.options)
    for field, flag in registry.own_flags(name).items():
        value = getattr(source, field)
        if flag.on_resume == "fixed" and field not in given and value != getattr(options, field):
            say(f"Taking {flag.spelling} from {options.start_from}: {value}.")
            options = replace(options, **{field: value})
    return options


def build(name: str, options: RunOptions) -> Recipe:
    """Build a recipe on its device, seeded from ``options.seed``, and apply the settings to it."""
    spec = registry.spec(name)
    Settings.of(options).check()
    applying.refuse_early(name, spec, Settings.of(options))
    device = hardware.pick_device(options.device)
    seed = options.seed or 0
    options = with_preset_for_the_device(name, options)
    options = replace(with_defaults(name, options), device=str(device), seed=seed)
    if options.deterministic and device.type == "cuda":
        environment.make_cublas_deterministic()  # a recipe may run its model while it is built

    # Rank 0 goes first, so that it alone downloads models and fills the feature cache.
    world = distributed.join(device)
    with world.main_process_first(), seeding.seeded(seeding.derive(seed), device):
        recipe = spec.build(options)
        if isinstance(recipe, Recipe) and isinstance(recipe.data, Examples):
            ordering.arrange(recipe.data, options)
    if not isinstance(recipe, Recipe):
        raise UsageError(f"{name} must return a halfstep.Recipe, not {type(recipe).__name__}.")
    if next(recipe.model.parameters(), None) is None:
        raise UsageError(f"The model of {name} has no parameters.")
    applying.apply(recipe, options)
    if spec.stores_lr and options.start_from:
        optimizer.hold(recipe.optimizer, ["lr"])
    placement.place(recipe.model, device)
    if recipe.device.type != device.type:
        recipe.destination = device
    if device.type == "cuda" and spec.on_gpus.busy_seconds and not options.batch_seconds:
        from halfstep.recipes import gpu_defaults

        gpu_defaults.grow_batch(spec.on_gpus, recipe, gpus=world.size)

    if options.start_from and not spec.handles_start_from and not saved.is_resumed(options):
        saved.read_model(options.start_from).load_into(recipe.model)
    return recipe
