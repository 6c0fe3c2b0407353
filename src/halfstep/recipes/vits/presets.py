"""The sizes of VITS, and how each is trained: from scratch, or from another voice."""

from dataclasses import dataclass, replace

from halfstep.models.hifigan import discriminators
from halfstep.models.hifigan.discriminators import DiscriminatorConfig
from halfstep.models.hifigan.generator import GeneratorConfig
from halfstep.models.vits import QUALITIES, VitsConfig
from halfstep.recipes.common.from_scratch import TrainingPlan
from halfstep.recipes.vits.stages import Training


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A voice that is trained from scratch."""

    config: VitsConfig
    sample_rate: int
    training: Training
    plan: TrainingPlan


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """How a voice is fine-tuned, and with which parts where it lacks its own."""

    posterior_layers: int
    training: Training
    plan: TrainingPlan


_TINY_DISCRIMINATORS = DiscriminatorConfig(
    periods=(3,),
    period_channels=(4, 8, 8),
    scale_norms=("weight",),
    scale_channels=(4, 8),
    scale_kernels=(15, 9),
    scale_strides=(4, 4),
    scale_groups=(1, 1),
)

# Those that look at samples stay at chance for hundreds of steps, so some look at spectrograms.
_LIGHT_DISCRIMINATORS = replace(discriminators.LIGHT, resolutions=(128, 512, 1024))

PRESETS = {
    "tiny": Preset(
        config=VitsConfig(
            latent=8,
            width=8,
            hidden=16,
            layers=1,
            duration_width=8,
            duration_flows=2,
            flows=2,
            flow_layers=1,
            posterior_layers=1,
            posterior_width=8,
            posterior_input="logs",
            decoder=GeneratorConfig(
                channels=16,
                factors=(16, 16),
                upsampling_kernels=(16, 16),
                block_type=2,
                block_kernels=(3,),
                block_dilations=((1, 2),),
            ),
        ),
        sample_rate=16_000,
        training=Training(discriminators=_TINY_DISCRIMINATORS, slice_frames=8),
        plan=TrainingPlan(muon=False, lr=3e-3, batch_seconds=8, steps=100, max_epochs=20),
    ),
    "small": Preset(
        config=VitsConfig(
            latent=64,
            width=96,
            hidden=256,
            layers=3,
            duration_width=64,
            flow_layers=2,
            posterior_layers=4,
            posterior_width=96,
            posterior_input="logs",
            decoder=replace(QUALITIES["medium"].decoder, channels=128),
        ),
        sample_rate=16_000,
        training=Training(discriminators=_LIGHT_DISCRIMINATORS),
        plan=TrainingPlan(muon=True, lr=1e-3, batch_seconds=24, steps=20_000, max_epochs=500),
    ),
    "base": Preset(
        config=QUALITIES["medium"],
        sample_rate=22_050,
        training=Training(discriminators=discriminators.VITS),
        plan=TrainingPlan(muon=False, lr=2e-4, batch_seconds=210, steps=400_000, max_epochs=2000),
    ),
}

FINE_TUNING_ON_A_CPU = FineTuning(
    posterior_layers=4,
    training=Training(
        discriminators=_LIGHT_DISCRIMINATORS,
        posterior_steps=250,
        warm_up_steps=100,
        keeps_text_encoder=True,
    ),
    plan=TrainingPlan(muon=False, lr=2e-4, batch_seconds=12, steps=1200, max_epochs=200),
)

FINE_TUNING_ON_A_GPU = FineTuning(
    posterior_layers=16,
    training=Training(discriminators=discriminators.VITS, posterior_steps=3000, warm_up_steps=2000),
    plan=TrainingPlan(muon=False, lr=2e-4, batch_seconds=100, steps=30_000, max_epochs=1000),
)
