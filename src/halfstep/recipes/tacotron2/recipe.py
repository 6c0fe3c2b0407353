"""The ``tacotron2`` recipe: the training of ``tacotron``, with its own presets and flags."""

from halfstep.recipes.tacotron.recipe import spec_for
from halfstep.recipes.tacotron.variant import Variant
from halfstep.recipes.tacotron2 import presets
from halfstep.recipes.tacotron2.options import Tacotron2Options

SPEC = spec_for(Variant(name="tacotron2", options=Tacotron2Options, choose_preset=presets.choose))
