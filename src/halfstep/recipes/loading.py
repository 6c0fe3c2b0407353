"""Opening a trained model for a command, whether its recipe is built in or a user's."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import torch
from torch import nn

from halfstep.data.corpus.records import Utterance
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.precision import formats
from halfstep.precision.formats import FP32, HALF_DTYPES, Numerics
from halfstep.recipes import building, registry, user_recipes
from halfstep.recipes.capabilities import Floats, LoadedModel, Recogniser
from halfstep.recipes.common import hf_checkpoints, pretrained, searching
from halfstep.recipes.common.options import SearchOptions
from halfstep.recipes.settings import applying
from halfstep.recipes.store import saved
from halfstep.recipes.store.config import RunConfig
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say

CapabilityT = TypeVar("CapabilityT", bound=LoadedModel)


def recipe_of(model: Path, given: str | None = None) -> str:
    """Give the name of a model's recipe, unless that is code which the user has not agreed to run.

    A run folder may come from anyone, so it cannot by itself have a Python file run.

    Args:
        model: A run, a checkpoint, a model folder, a transformers folder or a name on the hub.
        given: The value of ``--recipe``, which holds if there is one.
    """
    if hf_checkpoints.is_transformers_model(model):
        stored = pretrained.recipe_of(model.as_posix())
    else:
        hf_checkpoints.refuse_lookalike(model)
        stored = RunConfig.read(saved.folder_of(model)).recipe
    if given:
        return registry.canonical(given)
    if stored in registry.BUILT_IN or user_recipes.is_trusted(stored):
        return stored
    raise UsageError(
        f"{model} was made by the recipe {stored}, which is code that you have not trained with "
        "here. If you trust it, give that model as MODEL, and name the code with --recipe "
        "FILE.py:function."
    )


def class_of(model: Path, recipe: str) -> type[LoadedModel] | None:
    """Give the class that a model would be opened as, without reading its weights."""
    loaded = registry.spec(recipe).loaded
    if loaded and issubclass(loaded, pretrained.PretrainedRecogniser):
        return loaded.class_for(model)
    return loaded


def require(model: Path, recipe: str, capability: type[LoadedModel]) -> None:
    """Refuse a model that lacks a capability, and say which recipes' models have it."""
    if registry.spec(recipe).offers(capability):
        return
    raise UsageError(
        f"{model} is a model of {recipe}, which is not a kind of {capability.__name__.lower()}. "
        f"This takes a model of {' or '.join(registry.offering(capability))}."
    )


def load(
    model: Path,
    capability: type[CapabilityT],
    options: RunOptions | None = None,
    recipe: str | None = None,
) -> CapabilityT:
    """Open a model that has a capability, in evaluation mode on ``options.device``."""
    recipe = recipe_of(model, recipe)
    require(model, recipe, capability)
    hardware.tune_process()
    own_options = registry.options_for(recipe, flags.changed(options or RunOptions()))
    device = hardware.pick_device(own_options.device)
    loaded_class = cast(type[CapabilityT], registry.spec(recipe).loaded)
    return loaded_class.load(model, replace(own_options, device=str(device)))


def load_recogniser(
    model: Path,
    options: RunOptions,
    search: SearchOptions | None = None,
    recipe: str | None = None,
    to_score: Sequence[Utterance] = (),
) -> Recogniser:
    """Open a recogniser, with the beam search that is asked for or that it comes with.

    A warning is printed if the search was tuned on any of the utterances in ``to_score``.
    """
    recipe = recipe_of(model, recipe)
    recogniser: Recogniser
    if registry.spec(recipe).loaded is None:
        recogniser = _RebuiltRecogniser.of(model, recipe, options.device)
    else:
        recogniser = load(model, Recogniser, options, recipe)
    with in_fp32(recogniser.model):
        searching.attach_search(recogniser, model, search or SearchOptions(), options, to_score)
    return recogniser


def rebuild(model: Path, recipe: str, **changes: Any) -> Recipe:
    """Call a recipe's ``build`` again with a run's options, and load the model's weights."""
    stored = saved.read_model(model)
    options = stored.config.options_as(registry.options_class(recipe))
    options = applying.without(options)
    built = building.build(recipe, replace(options, start_from=None, **changes))
    stored.load_into(built.model)
    return built


def numerics_for(path: Path, model: nn.Module, precision: str | None) -> Numerics:
    """Choose what a trained model computes in: ``--precision``, or on a GPU its run's precision.

    In half precision, the modules that the run has held in fp32 stay so.
    """
    device = next(model.parameters()).device
    is_given = precision not in (None, "auto")
    if not is_given and device.type != "cuda":
        return FP32
    trained = FP32 if hf_checkpoints.is_transformers_model(path) else saved.numerics_of(path)
    if precision and is_given:
        formats.require(precision, device)
    elif formats.has_hardware(trained.precision, device):
        precision = trained.precision
    else:
        precision = "fp32"
    if precision not in HALF_DTYPES:
        numerics = Numerics(precision)
    elif trained.pins <= dict(model.named_modules(remove_duplicate=False)).keys():
        numerics = Numerics(precision, trained.pins)
    else:
        say(f"{path} is run in fp32: a module that training held in fp32 is merged away.")
        return FP32
    if not is_given and numerics != FP32:
        say(f"Running {path} in {precision}, as it was trained. --precision chooses another.")
    return numerics


def in_fp32(model: nn.Module) -> AbstractContextManager[None]:
    """Run a model in strict fp32, for results that are stored or are made a step at a time."""
    return FP32.kernels(model, next(model.parameters()).device)


@dataclass
class _RebuiltRecogniser(Recogniser):
    """The recogniser of a recipe that has no ``loaded`` class, by its ``Recipe.transcribe``."""

    model: nn.Module
    recipe: Recipe

    @classmethod
    def of(cls, model: Path, name: str, device: str | None) -> Self:
        """Rebuild the recipe, with the weights at ``model``."""
        recipe = rebuild(model, name, device=device)
        if recipe.transcribe is None:
            raise UsageError(f"{name} cannot transcribe. Give its Recipe a 'transcribe'.")
        return cls(recipe.model.eval(), recipe)

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Rebuild the recipe that the folder names."""
        return cls.of(folder, recipe_of(folder), options.device)

    @torch.no_grad()
    def transcribe(self, samples: Floats, sample_rate: int) -> str:
        """Give the text of a recording."""
        assert self.recipe.transcribe is not None
        return self.recipe.transcribe(self.model, samples, sample_rate)
