"""A HiFi-GAN's ``model.json``: its sizes and its mel settings."""

import dataclasses
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from halfstep.data.audio import Floats
from halfstep.data.features.mel_settings import MelSettings
from halfstep.models.hifigan.discriminators import DiscriminatorConfig
from halfstep.models.hifigan.generator import Generator, GeneratorConfig
from halfstep.models.hifigan.spectra import Analysis
from halfstep.models.hifigan.spectral import SpectralConfig, SpectralGenerator
from halfstep.recipes.store import description
from halfstep.recipes.store.description import dataclass_from_json

_NEPERS_PER_DECIBEL = math.log(10) / 20


@dataclass(frozen=True, kw_only=True)
class Description:
    """All that it takes to make a HiFi-GAN and to use it, except for its weights."""

    generator: GeneratorConfig | SpectralConfig
    discriminators: DiscriminatorConfig
    mels: MelSettings
    delay: int = 0
    """The samples that the generator makes before the centre of its first frame.

    The original's frames are centred half a hop later than Tacotron 2's and halfstep's.
    """

    @classmethod
    def read(cls, folder: Path) -> "Description":
        """Read the description in a run or model folder."""

        def parse(fields: dict[str, Any]) -> Description:
            if fields.pop("spectral"):
                fields["generator"] = dataclass_from_json(SpectralConfig, fields["generator"])
            else:
                fields["generator"] = generator_config_from_json(fields["generator"])
            sizes = fields["discriminators"]
            fields["discriminators"] = dataclass_from_json(DiscriminatorConfig, sizes)
            fields["mels"] = dataclass_from_json(MelSettings, fields["mels"])
            return dataclass_from_json(cls, fields)

        return description.read(folder, parse)

    def to_files(self) -> dict[str, bytes]:
        """Give ``model.json``, as an entry of ``Recipe.files``."""
        is_spectral = isinstance(self.generator, SpectralConfig)
        return description.file(spectral=is_spectral, **dataclasses.asdict(self))

    def make_generator(self) -> Generator | SpectralGenerator:
        """Make the generator, with random weights."""
        mels = self.mels
        if isinstance(self.generator, GeneratorConfig):
            return _without_offsets(Generator(self.generator, mels.bands))
        bank = torch.tensor(mels.bank)
        analysis = Analysis(mels.sample_rate, mels.fft, mels.window, mels.hop, bank)
        return SpectralGenerator(self.generator, analysis)

    def to_logs(self, mels: Floats) -> Floats:
        """Convert mels to natural logarithms, which the generator takes whatever their scale."""
        if self.mels.scale != "log":
            mels = self.mels.decibels(mels) * np.float32(_NEPERS_PER_DECIBEL)
        return np.asarray(mels, np.float32)


def _without_offsets(generator: Generator) -> Generator:
    """Zero the biases. Random ones dwarf a new generator's signal, which bf16 then rounds away."""
    for name, parameter in generator.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.zeros_(parameter)
    return generator


def generator_config_from_json(fields: dict[str, Any]) -> GeneratorConfig:
    """Make the config of a convolutional generator, which is also VITS's decoder."""
    config = dataclass_from_json(GeneratorConfig, fields)
    return replace(config, block_dilations=tuple(map(tuple, config.block_dilations)))
