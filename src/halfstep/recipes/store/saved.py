"""What ``MODEL`` can name on the command line: a run, one of its checkpoints, or a model folder."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from halfstep.checkpoint import bundle, codec, weights
from halfstep.checkpoint.bundle import Bundle
from halfstep.checkpoint.codec import Tensors
from halfstep.checkpoint.store import BEST, CheckpointStore
from halfstep.engine.options import RunOptions
from halfstep.engine.step.optimizers import OneOrNamed, by_name, parameters_of
from halfstep.precision.formats import FP32, Numerics
from halfstep.recipes.common.options import PresetOptions
from halfstep.recipes.store import config, data_record
from halfstep.recipes.store.config import RunConfig
from halfstep.report import summary
from halfstep.report.html import page
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files
from halfstep.runtime.system.console import say, warn

WEIGHTS = "model.safetensors"
PRETRAINED = "pretrained"
"""The folder with a transformers model's configuration, feature extractor and tokenizer."""
ENCODER = "encoder"
"""The model folder of the speaker encoder that a synthesizer is conditioned on."""

PresetOptionsT = TypeVar("PresetOptionsT", bound=PresetOptions)

_ONLY_MODEL = ("model",)
_ABOUT_THE_RUN = (page.FILE, summary.FILE, data_record.FILE)


@dataclass(frozen=True)
class SavedModel:
    """A trained model as it is stored: its folder, its config and its weights."""

    folder: Path
    """Where ``config.json`` and the recipe's own files are."""
    config: RunConfig
    weights: Tensors

    def load_into(self, model: nn.Module) -> None:
        """Copy the weights into a model, or say why they do not fit it."""
        problem = weights.mismatch(model, self.weights)
        if problem:
            raise UsageError(f"The weights in {self.folder} do not fit the model: {problem}.")
        model.load_state_dict(self.weights, strict=False)

    def warm_start(self, model: nn.Module, optimizer: OneOrNamed) -> None:
        """Start a new run from these weights, and from Adam's moments if they were imported too.

        A parameter that has grown, as a head does for new characters, keeps its new rows.
        """
        initial = model.state_dict()
        grown = dict(self.weights)
        for key, stored in self.weights.items():
            if key in initial and stored.ndim:
                new_rows = initial[key][len(stored) :].cpu()
                grown[key] = torch.cat([stored, new_rows])
        replace(self, weights=grown).load_into(model)
        if (self.folder / "optimizer.safetensors").exists():
            self._load_moments(model, optimizer)

    def _load_moments(self, model: nn.Module, optimizer: OneOrNamed) -> None:
        try:
            moments = bundle.read(self.folder, ("optimizer",)).tensors["optimizer"]
        except bundle.DamagedError as damage:
            raise UsageError(f"{self.folder} is damaged: {damage}. Import it again.") from None
        owners = {
            parameter: member
            for member in by_name(optimizer).values()
            for parameter in parameters_of(member)
        }
        for name, parameter in model.named_parameters():
            if f"{name}/step" not in moments or parameter not in owners:
                continue
            state = owners[parameter].state[parameter]
            state["step"] = moments[f"{name}/step"].to(parameter.device)
            for moment in ("exp_avg", "exp_avg_sq"):
                stored = moments[f"{name}/{moment}"]
                mean_row = stored.mean(0, keepdim=True).to(parameter)  # for any new rows
                state[moment] = mean_row.expand_as(parameter).clone()
                state[moment][: len(stored)] = stored


class StartingPoint(NamedTuple):
    """What a run's model is made from. A new run without ``--from`` has neither part."""

    folder: Path | None
    """Describes the model: the run's own folder on a resume, or else that of ``--from``."""
    source: SavedModel | None
    """The model in ``--from``, if the run is new."""


def folder_of(path: Path) -> Path:
    """Give the run or model folder that ``path`` is, or is a part of."""
    if files.is_missing(path):
        raise UsageError(
            f"{path} does not exist. Give a folder made by 'halfstep train' or 'import'."
        )
    if path.name == WEIGHTS:
        path = path.parent
    candidates = [path]
    if (path / bundle.STATE_FILE).exists():  # as in RUN/best or RUN/checkpoints/STEP
        candidates += path.resolve().parents[:2]
    for folder in candidates:
        if (folder / config.FILE).is_file():
            return folder
    raise UsageError(
        f"{path} is not a run or model folder: it has no {config.FILE}. If it is the data or the "
        "audio, the model comes before it."
    )


def preset_of(model: Path) -> Any:
    """Give the preset that a model was trained with, if its recipe has presets."""
    return RunConfig.read(folder_of(model)).values.get("preset")


def numerics_of(model: Path) -> Numerics:
    """Give the precision and the pinned modules of a run's newest checkpoint, or else fp32."""
    store = CheckpointStore(folder_of(model))
    for _step, checkpoint in store.intact(on_damage=lambda _step, _cause: None, only=()):
        state = checkpoint.state["run"]
        return Numerics(state["precision"] or "fp32", frozenset(state["pins"]))
    return FP32


def with_preset(options: PresetOptionsT) -> PresetOptionsT:
    """Fill in ``--preset``: that of the model in ``--from``, or else the default."""
    preset = options.preset
    if preset is None and options.start_from:
        preset = preset_of(options.start_from)
    return replace(options, preset=preset or "small")


def is_resumed(options: RunOptions) -> bool:
    """Tell whether ``--out`` holds a checkpoint, from which the run goes on."""
    return options.out is not None and bool(CheckpointStore(options.out).steps())


