"""A trained HiFi-GAN in use: from mels to audio."""

from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

from halfstep.data.audio import Floats
from halfstep.data.features.mel_settings import MelSettings
from halfstep.engine.options import RunOptions
from halfstep.precision.formats import FP32
from halfstep.recipes.capabilities import Vocoder
from halfstep.recipes.common.adversarial import LogMels
from halfstep.recipes.hifigan.description import Description
from halfstep.recipes.store import saved
from halfstep.runtime import seeding

_CHUNK_FRAMES = 1500
"""Longer mels are vocoded in chunks, so that memory does not grow with their length."""
_CONTEXT_FRAMES = 40
_FADE_FRAMES = 2


@dataclass
class HiFiGanVocoder(Vocoder):
    """A generator with its mel settings. ``model`` has it as ``generator``."""

    description: Description
    model: nn.Module

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the generator that the folder describes."""
        description = Description.read(folder)
        return cls(description, nn.ModuleDict({"generator": description.make_generator()}))

    @classmethod
    def load(cls, path: Path, options: RunOptions) -> Self:
        """Open a model without its discriminators, which only training needs."""
        stored = saved.read_model(path)
        vocoder = cls.create(stored.folder, options)
        weights = {
            name: weight
            for name, weight in stored.weights.items()
            if not name.startswith("discriminators.")
        }
        replace(stored, weights=weights).load_into(vocoder.model)
        vocoder.model.to(options.device).eval()
        return vocoder

    @property
    def mel_settings(self) -> MelSettings:
        """The settings of the mels that it takes."""
        return self.description.mels

    def mels_of(self, samples: Floats) -> Floats:
        """Give the mels of a recording. An imported generator gets them as its original did."""
        settings = self.mel_settings
        if not self.description.delay or len(samples) < settings.fft:
            return settings(samples)
        padded = np.pad(settings.prepared(samples), (0, -len(samples) % settings.hop))
        log_mels = LogMels(settings, high_hz=settings.high_hz)
        mels: torch.Tensor = log_mels(torch.from_numpy(padded)[None])
        return mels[0].numpy()

    def vocode(self, mels: Floats, seed: int = 0) -> Floats:
        """Turn ``(frames, bands)`` mels into ``frames * hop`` samples."""
        logs = self.description.to_logs(mels)
        hop = self.mel_settings.hop
        device = next(self.model.parameters()).device
        generator = self.model.get_submodule("generator")
        samples = np.zeros(len(logs) * hop, np.float32)
        with torch.no_grad(), seeding.seeded(seed, device), FP32.kernels(self.model, device):
            for start, end in pairwise(_cuts(logs)):
                first = max(start - _CONTEXT_FRAMES, 0)
                chunk = torch.tensor(logs[first : end + _CONTEXT_FRAMES].T, device=device)
                generated = generator(chunk[None])[0, (start - first) * hop :].cpu().numpy()
                # What the chunk before made of these frames fades out.
                span = samples[start * hop : start * hop + len(generated)]
                fade = _FADE_FRAMES * hop if start else 0
                share = np.linspace(0, 1, fade, dtype=np.float32)
                generated[:fade] = share * generated[:fade] + (1 - share) * span[:fade]
                span[:] = generated
        return self.mel_settings.without_emphasis(samples)

    def vocode_in_step(self, mels: Floats) -> Floats:
        """Give the samples from the centre of the first frame on, to compare with a recording."""
        return self.vocode(mels)[self.description.delay :]


def _cuts(logs: Floats) -> list[int]:
    """Give the frames at which chunks start, each where it is quietest, and then the end."""
    loudness = logs.max(axis=1)
    cuts = [0]
    while len(logs) - cuts[-1] > _CHUNK_FRAMES + _CONTEXT_FRAMES:
        earliest = cuts[-1] + _CHUNK_FRAMES // 2
        cuts.append(earliest + int(loudness[earliest : cuts[-1] + _CHUNK_FRAMES].argmin()))
    return [*cuts, len(logs)]
