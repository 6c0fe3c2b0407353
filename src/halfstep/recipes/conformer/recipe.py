"""The ``conformer`` recipe: from a corpus to a ``Recipe``."""

from collections.abc import Sequence
from pathlib import Path

import torch

from halfstep.data.corpus.records import Utterance
from halfstep.engine.loss import Loss
from halfstep.engine.recipe import Recipe
from halfstep.models.conformer import Conformer
from halfstep.ops.ctc import ctc_losses
from halfstep.recipes.conformer import preparation
from halfstep.recipes.conformer.backbone import GPU_DEFAULTS, make_recipe
from halfstep.recipes.conformer.clips import Batch, Clips, collate
from halfstep.recipes.conformer.fixed_shapes import PaddedBatch, fixed_shapes
from halfstep.recipes.conformer.options import ConformerOptions
from halfstep.recipes.conformer.presets import preset_of
from halfstep.recipes.conformer.recogniser import ConformerRecogniser, Description
from halfstep.recipes.spec import RecipeSpec, ReplayParts
from halfstep.recipes.store import saved

NAME = "conformer"


def loss(model: Conformer, batch: Batch | PaddedBatch) -> Loss:
    """Give the CTC loss, summed over the batch, with the number of labels."""
    log_probs, lengths = model(batch.augmented, batch.lengths)
    losses = ctc_losses(log_probs, lengths, batch.labels, batch.label_lengths)
    return Loss(losses.sum(), count=batch.label_count)


def build(options: ConformerOptions) -> Recipe:
    """Make all that a run trains with: a new model, that of ``--from``, or the run's own."""
    start = saved.starting_point(options, NAME)
    recogniser, train, valid, files = preparation.prepare(options, start, ConformerRecogniser)
    return make_recipe(
        recogniser,
        options,
        preset=preset_of(options, recogniser.description.has_open_vocabulary),
        source=start.source,
        train=train,
        valid=valid,
        collate=collate,
        loss=loss,
        fixed_shapes=fixed_shapes,
        files=files,
    )


def check(utterances: Sequence[Utterance], options: ConformerOptions) -> Clips:
    """Give the clips that a run would train on, with the problems of the rest."""
    return preparation.checked_clips(utterances, options, saved.starting_point(options, NAME))


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and loss without its corpus."""
    recogniser = ConformerRecogniser(Description.read(run))
    return ReplayParts(recogniser.model.to(device), loss)


SPEC = RecipeSpec(
    options=ConformerOptions,
    build=build,
    loaded=ConformerRecogniser,
    defaults=saved.with_preset,
    on_gpus=GPU_DEFAULTS,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    for_replay=for_replay,
)
