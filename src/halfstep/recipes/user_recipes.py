"""Importing a user's recipe from ``my_file.py:name``, and knowing whether the user trusts it."""

import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from halfstep.engine.options import RunOptions
from halfstep.recipes.function_options import Options
from halfstep.recipes.spec import RecipeSpec
from halfstep.recipes.store import saved
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError, unknown_name_error
from halfstep.runtime.system import files, hardware


def spec(name: str) -> RecipeSpec[Any]:
    """Give the spec that ``/path/my_file.py:name`` names. A plain function is given one."""
    file, _, attribute = name.rpartition(":")
    path = Path(file)
    module = _import(path, path.read_bytes())
    named = getattr(module, attribute, None)
    if isinstance(named, RecipeSpec):
        _require_usable(named, name)
        return named
    if callable(named):
        return RecipeSpec(options=Options, build=named, defaults=_with_preset_of_source)
    candidates = [
        key
        for key, value in vars(module).items()
        if isinstance(value, RecipeSpec) or getattr(value, "__module__", "") == module.__name__
    ]
    raise unknown_name_error(f"function or spec in {path.name} named", attribute, candidates)


def trust(name: str) -> None:
    """Remember that this user has asked for that recipe's code to be run."""
    with suppress(OSError):
        files.write_atomically(_trust_mark(name), name.encode())


def is_trusted(name: str) -> bool:
    """Tell whether this user has trained with that recipe on this machine."""
    return _trust_mark(name).exists()


def _trust_mark(name: str) -> Path:
    return files.cache_dir() / "recipes" / hashlib.sha256(name.encode()).hexdigest()


@functools.lru_cache(maxsize=1)
def _import(path: Path, _content: bytes) -> ModuleType:
    """Run the file, once for as long as its content stays the same."""
    hardware.tune_process()  # before the file can start torch's threads, which inherit settings
    # Under its own name and with its folder on the path, so that spawned workers can import it.
    module_name = path.stem
    namesake = sys.modules.get(module_name)
    if namesake and getattr(namesake, "__file__", None) != str(path):
        module_name = f"halfstep_recipe_{path.stem}"
    module_spec = importlib.util.spec_from_file_location(module_name, path)
    assert module_spec is not None and module_spec.loader is not None
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[module_name] = module
    sys.path.insert(0, str(path.parent))
    module_spec.loader.exec_module(module)
    return module


def _require_usable(recipe: RecipeSpec[Any], name: str) -> None:
    """Refuse mistakes that would otherwise show only after training, or not at all."""
    options = recipe.options
    if not (isinstance(options, type) and issubclass(options, RunOptions)):
        raise UsageError(f"The options of {name} must be halfstep.RunOptions, or a subclass of it.")
    not_fields = _settings_that_are_not_fields(options)
    if not_fields:
        raise UsageError(
            f"{options.__name__}.{not_fields[0]} is not a field. Give it a type, and decorate its "
            "class with @dataclass(frozen=True, kw_only=True)."
        )
    for declaration in flags.declared(options).values():
        if declaration.is_required:
            raise UsageError(f"{options.__name__}.{declaration.name} needs a default, or None.")
    if recipe.loaded is not None and inspect.isabstract(recipe.loaded):
        missing = ", ".join(sorted(recipe.loaded.__abstractmethods__))
        raise UsageError(f"{recipe.loaded.__name__} in {name} must define: {missing}.")


def _settings_that_are_not_fields(options: type[RunOptions]) -> list[str]:
    """Give the attributes that were meant as flags, but lack a type or the class's decorator."""
    members = dict(inspect.getmembers(options))
    names = [name for name, value in members.items() if isinstance(value, dataclasses.Field)]
    fields = {field.name for field in dataclasses.fields(options)}
    for name, annotation in inspect.get_annotations(options).items():
        if name not in fields and "ClassVar" not in str(annotation):
            names.append(name)
    return names


def _with_preset_of_source(options: Options) -> Options:
    """Take the size of the model in ``--from``, whose weights must fit."""
    if options.preset or not (options.start_from and options.start_from.exists()):
        return options
    return replace(options, preset=saved.preset_of(options.start_from))
