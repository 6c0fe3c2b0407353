"""A run's ``config.json``: what it was started with, and whether a command means the same run."""

import difflib
import hashlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from halfstep.engine import settings
from halfstep.engine.options import RunOptions
from halfstep.recipes import registry
from halfstep.recipes.function_options import Options
from halfstep.recipes.store import data_record
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError, changed_settings_error, newer_release_error
from halfstep.runtime.flags import Flag
from halfstep.runtime.system import content, files, remote

FORMAT = 1
FILE = "config.json"

OptionsT = TypeVar("OptionsT", bound=RunOptions)

_KEEPS_SAVED_VALUE = ("fixed", "guarded", "remembered")
_RUN_LENGTH = {"steps", "epochs", "time_limit"}
_SOUNDS = ("noise", "reverb")
_MISSPELLING_SIMILARITY = 0.8
_NOT_GIVEN = "not given"


@dataclass(frozen=True, kw_only=True)
class Timing:
    """What came of ``--time-limit``."""

    seconds: float
    steps: int
    """How many fit."""
    options: str
    """The digest of the options that were timed."""


@dataclass(frozen=True)
class RunConfig:
    """The content of a run or model folder's ``config.json``."""

    folder: Path
    recipe: str
    values: dict[str, Any]
    """The recipe's options by field name, with its defaults filled in."""
    default_epochs: int
    hardware: dict[str, Any]
    digests: dict[str, str] = field(default_factory=dict)
    """By field name, a hash of the model or file that a fixed flag named when the run began."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The values in use of the options that are left to the recipe. The file shows them among the
    others, but they only describe the run: a resume leaves them to the recipe again."""
    timing: Timing | None = None

    @classmethod
    def of(
        cls,
        folder: Path,
        recipe: str,
        options: RunOptions,
        default_epochs: int,
        hardware: dict[str, Any],
    ) -> Self:
        """Make the config that stores these options, with their paths made absolute."""
        options = _normalised(options)
        values = {
            name: getattr(options, name)
            for name, flag in flags.declared(type(options)).items()
            if flag.on_resume != "unsaved"
        }
        return cls(folder, recipe, values, default_epochs, hardware)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a folder's config. This runs none of its recipe's code."""
        document = files.read_json(folder / FILE)
        if "recipe" not in document:
            raise UsageError(f"{folder} holds a {FILE} that is not a run's. Use another folder.")
        files.require_format(folder / FILE, document.get("format"), FORMAT)
        try:
            values = dict(document["options"])
            left = values.keys() & set(document.get("left_to_recipe", ()))
            defaults = {name: values.pop(name) for name in sorted(left)}
            run_config = cls(
                folder=folder,
                recipe=document["recipe"],
                values=values,
                default_epochs=document["default_epochs"],
                hardware=document["hardware"],
                digests=dict(document.get("digests", {})),
                defaults=defaults,
                timing=Timing(**document["timing"]) if "timing" in document else None,
            )
            run_config._check_keys()
        except (KeyError, TypeError, ValueError) as error:
            raise _damaged(folder, error) from None
        return run_config

    def _check_keys(self) -> None:
        """Raise ``KeyError`` for an option that every run has, and refuse one that is unknown."""
        for name in ("data", "valid"):
            if name not in self.values:
                raise KeyError(name)
        if self.recipe not in registry.BUILT_IN and ":" not in self.recipe:
            raise newer_release_error(self.folder / FILE, f"the recipe '{self.recipe}'")
        if self.recipe in registry.BUILT_IN:
            known = flags.declared(Options) | registry.own_flags(self.recipe)
            for name in self.values:
                if name not in known:
                    raise _unknown_option(self.folder, name, known)
            for name, flag in registry.own_flags(self.recipe).items():
                self._check_choice(name, flag)
            for name, flag in flags.declared(RunOptions).items():
                self._check_choice(name, flag)

    def _check_choice(self, name: str, flag: Flag) -> None:
        value = self.values.get(name)
        if flag.choices and isinstance(value, str) and value not in flag.choices:
            raise newer_release_error(self.folder / FILE, f"{flag.spelling} {value}")

    def write(self) -> None:
        """Write the file, whole or not at all."""
        document = {
            "format": FORMAT,
            "recipe": self.recipe,
            "options": self.values | self.defaults,
            "default_epochs": self.default_epochs,
            "hardware": self.hardware,
        }
        if self.digests:
            document["digests"] = self.digests
        if self.defaults:
            document["left_to_recipe"] = sorted(self.defaults)
        if self.timing:
            document["timing"] = asdict(self.timing)
        files.write_atomically(self.folder / FILE, files.json_bytes(document))

    def options_as(self, options_class: type[OptionsT]) -> OptionsT:
        """Give the stored options that a class declares, with ``out`` set to this folder.

        The file may have others: format 1 also allows those of the other built-in recipes.
        """
        try:
            values = {
                name: _from_json(flag, self.values[name])
                for name, flag in flags.declared(options_class).items()
                if name in self.values and flag.on_resume != "unsaved"
            }
        except (TypeError, ValueError) as error:
            raise _damaged(self.folder, error) from None
        return options_class(**values, out=self.folder)

    def require_recipe(self, recipe: str) -> None:
        """Refuse to resume the run with another recipe. A recipe's file may have moved."""
        if Path(recipe).name != Path(self.recipe).name:
            raise UsageError(f"{self.folder} holds a run of {self.recipe}. Use another --out.")

    def resumed_with(self, options: OptionsT, given: Collection[str]) -> OptionsT:
        """Give the options to resume with, as each flag's ``on_resume`` says.

        Args:
            options: Those of the command that resumes the run.
            given: The fields that the command set. The others only have their defaults.
        """
        stored = self.options_as(type(options))
        options = _normalised(options)
        declarations = flags.declared(type(options))
        # Spelling out the value that is in use changes nothing.
        given = set(given) - {
            name for name, flag in declarations.items() if self._is_default(flag, options)
        }
        for policy in ("fixed", "guarded"):
            for name, flag in declarations.items():
                if name in given and flag.on_resume == policy:
                    self._check_change(flag, getattr(stored, name), options)

        kept = {name for name, flag in declarations.items() if flag.on_resume in _KEEPS_SAVED_VALUE}
        kept -= set(given)
        run_length = _RUN_LENGTH - settings.names_taken_by(type(options))
        if run_length & set(given):  # --epochs replaces an earlier --steps, and the reverse
            kept -= run_length
        return replace(options, **{name: getattr(stored, name) for name in kept})

    def _is_default(self, flag: Flag, options: RunOptions) -> bool:
        default = self.defaults.get(flag.name)
        if default is None or flag.on_resume == "remembered":
            return False
        return bool(getattr(options, flag.name) == (tuple(default) if flag.repeats else default))

    def _check_change(self, flag: Flag, old: object, options: RunOptions) -> None:
        new = getattr(options, flag.name)
        # The model that a run started from may have been deleted since, and is then not absolute.
        is_same_path = isinstance(new, Path) and new.resolve() == old
        if new == old or is_same_path:
            return
        # The run's record compares the data, wherever it lies.
        is_checked_later = flag.name == "valid" and (self.folder / data_record.FILE).is_file()
        is_checked_later |= flag.name in _SOUNDS and flag.gives_way
        if (is_checked_later and old) or self._has_moved(flag, old, new):
            return
        old = self.defaults.get(flag.name, old)
        difference = f"{flag.spelling} {_difference(old, new)}"
        if flag.on_resume == "fixed":
            raise UsageError(
                f"{self.folder} holds another model: {difference}. Use another --out, or leave "
                f"out {flag.spelling} to go on with this one."
            )
        if not options.accept_changes:
            raise changed_settings_error(difference, f"Leave out {flag.spelling} to keep that")

    def _has_moved(self, flag: Flag, old: object, new: object) -> bool:
        """Tell whether two paths, or lists of them, name the same content."""
        if isinstance(old, tuple) and isinstance(new, tuple):
            pairs = zip(old, new, strict=False)
            return len(old) == len(new) and all(self._has_moved(flag, *pair) for pair in pairs)
        if not isinstance(old, Path) or not isinstance(new, Path) or not old.is_absolute():
            return False
        digest = self.digests.get(flag.name)
        if new.exists() and (digest or old.exists()):
            return content.digest_of_path(new) == (digest or content.digest_of_path(old))
        # Nothing is left to compare: the run has stored no digest, or the model has been deleted.
        return not old.exists() and new.name == old.name


