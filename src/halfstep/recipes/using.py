"""Putting a saved model to work, whether its recipe is built in or a user's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from halfstep.data.audio import Floats
from halfstep.data.plan import Cut, EpochPlan
from halfstep.engine import failures
from halfstep.engine.diagnosis import doctor
from halfstep.engine.options import Options
from halfstep.engine.recipe import Recipe
from halfstep.engine.selection import validate
from halfstep.engine.sizing import CPU_MAX_DURATION
from halfstep.recipes import registry, saved
from halfstep.recipes.config import Config
from halfstep.recipes.conformer import recipe as conformer
from halfstep.recipes.conformer.recogniser import Description, Recogniser
from halfstep.report.diagnosis import Diagnosis
from halfstep.runtime import hardware, world
from halfstep.runtime.errors import UsageError


def _recogniser(found: saved.Saved, device: str | None) -> Recogniser:
    recogniser = Recogniser(Description.read(found.folder))
    found.load_into(recogniser.model)
    recogniser.model.to(hardware.pick_device(device)).eval()
    return recogniser


def _rebuild(found: saved.Saved, name: str, options: Options) -> Recipe:
    recipe = registry.build(name, replace(options, start_from=None))
    found.load_into(recipe.model)
    return recipe


def evaluate(
    model: Path, data: Sequence[Path], split: str | None, device: str | None, recipe: str | None
) -> dict[str, float]:
    found = saved.find(model)
    name = registry.trusted(found.config.recipe, recipe)
    if name in registry.BUILT_IN:
        world.join(hardware.pick_device(device))
        return _recogniser(found, device).evaluate(data, split, found.config.options.cache_size)
    if split:
        raise UsageError(f"{name} reads its own data, so --split has no meaning. Leave it out.")
    built = _rebuild(found, name, replace(found.config.options, valid=tuple(data), device=device))
    if built.evaluate is None:
        raise UsageError(f"{name} cannot be evaluated. Give its Recipe an 'evaluate'.")
    return validate(built)


def transcriber(
    model: Path, device: str | None, recipe: str | None
) -> Callable[[Floats, int], str]:
    """A function from samples and their rate to text."""
    found = saved.find(model)
    name = registry.trusted(found.config.recipe, recipe)
    if name in registry.BUILT_IN:
        return _recogniser(found, device).transcribe
    built = _rebuild(found, name, replace(found.config.options, device=device))
    if (transcribe := built.transcribe) is None:
        raise UsageError(f"{name} cannot transcribe. Give its Recipe a 'transcribe'.")
    built.model.eval()
    return torch.no_grad()(lambda samples, rate: transcribe(built.model, samples, rate))


def replay(failure: Path, device: str | None, recipe: str | None) -> str | None:
    """See a saved bad batch fail again. A built-in recipe does not need its corpus for that."""
    folder = saved.home_of(failure)
    described = Config.read(folder)
    name = registry.trusted(described.recipe, recipe)
    if name in registry.BUILT_IN:
        model = Recogniser(Description.read(folder)).model.to(hardware.pick_device(device))
        return failures.replay(failure, model, conformer.loss)
    built = registry.build(name, replace(described.options, device=device))
    return failures.replay(failure, built.model, built.loss, built.split)


def diagnose(name: str, options: Options) -> Diagnosis:
    """``doctor`` on the micro-batches that a run would begin with."""
    hardware.tune_process()
    recipe = registry.build(name, options)
    lengths, seed = recipe.data.lengths, options.seed or 0
    plan = EpochPlan(lengths, options.batch_seconds or recipe.batch_seconds, seed, 0)
    cut = Cut(options.max_duration or CPU_MAX_DURATION)

    def batches() -> Iterator[object]:
        for index in range(len(plan)):
            yield from recipe.data.load(cut(plan[index], lengths)[:1], seed, 0)

    return doctor(recipe.model, recipe.optimizer, recipe.loss, batches())
