"""From a corpus to a ``Recipe``."""

import dataclasses
import json
from typing import Any

import torch
from torch import nn

from halfstep.checkpoint.codec import Tensors
from halfstep.checkpoint.store import Store
from halfstep.data.augment import SPEEDS
from halfstep.data.cache import FeatureCache
from halfstep.data.corpus import Corpus, Problem, hold_out, say_problems
from halfstep.data.features import Filterbank
from halfstep.data.layouts.detect import read_split, read_training
from halfstep.data.loader import Examples
from halfstep.data.units import usual_case
from halfstep.engine.loss import Loss
from halfstep.engine.options import Options
from halfstep.engine.recipe import Recipe
from halfstep.models.conformer import Conformer
from halfstep.recipes import saved
from halfstep.recipes.conformer import recogniser
from halfstep.recipes.conformer.clips import Batch, Clips, collate
from halfstep.recipes.conformer.presets import PRESETS, Preset, make_units
from halfstep.recipes.conformer.recogniser import Description, Recogniser, ctc_losses
from halfstep.recipes.muon import Muon
from halfstep.runtime import memory
from halfstep.runtime.console import say
from halfstep.runtime.errors import UsageError

LEFT_OUT = "left_out.jsonl"

_WEIGHT_DECAY = 0.05
_FINE_TUNING_RATE = 0.3


def loss(model: Conformer, batch: Batch) -> Loss:
    log_probs, frames = model(batch.features, batch.lengths)
    return Loss(ctc_losses(log_probs, frames, batch).sum(), sum(batch.label_lengths))


def build(options: Options) -> Recipe:
    known, start, preset = _origin(options)
    corpus, dev = _corpora(options)
    case = known.units.case if known else usual_case(u.text for u in corpus.utterances)
    filterbank = known.filterbank if known else Filterbank(bands=preset.shape.bands)
    cache = FeatureCache(memory.parse_bytes(options.cache_size))
    speeds = (1.0,) if options.no_augment else SPEEDS
    train = Clips.read(corpus.utterances, case, cache, filterbank, speeds)
    valid = Clips.read(dev.utterances, case, cache, filterbank)
    _require_some(train, corpus)

    texts = [train.texts[row] for row in train.rows]
    units = known.units if known else make_units(texts, case, options.units)
    if start is not None:
        units = units.extended(texts)
    train.leave_out(train.label(units))
    valid.label(units)
    train.augment = None if options.no_augment else preset.augment
    problems = [*corpus.problems, *train.problems, *dev.problems, *valid.problems]
    _require_some(train, corpus)
    say_problems(problems, f"The run's {LEFT_OUT} lists them all.")
    if options.valid and not len(valid):
        raise UsageError("No utterance of --valid is usable. Mend the problems named above.")

    description = Description(known.shape if known else preset.shape, filterbank, units)
    speech = Recogniser(description)
    if start is not None:
        _load_extending_head(speech.model, start)
    speech.model.to(options.device)
    lr = options.lr or preset.lr * (1 if start is None else _FINE_TUNING_RATE)
    return Recipe(
        model=speech.model,
        optimizer=_optimizer(speech.model, preset, lr),
        loss=loss,
        data=Examples(train, train.seconds, collate, train.identity),
        evaluate=(lambda _: _with_objective(speech.score(valid))) if len(valid) else None,
        objective="score",
        batch_seconds=preset.batch_seconds(sum(train.seconds)),
        epochs=preset.epochs(sum(train.seconds)),
        clip_norm=2.0,
        files={recogniser.FILE: description.to_bytes(), LEFT_OUT: _json_lines(problems)},
    )


def _origin(options: Options) -> tuple[Description | None, Tensors | None, Preset]:
    """The model that the run has already or starts from, the weights to start from, the preset."""
    if options.out and Store(options.out).steps():
        return Description.read(options.out), None, PRESETS[options.preset or "small"]
    if not options.start_from:
        return None, None, PRESETS[options.preset or "small"]
    source = saved.find(options.start_from)
    if source.config.recipe != "conformer":
        raise UsageError(f"{options.start_from} is a model of {source.config.recipe}, not this.")
    theirs = source.config.options.preset
    if options.units or options.preset not in (None, theirs):
        raise UsageError(f"--from brings its own size ({theirs}) and units. Leave those flags out.")
    return Description.read(source.folder), source.weights, PRESETS[theirs or "small"]


def _corpora(options: Options) -> tuple[Corpus, Corpus]:
    if not options.data:
        raise UsageError("Give the data to train on: a corpus folder, or a list.")
    train, dev = read_training(options.data)
    if options.valid:
        dev = read_split(options.valid, "dev", "test", or_all=True)
    elif not dev.utterances:
        train.utterances, dev.utterances = hold_out(train.utterances)
        say(f"There is no development set, so {len(dev.utterances)} utterance(s) are held out.")
    return train, dev


def _require_some(train: Clips, corpus: Corpus) -> None:
    if not len(train):
        say_problems(corpus.problems + train.problems, "'halfstep check' lists them all.")
        raise UsageError("No utterance is left to train on. Mend the problems named above.")


def _with_objective(scores: dict[str, float]) -> dict[str, float]:
    """A small development set's WER moves in jumps, and stays at 100 early on; its loss helps."""
    return scores | {"score": scores["wer"] + 10 * scores["loss"]}


def _load_extending_head(model: Conformer, start: Tensors) -> None:
    fresh = model.state_dict()
    if added := len(fresh["head.bias"]) - len(start["head.bias"]):
        say(f"The head grows by {added} unit(s), for characters that the model has not seen.")
    heads = {
        k: torch.cat([start[k], fresh[k][len(start[k]) :]]) for k in ("head.weight", "head.bias")
    }
    model.load_state_dict(start | heads)


def _optimizer(model: Conformer, preset: Preset, lr: float) -> torch.optim.Optimizer:
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d)]
    hidden = [m.weight for m in layers if isinstance(m, nn.Linear) and m.bias is not None]
    hidden = [weight for weight in hidden if weight is not model.head.weight]
    weights = {layer.weight for layer in layers}
    groups: list[dict[str, Any]] = [
        {"params": hidden, "orthogonal": preset.muon},
        {"params": [p for p in model.parameters() if p in weights - set(hidden)]},
        {"params": [p for p in model.parameters() if p not in weights], "weight_decay": 0.0},
    ]
    return Muon(groups, lr, _WEIGHT_DECAY)


def _json_lines(problems: list[Problem]) -> bytes:
    return "".join(json.dumps(dataclasses.asdict(problem)) + "\n" for problem in problems).encode()
