"""What ``make gpu-check``'s tests and benchmarks share: a device, and workloads sized for it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jobs import make_corpus
from made_up_speech import save_pretrained
from torch import nn
from workloads import (
    BASE_CONFORMER,
    FINE_TUNING_RECIPES,
    build_recipe,
    conformer_and_optimizer,
    conformer_batch,
)

from halfstep import Recipe
from halfstep.engine.autotune.gradient_check import mean_gradient_on_host
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.models.conformer import ConformerConfig
from halfstep.runtime.system import hardware

SMALL_CONFORMER = ConformerConfig(front_channels=8, width=32, layers=2, hidden=64, kernel=7)
TINY_LR_FACTOR = 1e-3
"""With this factor on a recipe's learning rate, the model all but stays as it is."""

_CLIPS_ON_A_GPU = {"wav2vec2": 16, "whisper": 16, "speaker-encoder": 64}
_DEFAULT_CLIPS_ON_A_GPU = 32
_CLIPS_ON_A_CPU = 3


@dataclass(frozen=True)
class Rig:
    """The device that a check runs on, and a folder for its files.

    On a CPU everything is tiny: that exercises the checks' own logic, and measures nothing.
    """

    device_type: str
    """``cuda`` or ``cpu``."""
    folder: Path

    @property
    def is_gpu(self) -> bool:
        """Whether the device is a real GPU."""
        return self.device_type == "cuda"

    @property
    def device(self) -> torch.device:
        """The device, with its index."""
        return hardware.pick_device(self.device_type)

    def conformer(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        """Make a Conformer on the device, and its optimizer. On a GPU it has the ``base`` size."""
        config = BASE_CONFORMER if self.is_gpu else SMALL_CONFORMER
        return conformer_and_optimizer(config, self.device_type)

    def conformer_batch(self) -> dict:
        """Draw a batch on the host that keeps the device busy."""
        if self.is_gpu:
            return conformer_batch(clips=48, seconds=10)
        return conformer_batch(clips=8, seconds=2)

    def corpus(self) -> Path:
        """Return a list of clips by four speakers. On a GPU they last up to 12 s."""
        clip_list = self.folder / "corpus/list.csv"
        if clip_list.exists():
            return clip_list
        if self.is_gpu:
            return make_corpus(clip_list.parent, count=300, most_words=32, speakers=4)
        return make_corpus(clip_list.parent, count=40, most_words=3, speakers=4)

    def pretrained(self, recipe_name: str) -> Path:
        """Return a transformers model with random weights. On a GPU it has the default size."""
        folder = self.folder / recipe_name
        if folder.exists():
            return folder
        return save_pretrained(recipe_name, folder, full_size=self.is_gpu)

    def recipe(self, name: str, preset: str = "base") -> Recipe:
        """Build a built-in recipe on the device. On a CPU its preset is always ``tiny``."""
        if name in FINE_TUNING_RECIPES:
            options = {"start_from": self.pretrained(name)}
        else:
            options = {"preset": preset if self.is_gpu else "tiny"}
        return build_recipe(name, data=(self.corpus(),), device=self.device_type, **options)

    def longest_clips(self, name: str, recipe: Recipe) -> tuple:
        """Load a step of the recipe's longest clips, as one micro-batch in a tuple."""
        count = _CLIPS_ON_A_CPU
        if self.is_gpu:
            count = _CLIPS_ON_A_GPU.get(name, _DEFAULT_CLIPS_ON_A_GPU)
        longest = np.argsort(recipe.data.lengths)[-count:]
        return recipe.data.load([longest], seed=0, epoch=0)


def fp32_gradient(model: nn.Module, loss_fn, batch, *fast_paths: str, fixed_shapes=None) -> list:
    """Compute each parameter's gradient with these fast paths on, and bring it to the host.

    The dropout masks are those of a fixed seed.
    """
    runner = Runner(model, torch.optim.SGD(model.parameters()), loss_fn, fixed_shapes=fixed_shapes)
    with runner.transaction(0):
        attempt = runner.attempt([MicroBatch(batch, (0,))], PassConfig().with_paths(*fast_paths))
        if attempt.error:
            raise attempt.error
        return mean_gradient_on_host(runner, attempt)
