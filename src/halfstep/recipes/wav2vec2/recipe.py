"""From a corpus and a checkpoint to a ``Recipe``."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfstep.data.batching.loader import Examples
from halfstep.data.corpus.utterance import Utterance
from halfstep.engine.loss import Loss
from halfstep.engine.recipe import Recipe
from halfstep.ops.ctc import ctc_losses
from halfstep.recipes.common import corpora, pretrained, recognition
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.spec import RecipeSpec, ReplayParts
from halfstep.recipes.wav2vec2.clips import Batch, Clips, Input, collate
from halfstep.recipes.wav2vec2.options import Wav2Vec2Options
from halfstep.recipes.wav2vec2.recogniser import Wav2Vec2, feature_extractor
from halfstep.recipes.wav2vec2.vocabulary import Vocabulary

DEFAULT = Path("facebook/wav2vec2-base-960h")

_LR, _LORA_LR, _HEAD_FACTOR, _MAX_HEAD_LR = 7e-5, 6e-4, 10, 2e-3


def defaults(options: Wav2Vec2Options) -> Wav2Vec2Options:
    return replace(options, start_from=options.start_from or DEFAULT)


def _loss(model: nn.Module, batch: Batch, blank: int) -> Loss:
    log_probs, frames = model(batch.waves, batch.lengths, tuple(batch.masks.values()))
    losses = ctc_losses(log_probs, frames, batch.labels, batch.label_lengths, blank)
    return Loss(losses.sum(), sum(batch.label_lengths))


def build(options: Wav2Vec2Options) -> Recipe:
    corpus, dev = corpora.for_training(options)
    origin = Origin.for_training(options, "wav2vec2")
    speech = Wav2Vec2(origin)
    train = Clips(corpus.utterances, corpora.cache(options), speech.form, speech.vocabulary)
    train.leave_out(train.unsuitable())
    corpora.require_some(train, corpus)
    if origin.resumes:  # with data that has changed
        lacking = {row: speech.vocabulary.missing([train.texts[row]]) for row in train.rows}
        train.leave_out(
            {r: f"the model has no class for {c[0]!r}" for r, c in lacking.items() if c}
        )
    else:
        speech.learn_to_spell([train.texts[row] for row in train.rows])
        speech.lora_rank = pretrained.lora_rank(options)
    train.vocabulary, train.augments = speech.vocabulary, not options.no_augment
    valid = speech.clips(dev.utterances, options)
    left_out = corpora.account((corpus, dev), train, valid, options)

    speech.assemble(options.device)
    lr = options.lr or (_LORA_LR if speech.lora_rank else _LR)
    head, head_lr = (
        list(speech.stock.lm_head.parameters()),
        max(min(_HEAD_FACTOR * lr, _MAX_HEAD_LR), lr),
    )
    cpu_hours = 0.8 if speech.has_head else 8  # a new head emits blanks for hundreds of steps
    return Recipe(
        model=speech.model.train(),
        optimizer=pretrained.optimizer(speech.model, lr, head, head_lr),
        loss=partial(_loss, blank=speech.vocabulary.blank),
        data=Examples(train, train.seconds, collate, train.identity),
        **recognition.validation(speech, valid),
        **pretrained.plan(
            sum(train.seconds),
            options.device != "cpu",
            cpu_hours,
            gpu_hours=60,
            batch_seconds_at_an_hour=9,
        ),
        clip_norm=1.0,
        alarm=recognition.blank_alarm,
        scores_first=True,
        files=speech.files() | left_out,
    )


def check(utterances: Sequence[Utterance], options: Wav2Vec2Options) -> Clips:
    assert options.start_from is not None
    name = Origin.of(options.start_from, "wav2vec2").name
    config = pretrained.configuration(name)
    form = Input.of(config, feature_extractor(name, config))
    vocabulary = Vocabulary.read(name, config.vocab_size) or Vocabulary()
    clips = Clips(utterances, corpora.cache(options), form, vocabulary)
    clips.leave_out(clips.unsuitable())
    return clips


def accepts_pretrained(config: Any) -> bool:
    """Tell whether a transformers model is wav2vec2 or a relative with its feature encoder."""
    has_ctc_class = type(config) in pretrained.library().MODEL_FOR_CTC_MAPPING
    return has_ctc_class and hasattr(config, "conv_stride")


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    speech = Wav2Vec2.create(run, Wav2Vec2Options(device=str(device)))
    return ReplayParts(speech.model.train(), partial(_loss, blank=speech.vocabulary.blank))


SPEC = RecipeSpec(
    options=Wav2Vec2Options,
    build=build,
    loaded=Wav2Vec2,
    defaults=defaults,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    accepts_pretrained=accepts_pretrained,
    for_replay=for_replay,
)
