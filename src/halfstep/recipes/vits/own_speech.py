"""A voice's own speech with the latents behind it, from which a lost posterior is learnt again.

This is the sleep phase of the wake-sleep algorithm (Hinton et al., 1995). Each spectrogram is given
the long-term spectrum of the real recording, so that what is learnt carries over to the corpus.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.models.vits import length_mask
from halfstep.precision.formats import strict_fp32
from halfstep.recipes.vits import alignment, noise
from halfstep.recipes.vits.batches import Batch, Inputs, numbers_of
from halfstep.recipes.vits.noise import Stream
from halfstep.recipes.vits.trainee import Trainee

_SMOOTHED_BINS = 17
"""Wider than the space between a voice's harmonics."""
_LONGEST_DURATION = 200
_EDGE_FRAMES = 16
"""More than the decoder and a spectrogram's window reach."""


class OwnSpeech(NamedTuple):
    """What a voice drew for a batch's texts. It is cut where the real recordings end."""

    hidden: Tensor
    speaker: Tensor | None
    durations: Tensor
    latents: Tensor
    mask: Tensor
    magnitudes: Tensor


@torch.no_grad()
def speak(model: Trainee, batch: Batch | Inputs, seeds: Tensor) -> OwnSpeech:
    """Speak a batch's texts with all of the voice's noise, as it was trained with."""
    numbers = numbers_of(batch)
    width = batch.text.shape[1]
    speaker = model.speaker_vectors(numbers.speakers)
    text_mask = length_mask(numbers.symbols, width)
    # In half precision, some durations would be rounded otherwise, and move all later frames.
    with strict_fp32(batch.text.device):
        hidden, prior = model.enc_p(batch.text, text_mask)
        drawn = noise.normal(seeds, Stream.DURATIONS, 2, width)
        log_durations = model.dp.from_noise(hidden, text_mask, speaker, drawn)
    durations = log_durations.exp().ceil().clamp(1, _LONGEST_DURATION) * text_mask

    real_magnitudes = model.magnitudes(batch.samples)
    time = real_magnitudes.shape[2]
    real_mask = length_mask(numbers.frames, time)
    path = alignment.path_of(durations, time) * real_mask
    mask = path.sum(dim=1, keepdim=True)
    by_frame = alignment.by_frame(prior, path)
    drawn = noise.normal(seeds, Stream.LATENTS, model.config.latent, time)
    flowed = (by_frame.mean + drawn * by_frame.log_std.exp()) * mask
    latents = model.flow.inverse(flowed, mask, speaker)

    # The decoder has no mask, so the longest clip needs padding too, to sound as it would in any.
    samples = model.dec(F.pad(latents, (0, _EDGE_FRAMES)), speaker)
    magnitudes = model.magnitudes(samples)[:, :, :time]
    gains = _long_term_spectrum(real_magnitudes, real_mask) / _long_term_spectrum(magnitudes, mask)
    return OwnSpeech(
        hidden=hidden,
        speaker=speaker,
        durations=durations,
        latents=latents,
        mask=mask,
        magnitudes=magnitudes * gains,
    )


def _long_term_spectrum(magnitudes: Tensor, mask: Tensor) -> Tensor:
    """Give each clip's smoothed root mean square over time, as ``(batch, bins, 1)``."""
    powers = (magnitudes.square() * mask).sum(dim=2) / mask.sum(dim=2)
    smoothed = F.avg_pool1d(
        powers.log(), _SMOOTHED_BINS, stride=1, padding=_SMOOTHED_BINS // 2, count_include_pad=False
    )
    return (smoothed / 2).exp()[:, :, None]
