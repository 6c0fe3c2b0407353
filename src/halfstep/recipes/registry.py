"""Finding a recipe by name: a built-in one, or a user's ``my_file.py:function``."""

import hashlib
import importlib
import importlib.util
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from halfstep.checkpoint.store import Store
from halfstep.engine.options import Options, flag
from halfstep.engine.recipe import Recipe
from halfstep.recipes.store import saved
from halfstep.runtime import distributed, seeding
from halfstep.runtime.errors import UsageError, unknown
from halfstep.runtime.system import files, hardware


@dataclass(frozen=True)
class BuiltIn:
    """A module of this package that has these functions:

    - ``defaults(options)`` fills in the options that a run must remember;
    - ``build(options)`` gives the ``Recipe``;
    - ``examine(utterances, options)`` gives the ``Recordings`` that it could train on;
    - ``load(model, options)`` gives a saved model, ready for use;
    - ``skeleton(run, device)`` gives the run's model without its weights, and its loss function;
    - ``evaluate(loaded, options, split)`` gives scores, unless the model is a ``Recogniser``;
    - ``finish(options)``, if it has one, runs on the first process when a run has ended.
    """

    module: str
    own_options: tuple[str, ...]
    """Those that it takes, of the ones that only some recipes do."""
    needs_text: bool = True


_LORA = ("lora", "lora_rank")
_MELS = ("preset", "features", "sample_rate", "hop", "bands")
_SYNTHESIS = (*_MELS, "language", "phonemes", "no_guided_attention")
BUILT_IN = {
    "conformer": BuiltIn("conformer.recipe", ("preset", "units")),
    "conformer-mmi": BuiltIn("mmi.recipe", ("preset", "lexicon")),
    "wav2vec2": BuiltIn("wav2vec2.recipe", _LORA),
    "whisper": BuiltIn("whisper.recipe", (*_LORA, "language", "task", "whole_window")),
    "tacotron2": BuiltIn("tacotron.recipe", _SYNTHESIS),
    "tacotron": BuiltIn("tacotron.recipe", (*_SYNTHESIS, "reduction", "encoder")),
    "wavernn": BuiltIn("wavernn.recipe", (*_MELS, "mode", "upsampling"), needs_text=False),
    "speaker-encoder": BuiltIn("speaker_encoder.recipe", ("preset",), needs_text=False),
}


def module(name: str) -> Any:
    return importlib.import_module(f"halfstep.recipes.{BUILT_IN[name].module}")


def bound(name: str, function: str) -> Any:
    """A module that serves several recipes is told which one is meant."""
    is_shared = sum(other.module == BUILT_IN[name].module for other in BUILT_IN.values()) > 1
    found = getattr(module(name), function)
    return partial(found, name) if is_shared else found


def refuse_unused(name: str, options: Options) -> None:
    for option in dict.fromkeys(o for recipe in BUILT_IN.values() for o in recipe.own_options):
        if getattr(options, option) and option not in BUILT_IN[name].own_options:
            takers = [other for other, recipe in BUILT_IN.items() if option in recipe.own_options]
            raise UsageError(
                f"{flag(option)} is for {', '.join(takers)}, not {name}. Leave it out."
            )


def with_defaults(name: str, options: Options) -> Options:
    """What a user's recipe makes of a gap is not known here."""
    if name not in BUILT_IN:
        return options
    refuse_unused(name, options)
    filled: Options = module(name).defaults(options)
    return filled


def canonical(name: str) -> str:
    """The name as a run stores it, which means the same from any working folder."""
    if name in BUILT_IN:
        return name
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        if name.endswith(".py"):
            raise UsageError(f"Name the recipe's function too, as in {name}:function.")
        raise unknown("recipe", name, [*BUILT_IN, "my_file.py:function"])
    if not Path(file).is_file():
        raise UsageError(f"The recipe file {file} does not exist.")
    return f"{Path(file).resolve()}:{function}"


def _function(name: str) -> Any:
    if name in BUILT_IN:
        return bound(name, "build")
    file, _, function = name.rpartition(":")
    path = Path(file)
    # Under its own name and with its folder on the path, so that spawned workers can import it.
    module_name = path.stem
    if (taken := sys.modules.get(module_name)) and getattr(taken, "__file__", None) != file:
        module_name = f"halfstep_recipe_{path.stem}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None
    loaded = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(loaded)
    if not callable(getattr(loaded, function, None)):
        own = [k for k, v in vars(loaded).items() if getattr(v, "__module__", "") == module_name]
        raise unknown(f"function in {path.name} named", function, own)
    return getattr(loaded, function)


def build(name: str, options: Options) -> Recipe:
    """Call the recipe's function, seeded, with the device and the seed filled in."""
    function, device = _function(canonical(name)), hardware.pick_device(options.device)
    options = replace(with_defaults(name, options), device=str(device), seed=options.seed or 0)
    seed = seeding.derive(options.seed or 0)
    with distributed.join(device).first_goes_first(), seeding.seeded(seed, device):
        recipe = function(options)
    if not isinstance(recipe, Recipe):
        raise UsageError(f"{name} must return a halfstep.Recipe, not {type(recipe).__name__}.")
    if not any(True for _ in recipe.model.parameters()):
        raise UsageError(f"The model of {name} has no parameters.")
    recipe.model.to(device)
    resumes = options.out and Store(options.out).steps()
    if options.start_from and not resumes and name not in BUILT_IN:  # those may change the model
        saved.find(options.start_from).load_into(recipe.model)
    return recipe


def _trust_mark(name: str) -> Path:
    return files.cache_dir() / "recipes" / hashlib.sha256(name.encode()).hexdigest()


def trust(name: str) -> None:
    """Remember that this user has asked for that code to be run."""
    if name not in BUILT_IN:
        with suppress(OSError):
            files.write_atomically(_trust_mark(name), name.encode())


def trusted(stored: str, given: str | None) -> str:
    """A run folder may come from anyone, so it cannot by itself have a Python file run."""
    if given:
        return canonical(given)
    if stored in BUILT_IN or _trust_mark(stored).exists():
        return stored
    raise UsageError(
        f"This run was made by the recipe {stored}, which is code that you have not trained "
        "with here. If you trust it, name it with --recipe FILE.py:function."
    )
