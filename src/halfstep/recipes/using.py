"""Putting a saved model to work, whether its recipe is built in or a user's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfstep.data import audio
from halfstep.data.batching.plan import EpochPlan, MicroBatcher
from halfstep.data.corpus import check
from halfstep.data.corpus.layouts.splits import Reader
from halfstep.data.corpus.utterance import Corpus, Utterance
from halfstep.decoding.words import Guess, Word
from halfstep.engine.autotune.batch_size import CPU_MAX_DURATION, find_max_duration
from halfstep.engine.autotune.doctor import doctor
from halfstep.engine.options import Options
from halfstep.engine.recipe import Recipe
from halfstep.engine.recovery import bad_batches
from halfstep.engine.run.selection import validate
from halfstep.engine.step.runner import PassConfig, Runner
from halfstep.precision.formats import FP32
from halfstep.recipes import forced_mels, registry
from halfstep.recipes.common import corpora, pretrained, recognition, searching
from halfstep.recipes.common.assessment import Assessment
from halfstep.recipes.common.searching import Asked
from halfstep.recipes.store import saved
from halfstep.recipes.store.config import RunConfig
from halfstep.report.analysis.diagnosis import Diagnosis
from halfstep.runtime import distributed
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files, hardware
from halfstep.runtime.system.console import say

MAX_STREAMED_SECONDS = 24 * 3600
MAX_WHOLE_SECONDS = 4 * 3600
"""For a user's recipe, whose ``transcribe`` gets the whole file."""
RECOGNISER = Path("facebook/wav2vec2-base-960h")

RECOGNISERS = ("conformer", "conformer-mmi", "wav2vec2", "whisper")
_SYNTHESIZERS = ("tacotron2", "tacotron")


def _stored_recipe(model: Path) -> str:
    if pretrained.is_foreign(model):
        return pretrained.recipe_of(model.as_posix())
    return RunConfig.read(saved.home_of(model)).recipe


def recipe_of(model: Path, given: str | None = None) -> str:
    return registry.trusted(_stored_recipe(model), given)


def load(model: Path, options: Options, kinds: Sequence[str]) -> Any:
    """A model of one of these built-in recipes, in evaluation mode on ``options.device``."""
    if (name := _stored_recipe(model)) not in kinds:
        raise UsageError(f"{model} is a model of {name}. This takes one of {' or '.join(kinds)}.")
    registry.refuse_unused(name, options)
    hardware.tune_process()
    device = hardware.pick_device(options.device)
    return registry.module(name).load(model, replace(options, device=str(device)))


def in_fp32(model: nn.Module) -> AbstractContextManager[None]:
    """The arithmetic that validation has, so that the scores are the same."""
    return FP32.kernels(model, next(model.parameters()).device)


def recogniser(
    model: Path, options: Options, asked: Asked | None = None, scored: Sequence[Utterance] = ()
) -> Any:
    """With the beam search that is asked for, or that it comes with."""
    loaded = load(model, options, RECOGNISERS)
    with in_fp32(loaded.model):
        searching.equip(loaded, model, asked or Asked(), options, scored)
    return loaded


def assess(model: Path, options: Options, corpus: Corpus, asked: Asked) -> Assessment:
    distributed.join(hardware.pick_device(options.device))
    loaded = recogniser(model, options, asked, corpus.utterances)
    with torch.no_grad(), in_fp32(loaded.model):
        return Assessment.of(loaded, corpus, options)


def _rebuild(model: Path, name: str, **changes: Any) -> Recipe:
    found = saved.find(model)
    recipe = registry.build(name, replace(found.config.options, start_from=None, **changes))
    found.load_into(recipe.model)
    return recipe


def evaluate(
    model: Path,
    options: Options,
    split: str | None = None,
    recipe: str | None = None,
    listener: str | None = None,
    trials: Path | None = None,
) -> dict[str, Any]:
    """Score the model on ``options.data``."""
    name = recipe_of(model, recipe)
    if (listener and name not in _SYNTHESIZERS) or (trials and name != "speaker-encoder"):
        raise UsageError(f"{'--trials' if trials else '--recogniser'} is not for {name}.")
    if options.language and name in _SYNTHESIZERS:
        raise UsageError(f"{model} knows its language. Leave out --language.")
    if name in RECOGNISERS:
        return assess(model, options, corpora.for_scoring(options, split), Asked()).scores()
    if name in registry.BUILT_IN:
        distributed.join(device := hardware.pick_device(options.device))
        loaded, options = load(model, options, [name]), replace(options, device=str(device))
        judges: list[Any] = [trials] if name == "speaker-encoder" else []
        if name in _SYNTHESIZERS:
            judges = [_listener(listener, loaded.described.symbols.language, options.device)]
        with torch.no_grad(), in_fp32(loaded.model):
            scores: dict[str, Any] = registry.module(name).evaluate(loaded, options, split, *judges)
        return scores
    if split:
        raise UsageError(f"{name} reads its own data, so --split has no meaning. Leave it out.")
    built = _rebuild(model, name, valid=options.data, device=options.device)
    if built.evaluate is None:
        raise UsageError(f"{name} cannot be evaluated. Give its Recipe an 'evaluate'.")
    return validate(built)


