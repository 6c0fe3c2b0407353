"""The sizes of HiFi-GAN."""

import math
from dataclasses import dataclass, replace

from halfstep.models.hifigan.discriminators import DiscriminatorConfig
from halfstep.models.hifigan.generator import GeneratorConfig
from halfstep.models.hifigan.spectral import SpectralConfig
from halfstep.optim.schedules import DEFAULT, Schedule
from halfstep.recipes.common.from_scratch import TrainingPlan

_MOST_DOUBLINGS = 2
_DECAY_PER_EPOCH = 0.999
_STEPS_PER_EPOCH = 809
"""In the original, whose epoch is one crop of each clip of LJ Speech."""


def _original_decay(step: int, _total_steps: int) -> float:
    return _DECAY_PER_EPOCH ** (step // _STEPS_PER_EPOCH)


@dataclass(frozen=True, kw_only=True)
class Preset:
    """One size of HiFi-GAN, and how it is trained."""

    generator: GeneratorConfig | SpectralConfig
    discriminators: DiscriminatorConfig
    features: str
    """The name of the default mel settings, which are those of Tacotron 2's preset."""
    crop_frames: int
    """The length of a training example."""
    plan: TrainingPlan
    resolutions: tuple[float, ...] = ()
    """The windows of the discriminators that look at spectrograms, in hops."""
    schedule: Schedule = DEFAULT
    warm_up_share: float = 0.0
    """The part of a new model's run that is without the discriminators."""


PRESETS = {
    "tiny": Preset(
        generator=GeneratorConfig(
            channels=32, block_type=2, block_kernels=(3,), block_dilations=((1, 3),)
        ),
        discriminators=DiscriminatorConfig(
            periods=(2, 3),
            period_channels=(4, 8, 8),
            scale_norms=("spectral",),
            scale_channels=(4, 8, 8),
            scale_kernels=(15, 11, 5),
            scale_strides=(2, 4, 1),
            scale_groups=(1, 2, 1),
        ),
        features="sv2tts",
        crop_frames=8,
        plan=TrainingPlan(muon=False, lr=2e-3, batch_seconds=0.4, steps=150, max_epochs=10),
    ),
    "small": Preset(
        generator=SpectralConfig(),
        discriminators=DiscriminatorConfig(
            periods=(2, 5), period_channels=(16, 32, 64, 64), scale_norms=()
        ),
        resolutions=(0.5, 2, 4),
        features="sv2tts",
        crop_frames=32,
        plan=TrainingPlan(muon=True, lr=3e-3, batch_seconds=6.0, steps=6000, max_epochs=50),
        warm_up_share=2 / 3,
    ),
    "base": Preset(
        generator=GeneratorConfig(),
        discriminators=DiscriminatorConfig(),
        features="nvidia",
        crop_frames=32,
        plan=TrainingPlan(muon=False, lr=2e-4, batch_seconds=5.95, steps=500_000, max_epochs=3000),
        schedule=Schedule("exponential", after_warmup=_original_decay, warmup=0),
    ),
}


def with_hop(config: GeneratorConfig, hop: int) -> GeneratorConfig:
    """Change the generator's stages to upsample by ``hop``.

    As in V1, the last stages only double the rate if they can, and the others are about equal.
    """
    primes = _prime_factors(hop)
    doublings = min(primes.count(2), _MOST_DOUBLINGS)
    stages: list[list[int]] = [[] for _ in range(len(config.factors) - doublings)]
    for prime in reversed(primes[doublings:]):
        min(stages, key=math.prod).append(prime)
    first_factors = sorted((math.prod(stage) for stage in stages if stage), reverse=True)
    factors = (*first_factors, *primes[:doublings])
    kernels = tuple(2 * factor + factor % 2 for factor in factors)  # to be padded evenly
    return replace(config, factors=factors, upsampling_kernels=kernels)


def _prime_factors(number: int) -> list[int]:
    """List them from the smallest."""
    primes = []
    for divisor in range(2, number + 1):
        while number % divisor == 0:
            primes.append(divisor)
            number //= divisor
    return primes
