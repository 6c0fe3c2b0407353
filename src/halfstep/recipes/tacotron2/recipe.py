"""The spec of ``tacotron2``."""

from halfstep.recipes.tacotron.recipe import spec_for
from halfstep.recipes.tacotron2.options import Tacotron2Options

SPEC = spec_for("tacotron2", Tacotron2Options)
