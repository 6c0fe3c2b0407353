"""Recognisers that are transformers models: where one comes from, loading it, and exporting it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import nn

from halfstep.checkpoint.store import CheckpointStore
from halfstep.data.text.normaliser import Normaliser
from halfstep.engine.options import RunOptions
from halfstep.recipes import registry
from halfstep.recipes.capabilities import Exporter
from halfstep.recipes.common import hf_checkpoints, hugging_face
from halfstep.recipes.common.adapters import Adapter
from halfstep.recipes.common.hugging_face import HfConfig, HfExtractor, HfModel
from halfstep.recipes.common.recognition import TimedRecogniser
from halfstep.recipes.exporting import transformers_files
from halfstep.recipes.store import description, saved
from halfstep.runtime import placement
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say

_HEAD_WEIGHTS = {"lm_head.weight", "lm_head.bias", "ctc_head.weight", "ctc_head.bias"}
_HEAD_WEIGHTS |= {"joint.head.weight", "joint.head.bias", "decoder.embedding.weight"}


def recipe_of(name: str) -> str:
    """Give the built-in recipe that fine-tunes and runs a transformers model."""
    config = hf_checkpoints.load_config(name)
    families = []
    for recipe in registry.BUILT_IN:
        spec = registry.spec(recipe)
        if spec.accepts_pretrained(config):
            return recipe
        if spec.loaded and issubclass(spec.loaded, PretrainedRecogniser):
            families.append(spec.loaded.family)
    raise UsageError(
        f"{name} is a {config.model_type} model. halfstep takes {', and '.join(families)}."
    )


@dataclass(frozen=True)
class Origin:
    """Where a recipe's model comes from: transformers, another run, or the run that is resumed."""

    name: str
    """What transformers loads the config and the tokenizer from."""
    run: Path | None = None
    """The folder with ``model.json``, if the model is halfstep's."""
    source: saved.SavedModel | None = None
    """The weights of that run, unless it is resumed: the engine then loads them later."""

    @property
    def is_resumed(self) -> bool:
        """Whether the model must be made exactly as its run trained it, with its adapters."""
        return self.run is not None and self.source is None

    def normaliser(self) -> Normaliser:
        """Read the normaliser that a run stores. Others' models get the current one."""
        if self.run is None:
            return Normaliser()
        return description.read(self.run, lambda stored: Normaliser.from_json(stored.get("text")))

    @classmethod
    def of_run(cls, folder: Path, source: saved.SavedModel | None = None) -> Self:
        """Give the origin of the model in a run or model folder."""
        return cls(name=str(folder / saved.PRETRAINED), run=folder, source=source)

    @classmethod
    def name_of(cls, model: Path) -> str:
        """Give the ``name`` of a model's origin, without reading its weights."""
        if hf_checkpoints.is_transformers_model(model):
            return model.as_posix()
        return cls.of_run(saved.folder_of(model)).name

    @classmethod
    def of(cls, model: Path, recipe: str) -> Self:
        """Find a model that the user has named, and refuse it if it is another recipe's."""
        if hf_checkpoints.is_transformers_model(model):
            origin = cls(name=model.as_posix())
            config = hf_checkpoints.load_config(origin.name)
            is_accepted = registry.spec(recipe).accepts_pretrained(config)
            its_recipe = recipe if is_accepted else recipe_of(origin.name)
        else:
            hf_checkpoints.refuse_lookalike(model)
            source = saved.read_model(model)
            origin = cls.of_run(source.folder, source)
            its_recipe = source.config.recipe
        if its_recipe != recipe:
            raise UsageError(
                f"{model} is a model for the recipe {its_recipe}, not for {recipe}. To fine-tune "
                f"it, run: halfstep train {its_recipe} DATA --from {model} --out RUN"
            )
        return origin

    @classmethod
    def for_training(cls, options: RunOptions, recipe: str) -> Self:
        """Give the run itself if it is resumed, or else the model in ``--from``."""
        if options.out and CheckpointStore(options.out).steps():
            return cls.of_run(options.out)
        assert options.start_from is not None
        return cls.of(options.start_from, recipe)


