"""The sizes of the speaker encoder."""

from dataclasses import dataclass

from halfstep.data.features.augment import SPEEDS
from halfstep.models.ge2e import SpeakerEncoderConfig
from halfstep.recipes.common.from_scratch import TrainingPlan


@dataclass(frozen=True, kw_only=True)
class Preset:
    """One size of the speaker encoder, and how it is trained."""

    config: SpeakerEncoderConfig
    crops_per_group: int
    plan: TrainingPlan
    speeds: tuple[float, ...] = SPEEDS
    """The factors of speed perturbation."""


PRESETS = {
    "tiny": Preset(
        config=SpeakerEncoderConfig(
            hidden=24,
            layers=1,
            embedding=16,
            window_frames=60,
            stacked_frames=4,
            reads="logs",
            pools="mean",
        ),
        crops_per_group=3,
        plan=TrainingPlan(muon=True, lr=4e-3, batch_seconds=14.4, steps=150, max_epochs=100),
    ),
    "small": Preset(
        config=SpeakerEncoderConfig(
            hidden=128,
            layers=2,
            embedding=64,
            window_frames=90,
            stacked_frames=3,
            reads="logs",
            pools="mean",
        ),
        crops_per_group=4,
        plan=TrainingPlan(muon=True, lr=2e-3, batch_seconds=144, steps=900, max_epochs=500),
        speeds=(1.0, 0.86, 0.93, 1.07, 1.14),
    ),
    "base": Preset(
        config=SpeakerEncoderConfig(),
        crops_per_group=10,
        plan=TrainingPlan(
            muon=False, lr=1e-4, batch_seconds=1024, steps=1_000_000, max_epochs=2000
        ),
    ),
}
