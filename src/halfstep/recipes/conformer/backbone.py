"""What every Conformer recipe shares, whatever its classes and its loss."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from halfstep.data.features.augment import SPEEDS
from halfstep.data.features.filterbank import Filterbank
from halfstep.engine.loss import LossFunction
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.models.conformer import Conformer, ConformerConfig
from halfstep.optim.muon import Muon
from halfstep.recipes.common import ctc, recogniser_scores
from halfstep.recipes.common.options import PresetOptions
from halfstep.recipes.common.recognition import TimedRecogniser
from halfstep.recipes.conformer.clips import SUBSAMPLING, UNPERTURBED, Batch, Clips
from halfstep.recipes.conformer.presets import Preset, preset_of
from halfstep.recipes.spec import GpuDefaults
from halfstep.recipes.store import saved
from halfstep.runtime.cuda.fixed_shapes import FixShapes

WINDOW_SECONDS = 20.0
"""The most audio that a Conformer transcribes at once."""

GPU_DEFAULTS = GpuDefaults(base_from_hours=50, busy_seconds=500, least_updates=10_000)

_WEIGHT_DECAY = 0.05
_FINE_TUNING_LR_FACTOR = 0.3
_CLIP_NORM = 2.0


@dataclass(frozen=True)
class Backbone:
    """A Conformer's hyperparameters and input features: all that does not depend on its classes."""

    config: ConformerConfig
    filterbank: Filterbank

    @classmethod
    def of_preset(cls, options: PresetOptions) -> Self:
        """Give the backbone of a new model."""
        config = preset_of(options).config
        return cls(config, Filterbank(bands=config.bands))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Read the backbone from the fields of ``model.json``."""
        return cls(ConformerConfig(**fields["shape"]), Filterbank(**fields["filterbank"]))

    def to_json(self) -> dict[str, Any]:
        """Give its fields of ``model.json``."""
        return {
            "shape": dataclasses.asdict(self.config),
            "filterbank": dataclasses.asdict(self.filterbank),
        }

    @property
    def frame_seconds(self) -> float:
        """The time from one of the model's output frames to the next."""
        return SUBSAMPLING / self.filterbank.frames_per_second


def training_speeds(options: RunOptions) -> Sequence[float]:
    """Give the factors of speed perturbation, at each of which the features are cached."""
    return UNPERTURBED if options.no_augment else SPEEDS


def make_recipe(
    recogniser: TimedRecogniser,
    options: PresetOptions,
    *,
    source: saved.SavedModel | None,
    train: Clips,
    valid: Clips,
    collate: Callable[[Any], Batch],
    loss: LossFunction,
    files: Mapping[str, bytes],
    fixed_shapes: FixShapes | None = None,
    preset: Preset | None = None,
) -> Recipe:
    """Set up the training of a recogniser's Conformer, from the weights of ``source`` if any.

    ``preset`` replaces the training settings that ``--preset`` names.
    """
    preset = preset or preset_of(options)
    model = recogniser.model.to(options.device)
    assert isinstance(model, Conformer)
    train.augment = None if options.no_augment else preset.augment
    train.augments_on_device = next(model.parameters()).is_cuda

    default_lr = preset.lr * _FINE_TUNING_LR_FACTOR if source else preset.lr
    optimizer = _make_optimizer(model, options.lr or default_lr, preset.uses_muon)
    if source:
        source.warm_start(model, optimizer)

    validation = recogniser_scores.validation(recogniser, valid)
    corpus_seconds = train.total_seconds
    return Recipe(
        model=model,
        optimizer=optimizer,
        loss=loss,
        fixed_shapes=fixed_shapes,
        data=train.as_examples(collate),
        evaluate=validation.evaluate,
        illustrate=validation.illustrate,
        objective=validation.objective,
        batch_seconds=preset.batch_seconds(corpus_seconds),
        epochs=preset.epochs(corpus_seconds),
        clip_norm=_CLIP_NORM,
        alarm=ctc.blank_alarm,
        scores_first=options.start_from is not None,
        files=files,
    )


def _make_optimizer(model: Conformer, lr: float, uses_muon: bool) -> torch.optim.Optimizer:
    """Make Muon, with AdamW's update for all but the hidden matrices, and decay on weights only."""
    hidden_matrices = []
    other_weights = set()
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.bias is not None and layer not in model.heads:
            hidden_matrices.append(layer.weight)
        elif isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
            other_weights.add(layer.weight)
    all_weights = other_weights.union(hidden_matrices)

    groups: list[dict[str, Any]] = [
        {"params": hidden_matrices, "orthogonal": uses_muon},
        {"params": [p for p in model.parameters() if p in other_weights]},
        {"params": [p for p in model.parameters() if p not in all_weights], "weight_decay": 0.0},
    ]
    return Muon(groups, lr, _WEIGHT_DECAY)
