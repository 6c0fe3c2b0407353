"""The flags of ``hifigan``."""

from dataclasses import dataclass

from halfstep.recipes.common.options import MelOptions
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class HiFiGanOptions(MelOptions):
    """The settings of a HiFi-GAN run."""

    adversarial_from: int | None = flag(
        None,
        help="The number of steps before the discriminators start. By default none, but a new "
        "small vocoder trains without them for two thirds of its run.",
        on_resume="fixed",
        at_least=0,
    )
