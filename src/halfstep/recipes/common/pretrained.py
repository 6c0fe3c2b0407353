"""transformers' models: finding and loading one, keeping its description in a run, and LoRA."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halfstep.checkpoint.store import Store
from halfstep.recipes import registry
from halfstep.recipes.common.options import LoraOptions
from halfstep.recipes.store import saved
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system import extras
from halfstep.runtime.system.console import is_interactive

_PACKAGES = "'transformers>=5' peft"
_LORA_RANK = 16
_WEIGHT_DECAY = 0.01


def library() -> Any:
    transformers = extras.require("transformers", "A pretrained model", _PACKAGES)
    if int(transformers.__version__.partition(".")[0]) < 5:
        remedy = extras.install_command(_PACKAGES)
        raise UsageError(f"This needs transformers 5 or newer. Run: {remedy}")
    transformers.logging.set_verbosity_error()
    if not is_interactive():
        transformers.logging.disable_progress_bar()
    return transformers


def is_foreign(model: Path) -> bool:
    """Whether it is a folder that transformers saved, or else could be a name on the hub."""
    if not model.exists():
        return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", model.as_posix())) and not _is_typo(model)
    try:
        return "model_type" in json.loads((model / "config.json").read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def _is_typo(name: Path) -> bool:
    """``runs/b`` where ``runs/a`` is a run."""
    return any(name.parent.glob("*/metrics.jsonl"))


@contextmanager
def loading(name: str) -> Iterator[Any]:
    """The library, with its failures turned into one message."""
    transformers = library()
    try:
        yield transformers
    except (UsageError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub, its client, JSON, pickle and safetensors each have kinds
        if Path(name).exists():
            raise UsageError(f"Cannot load {name}: {first_line(error)}.") from None
        raise UsageError(
            f"{name} is no folder here, and the hub does not give it ({first_line(error)}). Check "
            "the name and the network; a private model needs HF_TOKEN."
        ) from None


def configuration(name: str) -> Any:
    with loading(name) as transformers:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def recipe_of(name: str) -> str:
    """Give the built-in recipe that fine-tunes and runs a transformers model."""
    config = configuration(name)
    for recipe in registry.BUILT_IN:
        if registry.spec(recipe).accepts_pretrained(config):
            return recipe
    raise UsageError(
        f"{name} is a {config.model_type} model. halfstep takes Whisper, and wav2vec2 with its "
        "relatives (XLS-R, HuBERT, WavLM)."
    )


@dataclass(frozen=True)
class Origin:
    """Where a recipe's model comes from: the run itself on a resume, another run, or elsewhere."""

    name: str
    """What transformers loads the configuration and the tokenizer from."""
    run: Path | None = None
    """The folder with ``model.json``, if the model is halfstep's."""
    source: saved.Saved | None = None
    """Another run's weights."""

    @property
    def resumes(self) -> bool:
        return bool(self.run and not self.source)

    @classmethod
    def of_run(cls, folder: Path, source: saved.Saved | None = None) -> "Origin":
        return cls(str(folder / saved.PRETRAINED), folder, source)

    @classmethod
    def of(cls, model: Path, recipe: str) -> "Origin":
        if is_foreign(model):
            origin, kind = cls(model.as_posix()), recipe_of(model.as_posix())
        else:
            source = saved.find(model)
            origin, kind = cls.of_run(source.folder, source), source.config.recipe
        if kind != recipe:
            raise UsageError(f"{model} is a model for the recipe {kind}, not for {recipe}.")
        return origin

    @classmethod
    def for_training(cls, options: LoraOptions, recipe: str) -> "Origin":
        if options.out and Store(options.out).steps():
            return cls.of_run(options.out)
        assert options.start_from is not None
        return cls.of(options.start_from, recipe)

    def model(
        self, kind: str, lora_rank: int | None, targets: Sequence[str]
    ) -> tuple[Any, set[str]]:
        """The stock model, and the names of the weights that its checkpoint lacks.

        A run's LoRA of ``lora_rank`` is merged. On a resume the weights are yet to be loaded.
        """
        config, missing = configuration(self.name), set[str]()
        with loading(self.name) as transformers:
            auto = getattr(transformers, kind)
            if self.run is None:
                options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
                model, found = auto.from_pretrained(self.name, weights_only=True, **options)
                missing = set(found["missing_keys"])
            else:
                model = auto.from_config(config, dtype=torch.float32)
                if model.can_generate():
                    settings = transformers.GenerationConfig.from_pretrained(self.name)
                    model.generation_config = settings
        if self.source:
            adapted = lora_rank and add_lora(model, lora_rank, targets)
            self.source.load_into(model)
            if adapted:
                adapted.merge_and_unload()
                model.requires_grad_(True)
        return model.eval(), missing


def lora_rank(options: LoraOptions) -> int | None:
    return options.lora_rank or (_LORA_RANK if options.lora else None)


def add_lora(model: Any, rank: int, targets: Sequence[str]) -> Any:
    """Put adapters into the model and freeze the rest. The result can merge them."""
    peft = extras.require("peft", "LoRA", _PACKAGES)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(targets))
    adapted = peft.LoraModel(model, config, "default")
    vars(model).pop("peft_config", None)  # or it would be saved as an adapter, also once merged
    return adapted


def description_files(*parts: Any) -> dict[str, bytes]:
    """What the parts' ``save_pretrained`` write, by their names in a run folder."""
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            part.save_pretrained(folder)
        return {f"{saved.PRETRAINED}/{p.name}": p.read_bytes() for p in Path(folder).iterdir()}


def optimizer(model: nn.Module, lr: float, head: Sequence[Any] = (), head_lr: float = 0) -> Any:
    rest = [p for p in model.parameters() if p.requires_grad and not any(p is h for h in head)]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in rest if p.ndim > 1]},
        {"params": [p for p in rest if p.ndim <= 1], "weight_decay": 0.0},
        {"params": list(head), "lr": head_lr},
    ]
    used = [group for group in groups if group["params"]]
    return torch.optim.AdamW(used, lr, (0.9, 0.98), weight_decay=_WEIGHT_DECAY, fused=True)


def plan(
    seconds: float,
    on_gpu: bool,
    cpu_hours: float,
    gpu_hours: float,
    batch_seconds_at_an_hour: float,
) -> dict[str, Any]:
    """The default batch and epochs, so that a run goes through about that many hours of audio."""
    budget = 3600 * (gpu_hours if on_gpu else cpu_hours)
    epochs = min(max(round(budget / seconds), 3 if on_gpu else 1), 30 if on_gpu else 10)
    # Many small updates teach more than few large ones, until there are some thousands.
    grown = batch_seconds_at_an_hour * (epochs * seconds / 3600) ** 0.5
    batch_seconds = min(max(grown, 8), 640, max(seconds / 4, 5))
    return {"epochs": epochs, "batch_seconds": float(round(batch_seconds))}


def export_hint(folder: Path) -> str:
    """Say how transformers loads an exported recogniser."""
    return f"pipeline('automatic-speech-recognition', model={str(folder)!r}) loads it."
