"""From a corpus and a checkpoint to a ``Recipe``."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from halfstep.data.batching.loader import Examples
from halfstep.data.corpus.utterance import Utterance
from halfstep.engine.loss import Loss
from halfstep.engine.recipe import Recipe
from halfstep.models import whisper
from halfstep.recipes.common import corpora, pretrained, recognition
from halfstep.recipes.common.pretrained import Origin
from halfstep.recipes.spec import RecipeSpec, ReplayParts
from halfstep.recipes.whisper.clips import Batch, Clips, collate
from halfstep.recipes.whisper.options import WhisperOptions
from halfstep.recipes.whisper.recogniser import Whisper, input_of
from halfstep.runtime.cuda.transfer import send
from halfstep.runtime.system import hardware
from halfstep.runtime.system.console import say

DEFAULTS = {"cpu": Path("openai/whisper-tiny"), "cuda": Path("openai/whisper-small")}

_LR_TIMES_WIDTH, _LORA_LR = 0.024, 1e-3
_LANGUAGE_CLIPS = 12


def defaults(options: WhisperOptions) -> WhisperOptions:
    default = DEFAULTS.get(hardware.pick_device(options.device).type, DEFAULTS["cpu"])
    return replace(options, start_from=options.start_from or default)


def _loss(model: nn.Module, batch: Batch, prompt: Sequence[int]) -> Loss:
    """Summed over the text's tokens, so that each weighs the same however a step is cut."""
    labels = batch.labels
    start = send(torch.tensor(prompt), labels.device).expand(len(labels), -1)
    tokens = torch.cat([start, labels], dim=1)
    places = np.arange(tokens.shape[1] - 1) - (len(prompt) - 1)
    is_scored = (places >= 0) & (places < np.array(batch.label_lengths)[:, None])
    scored = send(torch.from_numpy(np.flatnonzero(is_scored)), labels.device)
    logits = model(batch.mels, tokens[:, :-1], scored)
    return Loss(
        F.cross_entropy(logits, tokens[:, 1:].flatten()[scored], reduction="sum"), len(scored)
    )


def build(options: WhisperOptions) -> Recipe:
    corpus, dev = corpora.for_training(options)
    origin = Origin.for_training(options, "whisper")
    speech = Whisper(origin, options)
    train, valid = (speech.clips(part.utterances, options) for part in (corpus, dev))
    for clips in (train, valid):
        clips.leave_out(clips.too_long())
    left_out = corpora.account((corpus, dev), train, valid, options)
    if train.lowered:
        say("The transcripts are all in capitals, which Whisper never writes, so they are lowered.")
    if not origin.resumes:
        speech.stock.to(options.device)
        speech.lora_rank, speech.sinks = (
            pretrained.lora_rank(options),
            whisper.find_sinks(speech.stock),
        )
    if speech.languages and not speech.settings.language:
        spread = np.unique(np.linspace(0, len(train) - 1, _LANGUAGE_CLIPS).astype(int))
        speech.settings.language = speech.detect_language([train[index] for index in spread])
        say(f"The language sounds like '{speech.settings.language}'. If not, give --language.")
    train.augments = not options.no_augment

    speech.assemble(options.device)
    if options.whole_window:
        speech.model.sampled = None  # type: ignore[assignment]
    lr = _LORA_LR if speech.lora_rank else _LR_TIMES_WIDTH / speech.stock.config.d_model
    return Recipe(
        model=speech.model.train(),
        optimizer=pretrained.optimizer(speech.model, options.lr or lr),
        loss=partial(_loss, prompt=speech.prompt()),
        data=Examples(train, train.seconds, partial(collate, form=speech.form), train.identity),
        **recognition.validation(speech, valid),
        **pretrained.plan(
            sum(train.seconds),
            options.device != "cpu",
            cpu_hours=0.8,
            gpu_hours=15,
            batch_seconds_at_an_hour=24,
        ),
        clip_norm=1.0,
        scores_first=True,
        files=speech.files() | left_out,
    )


def check(utterances: Sequence[Utterance], options: WhisperOptions) -> Clips:
    assert options.start_from is not None
    form = input_of(Origin.of(options.start_from, "whisper").name)
    clips = Clips(utterances, corpora.cache(options), form)
    clips.leave_out(clips.too_long())
    return clips


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    speech = Whisper.create(run, WhisperOptions(device=str(device)))
    return ReplayParts(speech.model.train(), partial(_loss, prompt=speech.prompt()))


SPEC = RecipeSpec(
    options=WhisperOptions,
    build=build,
    loaded=Whisper,
    defaults=defaults,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    accepts_pretrained=lambda config: config.model_type == "whisper",
    for_replay=for_replay,
)
