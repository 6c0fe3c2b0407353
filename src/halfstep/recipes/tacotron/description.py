"""A Tacotron's ``model.json``: its config, its mel settings and its symbols."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.audio import Floats
from halfstep.data.features.mel_settings import MelSettings
from halfstep.data.text.symbols import Symbols
from halfstep.models.tacotron.synthesizer import Synthesizer
from halfstep.models.tacotron.tacotron1 import Tacotron, TacotronConfig
from halfstep.models.tacotron.tacotron2 import Tacotron2, Tacotron2Config
from halfstep.recipes.store import description

ModelConfig = Tacotron2Config | TacotronConfig

_CONFIG_CLASSES: dict[str, type[ModelConfig]] = {
    "tacotron2": Tacotron2Config,
    "tacotron": TacotronConfig,
}
"""By the file's ``kind``."""
_KINDS = {config_class: kind for kind, config_class in _CONFIG_CLASSES.items()}


@dataclass(frozen=True)
class Description:
    """All that it takes to make either Tacotron and to use it, except for its weights."""

    shape: ModelConfig
    """The model's config."""
    mels: MelSettings
    symbols: Symbols
    seconds_per_symbol: float = 0.15
    """The pace of slow speech. At twice that, the decoder has failed to stop."""
    most_characters: int = 200
    """The longest text that it has trained on, and so the most that it is given at once."""

    @classmethod
    def read(cls, folder: Path) -> "Description":
        """Read the description in a run or model folder."""

        def parse(fields: dict[str, Any]) -> Description:
            config_class = _CONFIG_CLASSES[fields.pop("kind")]
            fields["shape"] = description.dataclass_from_json(config_class, fields["shape"])
            fields["mels"] = description.dataclass_from_json(MelSettings, fields["mels"])
            symbols = {"version": 1} | fields["symbols"]  # which did not store its number
            fields["symbols"] = description.dataclass_from_json(Symbols, symbols)
            return cls(**fields)

        return description.read(folder, parse)

    def to_files(self) -> dict[str, bytes]:
        """Give ``model.json``, as an entry of ``Recipe.files``."""
        return description.file(kind=_KINDS[type(self.shape)], **dataclasses.asdict(self))

    def make_model(self) -> Synthesizer:
        """Make the model, with random weights."""
        symbol_count = len(self.symbols.table)
        if isinstance(self.shape, Tacotron2Config):
            return Tacotron2(self.shape, symbol_count, self.mels.bands)
        return Tacotron(self.shape, symbol_count, self.mels.bands)

    @property
    def speaker_size(self) -> int:
        """The size of the speaker embeddings that condition it, or 0 if it has one voice."""
        return self.shape.speaker if isinstance(self.shape, TacotronConfig) else 0

    def to_model_scale(self, mels: Floats) -> Floats:
        """Scale mels as the model takes them. fatchord's lie in [0, 1], and go to [-4, 4]."""
        if self.mels.scale == "unit":
            return np.asarray(8 * mels - 4, np.float32)
        return mels

    def from_model_scale(self, mels: Floats) -> Floats:
        """Bring the model's mels back to the scale and the range of the mel settings."""
        if self.mels.scale == "log":
            return mels
        mels = np.clip(mels, -4, 4)
        if self.mels.scale == "unit":
            return np.asarray((mels + 4) / 8, np.float32)
        return mels
