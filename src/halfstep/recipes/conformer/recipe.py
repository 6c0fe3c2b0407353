"""From a corpus to a ``Recipe``."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfstep.data.batching.loader import Examples
from halfstep.data.corpus.utterance import Corpus, Utterance
from halfstep.data.features.augment import SPEEDS
from halfstep.data.features.filterbank import Filterbank
from halfstep.data.text.units import usual_case
from halfstep.engine.loss import Loss, LossFunction
from halfstep.engine.recipe import Recipe
from halfstep.models.conformer import Conformer
from halfstep.ops.ctc import ctc_losses
from halfstep.optim.muon import Muon
from halfstep.recipes.common import corpora, recognition
from halfstep.recipes.common.options import PresetOptions
from halfstep.recipes.conformer.clips import Batch, Clips, collate
from halfstep.recipes.conformer.options import ConformerOptions
from halfstep.recipes.conformer.presets import PRESETS, Preset, make_units
from halfstep.recipes.conformer.recogniser import ConformerRecogniser, Description
from halfstep.recipes.spec import RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.runtime.system.console import say

_WEIGHT_DECAY = 0.05
_FINE_TUNING_RATE = 0.3


def loss(model: Conformer, batch: Batch) -> Loss:
    log_probs, frames = model(batch.augmented, batch.lengths)
    losses = ctc_losses(log_probs, frames, batch.labels, batch.label_lengths)
    return Loss(losses.sum(), sum(batch.label_lengths))


def build(options: ConformerOptions) -> Recipe:
    folder, source = saved.starting_point(options, "conformer")
    known = Description.read(folder) if folder else None
    corpus, dev = corpora.for_training(options)
    speeds = (1.0,) if options.no_augment else SPEEDS
    train, description = _labelled(corpus, options, known, bool(source), speeds)
    corpora.require_some(train, corpus)
    assert description is not None
    speech = ConformerRecogniser(description)
    valid = speech.clips(dev.utterances, options)
    files = corpora.account((corpus, dev), train, valid, options) | description.file()
    if source and known and (added := description.units.classes - known.units.classes):
        say(f"The head grows by {added} unit(s), for characters that the model has not seen.")
    return recipe_for(speech, train, valid, options, source, loss, collate, files)


def recipe_for(
    speech: recognition.TimedRecogniser,
    train: Clips,
    valid: Clips,
    options: PresetOptions,
    source: saved.Saved | None,
    loss: LossFunction,
    collate: Callable[[Any], Batch],
    files: dict[str, bytes],
) -> Recipe:
    """How a Conformer is trained, whatever its loss."""
    preset, model = PRESETS[options.preset or "small"], speech.model.to(options.device)
    train.augment = None if options.no_augment else preset.augment
    train.augments_on_device = next(model.parameters()).is_cuda
    lr = options.lr or preset.lr * (_FINE_TUNING_RATE if source else 1)
    optimizer = _optimizer(model, preset, lr)
    if source:
        source.start(model, optimizer)
    return Recipe(
        model=model,
        optimizer=optimizer,
        loss=loss,
        data=Examples(train, train.seconds, collate, train.identity),
        **recognition.validation(speech, valid),
        batch_seconds=preset.batch_seconds(sum(train.seconds)),
        epochs=preset.epochs(sum(train.seconds)),
        clip_norm=2.0,
        alarm=recognition.blank_alarm,
        scores_first=options.start_from is not None,
        files=files,
    )


def check(utterances: Sequence[Utterance], options: ConformerOptions) -> Clips:
    folder, source = saved.starting_point(options, "conformer")
    known = Description.read(folder) if folder else None
    return _labelled(Corpus(list(utterances)), options, known, bool(source), (1.0,))[0]


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    return ReplayParts(ConformerRecogniser(Description.read(run)).model.to(device), loss)


def _labelled(
    corpus: Corpus,
    options: ConformerOptions,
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


def _optimizer(model: Any, preset: Preset, lr: float) -> torch.optim.Optimizer:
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


SPEC = RecipeSpec(
    options=ConformerOptions,
    build=build,
    loaded=ConformerRecogniser,
    defaults=saved.with_preset,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    for_replay=for_replay,
)
