"""The flags of ``speaker-encoder``."""

from dataclasses import dataclass

from halfstep.recipes.common.options import PresetOptions


@dataclass(frozen=True, kw_only=True)
class SpeakerEncoderOptions(PresetOptions):
    """The settings of a GE2E speaker encoder run."""
