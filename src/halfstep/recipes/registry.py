"""Finding a recipe by name: a built-in one, or a user's ``my_file.py:name``.

This imports no torch until a spec is asked for, so that help and completion are quick.
"""

import ast
import importlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from halfstep.engine import settings
from halfstep.engine.options import RunOptions
from halfstep.recipes.function_options import Options
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError, unknown_name_error
from halfstep.runtime.flags import Flag

if TYPE_CHECKING:
    from halfstep.recipes.capabilities import LoadedModel
    from halfstep.recipes.spec import RecipeSpec


class BuiltIn(NamedTuple):
    """Where a built-in recipe is."""

    folder: str
    """A package beside this file. Its ``recipe.py`` defines ``SPEC``, a ``RecipeSpec``."""
    options: str
    """The name of ``SPEC.options`` in the folder's ``options.py``, which imports no torch."""


BUILT_IN = {
    "conformer": BuiltIn("conformer", "ConformerOptions"),
    "conformer-mmi": BuiltIn("mmi", "MmiOptions"),
    "conformer-rnnt": BuiltIn("rnnt", "RnntOptions"),
    "wav2vec2": BuiltIn("wav2vec2", "Wav2Vec2Options"),
    "whisper": BuiltIn("whisper", "WhisperOptions"),
    "pretrained": BuiltIn("pretrained", "PretrainedOptions"),
    "tacotron2": BuiltIn("tacotron2", "Tacotron2Options"),
    "tacotron": BuiltIn("tacotron", "TacotronOptions"),
    "vits": BuiltIn("vits", "VitsOptions"),
    "wavernn": BuiltIn("wavernn", "WaveRnnOptions"),
    "hifigan": BuiltIn("hifigan", "HiFiGanOptions"),
    "speaker-encoder": BuiltIn("speaker_encoder", "SpeakerEncoderOptions"),
}

_BY_OTHER_NAME = {
    "piper": "vits",
    "ge2e": "speaker-encoder",
    "hubert": "wav2vec2",
    "wavlm": "wav2vec2",
    "parakeet": "pretrained",
}
"""The recipes that train these models and programs."""


def canonical(name: str) -> str:
    """Give a recipe's name as a run stores it, which means the same from any working folder."""
    if name in BUILT_IN:
        return name
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        if name.endswith(".py"):
            raise UsageError(f"Name the recipe's function or spec too, as in {name}:function.")
        meant = _BY_OTHER_NAME.get(name.lower())
        if meant:
            raise UsageError(f"There is no recipe '{name}'. Did you mean '{meant}'?")
        raise unknown_name_error("recipe", name, [*BUILT_IN, "my_file.py:function"])
    if not Path(file).is_file():
        raise UsageError(f"The recipe file {file} does not exist.")
    return f"{Path(file).resolve()}:{attribute}"


def spec(name: str) -> "RecipeSpec[Any]":
    """Import a recipe and give its spec. For a user's recipe, this runs the user's file."""
    if name not in BUILT_IN:
        from halfstep.recipes import user_recipes

        return user_recipes.spec(canonical(name))
    module = importlib.import_module(f"halfstep.recipes.{BUILT_IN[name].folder}.recipe")
    built_in: RecipeSpec[Any] = module.SPEC
    return built_in


def options_class(name: str) -> type[RunOptions]:
    """Give the dataclass that declares a recipe's flags."""
    if name not in BUILT_IN:
        return Options if _is_plain_function(canonical(name)) else spec(name).options
    module = importlib.import_module(f"halfstep.recipes.{BUILT_IN[name].folder}.options")
    declared_in: type[RunOptions] = getattr(module, BUILT_IN[name].options)
    return declared_in


def _is_plain_function(name: str) -> bool:
    """Tell, without running a user's file, that it defines the recipe with a bare ``def``.

    Such a file runs only where it trains: not for ``--help``, nor in the launcher of ``--devices``.
    """
    file, _, attribute = name.rpartition(":")
    for statement in ast.parse(Path(file).read_bytes(), file).body:
        if isinstance(statement, ast.FunctionDef) and statement.name == attribute:
            return not statement.decorator_list
    return False


def own_flags(name: str) -> dict[str, Flag]:
    """Give the flags that a recipe has beside those of every run, by field name."""
    declared_in = options_class(name)
    common = flags.declared(RunOptions).keys() - settings.names_taken_by(declared_in)
    declarations = flags.declared(declared_in)
    return {field: flag for field, flag in declarations.items() if field not in common}


def options_for(name: str, values: Mapping[str, Any]) -> Any:
    """Make a recipe's options from values by field name. Another recipe's flag is refused."""
    declared_in = options_class(name)
    for field in values:
        if field not in flags.declared(declared_in):
            takers = [other for other in BUILT_IN if field in own_flags(other)]
            raise foreign_flag_error(name, own_flags(takers[0])[field], takers)
    return declared_in(**values)


def foreign_flag_error(name: str, flag: Flag, takers: Iterable[str]) -> UsageError:
    """Make the error for a flag that only the recipes in ``takers`` have."""
    return UsageError(f"{flag.spelling} is for {', '.join(takers)}, not {name}. Leave it out.")


def offering(capability: "type[LoadedModel]") -> list[str]:
    """Give the built-in recipes whose models have a capability, for an error message."""
    return [name for name in BUILT_IN if spec(name).offers(capability)]
