"""What the checks of ``make gpu-check`` share: the device, a corpus, and the recipes on it."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jobs import make_corpus

from halfstep import Options, Recipe, Stepper
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import PassConfig, Runner
from halfstep.recipes import registry
from halfstep.runtime.system import hardware

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for its checkpoints

_CLIPS = {"wav2vec2": 16, "whisper": 16, "speaker-encoder": 64}
_WHISPER_SMALL = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}


class Skipped(Exception):
    pass


@dataclass(frozen=True)
class Rig:
    """On a CPU everything is tiny: that runs the checks' own logic, and measures nothing."""

    device: str
    folder: Path

    @property
    def is_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def place(self) -> torch.device:
        return hardware.pick_device(self.device)

    def needs_a_gpu(self) -> None:
        if not self.is_gpu:
            raise Skipped("needs a GPU")

    def corpus(self) -> Path:
        """Clips of up to 12 s, by four speakers."""
        if not (listing := self.folder / "corpus/list.csv").exists():
            make_corpus(listing.parent, *((300, 32) if self.is_gpu else (40, 3)), speakers=4)
        return listing

    def pretrained(self, name: str) -> Path:
        """With random weights, at the size that the recipe takes by default on a GPU."""
        import transformers
        from checkpoints import LETTERS, save_ctc, save_whisper

        if (folder := self.folder / name).exists():
            return folder
        if name == "wav2vec2":
            base = transformers.Wav2Vec2Config(vocab_size=len(LETTERS))
            return save_ctc(folder, base if self.is_gpu else None)
        tiny = transformers.WhisperForConditionalGeneration.from_pretrained(save_whisper(folder))
        if self.is_gpu:
            sizes = {
                f"{h}_{k}": v for h in ("encoder", "decoder") for k, v in _WHISPER_SMALL.items()
            }
            tiny.config.update(sizes | {"d_model": 768})
            small = type(tiny)(tiny.config)
            small.generation_config = tiny.generation_config
            small.save_pretrained(folder)
        return folder

    def recipe(self, name: str, preset: str = "base") -> tuple[Recipe, tuple]:
        """A built-in recipe, and a step of its longest clips."""
        options = {"preset": preset if self.is_gpu else "tiny"}
        if "preset" not in registry.BUILT_IN[name].own_options:
            options = {"start_from": self.pretrained(name)}
        recipe = registry.build(name, Options(data=(self.corpus(),), device=self.device, **options))
        longest = np.argsort(recipe.data.lengths)[-(_CLIPS.get(name, 32) if self.is_gpu else 3) :]
        return recipe, recipe.data.load([longest], 0, 0)


def stepper_of(recipe: Recipe, precision: str, **options) -> Stepper:
    """At a rate so low that the model stays as it is."""
    parts = recipe.model, recipe.optimizer, recipe.loss, precision, lambda _: 1e-3
    return Stepper(*parts, recipe.clip_norm, split=recipe.split, **options)


def gradient(model, loss, batch, *paths: str) -> list:
    """In fp32, with the dropout of a fixed seed, on the host."""
    runner = Runner(model, torch.optim.SGD(model.parameters()), loss)
    with runner.transaction(0):
        attempt = runner.attempt([MicroBatch(batch, (0,))], PassConfig().taking(*paths))
        if attempt.error:
            raise attempt.error
        return [None if part is None else part.cpu() for part in runner.mean_gradient(attempt)]
