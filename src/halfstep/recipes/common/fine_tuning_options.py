"""Flags that the fine-tuning recipes share. This imports no torch."""

from dataclasses import dataclass

from halfstep.engine.options import RunOptions
from halfstep.recipes.common.options import ForgettingOptions, LoraOptions, TextOptions
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class FineTuningOptions(TextOptions, LoraOptions, ForgettingOptions):
    """For any pretrained recogniser."""

    narrow: bool = flag(
        False,
        help="Choose the best checkpoint by the validation data alone, whatever general speech "
        "it has forgotten.",
        on_resume="guarded",
    )


@dataclass(frozen=True, kw_only=True)
class CtcHeadOptions(RunOptions):
    """For a pretrained model that may have a CTC head."""

    new_head: bool = flag(
        False,
        help="Drop the checkpoint's trained CTC head, and train one for the data's characters.",
        on_resume="fixed",
    )


@dataclass(frozen=True, kw_only=True)
class VadOptions(RunOptions):
    """For a decoder that invents words for other sounds, and so is given only speech."""

    no_vad: bool = flag(
        False,
        help="Also transcribe sounds in which no voice is detected, such as singing.",
        on_resume="unsaved",
        also_for=("evaluate", "transcribe"),
    )
