"""What tells the two Tacotron recipes apart, and the training plans that their presets share."""

from collections.abc import Callable
from dataclasses import dataclass

from halfstep.recipes.common.from_scratch import TrainingPlan
from halfstep.recipes.tacotron import reduction
from halfstep.recipes.tacotron.description import ModelConfig
from halfstep.recipes.tacotron.options import SynthesisOptions

TINY_PLAN = TrainingPlan(muon=True, lr=4e-3, batch_seconds=12, steps=150, max_epochs=40)
SMALL_PLAN = TrainingPlan(muon=True, lr=3e-3, batch_seconds=36, steps=2400, max_epochs=400)


@dataclass(frozen=True, kw_only=True)
class Preset:
    """One size of a Tacotron, and how it is trained."""

    config: ModelConfig
    """The model's config, whose class decides which Tacotron it is."""
    features: str
    """The name of the default mel settings."""
    plan: TrainingPlan
    reduction_schedule: reduction.Schedule = ()
    """Without one, the model keeps the reduction factor that its config gives."""


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One of the recipes that ``recipe.spec_for`` makes."""

    name: str
    options: type[SynthesisOptions]
    choose_preset: Callable[[str, int], Preset]
    """Takes ``--preset``, and the size of the speaker embeddings, which is 0 for one voice."""
