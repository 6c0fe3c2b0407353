"""The losses of HiFi-GAN and VITS: least squares, feature matching, and the mels' distance.

Each is an fp32 mean over a batch of equally long crops, and reads no value from the device. Times
the number of crops, it is the total of a ``Loss`` whose count is that number.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from halfstep.data.features import mel
from halfstep.data.features.mel_settings import MelSettings
from halfstep.models.hifigan.discriminators import Discriminators
from halfstep.models.hifigan.spectra import POWER_FLOOR, Spectrogram
from halfstep.precision.formats import strict_fp32

FEATURE_WEIGHT = 2.0
MEL_WEIGHT = 45.0

_WEIGHTS = {"mel": MEL_WEIGHT, "magnitudes": MEL_WEIGHT, "features": FEATURE_WEIGHT}
"""Those of a generator's terms, by name. Any other term has a weight of 1."""
_MAGNITUDE_FLOOR = 1e-5


class GeneratorTerms(NamedTuple):
    """The generator's losses from the discriminators, each summed over all of them."""

    adversarial: Tensor
    features: Tensor
    """The L1 distance of the feature maps, before ``FEATURE_WEIGHT``."""


def discriminator_loss(discriminators: Discriminators, real: Tensor, fake: Tensor) -> Tensor:
    """Give the loss for scoring ``real`` as 1 and ``fake`` as 0. Both are ``(batch, samples)``."""
    losses = []
    for scores in discriminators(torch.cat([real, fake.detach()])):
        of_real, of_fake = scores.float().chunk(2)
        losses.append(((1 - of_real).square() + of_fake.square()).mean())
    return torch.stack(losses).sum()


def generator_terms(discriminators: Discriminators, real: Tensor, fake: Tensor) -> GeneratorTerms:
    """Judge ``fake`` beside ``real``, both ``(batch, samples)``. Only ``fake`` gets a gradient."""
    adversarial = []
    features = []
    for judgement in discriminators.compare(real, fake):
        adversarial.append((1 - judgement.fake[-1].float()).square().mean())
        for of_real, of_fake in zip(judgement.real, judgement.fake, strict=True):
            features.append((of_fake - of_real).abs().mean(dtype=torch.float32))
    return GeneratorTerms(torch.stack(adversarial).sum(), torch.stack(features).sum())


def weighted_sum(terms: Mapping[str, Tensor]) -> Tensor:
    """Add up a generator's terms, with the papers' weights."""
    return torch.stack([_WEIGHTS.get(name, 1.0) * term for name, term in terms.items()]).sum()


class LogMels(nn.Module):
    """Differentiable log-mels in fp32, with HiFi-GAN's framing. It has nothing to store.

    Without ``high_hz`` they reach up to half the sample rate, whatever ``settings`` say.
    """

    def __init__(
        self, settings: MelSettings, power_floor: float = POWER_FLOOR, high_hz: float | None = None
    ) -> None:
        super().__init__()
        self.spectrogram = Spectrogram(settings.fft, settings.window, settings.hop, power_floor)
        rate = settings.sample_rate
        bank = mel.filters(rate, settings.fft, settings.bands, settings.low_hz, high_hz or rate / 2)
        self.bank = nn.Buffer(torch.tensor(bank), persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        """Turn ``(batch, samples)`` into ``(batch, samples // hop, bands)``."""
        return self.of_magnitudes(self.spectrogram(samples))

    def of_magnitudes(self, magnitudes: Tensor) -> Tensor:
        """Turn what ``self.spectrogram`` gives into log-mels."""
        with strict_fp32(magnitudes.device):
            return (magnitudes.float() @ self.bank).clamp(min=_MAGNITUDE_FLOOR).log()

    def distance(self, real: Tensor, fake: Tensor) -> Tensor:
        """Give the mean absolute difference between the log-mels of two ``(batch, samples)``."""
        distance: Tensor = (self(fake) - self(real)).abs().mean()
        return distance
