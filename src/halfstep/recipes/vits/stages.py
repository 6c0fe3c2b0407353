"""The stages of a run. Those before the last make up for the parts that an ONNX voice lacks."""

import dataclasses
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from halfstep.models.hifigan.discriminators import DiscriminatorConfig
from halfstep.recipes.store import description

FILE = "training.json"

_MOST_POSTERIOR_SHARE = 0.25
_MOST_WARM_UP_SHARE = 0.1


class Stage(IntEnum):
    """What is trained. Checkpoints hold its number."""

    POSTERIOR = 0
    """Only the posteriors learn, from the voice's own speech, whose latents are known."""
    WARM_UP = 1
    """All but the decoder learns from the corpus. The discriminators learn, and are not heeded."""
    JOINT = 2
    """All learns, as in the paper."""


@dataclass(frozen=True, kw_only=True)
class Training:
    """What a run decided as it began, beside the voice's description. It is stored in ``FILE``."""

    discriminators: DiscriminatorConfig
    posterior_steps: int = 0
    warm_up_steps: int = 0
    """These two are the lengths of the first stages, unless the run is too short for that."""
    keeps_text_encoder: bool = False
    """Whether the text encoder and the duration predictor are frozen. The prior's layer is not."""
    slice_frames: int = 32
    """How much of each clip the decoder is trained on."""

    @classmethod
    def read(cls, folder: Path) -> "Training":
        """Read the file in a run or model folder."""

        def parse(fields: dict[str, Any]) -> Training:
            config = description.dataclass_from_json(DiscriminatorConfig, fields["discriminators"])
            return description.dataclass_from_json(cls, fields | {"discriminators": config})

        return description.read(folder, parse, FILE)

    def to_files(self) -> dict[str, bytes]:
        """Give the file, as an entry of ``Recipe.files``."""
        return {FILE: description.file(**dataclasses.asdict(self))[description.FILE]}

    def first_steps(self, total_steps: int) -> dict[Stage, int]:
        """Give the step at which each stage begins."""
        posterior = min(self.posterior_steps, round(_MOST_POSTERIOR_SHARE * total_steps))
        warm_up = min(self.warm_up_steps, round(_MOST_WARM_UP_SHARE * total_steps))
        return {Stage.POSTERIOR: 0, Stage.WARM_UP: posterior, Stage.JOINT: posterior + warm_up}

    def stage_at(self, step: int, total_steps: int) -> Stage:
        """Give the stage of a step."""
        first_steps = self.first_steps(total_steps)
        return max(stage for stage, first in first_steps.items() if step >= first)
