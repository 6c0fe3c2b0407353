"""The flags of ``wavernn``."""

from dataclasses import dataclass
from typing import Literal

from halfstep.recipes.common.options import MelOptions
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class WaveRnnOptions(MelOptions):
    """The settings of a WaveRNN run."""

    mode: Literal["raw", "mol"] | None = flag(
        None,
        help="The output distribution: raw is mu-law classes, and mol a mixture of logistics.",
        on_resume="fixed",
        set_by_source=True,
    )
    upsampling: tuple[int, ...] = flag(
        (),
        help="The upsampling factors, which multiply to the hop length.",
        on_resume="fixed",
        above=0,
        set_by_source=True,
    )
