"""A WaveRNN's ``model.json``: its config and its mel settings."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from halfstep.data.audio import Floats
from halfstep.data.features.mel_settings import MelSettings
from halfstep.models.wavernn.model import WaveRnn, WaveRnnConfig
from halfstep.recipes.store import description
from halfstep.runtime.errors import UsageError


class _Scaling(NamedTuple):
    """A linear map of mel values."""

    gain: float
    offset: float


_UNCHANGED = _Scaling(gain=1, offset=0)
_INPUT_SCALINGS = {
    "unit": _UNCHANGED,
    "symmetric": _Scaling(gain=0.25, offset=0),
    "log": _Scaling(gain=0.2, offset=1),
}
"""What brings each scale's mels to about [-1, 1], or keeps them in [0, 1]."""


@dataclass(frozen=True)
class Description:
    """All that it takes to make a WaveRNN and to use it, except for its weights."""

    shape: WaveRnnConfig
    """The model's config."""
    mels: MelSettings
    takes_raw_logs: bool = False
    """Whether log-mels go in unscaled, as they do in other projects' vocoders."""

    def __post_init__(self) -> None:
        if self.shape.hop != self.mels.hop or min(self.shape.factors) < 1:
            factors = " x ".join(str(factor) for factor in self.shape.factors)
            raise UsageError(
                f"The upsampling factors {factors} give {self.shape.hop} samples a frame, but the "
                f"hop is {self.mels.hop}. Change --upsampling, or leave it out."
            )

    @classmethod
    def read(cls, folder: Path) -> "Description":
        """Read the description in a run or model folder."""

        def parse(fields: dict[str, Any]) -> Description:
            fields["shape"] = description.dataclass_from_json(WaveRnnConfig, fields["shape"])
            fields["mels"] = description.dataclass_from_json(MelSettings, fields["mels"])
            return cls(**fields)

        return description.read(folder, parse)

    def to_files(self) -> dict[str, bytes]:
        """Give ``model.json``, as an entry of ``Recipe.files``."""
        return description.file(**dataclasses.asdict(self))

    def make_model(self) -> WaveRnn:
        """Make the model, with random weights."""
        return WaveRnn(self.shape, self.mels.bands)

    def to_model_scale(self, mels: Floats) -> Floats:
        """Scale mels as the model takes them."""
        is_raw = self.takes_raw_logs and self.mels.scale == "log"
        scaling = _UNCHANGED if is_raw else _INPUT_SCALINGS[self.mels.scale]
        return np.asarray(mels * scaling.gain + scaling.offset, np.float32)
