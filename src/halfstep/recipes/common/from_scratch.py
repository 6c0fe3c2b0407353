"""What the recipes that train from scratch with Muon share: run length, optimizer and start."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from halfstep.engine.options import RunOptions
from halfstep.optim import muon
from halfstep.recipes.common.options import PresetName, PresetOptions
from halfstep.recipes.store.saved import SavedModel

_FINE_TUNING_LR_FACTOR = 0.3
_VALIDATIONS_PER_RUN = 20
_MIN_BATCH_SECONDS = 1e-3


class RunSize(NamedTuple):
    """The fields of a ``Recipe`` that follow from the size of its corpus."""

    batch_seconds: float
    epochs: int
    validate_every_steps: int


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """How a preset is trained, unless flags say otherwise."""

    muon: bool
    """Whether the hidden matrices get Muon's update. If not, all parameters get AdamW's."""
    lr: float
    batch_seconds: float
    steps: int
    """The default length of a run, unless that is over ``max_epochs``."""
    max_epochs: int

    def lr_for(self, options: RunOptions, is_fine_tuned: bool) -> float:
        """Give ``--lr``, or else the plan's learning rate, which fine-tuning lowers."""
        default = self.lr * _FINE_TUNING_LR_FACTOR if is_fine_tuned else self.lr
        return options.lr or default

    def for_corpus(self, corpus_seconds: float) -> RunSize:
        """Fit the batch size, the epochs and the interval between validations to a corpus."""
        half_of_corpus = max(corpus_seconds / 2, _MIN_BATCH_SECONDS)
        batch_seconds = min(self.batch_seconds, half_of_corpus)
        epochs = round(self.steps * batch_seconds / corpus_seconds)
        epochs = min(max(epochs, 1), self.max_epochs)
        steps = epochs * corpus_seconds / batch_seconds
        return RunSize(
            batch_seconds=batch_seconds,
            epochs=epochs,
            validate_every_steps=int(steps / _VALIDATIONS_PER_RUN),
        )


def preset_name(options: PresetOptions) -> PresetName:
    """Give the value of ``--preset``, or its default."""
    return options.preset or "small"


def initialise(
    model: nn.Module,
    plan: TrainingPlan,
    options: RunOptions,
    source: SavedModel | None,
    adamw_modules: Collection[str],
) -> torch.optim.Optimizer:
    """Make the model's optimizer, and start both from ``source`` if there is one.

    Args:
        model: On its device.
        plan: Has the default learning rate, which fine-tuning lowers.
        options: ``--lr`` replaces that default.
        source: The model in ``--from``, when the run is new.
        adamw_modules: The input and output layers, which never get Muon's update.
    """
    lr = plan.lr_for(options, is_fine_tuned=source is not None)
    optimizer = muon.for_model(model, lr, plan.muon, adamw_modules)
    if source:
        source.warm_start(model, optimizer)
    return optimizer
