"""The base of every command, and the flags that several have."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from halfstep.engine.options import RunOptions
from halfstep.recipes import registry
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import Flag, Flags, argument, flag


@dataclass(frozen=True, kw_only=True)
class Command(Flags, ABC):
    """A command. Its docstring is its help, and its fields are its own flags.

    It can also take flags that runs and recipes declare, whose values come in the ``Invocation``.
    """

    name: ClassVar[str]
    run_flags: ClassVar[tuple[str, ...]] = ()
    """The fields of ``RunOptions`` that it takes."""
    builds_recipe: ClassVar[bool] = False
    """Whether it takes all the flags of the recipe that its field ``recipe`` names."""

    @abstractmethod
    def run(self, invocation: "Invocation") -> None:
        """Do the command's work."""

    @classmethod
    def recipe_flags(cls, recipe: str | None) -> dict[str, Flag]:
        """Give the flags of runs and of a recipe that the command takes, by field name.

        With no recipe, as before a model is opened, those of all built-in recipes are taken.
        """
        declarations = flags.declared(registry.options_class(recipe) if recipe else RunOptions)
        taken = {name: declarations[name] for name in cls.run_flags if name in declarations}
        if recipe is None:
            return taken | cls._flags_of_built_in_recipes()
        heading = recipe if recipe in registry.BUILT_IN else "recipe"
        for name, declaration in registry.own_flags(recipe).items():
            if cls.builds_recipe or cls.name in declaration.also_for:
                taken[name] = replace(declaration, group=heading)
        return taken

    @classmethod
    def _flags_of_built_in_recipes(cls) -> dict[str, Flag]:
        """Give the flags whose ``also_for`` names this command, grouped by their recipes."""
        taken: dict[str, Flag] = {}
        for recipe in registry.BUILT_IN:
            for name, declaration in registry.own_flags(recipe).items():
                if cls.name in declaration.also_for:
                    heading = f"{taken[name].group}, {recipe}" if name in taken else recipe
                    taken[name] = replace(declaration, group=heading)
        return taken


@dataclass(frozen=True)
class Invocation:
    """How a command was called."""

    command: type[Command]
    arguments: Sequence[str]
    """The whole command line, after ``halfstep``."""
    values: Mapping[str, Any]
    """The values that were given for the command's ``recipe_flags``, by field name."""

    @property
    def given(self) -> set[str]:
        """The fields of those flags that were given a value, even if that is their default."""
        return {name for name, value in self.values.items() if value != ()}

    def run_options(self) -> RunOptions:
        """Give the values of the flags that every run has, without any recipe's."""
        common = flags.declared(RunOptions)
        return RunOptions(**{name: value for name, value in self.values.items() if name in common})

    def options_for(self, recipe: str) -> RunOptions:
        """Give the values as a recipe's options. A flag that it does not take here is refused."""
        taken = self.command.recipe_flags(recipe)
        for name in self.values:
            if name not in taken:
                raise foreign_flag_error(self.command, name, recipe)
        options: RunOptions = registry.options_for(recipe, self.values)
        return options


def foreign_flag_error(command: type[Command], name: str, recipe: str) -> UsageError:
    """Make the error for a flag that the command takes only with other recipes."""
    takers = [other for other in registry.BUILT_IN if name in command.recipe_flags(other)]
    return registry.foreign_flag_error(recipe, command.recipe_flags(takers[0])[name], takers)


@dataclass(frozen=True, kw_only=True)
class RecipeCommand(Command):
    """A command that builds a recipe."""

    builds_recipe = True

    recipe: str = argument(
        "RECIPE",
        help=f"{', '.join(registry.BUILT_IN)}, or your own as my_file.py:name. With a recipe, "
        "--help lists its own flags too.",
        suggestions=tuple(registry.BUILT_IN),
    )


@dataclass(frozen=True, kw_only=True)
class RunFolderCommand(Command):
    """A command that opens a folder which a user's recipe may have made."""

    recipe: str | None = flag(
        None,
        help="The my_file.py:name that made the run, if it was not trained on this machine.",
    )


@dataclass(frozen=True, kw_only=True)
class ModelCommand(RunFolderCommand):
    """A command that uses a trained model."""

    model: Path = argument(
        "MODEL",
        help="A run folder, one of its checkpoints, a model folder, or a name on the hub.",
    )


@dataclass(frozen=True, kw_only=True)
class JsonFlag(Flags):
    """For a command whose results a script may read."""

    json: bool = flag(False, help="Print the results as JSON. Error rates are in percent.")


@dataclass(frozen=True, kw_only=True)
class SplitFlag(Flags):
    """For a command that scores a model on a part of a corpus."""

    split: str | None = flag(
        None,
        help="The split to score on: train, dev, test, all, or a name such as test-clean. By "
        "default test, or all of a corpus that has no splits.",
        suggestions=("train", "dev", "test", "all"),
    )


@dataclass(frozen=True, kw_only=True)
class SeedFlag(Flags):
    """For a command that generates audio."""

    seed: int = flag(0, help="The same seed gives the same audio.", at_least=0, at_most=2**64 - 1)


def require(values: Sized, what: str) -> None:
    """Refuse an argument that takes several values and was given none."""
    if not values:
        raise UsageError(f"Give {what}.")
