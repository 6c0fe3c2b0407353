"""From a corpus to a ``Recipe``."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfstep.checkpoint.codec import Tensors
from halfstep.checkpoint.store import Store
from halfstep.data.augment import SPEEDS
from halfstep.data.corpus import Corpus, Utterance
from halfstep.data.features import Filterbank
from halfstep.data.loader import Examples
from halfstep.data.units import usual_case
from halfstep.engine.loss import Loss
from halfstep.engine.options import Options
from halfstep.engine.recipe import Recipe
from halfstep.models.conformer import Conformer
from halfstep.models.ctc import ctc_losses
from halfstep.recipes import corpora, recognition, saved
from halfstep.recipes.conformer.clips import Batch, Clips, collate
from halfstep.recipes.conformer.presets import PRESETS, Preset, make_units
from halfstep.recipes.conformer.recogniser import Description, Recogniser
from halfstep.recipes.muon import Muon
from halfstep.runtime.console import say
from halfstep.runtime.errors import UsageError

_WEIGHT_DECAY = 0.05
_FINE_TUNING_RATE = 0.3


def defaults(options: Options) -> Options:
    return replace(options, preset=saved.preset_for(options))


def loss(model: Conformer, batch: Batch) -> Loss:
    log_probs, frames = model(batch.features, batch.lengths)
    losses = ctc_losses(log_probs, frames, batch.labels, batch.label_lengths)
    return Loss(losses.sum(), sum(batch.label_lengths))


def build(options: Options) -> Recipe:
    known, start, preset = _origin(options)
    corpus, dev = corpora.for_training(options)
    speeds = (1.0,) if options.no_augment else SPEEDS
    train, description = _labelled(corpus, options, known, start is not None, speeds)
    corpora.require_some(train, corpus)
    assert description is not None
    speech = Recogniser(description)
    valid = speech.clips(dev.utterances, options)
    left_out = corpora.account((corpus, dev), train, valid, options)
    train.augment = None if options.no_augment else preset.augment

    if start is not None:
        _load_extending_head(speech.model, start)
    speech.model.to(options.device)
    lr = options.lr or preset.lr * (1 if start is None else _FINE_TUNING_RATE)
    return Recipe(
        model=speech.model,
        optimizer=_optimizer(speech.model, preset, lr),
        loss=loss,
        data=Examples(train, train.seconds, collate, train.identity),
        **recognition.validation(speech, valid),
        batch_seconds=preset.batch_seconds(sum(train.seconds)),
        epochs=preset.epochs(sum(train.seconds)),
        clip_norm=2.0,
        alarm=recognition.blank_alarm,
        scores_first=options.start_from is not None,
        files=description.file() | left_out,
    )


def examine(utterances: Sequence[Utterance], options: Options) -> Clips:
    known, start, _ = _origin(options)
    return _labelled(Corpus(list(utterances)), options, known, start is not None, (1.0,))[0]


def load(model: Path, options: Options) -> Recogniser:
    found = saved.find(model)
    speech = Recogniser(Description.read(found.folder))
    found.load_into(speech.model)
    speech.model.to(options.device).eval()
    return speech


def skeleton(run: Path, device: torch.device) -> tuple[nn.Module, Callable[[Any, Any], Loss]]:
    return Recogniser(Description.read(run)).model.to(device), loss


def _labelled(
    corpus: Corpus,
    options: Options,
    known: Description | None,
    grows: bool,
    speeds: Sequence[float],
) -> tuple[Clips, Description | None]:
    """The clips that can be trained on and, if there are any, a model's description for them."""
    shape = known.shape if known else PRESETS[options.preset or "small"].shape
    case = known.units.case if known else usual_case(u.text for u in corpus.utterances)
    filterbank = known.filterbank if known else Filterbank(bands=shape.bands)
    clips = Clips(corpus.utterances, case, corpora.cache(options), filterbank, speeds)
    if not (texts := [clips.texts[row] for row in clips.rows]):
        return clips, None
    units = known.units if known else make_units(texts, case, options.units)
    units = units.extended(texts) if grows else units
    clips.leave_out(clips.label(units))
    return clips, Description(shape, filterbank, units)


def _origin(options: Options) -> tuple[Description | None, Tensors | None, Preset]:
    """The model that the run has already or starts from, the weights to start from, the preset."""
    if options.out and Store(options.out).steps():
        return Description.read(options.out), None, PRESETS[options.preset or "small"]
    if not options.start_from:
        return None, None, PRESETS[options.preset or "small"]
    source = saved.find(options.start_from, "conformer")
    theirs = source.config.options.preset
    if options.units or options.preset not in (None, theirs):
        raise UsageError(f"--from brings its own size ({theirs}) and units. Leave those flags out.")
    return Description.read(source.folder), source.weights, PRESETS[theirs or "small"]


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
