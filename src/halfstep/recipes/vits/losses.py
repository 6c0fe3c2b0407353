"""The two losses of a step. Each is a mean within a clip, and a sum over the clips.

Spectrograms, logarithms, the alignment's scores and the KL term are computed in fp32.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.engine.loss import Loss, LossFunction, NamedTerms
from halfstep.engine.step.sharing import shared
from halfstep.models.vits import Gaussian, length_mask
from halfstep.recipes.common import adversarial
from halfstep.recipes.vits import alignment, noise, own_speech
from halfstep.recipes.vits.batches import Batch, Inputs, numbers_of
from halfstep.recipes.vits.noise import Stream
from halfstep.recipes.vits.stages import Stage
from halfstep.recipes.vits.trainee import Trainee


class Encoded(NamedTuple):
    """What the model makes of recordings and their texts, short of decoding."""

    latents: Tensor
    """``(batch, channels, frames)``, drawn from the posterior."""
    speaker: Tensor | None
    path: Tensor
    """``(batch, symbols, frames)``: the alignment."""
    kl: Tensor
    """``(batch,)``, for each frame."""
    duration: Tensor
    """``(batch,)``: the duration predictor's loss for each symbol."""


class Generated(NamedTuple):
    """The generator's pass over a batch."""

    real: Tensor
    fake: Tensor
    """These two are ``(batch, samples)``: a slice of each recording, and the decoder's version."""
    kl: Tensor
    duration: Tensor


def encode(model: Trainee, batch: Batch | Inputs) -> Encoded:
    """Draw the recordings' latents, align them with their texts, and score both."""
    seeds = noise.draw_seeds(batch.text)
    numbers = numbers_of(batch)
    speaker = model.speaker_vectors(numbers.speakers)
    text_mask = length_mask(numbers.symbols, batch.text.shape[1])
    hidden, prior = model.enc_p(batch.text, text_mask)

    magnitudes = model.magnitudes(batch.samples)
    time = magnitudes.shape[2]
    mask = length_mask(numbers.frames, time)
    posterior = model.posterior(magnitudes, mask, speaker)
    drawn = noise.normal(seeds, Stream.LATENTS, model.config.latent, time)
    latents = (posterior.mean + drawn * posterior.log_std.exp()) * mask
    flowed = model.flow(latents, mask, speaker)

    durations = alignment.search(prior, flowed, numbers.frames, numbers.symbols)
    path = alignment.path_of(durations, time)
    kl = _kl(flowed, posterior, alignment.by_frame(prior, path)) * mask
    return Encoded(
        latents=latents,
        speaker=speaker,
        path=path,
        kl=kl.sum(dim=(1, 2)) / numbers.frames,
        duration=_duration_loss(model, batch, seeds, hidden, durations, speaker),
    )


def _kl(flowed: Tensor, posterior: Gaussian, prior: Gaussian) -> Tensor:
    """Estimate the divergence from one draw. The flow keeps volume, and so the entropy."""
    deviation = (flowed - prior.mean) * torch.exp(-prior.log_std)
    return prior.log_std - posterior.log_std + 0.5 * (deviation.square() - 1)


def _duration_loss(
    model: Trainee,
    batch: Batch | Inputs,
    seeds: Tensor,
    hidden: Tensor,
    durations: Tensor,
    speaker: Tensor | None,
) -> Tensor:
    numbers = numbers_of(batch)
    width = batch.text.shape[1]
    drawn = noise.normal(seeds, Stream.DURATION_POSTERIOR, 2, width)
    totals: Tensor = model.dp(
        hidden, length_mask(numbers.symbols, width), durations, speaker, drawn
    )
    return totals / numbers.symbols


@shared
def generate(model: Trainee, batch: Batch | Inputs) -> Generated:
    """Encode whole clips, and decode a slice of each."""
    encoded = encode(model, batch)
    first_frames = numbers_of(batch).first_frames
    frames = first_frames[:, None] + torch.arange(model.slice_frames, device=first_frames.device)
    rows = torch.arange(len(frames), device=frames.device)[:, None]
    latents = encoded.latents.mT[rows, frames].mT
    real_frames = batch.samples.unflatten(1, (-1, model.config.hop))
    return Generated(
        real=real_frames[rows, frames].flatten(1),
        fake=model.dec(latents, encoded.speaker),
        kl=encoded.kl,
        duration=encoded.duration,
    )


def discriminator_loss(model: Trainee, batch: Batch | Inputs) -> Loss:
    """Compute the discriminators' loss. They sit out the first stage."""
    if model.stage_number == Stage.POSTERIOR:
        return Loss(batch.samples.new_zeros(()), 0)
    generated = generate(model, batch)
    mean = adversarial.discriminator_loss(model.discriminators, generated.real, generated.fake)
    rows = len(batch.text)
    return Loss(mean * rows, rows)


def generator_loss(model: Trainee, batch: Batch | Inputs) -> tuple[Loss, NamedTerms]:
    """Compute the voice's loss in the current stage, and its terms before their weights."""
    if model.stage_number == Stage.POSTERIOR:
        terms = _posterior_terms(model, batch)
    else:
        generated = generate(model, batch)
        terms = reconstruction_terms(model, generated)
        if model.stage_number == Stage.JOINT:
            judged = adversarial.generator_terms(
                model.discriminators, generated.real, generated.fake
            )
            terms |= judged._asdict()
    rows = len(batch.text)
    return Loss(adversarial.weighted_sum(terms) * rows, rows), terms


def reconstruction_terms(model: Trainee, generated: Generated) -> dict[str, Tensor]:
    """Give the means of the terms that need no discriminator."""
    return {
        "mel": model.log_mels.distance(generated.real, generated.fake),
        "kl": generated.kl.mean(),
        "duration": generated.duration.mean(),
    }


def _posterior_terms(model: Trainee, batch: Batch | Inputs) -> dict[str, Tensor]:
    """Have the voice speak the batch's texts, and score both posteriors on what it drew."""
    seeds = noise.draw_seeds(batch.text)
    speech = own_speech.speak(model, batch, seeds)
    posterior = model.posterior(speech.magnitudes, speech.mask, speech.speaker)
    deviation = (speech.latents - posterior.mean) * torch.exp(-posterior.log_std)
    surprise = (posterior.log_std + 0.5 * deviation.square()) * speech.mask
    duration = _duration_loss(model, batch, seeds, speech.hidden, speech.durations, speech.speaker)
    return {
        "posterior": (surprise.sum(dim=(1, 2)) / speech.mask.sum(dim=(1, 2))).mean(),
        "duration": duration.mean(),
    }


LOSSES: dict[str, LossFunction] = {"discriminator": discriminator_loss, "generator": generator_loss}
