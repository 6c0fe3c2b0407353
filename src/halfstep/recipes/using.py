"""Putting a saved model to work, whether its recipe is built in or a user's."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfstep.data import audio, check
from halfstep.data.layouts.splits import Reader
from halfstep.data.plan import Cut, EpochPlan
from halfstep.data.recordings import Recordings
from halfstep.data.units import normalise
from halfstep.data.waveform import Waveform
from halfstep.decoding.words import Word
from halfstep.engine import failures
from halfstep.engine.diagnosis import doctor
from halfstep.engine.options import Options
from halfstep.engine.recipe import Recipe
from halfstep.engine.selection import validate
from halfstep.engine.sizing import CPU_MAX_DURATION
from halfstep.precision.formats import FP32
from halfstep.recipes import corpora, pretrained, recognition, registry, saved
from halfstep.recipes.config import Config
from halfstep.report.diagnosis import Diagnosis
from halfstep.runtime import files, hardware, world
from halfstep.runtime.errors import UsageError

MAX_STREAMED_SECONDS = 24 * 3600
MAX_WHOLE_SECONDS = 4 * 3600
"""For a user's recipe, whose ``transcribe`` gets the whole file."""


def recipe_of(model: Path, given: str | None = None) -> str:
    if pretrained.is_foreign(model):
        return pretrained.recipe_of(model.as_posix())
    return registry.trusted(Config.read(saved.home_of(model)).recipe, given)


def load(model: Path, options: Options, name: str | None = None) -> Any:
    """A built-in recipe's model, in evaluation mode on ``options.device``."""
    name = name or recipe_of(model)
    if name not in registry.BUILT_IN:
        raise UsageError(f"{model} is a model of your own recipe, which this command cannot use.")
    registry.refuse_unused(name, options)
    hardware.tune_process()
    device = hardware.pick_device(options.device)
    return registry.module(name).load(model, replace(options, device=str(device)))


def in_fp32(model: nn.Module) -> AbstractContextManager[None]:
    """The arithmetic that validation has, so that the scores are the same."""
    return FP32.kernels(model, next(model.parameters()).device)


def _rebuild(model: Path, name: str, **changes: Any) -> Recipe:
    found = saved.find(model)
    recipe = registry.build(name, replace(found.config.options, start_from=None, **changes))
    found.load_into(recipe.model)
    return recipe


def evaluate(
    model: Path, options: Options, split: str | None = None, recipe: str | None = None
) -> dict[str, float]:
    """Score the model on ``options.data``."""
    name = recipe_of(model, recipe)
    if name in registry.BUILT_IN:
        world.join(hardware.pick_device(options.device))
        loaded = load(model, options, name)
        with torch.no_grad(), in_fp32(loaded.model):
            if isinstance(loaded, recognition.Recogniser):
                return recognition.evaluate(loaded, options, split)
            scores: dict[str, float] = registry.module(name).evaluate(loaded, options, split)
            return scores
    if split:
        raise UsageError(f"{name} reads its own data, so --split has no meaning. Leave it out.")
    built = _rebuild(model, name, valid=options.data, device=options.device)
    if built.evaluate is None:
        raise UsageError(f"{name} cannot be evaluated. Give its Recipe an 'evaluate'.")
    return validate(built)


def transcriber(
    model: Path, options: Options, recipe: str | None, timed: bool
) -> Callable[[Path], list[Word]]:
    """A function from an audio file to its words. It raises ``BadAudio``."""
    name = recipe_of(model, recipe)
    if name in registry.BUILT_IN:
        if not isinstance(loaded := load(model, options, name), recognition.Recogniser):
            raise UsageError(f"{model} is a {name} model, which does not recognise speech.")

        def streamed(path: Path) -> list[Word]:
            blocks = audio.stream(path, loaded.sample_rate, MAX_STREAMED_SECONDS)
            with in_fp32(loaded.model):
                return list(recognition.transcribe(loaded, blocks, timed))

        return streamed
    if timed:
        raise UsageError(f"{name} gives text without times. Use --format text.")
    built = _rebuild(model, name, device=options.device)
    if (transcribe := built.transcribe) is None:
        raise UsageError(f"{name} cannot transcribe. Give its Recipe a 'transcribe'.")
    built.model.eval()
    return torch.no_grad()(
        lambda path: [Word(transcribe(built.model, *audio.read(path, MAX_WHOLE_SECONDS)))]
    )


def export(model: Path, out: Path) -> None:
    """Write a folder for transformers. It appears whole or not at all."""
    saved.require_new_folder(out)
    if not hasattr(loaded := load(model, Options(device="cpu")), "export"):
        raise UsageError(
            f"transformers has no class for {model}; only wav2vec2 and whisper can be exported. "
            f"Its weights are in {saved.WEIGHTS} files, which any PyTorch program can read."
        )
    partial = (whole := out.resolve()).with_name(f".{whole.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        loaded.export(partial)
        for path in partial.iterdir():
            files.sync(path)
        if whole.exists():
            whole.rmdir()
        partial.rename(whole)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def replay(failure: Path, device: str | None, recipe: str | None) -> str | None:
    """See a saved bad batch fail again. A built-in recipe does not need its corpus for that."""
    folder = saved.home_of(failure)
    described = Config.read(folder)
    name = registry.trusted(described.recipe, recipe)
    if name in registry.BUILT_IN:
        parts = registry.module(name).skeleton(folder, hardware.pick_device(device))
        return failures.replay(failure, *parts)
    built = registry.build(name, replace(described.options, device=device))
    return failures.replay(failure, built.model, built.loss, built.split)


def examine(options: Options, name: str | None) -> check.Checked:
    """Every utterance of every split, under the checks of a built-in recipe if one is named."""
    if name and registry.canonical(name) not in registry.BUILT_IN:
        raise UsageError(f"{name} reads its own data, so 'check' cannot know its rules.")
    needs_text = name is None or registry.BUILT_IN[name].needs_text
    corpus = Reader(options.allow_commands, needs_text).split(options.data, "all", or_all=True)
    utterances = corpus.utterances
    if name:
        found = registry.module(name).examine(utterances, registry.with_defaults(name, options))
    elif options.start_from:
        raise UsageError("--from needs --recipe too.")
    else:
        sources, texts = [u.audio for u in utterances], [u.text for u in utterances]
        lengths = corpora.cache(options).features(sources, Waveform(), lengths_only=True)
        found = Recordings(utterances, lengths, [normalise(text, "lower") for text in texts])
    return check.Checked(check.measured(found), corpus.problems + found.problems)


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