def digests_of(options: RunOptions) -> dict[str, str]:
    """Hash what the fixed flags name on this disk, such as the model in ``--from``."""
    digests = {}
    for name, flag in flags.declared(type(options)).items():
        value = getattr(options, name)
        if flag.on_resume == "fixed" and isinstance(value, Path) and value.exists():
            digests[name] = content.digest_of_path(value)
    return digests


def digest_of_options(options: RunOptions) -> str:
    """Hash the options that a run stores."""
    config = RunConfig.of(Path(), recipe="", options=options, default_epochs=0, hardware={})
    return hashlib.sha256(files.json_bytes(config.values)).hexdigest()


def _normalised(options: OptionsT) -> OptionsT:
    """Give the options so that they mean the same from any working folder."""
    values = {}
    for name, flag in flags.declared(type(options)).items():
        value = getattr(options, name)
        if value is None or flag.on_resume == "unsaved":
            continue
        if flag.normalise:
            values[name] = flag.normalise(value)
        elif flag.value_type is Path and flag.repeats:
            values[name] = tuple(map(remote.resolved, value))
        elif flag.value_type is Path and (value.exists() or not flag.may_be_hub_name):
            values[name] = value.resolve()
    return replace(options, **values)


def _from_json(flag: Flag, value: Any) -> Any:
    if value is None:
        if flag.default is not None:
            raise TypeError(f"{flag.name} is null")
        return None
    if flag.value_type is Path:
        return tuple(Path(part) for part in value) if flag.repeats else Path(value)
    return tuple(value) if flag.repeats else value


def _difference(old: object, new: object) -> str:
    """Say how a flag's value has changed, in words that follow its name."""
    if _shown(old) == _NOT_GIVEN:
        return "was not given then, and is " + ("now" if new is True else f"{_shown(new)} now")
    if isinstance(old, float):  # a recipe may have computed it
        rounded = float(f"{old:.6g}")
        old = old if rounded == new else rounded
    if _shown(new) == _NOT_GIVEN:
        return f"was {_shown(old)}, and is unset now"
    return f"was {_shown(old)}, not {_shown(new)}"


def _shown(value: object) -> str:
    if value is None or value is False or value == ():
        return _NOT_GIVEN
    if isinstance(value, tuple | list):
        return " ".join(str(part) for part in value)
    return str(value)


def _unknown_option(folder: Path, name: str, known: Collection[str]) -> UsageError:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=_MISSPELLING_SIMILARITY)
    if nearest and abs(len(nearest[0]) - len(name)) <= 1:
        return UsageError(
            f"{folder / FILE} is damaged, if its '{name}' should be '{nearest[0]}'. Otherwise it "
            "is from a newer halfstep: upgrade halfstep to open it."
        )
    return newer_release_error(folder / FILE, f"the option '{name}'")


def _damaged(folder: Path, error: Exception) -> UsageError:
    return UsageError(f"{folder / FILE} is damaged ({error!r}). Restore it.")
