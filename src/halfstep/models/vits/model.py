"""The whole of VITS, and how it speaks."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from halfstep.models.hifigan.generator import Generator
from halfstep.models.vits.config import VitsConfig
from halfstep.models.vits.durations import DurationPredictor
from halfstep.models.vits.flow import Flow, PosteriorEncoder
from halfstep.models.vits.layers import Gaussian, length_mask
from halfstep.models.vits.text_encoder import TextEncoder

TRAINING_ONLY = ("enc_q.", "dp.post_", "dp.flows.1.")
"""How the names of the weights start that speaking does not use."""


class Latents(NamedTuple):
    """What the decoder turns into speech."""

    z: Tensor
    """``(batch, latent, frames)``, zero in the padding."""
    mask: Tensor
    """``(batch, 1, frames)``."""
    durations: Tensor
    """``(batch, 1, symbols)``, in frames."""


class Vits(nn.Module):
    """The parts that a recipe trains, under the names that checkpoints give them."""

    def __init__(self, config: VitsConfig) -> None:
        super().__init__()
        self.config = config
        self.enc_p = TextEncoder(config)
        self.dec = Generator(
            config.decoder, config.latent, speaker_channels=config.speaker_width, plain_ends=True
        )
        self.enc_q = PosteriorEncoder(config)
        self.flow = Flow(config)
        self.dp = DurationPredictor(config)
        self.emb_g = None
        if config.speaker_width:
            self.emb_g = nn.Embedding(config.speakers, config.speaker_width)

    def speaker_vectors(self, speaker_ids: Tensor | None) -> Tensor | None:
        """Turn ``(batch,)`` ids into ``(batch, speaker width, 1)``. One speaker needs none."""
        if self.emb_g is None:
            return None
        if speaker_ids is None:
            raise ValueError("This VITS has speaker embeddings, so it needs speaker ids.")
        vectors: Tensor = self.emb_g(speaker_ids).unsqueeze(2)
        return vectors

    def latents(
        self,
        ids: Tensor,
        lengths: Tensor,
        speaker_ids: Tensor | None = None,
        *,
        noise_scale: float | Tensor = 0.0,
        length_scale: float | Tensor = 1.0,
        duration_noise: float | Tensor = 0.0,
        generator: torch.Generator | None = None,
    ) -> Latents:
        """Draw the durations of ``(batch, symbols)`` ids, and then the latents of their frames.

        Args:
            ids: The symbols, padded with any id.
            lengths: How many symbols each row has.
            speaker_ids: One for each row, if the model has several speakers.
            noise_scale: Multiplies the prior's standard deviations.
            length_scale: Multiplies the durations.
            duration_noise: The standard deviation of the noise that durations are made from.
            generator: Of both kinds of noise.
        """
        speaker = self.speaker_vectors(speaker_ids)
        text_mask = length_mask(lengths, ids.shape[1]).to(self.enc_p.emb.weight.dtype)
        hidden, prior = self.enc_p(ids, text_mask)
        log_durations = self.dp.sample(hidden, text_mask, speaker, duration_noise, generator)
        durations = torch.ceil(log_durations.exp() * text_mask * length_scale)

        ends = durations.cumsum(dim=2).transpose(1, 2)
        starts = ends - durations.transpose(1, 2)
        frames = torch.arange(ends.max().clamp(min=1).long(), device=ids.device)  # type: ignore[call-overload]
        path = ((starts <= frames) & (frames < ends)).to(text_mask.dtype)
        mask = path.sum(dim=1, keepdim=True)
        with torch.autocast(ids.device.type, enabled=False):
            by_frame = Gaussian(prior.mean @ path, prior.log_std @ path)
        z = self.flow.inverse(by_frame.sample(noise_scale, generator), mask, speaker)
        return Latents(z, mask, durations)

    def decode(self, latents: Latents, speaker_ids: Tensor | None = None) -> list[Tensor]:
        """Return each row's samples. Each is decoded alone, as the decoder would hear padding."""
        speaker = self.speaker_vectors(speaker_ids)
        clips = []
        for row, frames in enumerate(latents.mask.sum(dim=(1, 2)).long().tolist()):
            z = latents.z[row : row + 1, :, : max(frames, 1)]
            clips.append(self.dec(z, None if speaker is None else speaker[row : row + 1])[0])
        return clips
