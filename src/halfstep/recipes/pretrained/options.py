"""The flags of ``pretrained``."""

from dataclasses import dataclass

from halfstep.recipes.common.fine_tuning_options import (
    CtcHeadOptions,
    FineTuningOptions,
    VadOptions,
)
from halfstep.runtime.errors import UsageError
from halfstep.runtime.flags import flag


@dataclass(frozen=True, kw_only=True)
class PretrainedOptions(FineTuningOptions, CtcHeadOptions, VadOptions):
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
    keep_padding: bool = flag(
        False,
        help="Run clips in padded batches even if padding changes the model's output.",
        on_resume="fixed",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.full and (self.lora or self.lora_rank):
            raise UsageError("--full trains all weights, and LoRA none of them. Give only one.")
