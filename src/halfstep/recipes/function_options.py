"""``Options``: the flags of a user's recipe that is a plain function, and so declares none."""

from dataclasses import dataclass

from halfstep.recipes.conformer.options import ConformerOptions
from halfstep.recipes.mmi.options import MmiOptions
from halfstep.recipes.tacotron.options import TacotronOptions
from halfstep.recipes.wavernn.options import WaveRnnOptions
from halfstep.recipes.whisper.options import WhisperOptions


# Users' programs read these fields, so none may go. A new recipe's flags are not added here.
@dataclass(frozen=True, kw_only=True)
class Options(WhisperOptions, TacotronOptions, WaveRnnOptions, MmiOptions, ConformerOptions):
    """The settings of a run, as a plain recipe function receives them.

    It has the fields of ``RunOptions``, and also ``preset``, ``units``, ``lora`` and other flags of
    the built-in recipes, for the function to use as it likes. ``None`` means the recipe's default.
    """
