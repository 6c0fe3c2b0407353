"""A trained WaveRNN in use: from mels to audio."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from halfstep.data.audio import Floats
from halfstep.data.features.mel_settings import MelSettings
from halfstep.engine.options import RunOptions
from halfstep.models.wavernn import generation
from halfstep.models.wavernn.model import WaveRnn
from halfstep.recipes.capabilities import Vocoder
from halfstep.recipes.wavernn.description import Description
from halfstep.runtime.system.console import track

# Generation cuts the mels into overlapping folds, which it runs side by side as one batch.
_FOLDS_ON_CPU = 32
_FOLDS_ON_ACCELERATOR = 256
_FOLD_FRAMES_RANGE = (8, 40)
_OVERLAP_FRAMES = 2
_FADE_OUT_SECONDS = 0.005


@dataclass
class WaveRnnVocoder(Vocoder):
    """A WaveRNN with its mel settings."""

    description: Description
    model: WaveRnn

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the model that the folder describes."""
        description = Description.read(folder)
        return cls(description, description.make_model())

    @property
    def mel_settings(self) -> MelSettings:
        """The settings of the mels that it takes."""
        return self.description.mels

    def vocode(self, mels: Floats, seed: int = 0, shows_progress: bool = True) -> Floats:
        """Turn ``(frames, bands)`` mels into ``frames * hop`` samples."""
        settings = self.mel_settings
        device = self.model.fc3.weight.device
        folds = _FOLDS_ON_CPU if device.type == "cpu" else _FOLDS_ON_ACCELERATOR
        fold_frames = int(np.clip(len(mels) // folds, *_FOLD_FRAMES_RANGE))
        generated = generation.generate(
            self.model,
            torch.from_numpy(self.description.to_model_scale(mels)).to(device),
            fold_frames * settings.hop,
            _OVERLAP_FRAMES * settings.hop,
            torch.Generator().manual_seed(seed),
            lambda chunks, count: track(chunks, count, "Vocoding") if shows_progress else chunks,
        )
        samples = settings.without_emphasis(generated.cpu().numpy())
        fade_length = min(int(_FADE_OUT_SECONDS * settings.sample_rate), len(samples))
        samples[-fade_length:] *= np.linspace(1, 0, fade_length, dtype=np.float32)
        return samples
