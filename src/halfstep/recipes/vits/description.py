"""A VITS's ``model.json``: its config, its symbols, its speakers, and how it speaks by default."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from halfstep.data.features.mel_settings import MelSettings
from halfstep.data.text.piper_symbols import PiperSymbols, Spelling
from halfstep.models.vits import Vits, VitsConfig
from halfstep.recipes.hifigan.description import generator_config_from_json
from halfstep.recipes.store import description


def piper_mels(sample_rate: int, hop: int = 256, fft: int = 1024) -> MelSettings:
    """Give the settings of the spectrograms that Piper trains on."""
    return MelSettings(
        sample_rate=sample_rate,
        fft=fft,
        window=fft,
        hop=hop,
        bands=80,
        low_hz=0.0,
        high_hz=sample_rate / 2,
        scale="log",
    )


@dataclass(frozen=True, kw_only=True)
class Description:
    """All that it takes to make a VITS and to use it, except for its weights."""

    config: VitsConfig
    front_end: PiperSymbols
    mels: MelSettings
    """Of the posterior encoder's spectrogram, and of the mel loss."""
    speakers: tuple[str, ...] = ()
    """The name of each speaker embedding."""
    noise_scale: float = 0.667
    length_scale: float = 1.0
    duration_noise: float = 0.8

    @classmethod
    def read(cls, folder: Path) -> "Description":
        """Read the description in a run or model folder."""

        def parse(fields: dict[str, Any]) -> Description:
            config = fields["config"]
            config["decoder"] = generator_config_from_json(config["decoder"])
            fields["config"] = description.dataclass_from_json(VitsConfig, config)
            fields["front_end"] = description.dataclass_from_json(PiperSymbols, fields["front_end"])
            fields["mels"] = description.dataclass_from_json(MelSettings, fields["mels"])
            return description.dataclass_from_json(cls, fields)

        return description.read(folder, parse)

    def to_files(self) -> dict[str, bytes]:
        """Give ``model.json``, as an entry of ``Recipe.files``."""
        return description.file(**dataclasses.asdict(self))

    def make_model(self) -> Vits:
        """Make the model, with random weights."""
        return Vits(self.config)

    def extended(self, spellings: Iterable[Spelling]) -> Self:
        """Return a copy with these texts' symbols, in the embedding's spare rows or new ones."""
        front_end = self.front_end.extended(spellings)
        config = replace(self.config, symbols=max(self.config.symbols, front_end.size))
        return replace(self, config=config, front_end=front_end)
