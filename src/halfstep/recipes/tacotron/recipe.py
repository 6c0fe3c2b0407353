"""The ``tacotron`` recipe: from a corpus to a ``Recipe``. ``tacotron2`` is built here too."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from halfstep.data.batching.loader import Examples
from halfstep.data.corpus.records import Utterance
from halfstep.engine.loss import Loss, NamedTerms
from halfstep.engine.recipe import Recipe
from halfstep.models.tacotron import layouts, losses
from halfstep.models.tacotron.synthesizer import Synthesizer
from halfstep.recipes.common import corpora, from_scratch
from halfstep.recipes.spec import GpuDefaults, RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.recipes.store.config import RunConfig
from halfstep.recipes.tacotron import preparation, presets, reduction, scores, teacher_forcing
from halfstep.recipes.tacotron.clips import Batch, Clips, collate
from halfstep.recipes.tacotron.description import Description
from halfstep.recipes.tacotron.fixed_shapes import FixedInputs, fix_shapes
from halfstep.recipes.tacotron.options import SynthesisOptions, TacotronOptions
from halfstep.recipes.tacotron.synthesizer import TacotronSynthesizer
from halfstep.recipes.tacotron.variant import Preset, Variant

_GUIDED_ATTENTION_WEIGHT = 1.0
_UNRANKED_SHARE = 0.75
_ADAMW_MODULES = ("embedding", "frames", "post_frames")


def loss(model: Synthesizer, batch: Batch | FixedInputs, guided: bool = True) -> Loss:
    """Compute the teacher-forced loss over all frames, with guided attention if ``guided``."""
    whole, _ = loss_with_terms(model, batch, guided)
    return whole


def loss_with_terms(
    model: Synthesizer, batch: Batch | FixedInputs, guided: bool = True
) -> tuple[Loss, NamedTerms]:
    """Compute ``loss``, and the terms that add up to it."""
    output = teacher_forcing.forward(model, batch)
    total, frames, terms = losses.reconstruction_terms(model, output, batch.mels, batch.lengths)
    if guided:
        steps = layouts.divided(batch.lengths, model.r)
        off_diagonal = losses.guided_attention_loss(output.attention, steps, batch.text_lengths)
        # It is summed over decoder steps, each of which is r frames.
        terms["attention"] = _GUIDED_ATTENTION_WEIGHT * model.r * off_diagonal
        total = total + terms["attention"]
    return Loss(total, frames), {name: Loss(term, frames) for name, term in terms.items()}


def build(variant: Variant, options: SynthesisOptions) -> Recipe:
    """Make all that a run trains with."""
    corpus, dev = corpora.for_training(options)
    train, preset, embedder, source = preparation.prepare(variant, corpus.utterances, options)
    description = train.description
    valid = Clips(dev.utterances, corpora.cache(options), description, embedder)
    left_out_file = corpora.report_left_out((corpus, dev), train, valid, options)

    model = description.make_model().to(options.device)
    optimizer = from_scratch.initialise(model, preset.plan, options, source, _ADAMW_MODULES)
    schedule = _reduction_schedule(preset, options, max_r=model.most_r)
    if schedule:
        # The smallest r has the most decoder steps, so micro-batches are sized for it.
        model.set_r(min(phase.r for phase in schedule))

    files = description.to_files() | left_out_file
    if embedder:
        files |= embedder.to_files(saved.ENCODER)
    size = preset.plan.for_corpus(sum(train.seconds))
    collate_clips = partial(collate, silence=model.silence)
    return Recipe(
        model=model,
        optimizer=optimizer,
        loss=partial(loss_with_terms, guided=not options.no_guided_attention),
        fixed_shapes=fix_shapes,
        data=Examples(train, train.seconds, collate_clips, train.identity),
        evaluate=partial(scores.validate, clips=valid) if len(valid) else None,
        batch_seconds=size.batch_seconds,
        epochs=size.epochs,
        validate_every_steps=size.validate_every_steps,
        clip_norm=1.0,
        alarm=scores.alignment_alarm,
        scores_first=bool(options.start_from),
        prepare=partial(_set_scheduled_r, schedule) if schedule else None,
        scheduled_buffers=("reduction",),
        unranked_steps=None if options.start_from else _unranked_steps,
        illustrate=partial(scores.illustrate, clips=valid if len(valid) else train),
        files=files,
    )


def _unranked_steps(total_steps: int) -> int:
    """Give the steps before a new model's last quarter, from which its best checkpoint comes.

    The teacher-forced validation loss can be lowest long before the voice is clearest. It rises as
    the stop token grows sure of itself, since a held-out clip may end a frame sooner or later.
    """
    return int(_UNRANKED_SHARE * total_steps)


def _reduction_schedule(
    preset: Preset, options: SynthesisOptions, max_r: int
) -> reduction.Schedule:
    """Give ``--reduction``, or else the preset's schedule. A model in ``--from`` keeps its r."""
    if isinstance(options, TacotronOptions) and options.reduction:
        return reduction.parse(options.reduction, max_r)
    if options.start_from:
        return ()
    return preset.reduction_schedule


def _set_scheduled_r(
    schedule: reduction.Schedule, model: Synthesizer, step: int, total_steps: int
) -> None:
    model.set_r(reduction.r_at(schedule, step, total_steps))


def check(variant: Variant, utterances: Sequence[Utterance], options: SynthesisOptions) -> Clips:
    """Give the utterances that a run would train on, with the reasons why not the others."""
    return preparation.prepare(variant, utterances, options).clips


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and loss, without its corpus."""
    options = RunConfig.read(run).options_as(SynthesisOptions)
    model = Description.read(run).make_model().to(device)
    return ReplayParts(model, partial(loss, guided=not options.no_guided_attention))


def spec_for(variant: Variant) -> RecipeSpec[SynthesisOptions]:
    """Make the spec of ``tacotron`` or of ``tacotron2``."""
    return RecipeSpec(
        options=variant.options,
        build=partial(build, variant),
        loaded=TacotronSynthesizer,
        defaults=saved.with_preset,
        on_gpus=GpuDefaults(base_from_hours=10, busy_seconds=210, least_updates=50_000),
        stores_lr=True,
        handles_start_from=True,
        check=partial(check, variant),
        evaluate=scores.evaluate,
        for_replay=for_replay,
    )


_VARIANT = Variant(name="tacotron", options=TacotronOptions, choose_preset=presets.choose)
SPEC = replace(spec_for(_VARIANT), has_dropout=False)  # beside that of its prenets