def starting_point(options: RunOptions, *recipes: str) -> StartingPoint:
    """Find what describes a run's model. Flags that ``--from`` would override are refused."""
    if is_resumed(options):
        return StartingPoint(options.out, source=None)
    if not options.start_from:
        return StartingPoint(folder=None, source=None)
    if isinstance(options, PresetOptions) and files.is_missing(options.start_from):
        raise UsageError(f"{options.start_from} does not exist. Give --from {options.sources}.")
    source = read_model(options.start_from, *recipes)
    refuse_flags_set_by_source(options, source.config.values.get("preset"))
    return StartingPoint(source.folder, source)


def refuse_flags_set_by_source(options: RunOptions, source_preset: str | None = None) -> None:
    """Refuse the flags whose values the model in ``--from`` decides. Its preset may be given."""
    size = f"size ({source_preset})" if source_preset else "size"
    for name, value in flags.changed(options).items():
        flag = flags.declared(type(options))[name]
        is_same_preset = name == "preset" and value == source_preset
        if flag.set_by_source and not is_same_preset:
            raise UsageError(
                f"--from brings its own {size} and settings. Leave out {flag.spelling}."
            )


def require_new_folder(out: Path) -> None:
    """Refuse an ``--out`` that cannot be written, or that holds something already."""
    files.require_writable(out, is_folder=True)
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if out.exists() and not is_empty_folder:
        raise UsageError(f"{out} exists already. Give --out a new or empty folder.")


def read_model(path: Path, *recipes: str) -> SavedModel:
    """Read the model at ``path``, which must be of one of the ``recipes`` if any are named."""
    if path.name == WEIGHTS:
        path = path.parent
    folder = folder_of(path)
    run_config = RunConfig.read(folder)
    if recipes and run_config.recipe not in recipes:
        wanted = " or ".join(recipes)
        raise UsageError(f"{path} is a model of {run_config.recipe}, not of {wanted}.")
    if not (path / WEIGHTS).exists() and not (path / bundle.STATE_FILE).exists():
        return SavedModel(folder, run_config, _best_weights(folder))
    try:
        return SavedModel(folder, run_config, bundle.read(path, _ONLY_MODEL).tensors["model"])
    except bundle.DamagedError as damage:
        raise UsageError(f"{path} is damaged: {damage}. Restore it from a copy.") from None


def intact_checkpoints(run_dir: Path) -> Iterator[tuple[int, Bundle]]:
    """Yield each step with its weights and state, newest first. Damaged ones are named."""

    def say_damage(step: int, cause: str) -> None:
        warn(f"Skipping the checkpoint of step {step}, which is damaged: {cause}.")

    return CheckpointStore(run_dir).intact(say_damage, _ONLY_MODEL)


def _best_weights(run_dir: Path) -> Tensors:
    """Give the weights in ``best``, or if the run has gone on since, its best or newest ones."""
    store = CheckpointStore(run_dir)
    if (run_dir / BEST).exists():
        try:
            best = bundle.read(run_dir / BEST)
            if best.state["run_step"] >= max(store.steps(), default=0):
                return best.tensors["model"]
        except bundle.DamagedError as damage:
            warn(f"Skipping {run_dir / BEST}, which is damaged: {damage}.")

    intact = next(intact_checkpoints(run_dir), None)
    if intact is None:
        raise UsageError(f"{run_dir} holds no intact checkpoint yet. Resume its training first.")
    newest_step, newest = intact
    scores = codec.decode(newest.state["run"]["scores"], {})
    for _score, step in sorted((score, step) for step, score in scores):
        with suppress(bundle.DamagedError):
            checkpoint = bundle.read(store.path(step), _ONLY_MODEL)
            say(f"Using step {step}, the best that this run has validated.")
            return checkpoint.tensors["model"]
    say(f"Using step {newest_step}, the newest.")
    return newest.tensors["model"]


def average(run_dir: Path, last: int, out: Path) -> list[int]:
    """Write a model folder with the mean of the run's last checkpoints, and give their steps."""
    if last < 1:
        raise UsageError(f"--last must be 1 or more, not {last}.")
    run_dir = folder_of(run_dir)
    RunConfig.read(run_dir)  # refuses a folder that is not a run's
    require_new_folder(out)
    steps: list[int] = []

    def weights_of_each() -> Iterator[Tensors]:
        """Yield each checkpoint's weights, so that one is in memory at a time."""
        reduction_factors = set()
        for step, checkpoint in itertools.islice(intact_checkpoints(run_dir), last):
            steps.insert(0, step)
            reduction_factors.add(int(checkpoint.tensors["model"].get("reduction", 0)))
            if len(reduction_factors) > 1:
                raise UsageError(f"The reduction factor changed after step {step}. Lower --last.")
            yield checkpoint.tensors["model"]

    mean = weights.average(weights_of_each())
    if len(steps) < last:
        raise UsageError(
            f"{run_dir} holds {len(steps)} intact checkpoint(s), fewer than --last {last}. "
            "Ask for fewer, or train with --save-every-steps."
        )
    with files.new_folder(out) as folder:
        bundle.write(folder, Bundle({"steps": steps}, {"model": mean}))
        _copy_description(run_dir, folder)
    return steps


def _copy_description(run_dir: Path, folder: Path) -> None:
    """Copy all that describes the run's model, and none of its logs or its report."""
    for file in run_dir.iterdir():
        is_about_the_run = file.suffix == ".jsonl" or file.name in _ABOUT_THE_RUN
        if file.is_file() and not is_about_the_run and not file.name.startswith("."):
            shutil.copyfile(file, folder / file.name)
    for name in (PRETRAINED, ENCODER):
        if (run_dir / name).is_dir():
            shutil.copytree(run_dir / name, folder / name)
