"""What ``MODEL`` can name on the command line: a run, one of its checkpoints, or a model folder."""

import itertools
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from halfstep.checkpoint import bundle, codec, weights
from halfstep.checkpoint.bundle import Bundle
from halfstep.checkpoint.codec import Tensors
from halfstep.checkpoint.store import BEST, Store
from halfstep.engine.options import RunOptions
from halfstep.recipes.common.options import PresetOptions
from halfstep.recipes.store import config
from halfstep.recipes.store.config import RunConfig
from halfstep.report import summary
from halfstep.report.html import page
from halfstep.runtime import flags
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files
from halfstep.runtime.system.console import say

WEIGHTS = "model.safetensors"
PRETRAINED = "pretrained"
"""The folder with a transformers model's configuration, feature extractor and tokenizer."""
ENCODER = "encoder"
"""The model folder of the speaker encoder that a synthesizer is conditioned on."""

PresetOptionsT = TypeVar("PresetOptionsT", bound=PresetOptions)

_ONLY_MODEL = ("model",)


@dataclass(frozen=True)
class Saved:
    folder: Path
    """Where ``config.json`` and the recipe's own files are."""
    config: RunConfig
    weights: Tensors

    def load_into(self, model: nn.Module) -> None:
        if problem := weights.mismatch(model, self.weights):
            raise UsageError(f"The weights in {self.folder} do not fit the model: {problem}.")
        model.load_state_dict(self.weights, strict=False)

    def start(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Load the weights, and Adam's moments if the model was imported with them.

        A parameter that has grown keeps its new rows.
        """
        fresh, grown = model.state_dict(), dict(self.weights)
        for key in (key for key in grown if key in fresh and grown[key].ndim):
            grown[key] = torch.cat([grown[key], fresh[key][len(grown[key]) :].cpu()])
        replace(self, weights=grown).load_into(model)
        if not (self.folder / "optimizer.safetensors").exists():
            return
        try:
            moments = bundle.read(self.folder, ("optimizer",)).tensors["optimizer"]
        except bundle.Damaged as damage:
            raise UsageError(f"{self.folder} is damaged: {damage}. Import it again.") from None
        for name, parameter in model.named_parameters():
            if f"{name}/step" in moments:
                state = optimizer.state[parameter]
                state["step"] = moments[f"{name}/step"].to(parameter.device)
                for moment in ("exp_avg", "exp_avg_sq"):
                    known = moments[f"{name}/{moment}"]
                    state[moment] = (
                        known.mean(0, keepdim=True).to(parameter).expand_as(parameter).clone()
                    )
                    state[moment][: len(known)] = known


def home_of(path: Path) -> Path:
    """The run or model folder that ``path`` is, or is a part of."""
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give a run folder made by 'halfstep train'.")
    path = path.parent if path.name == WEIGHTS else path
    inside = path.resolve().parents[:2] if (path / bundle.STATE_FILE).exists() else ()
    for folder in (path, *inside):
        if (folder / config.FILE).is_file():
            return folder
    order = " The model comes first, before the data or the audio." * path.is_file()
    raise UsageError(f"{path} is not a run or model folder: it has no {config.FILE}.{order}")


def preset_of(model: Path) -> Any:
    """Give the preset that a model was trained with, if its recipe has presets."""
    return RunConfig.read(home_of(model)).values.get("preset")


def with_preset(options: PresetOptionsT) -> PresetOptionsT:
    """Fill in ``--preset``: that of the model in ``--from``, or else the default."""
    preset = options.preset
    if preset is None and options.start_from:
        preset = preset_of(options.start_from)
    return replace(options, preset=preset or "small")


def starting_point(options: RunOptions, recipe: str) -> tuple[Path | None, Saved | None]:
    """The folder that describes the run's model already, and that of ``--from`` if it is new."""
    if options.out and Store(options.out).steps():
        return options.out, None
    if not options.start_from:
        return None, None
    source = find(options.start_from, recipe)
    source_preset = source.config.values.get("preset")
    for name, value in flags.changed(options).items():
        flag = flags.declared(type(options))[name]
        is_same_preset = name == "preset" and value == source_preset
        if flag.set_by_source and not is_same_preset:
            raise UsageError(
                f"--from brings its own size ({source_preset}) and settings. Leave out "
                f"{flag.spelling}."
            )
    return source.folder, source


def require_new_folder(out: Path) -> None:
    files.require_writable(out, is_folder=True)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UsageError(f"{out} exists already. Give --out a new or empty folder.")


def find(path: Path, *recipes: str) -> Saved:
    """The model at ``path``, which must be of one of the ``recipes`` if any are named."""
    path = path.parent if path.name == WEIGHTS else path
    folder = home_of(path)
    described = RunConfig.read(folder)
    if recipes and described.recipe not in recipes:
        raise UsageError(f"{path} is a model of {described.recipe}, not of {' or '.join(recipes)}.")
    if not (path / WEIGHTS).exists():
        return Saved(folder, described, _best_of_run(folder))
    try:
        return Saved(folder, described, bundle.read(path, _ONLY_MODEL).tensors["model"])
    except bundle.Damaged as damage:
        raise UsageError(f"{path} is damaged: {damage}. Restore it from a copy.") from None


def _say_damage(step: int, cause: str) -> None:
    say(f"Passing over the checkpoint of step {step}, which is damaged: {cause}.")


def _best_of_run(run_dir: Path) -> Tensors:
    """``best`` if the run has not gone on since; else the best-scored checkpoint, or the newest."""
    store = Store(run_dir)
    if (run_dir / BEST).exists():
        try:
            best = bundle.read(run_dir / BEST)
            if best.state["run_step"] >= max(store.steps(), default=0):
                return best.tensors["model"]
        except bundle.Damaged as damage:
            say(f"Passing over {run_dir / BEST}, which is damaged: {damage}.")
    for step, newest in store.sound(_say_damage, _ONLY_MODEL):
        scores = codec.decode(newest.state["run"]["scores"], {})
        for at, _ in sorted(scores, key=lambda score: score[::-1]):
            with suppress(bundle.Damaged):
                found = bundle.read(store.path(at), _ONLY_MODEL)
                say(f"Using step {at}, the best that this run has validated.")
                return found.tensors["model"]
        say(f"Using step {step}, the newest.")
        return newest.tensors["model"]
    raise UsageError(f"{run_dir} holds no sound checkpoint yet. Go on with its training first.")


def average(run_dir: Path, last: int, out: Path) -> list[int]:
    """Write a model folder with the mean of the run's last checkpoints, and give their steps."""
    if last < 1:
        raise UsageError(f"--last must be 1 or more, not {last}.")
    RunConfig.read(run_dir := home_of(run_dir))
    require_new_folder(out)
    store, steps, factors = Store(run_dir), list[int](), set[int]()

    def tensors_of(step: int, found: Bundle) -> Tensors:
        steps.insert(0, step)
        factors.add(int(found.tensors["model"].get("reduction", 0)))
        if len(factors) > 1:
            raise UsageError(f"The reduction factor changed after step {step}. Lower --last.")
        return found.tensors["model"]

    chosen = itertools.islice(store.sound(_say_damage, _ONLY_MODEL), last)
    mean = weights.average(itertools.starmap(tensors_of, chosen))
    if len(steps) < last:
        raise UsageError(
            f"{run_dir} holds {len(steps)} sound checkpoint(s), fewer than --last {last}. "
            "Ask for fewer, or train with --save-every-steps."
        )
    with files.new_folder(out) as folder:
        bundle.write(folder, Bundle({"steps": steps}, {"model": mean}))
        for file in run_dir.iterdir():
            is_about_the_run = file.suffix == ".jsonl" or file.name in (page.FILE, summary.FILE)
            if file.is_file() and not is_about_the_run and not file.name.startswith("."):
                shutil.copyfile(file, folder / file.name)
        for name in (name for name in (PRETRAINED, ENCODER) if (run_dir / name).is_dir()):
            shutil.copytree(run_dir / name, folder / name)
    return steps