def _listener(asked: str | None, language: str, device: str | None) -> Any:
    """The recogniser that judges a synthesizer. The default one is done without if need be."""
    if asked:
        return None if asked == "none" else recogniser(Path(asked), Options(device=device))
    try:
        if not language.startswith("en"):
            raise UsageError("The default one knows English only.")
        return recogniser(RECOGNISER, Options(device=device))
    except UsageError as error:
        say(f"There is no WER without a --recogniser. {error}")
        return None


def transcriber(
    model: Path, options: Options, recipe: str | None, timed: bool, asked: Asked | None = None
) -> Callable[[Path], list[Guess]]:
    """A function from an audio file to its best transcripts. It raises ``BadAudio``."""
    name, asked = recipe_of(model, recipe), asked or Asked()
    if name in registry.BUILT_IN:
        loaded = recogniser(model, options, asked)

        def streamed(path: Path) -> list[Guess]:
            blocks = audio.stream(path, loaded.sample_rate, MAX_STREAMED_SECONDS)
            with in_fp32(loaded.model):
                if asked.nbest:
                    return recognition.n_best(loaded, blocks, asked.nbest)
                return [Guess(tuple(recognition.transcribe(loaded, blocks, timed)), 0.0)]

        return streamed
    asked.refuse(searching.ONLY_FOR)
    if timed:
        raise UsageError(f"{name} gives text without times. Use --format text.")
    built = _rebuild(model, name, device=options.device)
    if (transcribe := built.transcribe) is None:
        raise UsageError(f"{name} cannot transcribe. Give its Recipe a 'transcribe'.")
    built.model.eval()

    @torch.no_grad()
    def whole(path: Path) -> list[Guess]:
        return [Guess((Word(transcribe(built.model, *audio.read(path, MAX_WHOLE_SECONDS))),), 0.0)]

    return whole


def export(model: Path, out: Path, options: Options) -> None:
    """Write a folder for transformers, or a synthesizer's mels of ``options.data``."""
    saved.require_new_folder(out)
    name = _stored_recipe(model)
    if name not in (_SYNTHESIZERS if options.data else ("wav2vec2", "whisper")):
        raise UsageError(
            f"{model} is a model of {name}. wav2vec2 and whisper are exported as they are, and a "
            f"Tacotron with --mels-of DATA. Any PyTorch program reads {saved.WEIGHTS}."
        )
    options = replace(options, device=str(hardware.pick_device(options.device)))
    loaded = load(model, options, [name])
    with files.new_folder(out) as folder, torch.no_grad(), in_fp32(loaded.model):
        if options.data:
            forced_mels.write(loaded, options, folder)
        else:
            loaded.export(folder)


def replay(failure: Path, device: str | None, recipe: str | None) -> str | None:
    """See a saved bad batch fail again. A built-in recipe does not need its corpus for that."""
    folder = saved.home_of(failure)
    described = RunConfig.read(folder)
    name = registry.trusted(described.recipe, recipe)
    if name in registry.BUILT_IN:
        parts = registry.module(name).skeleton(folder, hardware.pick_device(device))
        return bad_batches.replay(failure, *parts)
    built = registry.build(name, replace(described.options, device=device))
    return bad_batches.replay(failure, built.model, built.loss, built.split)


def examine(options: Options, name: str) -> check.Checked:
    """Every utterance of every split, under the checks of a built-in recipe."""
    if registry.canonical(name) not in registry.BUILT_IN:
        raise UsageError(f"{name} reads its own data, so 'check' cannot know its rules.")
    reader = Reader(options.allow_commands, registry.BUILT_IN[name].needs_text)
    corpus = reader.split(options.data, "all", or_all=True)
    options = replace(options, device=str(hardware.pick_device(None)))
    found = registry.bound(name, "examine")(
        corpus.utterances, registry.with_defaults(name, options)
    )
    return check.Checked(check.measured(found), corpus.problems + found.problems)


def diagnose(name: str, options: Options) -> Diagnosis:
    """``doctor`` on the micro-batches that a run would begin with."""
    hardware.tune_process()
    recipe = registry.build(name, options)
    lengths, seed = recipe.data.lengths, options.seed or 0
    plan = EpochPlan(lengths, seconds := options.batch_seconds or recipe.batch_seconds, seed, 0)
    runner, wanted = (
        Runner(recipe.model, recipe.optimizer, recipe.loss),
        min(seconds, CPU_MAX_DURATION),
    )
    with runner.transaction(seed):
        cut = MicroBatcher(
            options.max_duration
            or find_max_duration(runner, recipe.data, PassConfig(), wanted, seed)
        )

    def batches() -> Iterator[object]:
        for index in range(len(plan)):
            yield from recipe.data.load(cut(plan[index], lengths)[:1], seed, 0)

    return doctor(recipe.model, recipe.optimizer, recipe.loss, batches())
