"""The ``vits`` recipe: from a corpus, and perhaps another voice, to a ``Recipe``."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from halfstep.data.batching.loader import Examples
from halfstep.data.corpus.records import Utterance
from halfstep.engine.recipe import Recipe
from halfstep.recipes.common import corpora
from halfstep.recipes.settings import freezing
from halfstep.recipes.spec import GpuDefaults, RecipeSpec, ReplayParts
from halfstep.recipes.vits import losses, preparation, scores, speakers, starting
from halfstep.recipes.vits.batches import collate, fix_shapes
from halfstep.recipes.vits.clips import Clips
from halfstep.recipes.vits.description import Description
from halfstep.recipes.vits.options import VitsOptions
from halfstep.recipes.vits.schedule import StagedSchedule
from halfstep.recipes.vits.stages import Stage, Training
from halfstep.recipes.vits.synthesizer import VitsSynthesizer
from halfstep.recipes.vits.trainee import Trainee
from halfstep.runtime.errors import UsageError


def build(options: VitsOptions) -> Recipe:
    """Make all that a run trains with."""
    corpus, dev = corpora.for_training(options, hold_out=speakers.hold_out)
    prepared = preparation.prepare(corpus.utterances, options)
    train = prepared.clips
    description = train.description
    training = prepared.training
    valid = Clips(dev.utterances, corpora.cache(options), description, training.slice_frames)
    valid.leave_out_unknown_speakers()
    left_out_file = corpora.report_left_out((corpus, dev), train, valid, options)

    model = Trainee(description, training)
    if training.posterior_steps and freezing.covers(model, options.freeze, "enc_q"):
        raise UsageError(
            "--freeze covers enc_q, the posterior encoder. The voice in --from has none, so this "
            "run must train a new one. Leave it out of the patterns."
        )
    if prepared.source:
        starting.load_source(model, prepared)
    model.to(options.device)
    plan = preparation.plan_for(options)
    size = plan.for_corpus(train.total_seconds)
    return Recipe(
        model=model,
        optimizer=starting.optimizers(model, plan, training, options),
        loss=losses.LOSSES,
        fixed_shapes=fix_shapes,
        data=Examples(
            train, train.seconds, partial(collate, mels=description.mels), train.identity
        ),
        evaluate=partial(scores.validate, clips=valid) if len(valid) else None,
        schedule=StagedSchedule("wsd", warmup=0, training=training),
        batch_seconds=size.batch_seconds,
        epochs=size.epochs,
        validate_every_steps=size.validate_every_steps,
        clip_norm=None,
        prepare=partial(_enter_stage, training),
        unranked_steps=partial(_steps_before_joint_training, training),
        illustrate=partial(scores.illustrate, clips=valid if len(valid) else train),
        files=description.to_files() | training.to_files() | left_out_file,
    )


def _enter_stage(training: Training, model: Trainee, step: int, total_steps: int) -> None:
    model.set_stage(training.stage_at(step, total_steps))


def _steps_before_joint_training(training: Training, total_steps: int) -> int:
    """Count the steps whose decoder is still that of the voice in ``--from``."""
    return training.first_steps(total_steps)[Stage.JOINT]


def check(utterances: Sequence[Utterance], options: VitsOptions) -> Clips:
    """Give the utterances that a run would train on, with the reasons why not the others."""
    return preparation.prepare(utterances, options).clips


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and losses, without its corpus."""
    return ReplayParts(Trainee(Description.read(run), Training.read(run)).to(device), losses.LOSSES)


SPEC = RecipeSpec(
    options=VitsOptions,
    build=build,
    loaded=VitsSynthesizer,
    defaults=preparation.with_defaults,
    on_gpus=GpuDefaults(base_from_hours=10, busy_seconds=210, least_updates=100_000),
    stores_lr=True,
    handles_start_from=True,
    check=check,
    evaluate=scores.evaluate,
    for_replay=for_replay,
)
