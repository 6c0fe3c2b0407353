"""A vocoder in training, and its two losses."""

from typing import NamedTuple

from torch import Tensor, nn

from halfstep.engine.loss import Loss, LossFunction
from halfstep.engine.step.sharing import shared
from halfstep.models.hifigan.discriminators import Discriminators
from halfstep.models.hifigan.spectral import SpectralGenerator
from halfstep.recipes.common import adversarial
from halfstep.recipes.hifigan.crops import Batch, FixedCrops
from halfstep.recipes.hifigan.description import Description

_CONTEXT_FRAMES = 6
"""At each end of a crop, where an inverse STFT lacks frames to overlap with."""


class HiFiGan(nn.Module):
    """A generator with its discriminators.

    Attributes:
        is_adversarial: False during a warm-up without the discriminators. It starts as true, so
            that what is measured before the first step, such as the precision and the memory that
            a batch needs, holds for the whole run.
    """

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.generator = description.make_generator()
        self.discriminators = Discriminators(description.discriminators)
        self.log_mels = adversarial.LogMels(description.mels)
        self.is_adversarial = True
        self._window = description.mels.window
        self._context = 0
        if isinstance(self.generator, SpectralGenerator):
            self._context = _CONTEXT_FRAMES * description.mels.hop

    def recorded(self, signal: Tensor) -> Tensor:
        """Give the part of a batch's ``signal`` that the generator's samples are compared with."""
        length = signal.shape[1] - self._window
        return self.judged(signal.narrow(1, self._window // 2, length))

    def judged(self, samples: Tensor) -> Tensor:
        """Give the part of the generator's ``(batch, samples)`` that is compared."""
        return samples[:, self._context : samples.shape[1] - self._context]


class Generated(NamedTuple):
    """The generator's pass over a batch."""

    samples: Tensor | None
    """Those that are judged. A spectral generator makes none while it warms up."""
    magnitude_loss: Tensor | None = None
    """Of a spectral generator."""


@shared
def generate(model: HiFiGan, batch: Batch | FixedCrops) -> Generated:
    """Run the generator, once for both losses."""
    generator = model.generator
    if not isinstance(generator, SpectralGenerator):
        return Generated(model.judged(generator(batch.mels)))
    prediction = generator.predict(batch.mels)
    magnitude_loss = generator.magnitude_loss(prediction, batch.signal)
    if not model.is_adversarial:
        return Generated(None, magnitude_loss)
    return Generated(model.judged(generator.synthesise(prediction)), magnitude_loss)


def discriminator_loss(model: HiFiGan, batch: Batch | FixedCrops) -> Loss:
    """Compute the discriminators' loss, or sit the step out during the warm-up."""
    if not model.is_adversarial:
        return Loss(batch.signal.new_zeros(()), 0)
    fake = generate(model, batch).samples
    assert fake is not None
    loss = adversarial.discriminator_loss(model.discriminators, model.recorded(batch.signal), fake)
    return Loss(loss * len(fake), len(fake))


def generator_loss(model: HiFiGan, batch: Batch | FixedCrops) -> tuple[Loss, dict[str, Tensor]]:
    """Compute the generator's loss, and give its terms before their weights."""
    fake, magnitude_loss = generate(model, batch)
    real = model.recorded(batch.signal)
    terms = {}
    if magnitude_loss is not None:
        terms["magnitudes"] = magnitude_loss
    if fake is not None:
        terms["mel"] = model.log_mels.distance(real, fake)
    if fake is not None and model.is_adversarial:
        terms |= adversarial.generator_terms(model.discriminators, real, fake)._asdict()
    return Loss(adversarial.weighted_sum(terms) * len(real), len(real)), terms


LOSSES: dict[str, LossFunction] = {"d": discriminator_loss, "g": generator_loss}
