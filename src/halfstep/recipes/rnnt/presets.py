"""The transducer's three sizes: the Conformer's, with a predictor and a joiner to match."""

from dataclasses import replace
from typing import NamedTuple

from halfstep.data.features.augment import Augment
from halfstep.models.transducer import TransducerConfig
from halfstep.recipes.common.from_scratch import preset_name
from halfstep.recipes.common.options import PresetOptions
from halfstep.recipes.conformer import presets as conformer


class Preset(NamedTuple):
    """A transducer's size, with the training settings that suit it."""

    conformer: conformer.Preset
    transducer: TransducerConfig


PRESETS = {
    "tiny": Preset(conformer.PRESETS["tiny"], TransducerConfig(width=128)),
    "small": Preset(
        # A longer run than CTC's, with more masks to keep it from learning the corpus by heart.
        replace(
            conformer.PRESETS["small"],
            augment=Augment(band_share=0.2, time_masks_per_100_frames=1.5),
            audio_hours=35,
        ),
        TransducerConfig(width=128, context_dropout=0.4),
    ),
    "base": Preset(conformer.PRESETS["base"], TransducerConfig(context_dropout=0.1)),
}


def preset_of(options: PresetOptions, has_open_vocabulary: bool = False) -> Preset:
    """Give the preset that ``--preset`` names."""
    preset = PRESETS[preset_name(options)]
    if has_open_vocabulary:
        return preset._replace(conformer=conformer.preset_of(options, has_open_vocabulary))
    return preset
