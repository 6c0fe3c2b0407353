"""The ``speaker-encoder`` recipe: from a corpus with speaker labels to a ``Recipe``."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from halfstep.data.batching.loader import Examples
from halfstep.engine.recipe import Recipe
from halfstep.recipes.common import corpora, from_scratch
from halfstep.recipes.speaker_encoder import embedder, groups, scores, speakers
from halfstep.recipes.speaker_encoder.options import SpeakerEncoderOptions
from halfstep.recipes.speaker_encoder.presets import PRESETS
from halfstep.recipes.spec import GpuDefaults, RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import warn

_ADAMW_MODULES = ("linear",)
_MIN_DEFAULT_GROUPS_PER_STEP = 4


def build(options: SpeakerEncoderOptions) -> Recipe:
    """Make all that a run trains with."""
    preset = PRESETS[from_scratch.preset_name(options)]
    folder, source = saved.starting_point(options, "speaker-encoder")
    config = embedder.read_config(folder) if folder else preset.config

    corpus, dev = corpora.for_training(options, needs_text=False, hold_out=speakers.hold_out)
    speakers.require_two(corpus)
    augments = not options.no_augment
    speeds = preset.speeds if augments else (1.0,)
    train = speakers.labelled_recordings(corpus.utterances, options, speeds)
    valid = speakers.labelled_recordings(dev.utterances, options)
    left_out_file = corpora.report_left_out((corpus, dev), train, valid, options)
    speakers.require_two_usable(train)
    validates = scores.can_validate(valid)
    if not validates:
        warn("There is no validation: that takes two speakers, and two utterances of one.")

    model = embedder.make_model(config).to(options.device)
    optimizer = from_scratch.initialise(model, preset.plan, options, source, _ADAMW_MODULES)

    dataset = groups.Groups(
        train, crops=preset.crops_per_group, frames=config.window_frames, augments=augments
    )
    group_frames = preset.crops_per_group * config.window_frames
    group_seconds = group_frames / embedder.FEATURES.frames_per_second
    _require_two_groups_per_step(options, group_seconds)
    seconds = np.full(len(dataset), group_seconds)
    size = preset.plan.for_corpus(seconds.sum())
    min_batch_seconds = min(_MIN_DEFAULT_GROUPS_PER_STEP, len(dataset)) * group_seconds
    return Recipe(
        model=model,
        optimizer=optimizer,
        loss=groups.loss,
        fixed_shapes=groups.fixed_shapes,
        data=Examples(dataset, seconds, groups.collate, dataset.identity, coupled=True),
        split=groups.split_in_half,
        evaluate=partial(scores.validate, voices=valid) if validates else None,
        objective="score",
        batch_seconds=max(size.batch_seconds, min_batch_seconds),
        epochs=size.epochs,
        validate_every_steps=size.validate_every_steps,
        clip_norm=3.0,
        scores_first=bool(options.start_from),
        illustrate=partial(scores.illustrate, voices=valid if validates else train),
        files=embedder.config_files(config) | left_out_file,
    )


def _require_two_groups_per_step(options: SpeakerEncoderOptions, group_seconds: float) -> None:
    min_seconds = 2 * group_seconds
    if options.batch_seconds and options.batch_seconds < min_seconds:
        raise UsageError(
            f"A step needs two speakers, so --batch-seconds is {min_seconds:g} or more."
        )


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and loss, without its corpus."""
    model = embedder.make_model(embedder.read_config(run)).to(device)
    return ReplayParts(model, groups.loss, groups.split_in_half)


SPEC = RecipeSpec(
    options=SpeakerEncoderOptions,
    build=build,
    loaded=embedder.SpeakerEmbedder,
    defaults=saved.with_preset,
    on_gpus=GpuDefaults(base_from_hours=300),
    stores_lr=True,
    has_dropout=False,
    handles_start_from=True,
    check=speakers.labelled_recordings,
    needs_text=False,
    evaluate=scores.evaluate,
    for_replay=for_replay,
)
