"""The flags of ``wav2vec2``."""

from dataclasses import dataclass

from halfstep.recipes.common.options import LoraOptions


@dataclass(frozen=True, kw_only=True)
class Wav2Vec2Options(LoraOptions):
    """The settings of a wav2vec2 fine-tuning run."""
