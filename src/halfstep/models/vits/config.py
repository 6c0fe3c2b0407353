"""The sizes of a VITS, and those of Piper's four qualities."""

from dataclasses import dataclass
from typing import Literal

from halfstep.models.hifigan.generator import GeneratorConfig

_LIGHT_DECODER = GeneratorConfig(
    channels=256,
    factors=(8, 8, 4),
    upsampling_kernels=(16, 16, 8),
    block_type=2,
    block_kernels=(3, 5, 7),
    block_dilations=((1, 2), (2, 6), (3, 12)),
)


@dataclass(frozen=True, kw_only=True)
class VitsConfig:
    """The sizes of a VITS. The defaults are those of Piper's ``medium``."""

    symbols: int = 256
    speakers: int = 1
    speaker_width: int = 0
    """The size of a speaker's embedding. A model of one speaker has none."""
    spectrum_bins: int = 513
    """Of the linear spectrogram that the posterior encoder reads."""
    latent: int = 192
    """The channels of a frame between the flow and the decoder."""
    width: int = 192
    """Of the text encoder and the flow."""
    hidden: int = 768
    """The width inside the text encoder's feed-forward modules."""
    heads: int = 2
    layers: int = 6
    kernel: int = 3
    window: int = 4
    """The longest distance between symbols that has an embedding."""
    dropout: float = 0.1
    duration_width: int = 192
    duration_flows: int = 4
    duration_dropout: float = 0.5
    flows: int = 4
    flow_layers: int = 4
    posterior_layers: int = 16
    posterior_width: int = 192
    posterior_input: Literal["magnitudes", "logs"] = "magnitudes"
    """What its caller gives the posterior encoder. The paper's reads magnitudes."""
    decoder: GeneratorConfig = _LIGHT_DECODER

    def __post_init__(self) -> None:
        if self.speakers > 1 and not self.speaker_width:
            raise ValueError("A VITS of several speakers needs a speaker_width.")

    @property
    def hop(self) -> int:
        """The samples of one frame."""
        return self.decoder.hop


QUALITIES = {
    "x-low": VitsConfig(latent=96, width=96, hidden=384, duration_width=96, posterior_width=96),
    "low": VitsConfig(),
    "medium": VitsConfig(),
    "high": VitsConfig(decoder=GeneratorConfig()),
}
"""Piper's. The first two speak at 16,000 Hz, and the others at 22,050 Hz."""