class PretrainedRecogniser(TimedRecogniser, Exporter):
    """A recogniser around a transformers model, which can be fine-tuned whole or with LoRA.

    It is made in two steps. The constructor loads ``hf_model``, which a new run may then change,
    along with ``lora_rank``. ``build_model`` then makes ``model``, which shares its weights.
    """

    recipe_name: ClassVar[str]
    family: ClassVar[str]
    """The transformers models that it takes, in words, for a message."""
    auto_class: str
    """The name of the class in transformers that loads them."""
    lora_targets: tuple[str, ...]
    """The names of the linear layers that get adapters."""

    hf_model: HfModel
    extractor: HfExtractor
    lora_rank: int | None
    missing_weights: set[str]
    """The names of the weights that the pretrained checkpoint lacks."""
    came_with_head = True
    """Whether the checkpoint has a trained head that is kept, and so can transcribe as it is."""

    def __init__(self, origin: Origin, options: RunOptions) -> None:
        stored_rank = None
        if origin.run:
            stored_rank = description.read(origin.run, lambda stored: stored["lora_rank"])
        self.normaliser = origin.normaliser()
        self.hf_model, self.missing_weights = self._make_hf_model(origin)
        if origin.source:
            self._load_merged(origin.source, stored_rank)
        self.hf_model.eval()
        self.lora_rank = stored_rank if origin.is_resumed else None

    @classmethod
    def of(cls, origin: Origin, options: RunOptions) -> Self:
        """Load ``hf_model``, as the first of the two steps."""
        return cls(origin, options)

    @classmethod
    def class_for(cls, path: Path) -> type["PretrainedRecogniser"]:
        """Give the class that ``load`` would make, which may have more capabilities."""
        return cls

    @classmethod
    def create(cls, folder: Path, options: RunOptions) -> Self:
        """Make the model that a run folder describes, with its adapters if it has any."""
        recogniser = cls.of(Origin.of_run(folder), options)
        recogniser.build_model(options.device)
        return recogniser

    @classmethod
    def load(cls, path: Path, options: RunOptions) -> Self:
        """Open a run, a transformers folder or a model on the hub, with any adapters merged."""
        recogniser = cls.of(Origin.of(path, cls.recipe_name), options)
        if not recogniser.came_with_head:
            raise UsageError(
                f"{path} has no CTC head, so it cannot transcribe. Fine-tune it first: "
                f"halfstep train {cls.recipe_name} DATA --from MODEL --out RUN"
            )
        recogniser.build_model(options.device)
        return recogniser

    def build_model(self, device: str | None) -> None:
        """Make ``model`` on a device, in evaluation mode, with LoRA if ``lora_rank`` is set."""
        if self.lora_rank:
            hugging_face.add_lora(self.hf_model, self.lora_rank, self.lora_targets)
        placement.place(self.hf_model, device)
        self.model = self.trainable_model().eval()

    @abstractmethod
    def trainable_model(self) -> nn.Module:
        """Freeze what is never trained, and give halfstep's forward pass of ``hf_model``."""

    @abstractmethod
    def processor(self) -> Any:
        """Make the transformers processor, which pairs the feature extractor with the tokenizer."""

    def export(self, folder: Path) -> None:
        """Write a folder that transformers loads."""
        transformers_files.write_model(self.hf_model, folder)
        transformers_files.write_processor(self.processor(), folder)

    def require_weights(self, origin: Origin, optional: Sequence[str]) -> None:
        """Refuse a checkpoint that lacks a weight, unless its name contains one of ``optional``."""
        for key in sorted(self.missing_weights):
            if not any(part in key for part in optional):
                raise UsageError(f"{origin.name} is incomplete: it lacks '{key}'.")

    def config_of(self, origin: Origin) -> HfConfig:
        """Give the config that the model is loaded with."""
        return hf_checkpoints.load_config(origin.name)

    def _make_hf_model(self, origin: Origin) -> tuple[HfModel, set[str]]:
        """Give the model and its missing weights. A run's model has random weights so far."""
        config = self.config_of(origin)
        if origin.run:
            with hugging_face.loading(origin.name) as transformers:
                auto_class = getattr(transformers, self.auto_class)
                model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
                if model.can_generate():
                    generation_config = transformers.GenerationConfig.from_pretrained(origin.name)
                    model.generation_config = generation_config
            return model, set()

        adapter = Adapter.find(origin.name)
        if adapter is None:
            return self._load_weights(origin.name, config, has_other_head=False)
        say(f"{origin.name} is a PEFT adapter, which is merged into {adapter.base}.")
        has_head = adapter.head_classes() is not None
        model, missing = self._load_weights(adapter.base, config, has_other_head=has_head)
        if model.can_generate() and hf_checkpoints.has_file(origin.name, "generation_config.json"):
            with hugging_face.loading(origin.name) as transformers:
                model.generation_config = transformers.GenerationConfig.from_pretrained(origin.name)
        return adapter.merged_into(model), missing

    def _load_weights(
        self, name: str, config: HfConfig, has_other_head: bool
    ) -> tuple[HfModel, set[str]]:
        """Load a transformers model, with its missing weights, a head to be replaced aside."""
        with hugging_face.loading(name) as transformers:
            model, report = getattr(transformers, self.auto_class).from_pretrained(
                name,
                config=config,
                dtype=torch.float32,
                weights_only=True,
                trust_remote_code=False,
                use_kernels=False,  # on a GPU, transformers would fetch code from the hub
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # transformers' error would not name them
            )
        replaced = _HEAD_WEIGHTS if has_other_head else set()
        for key, stored, expected in sorted(report["mismatched_keys"]):
            if key not in replaced:
                raise UsageError(
                    f"The config.json of {name} is not that of its weights: '{key}' has the shape "
                    f"{tuple(stored)}, not {tuple(expected)}."
                )
        return model, set(report["missing_keys"]) - replaced

    def _load_merged(self, source: saved.SavedModel, lora_rank: int | None) -> None:
        """Load a run's weights, and merge its adapters into them if it has any."""
        if not lora_rank:
            source.load_into(self.hf_model)
            return
        lora_model = hugging_face.add_lora(self.hf_model, lora_rank, self.lora_targets)
        source.load_into(self.hf_model)
        lora_model.merge_and_unload()
        self.hf_model.requires_grad_(True)
