"""The ``conformer-rnnt`` recipe: from a corpus to a ``Recipe``."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from halfstep.data.corpus.records import Utterance
from halfstep.engine.loss import Loss, NamedTerms
from halfstep.engine.recipe import Recipe
from halfstep.models.transducer import ConformerTransducer, TransducerConfig
from halfstep.ops.ctc import ctc_losses
from halfstep.recipes.conformer import preparation
from halfstep.recipes.conformer import recipe as conformer
from halfstep.recipes.conformer.backbone import GPU_DEFAULTS, make_recipe
from halfstep.recipes.conformer.clips import Batch, Clips, collate
from halfstep.recipes.conformer.fixed_shapes import PaddedBatch
from halfstep.recipes.rnnt.fixed_shapes import fixed_shapes, usual_labels_per_frame
from halfstep.recipes.rnnt.options import RnntOptions
from halfstep.recipes.rnnt.presets import preset_of
from halfstep.recipes.rnnt.recogniser import Description, RnntRecogniser
from halfstep.recipes.spec import RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.runtime.system.console import say

NAME = "conformer-rnnt"


def loss(model: ConformerTransducer, batch: Batch | PaddedBatch) -> tuple[Loss, NamedTerms]:
    """Give the sum of the transducer's loss and the CTC head's, and each of them by name."""
    output = model(batch.augmented, batch.lengths, batch.labels, batch.label_lengths)
    transducer = -output.log_likelihoods.sum()
    ctc = ctc_losses(output.ctc_log_probs, output.lengths, batch.labels, batch.label_lengths).sum()
    count = batch.label_count
    terms = {"transducer": Loss(transducer, count), "ctc": Loss(ctc, count)}
    return Loss(transducer + ctc, count), terms


def build(options: RnntOptions) -> Recipe:
    """Make all that a run trains with: a new model, that of ``--from``, or the run's own."""
    start = _starting_point(options)
    transducer = _transducer_config(options, start)
    recogniser, train, valid, files = preparation.prepare(
        options, start, lambda ctc: RnntRecogniser(Description(**vars(ctc), transducer=transducer))
    )
    source = start.source
    if source and _is_ctc_model(source):
        say("The encoder and the CTC head come from --from. The predictor and the joiner are new.")
        source = _with_new_decoder(source, recogniser.model)
    labels_per_frame = usual_labels_per_frame(train, recogniser)
    return make_recipe(
        recogniser,
        options,
        preset=preset_of(options, recogniser.description.has_open_vocabulary).conformer,
        source=source,
        train=train,
        valid=valid,
        collate=collate,
        loss=loss,
        fixed_shapes=partial(fixed_shapes, labels_per_frame=labels_per_frame),
        files=files,
    )


def check(utterances: Sequence[Utterance], options: RnntOptions) -> Clips:
    """Give the clips that a run would train on, with the problems of the rest."""
    return preparation.checked_clips(utterances, options, _starting_point(options))


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and loss without its corpus."""
    recogniser = RnntRecogniser(Description.read(run))
    return ReplayParts(recogniser.model.to(device), loss)


def _starting_point(options: RnntOptions) -> saved.StartingPoint:
    return saved.starting_point(options, NAME, conformer.NAME)


def _is_ctc_model(source: saved.SavedModel | None) -> bool:
    return source is not None and source.config.recipe == conformer.NAME


def _transducer_config(options: RnntOptions, start: saved.StartingPoint) -> TransducerConfig:
    if start.folder is None or _is_ctc_model(start.source):
        return preset_of(options).transducer
    return Description.read(start.folder).transducer


def _with_new_decoder(source: saved.SavedModel, model: torch.nn.Module) -> saved.SavedModel:
    """Add the model's initial weights to those of a Conformer, where only a transducer has any."""
    initial = {
        key: tensor
        for key, tensor in model.state_dict().items()
        if key.startswith(("projection.", "onsets.", "decoder."))
    }
    return replace(source, weights={**source.weights, **initial})


SPEC = RecipeSpec(
    options=RnntOptions,
    build=build,
    loaded=RnntRecogniser,
    defaults=saved.with_preset,
    on_gpus=GPU_DEFAULTS,
    stores_lr=True,
    handles_start_from=True,
    check=check,
    for_replay=for_replay,
)
