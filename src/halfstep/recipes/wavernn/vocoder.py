"""A WaveRNN with its mel settings: what a run folder stands for."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from halfstep.data.audio import Floats
from halfstep.data.features.mel_settings import MelSettings
from halfstep.engine.options import RunOptions
from halfstep.models.wavernn import generation
from halfstep.models.wavernn.model import WaveRnn, WaveRnnConfig
from halfstep.recipes.capabilities import Vocoder
from halfstep.recipes.store import description
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import track

_FOLD_FRAMES = (8, 40)
_WANTED_FOLDS = {"cpu": 32}
_OVERLAP_FRAMES = 2
_FADE_SECONDS = 0.005
_INPUT = {"unit": (1, 0), "symmetric": (0.25, 0), "log": (0.2, 1)}
"""The gain and the offset that bring each scale's mels to about [-1, 1], or keep them in [0, 1]."""


@dataclass(frozen=True)
class Description:
    shape: WaveRnnConfig
    mels: MelSettings
    takes_raw_logs: bool = False
    """As another project's vocoder of log-mels does."""

    def __post_init__(self) -> None:
        if self.shape.hop != self.mels.hop or min(self.shape.factors) < 1:
            factors = " x ".join(map(str, self.shape.factors))
            raise UsageError(
                f"The upsampling factors {factors} give {self.shape.hop} samples a frame, but the "
                f"hop is {self.mels.hop}. Change --upsampling, or leave it out."
            )

    def file(self) -> dict[str, bytes]:
        return description.file(**dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Description":
        def parse(saved: dict[str, Any]) -> Description:
            kinds: dict[str, Any] = {"shape": WaveRnnConfig, "mels": MelSettings}
            return cls(**saved | {k: description.rebuilt(kinds[k], saved[k]) for k in kinds})

        return description.read(folder, parse)

    def model(self) -> WaveRnn:
        return WaveRnn(self.shape, self.mels.bands)

    def to_model(self, mels: Floats) -> Floats:
        is_raw = self.takes_raw_logs and self.mels.scale == "log"
        gain, offset = (1, 0) if is_raw else _INPUT[self.mels.scale]
        return np.asarray(mels * gain + offset, np.float32)


@dataclass
class WaveRnnVocoder(Vocoder):
    described: Description
    model: WaveRnn

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the model that the folder describes."""
        described = Description.read(folder)
        return cls(described, described.model())

    @property
    def mel_settings(self) -> MelSettings:
        """The settings of the mels that it takes."""
        return self.described.mels

    def vocode(self, mels: Floats, seed: int = 0, shows_progress: bool = True) -> Floats:
        """``(frames, bands)`` to ``frames * hop`` samples."""
        known, device = self.described, self.model.fc3.weight.device
        frames = int(np.clip(len(mels) // _WANTED_FOLDS.get(device.type, 256), *_FOLD_FRAMES))
        samples = generation.generate(
            self.model,
            torch.from_numpy(known.to_model(mels)).to(device),
            frames * known.mels.hop,
            _OVERLAP_FRAMES * known.mels.hop,
            torch.Generator().manual_seed(seed),
            lambda chunks, count: track(chunks, count, "Vocoding") if shows_progress else chunks,
        )
        wave = known.mels.without_emphasis(samples.cpu().numpy())
        fade = min(int(_FADE_SECONDS * known.mels.sample_rate), len(wave))
        wave[-fade:] *= np.linspace(1, 0, fade, dtype=np.float32)
        return wave
