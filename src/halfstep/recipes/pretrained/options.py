"""The flags of ``pretrained``."""

from dataclasses import dataclass

from halfstep.recipes.common.options import ForgettingOptions, LoraOptions, TextOptions
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class PretrainedOptions(TextOptions, LoraOptions, ForgettingOptions):
    """The settings of a run that fine-tunes any transformers recogniser."""

    language: str | None = flag(
        None,
        help="The spoken language, such as tr or tur. It chooses MMS's adapter, or the prompt of "
        "a model that has one. By default the list's, or the model's.",
        on_resume="fixed",
        also_for=("align", "check", "evaluate", "transcribe"),
    )
    full: bool = flag(
        False,
        help="Train all weights. By default a large model gets LoRA, and MMS trains its adapters.",
        on_resume="fixed",
    )
    new_head: bool = flag(
        False,
        help="Drop the checkpoint's trained CTC head, and train one for the data's characters.",
        on_resume="fixed",
    )
    narrow: bool = flag(
        False,
        help="Choose the best checkpoint by the validation data alone, whatever general speech "
        "it has forgotten.",
        on_resume="guarded",
    )
    keep_padding: bool = flag(
        False,
        help="Run clips in padded batches even if padding changes the model's output.",
        on_resume="fixed",
    )
    no_vad: bool = flag(
        False,
        help="Also transcribe sounds in which no voice is detected, such as singing.",
        on_resume="unsaved",
        also_for=("evaluate", "transcribe"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.full and (self.lora or self.lora_rank):
            raise UsageError("--full trains all weights, and LoRA none of them. Give only one.")
