"""Finding a recipe by name: a built-in one, or a user's ``my_file.py:function``."""

import hashlib
import importlib
import importlib.util
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from halfstep.checkpoint.store import Store
from halfstep.engine.options import Options
from halfstep.engine.recipe import Recipe
from halfstep.recipes import saved
from halfstep.runtime import files, hardware, seeding, world
from halfstep.runtime.errors import UsageError, unknown

BUILT_IN = {"conformer": "halfstep.recipes.conformer.recipe"}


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
        return importlib.import_module(BUILT_IN[name]).build
    file, _, function = name.rpartition(":")
    path = Path(file)
    # Under its own name and with its folder on the path, so that spawned workers can import it.
    module_name = path.stem
    if (taken := sys.modules.get(module_name)) and getattr(taken, "__file__", None) != file:
        module_name = f"halfstep_recipe_{path.stem}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    if not callable(getattr(module, function, None)):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == module_name]
        raise unknown(f"function in {path.name} named", function, own)
    return getattr(module, function)


def build(name: str, options: Options) -> Recipe:
    """Call the recipe's function, seeded, with the device and the seed filled in."""
    function, device = _function(canonical(name)), hardware.pick_device(options.device)
    options = replace(options, device=str(device), seed=options.seed or 0)
    seed = seeding.derive(options.seed or 0)
    with world.join(device).first_goes_first(), seeding.seeded(seed, device):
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
