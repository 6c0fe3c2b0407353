"""The ``wavernn`` recipe: from a corpus, or from teacher-forced mels, to a ``Recipe``."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from halfstep.data.corpus.records import Utterance
from halfstep.engine.loss import Loss
from halfstep.engine.recipe import Recipe
from halfstep.models.wavernn.model import WaveRnn
from halfstep.recipes.common import corpora, from_scratch
from halfstep.recipes.common.vocoder_clips import Crops, choose_settings
from halfstep.recipes.spec import GpuDefaults, RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.recipes.wavernn import scores
from halfstep.recipes.wavernn.crops import Batch, Clips, FixedCrops, collate, fixed_shapes
from halfstep.recipes.wavernn.description import Description
from halfstep.recipes.wavernn.options import WaveRnnOptions
from halfstep.recipes.wavernn.presets import PRESETS, upsampling_factors
from halfstep.recipes.wavernn.vocoder import WaveRnnVocoder

_NAME = "wavernn"
_ADAMW_MODULES = ("fc3",)


def loss(model: WaveRnn, batch: Batch | FixedCrops) -> Loss:
    """Compute the negative log-likelihood of all samples, under teacher forcing."""
    if isinstance(batch, FixedCrops):
        return Loss(model.nll(batch.labels, batch.mels, fixed_shapes=True).sum(), batch.samples)
    nll = model.nll(batch.labels, batch.mels)
    return Loss(nll.sum(), nll.numel())


def build(options: WaveRnnOptions) -> Recipe:
    """Make all that a run trains with."""
    preset = PRESETS[from_scratch.preset_name(options)]
    folder, source = saved.starting_point(options, _NAME)
    description = _describe(folder, options)

    corpus, dev = corpora.for_training(options, needs_text=False)
    train = Clips(corpus.utterances, description, options)
    valid = Clips(dev.utterances, description, options)
    left_out_file = corpora.report_left_out((corpus, dev), train, valid, options)

    model = description.make_model().to(options.device)
    optimizer = from_scratch.initialise(model, preset.plan, options, source, _ADAMW_MODULES)

    data = Crops(train, preset.crop_frames).examples(partial(collate, config=description.shape))
    size = preset.plan.for_corpus(data.lengths.sum())
    return Recipe(
        model=model,
        optimizer=optimizer,
        loss=loss,
        fixed_shapes=fixed_shapes,
        data=data,
        evaluate=partial(scores.validate, clips=valid) if len(valid) else None,
        batch_seconds=size.batch_seconds,
        epochs=size.epochs,
        validate_every_steps=size.validate_every_steps,
        clip_norm=4.0,
        scores_first=bool(options.start_from),
        illustrate=partial(scores.illustrate, clips=valid if len(valid) else train),
        files=description.to_files() | left_out_file,
    )


def _describe(folder: Path | None, options: WaveRnnOptions) -> Description:
    """Read the description of the model that the run continues, or make one from the flags."""
    if folder:
        return Description.read(folder)
    preset = PRESETS[from_scratch.preset_name(options)]
    settings = choose_settings(options, preset.features)

    config = replace(preset.config, mode=options.mode or preset.config.mode)
    if options.upsampling:
        config = replace(config, factors=options.upsampling)
    elif config.hop != settings.hop:
        config = replace(config, factors=upsampling_factors(settings.hop))
    return Description(config, settings)


def check(utterances: Sequence[Utterance], options: WaveRnnOptions) -> Clips:
    """Give the utterances that a run would train on, with the reasons why not the others."""
    folder, _ = saved.starting_point(options, _NAME)
    return Clips(utterances, _describe(folder, options), options)


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and loss, without its corpus."""
    return ReplayParts(Description.read(run).make_model().to(device), loss)


SPEC = RecipeSpec(
    options=WaveRnnOptions,
    build=build,
    loaded=WaveRnnVocoder,
    defaults=saved.with_preset,
    on_gpus=GpuDefaults(base_from_hours=10, busy_seconds=2, least_updates=250_000),
    stores_lr=True,
    has_dropout=False,
    handles_start_from=True,
    check=check,
    needs_text=False,
    evaluate=scores.evaluate,
    for_replay=for_replay,
)
