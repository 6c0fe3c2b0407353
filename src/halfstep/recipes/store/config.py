"""A run's ``config.json``: what it was started with, and whether a command means the same run."""

import dataclasses
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from halfstep.engine.options import Options, flag
from halfstep.runtime.errors import UsageError, changed
from halfstep.runtime.system import files

FORMAT = 1
FILE = "config.json"

_MODELS = ("start_from", "encoder")
# Another value would mean another model, which no flag can accept.
_FIXED = (
    *("preset", "units", "start_from", "lora", "lora_rank", "language", "task", "phonemes"),
    *("encoder", "features", "sample_rate", "hop", "bands", "mode", "upsampling"),
)
# Another value needs --accept-changes.
_GUARDED = (
    "lr",
    "batch_seconds",
    "seed",
    "no_augment",
    "valid",
    "whole_window",
    "reduction",
    "no_guided_attention",
)
# Taken from the saved run when they are left out.
_REMEMBERED = (
    *_FIXED,
    *_GUARDED,
    "precision",
    "memory_limit",
    "deterministic",
    "save_every_steps",
    "lexicon",
)


@dataclass(frozen=True)
class RunConfig:
    recipe: str
    options: Options
    """With the recipe's defaults filled in, so that a later release resumes the same run."""
    default_epochs: int
    hardware: dict[str, Any]

    def write(self, run_dir: Path) -> None:
        options = dataclasses.asdict(absolute(self.options))
        del options["out"], options["accept_changes"], options["allow_commands"]
        document = {"format": FORMAT, **dataclasses.asdict(self), "options": options}
        files.write_atomically(run_dir / FILE, files.json_bytes(document))

    @classmethod
    def read(cls, run_dir: Path) -> Self:
        document = files.read_json(run_dir / FILE)
        if "recipe" not in document:
            raise UsageError(f"{run_dir} holds a {FILE} that is not a run's. Use another folder.")
        files.require_format(run_dir / FILE, document.get("format"), FORMAT)
        try:
            values: dict[str, Any] = dict(document["options"], out=run_dir, allow_commands=False)
            for name in ("data", "valid"):
                values[name] = tuple(map(Path, values[name]))
            for name in _MODELS:
                values[name] = values.get(name) and Path(values[name])
            values["upsampling"] = tuple(values.get("upsampling", ()))
            options = Options(**values)
            return cls(
                document["recipe"], options, document["default_epochs"], document["hardware"]
            )
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{run_dir / FILE} is damaged ({error!r}). Restore it.") from None

    def continued_by(self, recipe: str, asked: Options) -> Options:
        """The options to go on with: those asked for, with the gaps filled from the saved ones."""
        saved, asked, run_dir = self.options, absolute(asked), self.options.out
        if _short(recipe) != _short(self.recipe):
            raise UsageError(f"{run_dir} holds a run of {self.recipe}. Use another --out.")
        for name in (*_FIXED, *_GUARDED):
            old, new = getattr(saved, name), getattr(asked, name)
            is_gone = isinstance(new, Path) and new.resolve() == old  # a resume does not need it
            if _is_given(new) and new != old and not is_gone:
                difference = f"{flag(name)} was {_show(old)}, not {_show(new)}"
                if name in _FIXED:
                    raise UsageError(
                        f"{run_dir} holds another model: {difference}. Use another --out."
                    )
                if not asked.accept_changes:
                    raise changed(difference)
        gaps = [name for name in _REMEMBERED if not _is_given(getattr(asked, name))]
        if not (asked.steps or asked.epochs):
            gaps += ["steps", "epochs"]
        return replace(asked, **{name: getattr(saved, name) for name in gaps})


def absolute(options: Options) -> Options:
    data, valid = (tuple(map(Path.resolve, paths)) for paths in (options.data, options.valid))
    models: dict[str, Any] = {name: getattr(options, name) for name in _MODELS}
    # What does not exist is a name on the hub.
    found = {name: model.resolve() for name, model in models.items() if model and model.exists()}
    if options.lexicon not in (None, "letters"):
        found["lexicon"] = str(Path(options.lexicon).resolve())
    return replace(options, data=data, valid=valid, **found)


def _short(recipe: str) -> str:
    """A recipe file may move, with its project."""
    return Path(recipe).name


def _is_given(value: object) -> bool:
    return value is not None and value is not False and value != ()


def _show(value: object) -> str:
    if isinstance(value, tuple) and value:
        return " ".join(map(str, value))
    return str(value) if _is_given(value) else "not given"
