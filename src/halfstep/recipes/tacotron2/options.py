"""The flags of ``tacotron2``."""

from dataclasses import dataclass

from halfstep.recipes.tacotron.options import SynthesisOptions


@dataclass(frozen=True, kw_only=True)
class Tacotron2Options(SynthesisOptions):
    """The settings of a Tacotron 2 run."""
