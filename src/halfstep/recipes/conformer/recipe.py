"""The ``conformer`` recipe: from a corpus to a ``Recipe``."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from halfstep.data.corpus.records import Utterance
from halfstep.data.text.normaliser import Case, Normaliser
from halfstep.data.text.units import Units
from halfstep.engine.loss import Loss
from halfstep.engine.recipe import Recipe
from halfstep.models.conformer import Conformer
from halfstep.ops.ctc import ctc_losses
from halfstep.recipes.common import corpora, normalising
from halfstep.recipes.conformer.backbone import Backbone, make_recipe, training_speeds
from halfstep.recipes.conformer.clips import UNPERTURBED, Batch, Clips, collate
from halfstep.recipes.conformer.fixed_shapes import PaddedBatch, fixed_shapes
from halfstep.recipes.conformer.options import ConformerOptions
from halfstep.recipes.conformer.presets import make_units
from halfstep.recipes.conformer.recogniser import ConformerRecogniser, Description
from halfstep.recipes.spec import GpuDefaults, RecipeSpec, ReplayParts
from halfstep.recipes.store import saved
from halfstep.runtime.system.console import say

NAME = "conformer"

_SAMPLED_TEXTS = 30_000


def loss(model: Conformer, batch: Batch | PaddedBatch) -> Loss:
    """Give the CTC loss, summed over the batch, with the number of labels."""
    log_probs, lengths = model(batch.augmented, batch.lengths)
    losses = ctc_losses(log_probs, lengths, batch.labels, batch.label_lengths)
    return Loss(losses.sum(), count=batch.label_count)


def build(options: ConformerOptions) -> Recipe:
    """Make all that a run trains with: a new model, that of ``--from``, or the run's own."""
    folder, source = saved.starting_point(options, NAME)
    stored = Description.read(folder) if folder else None
    corpus, dev = corpora.for_training(options, may_trust=True)
    train, description = _training_clips(
        corpus.utterances,
        options,
        stored,
        is_resumed=stored is not None and source is None,
        speeds=training_speeds(options),
    )
    corpora.require_usable(train, corpus)
    assert description is not None

    recogniser = ConformerRecogniser(description)
    valid = recogniser.clips(dev.utterances, options)
    left_out = corpora.report_left_out((corpus, dev), train, valid, options)
    added = description.units.classes - stored.units.classes if stored else 0
    if added:
        say(f"The head grows by {added} unit(s), for characters that the model has not seen.")

    return make_recipe(
        recogniser,
        options,
        source=source,
        train=train,
        valid=valid,
        collate=collate,
        loss=loss,
        fixed_shapes=fixed_shapes,
        files=left_out | description.files(),
    )


def check(utterances: Sequence[Utterance], options: ConformerOptions) -> Clips:
    """Give the clips that a run would train on, with the problems of the rest."""
    folder, source = saved.starting_point(options, NAME)
    stored = Description.read(folder) if folder else None
    is_resumed = stored is not None and source is None
    clips, _ = _training_clips(
        utterances, options, stored, is_resumed=is_resumed, speeds=UNPERTURBED
    )
    return clips


def for_replay(run: Path, device: torch.device) -> ReplayParts:
    """Make a run's model and loss without its corpus."""
    recogniser = ConformerRecogniser(Description.read(run))
    return ReplayParts(recogniser.model.to(device), loss)


def _training_clips(
    utterances: Sequence[Utterance],
    options: ConformerOptions,
    stored: Description | None,
    *,
    is_resumed: bool,
    speeds: Sequence[float],
) -> tuple[Clips, Description | None]:
    """Give the clips that can be trained on and, if any audio is usable, the model for them."""
    if stored:
        backbone = stored.backbone
        start = stored.normaliser
    else:
        backbone = Backbone.of_preset(options)
        start = Normaliser(case=normalising.case_of(utterances))
    normaliser = normalising.for_training(options, utterances, start, is_resumed)
    clips = Clips(utterances, normaliser, corpora.cache(options), backbone.filterbank, speeds)
    if not len(clips):
        return clips, None

    units = stored.units if stored else _new_units(clips, start.case, options.units)
    units = units.extended([clips.characters])
    clips.label(units.encode, units)
    clips.leave_out_unalignable()
    return clips, Description(backbone, units, normaliser)


def _new_units(clips: Clips, case: Case, units_flag: str | None) -> Units:
    """Make units of all texts, or of a sample if the run is not to wait for a scan either."""

    def learn() -> dict[str, Any]:
        stride = len(clips) // _SAMPLED_TEXTS + 1 if clips.trusts_durations else 1
        texts = list(itertools.islice(clips.in_use(clips.texts), 0, None, stride))
        return make_units(texts, case, units_flag).to_json()

    return Units.from_json(clips.remembered("units", (case, units_flag), learn))


SPEC = RecipeSpec(
    options=ConformerOptions,
    build=build,
    loaded=ConformerRecogniser,
    defaults=saved.with_preset,
    on_gpus=GpuDefaults(base_from_hours=50, busy_seconds=500, least_updates=10_000),
    stores_lr=True,
    handles_start_from=True,
    check=check,
    for_replay=for_replay,
)
