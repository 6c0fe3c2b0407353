"""``--adapter``: a run's LoRA adapters alone, as peft saves them."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from halfstep.recipes.common import hf_checkpoints, hugging_face
from halfstep.recipes.common.adapters import CONFIG_FILE, OWN_BASE, Adapter
from halfstep.recipes.common.hugging_face import HfModel
from halfstep.recipes.common.pretrained import PretrainedRecogniser
from halfstep.recipes.exporting import transformers_files
from halfstep.recipes.exporting.format import Usage, literal
from halfstep.recipes.exporting.transformers_format import TransformersFormat
from halfstep.recipes.pretrained.ctc_checkpoints import blank_field
from halfstep.recipes.pretrained.recogniser import AnyRecogniser
from halfstep.recipes.store import description, saved
from halfstep.recipes.whisper.recogniser import WhisperRecogniser
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files
from halfstep.runtime.system.console import warn

_HEAD = "lm_head"
_PEFT_PREFIX = "base_model.model."


def require_lora(source: Path) -> None:
    """Refuse a model that has no adapters."""
    is_run = not hf_checkpoints.is_transformers_model(source)
    if is_run and description.read(saved.folder_of(source), dict).get("lora_rank"):
        return
    raise UsageError(
        f"{source} is not a run with --lora, so it has no adapter. Leave out --adapter."
    )


class AdapterFormat(TransformersFormat):
    """The adapters and any trained head, with the run's tokenizer and decoding settings."""

    library = "peft"

    def __init__(self, loaded: PretrainedRecogniser, source: Path) -> None:
        super().__init__(loaded, source)
        stored = saved.read_model(source)
        self._rank = description.read(stored.folder, lambda fields: fields["lora_rank"])
        self._whole = _modules_trained_whole(loaded)
        self._adapters: dict[str, Tensor] = {}
        self._frozen: dict[str, Tensor] = {}
        for key, weight in stored.weights.items():
            if ".lora_" in key or key.rpartition(".")[0] in self._whole:
                self._adapters[_PEFT_PREFIX + key.replace(".default.", ".")] = weight
            else:
                self._frozen[key.replace(".base_layer.", ".")] = weight

        started_from = str(stored.config.values["start_from"])
        self._base = started_from if self._is_base(started_from) else None
        if self._base is None:
            warn(
                f"The adapter's base model is written into its folder '{OWN_BASE}', since "
                f"transformers cannot load those weights from {started_from}."
            )

    def write(self, folder: Path) -> None:
        """Write the adapter, and the base model only if it cannot be had otherwise."""
        config = hugging_face.lora_config(self._rank, self.loaded.lora_targets)
        config.base_model_name_or_path = self._base
        config.modules_to_save = self._whole or None
        config.inference_mode = True
        config.auto_mapping = {  # for AutoPeftModel
            "base_model_class": self.loaded.auto_class,
            "parent_library": "transformers",
        }
        config.save_pretrained(folder)
        save_file(self._adapters, folder / "adapter_model.safetensors", {"format": "pt"})
        transformers_files.write_processor(self.loaded.processor(), folder)
        if self.loaded.hf_model.can_generate():
            self.loaded.hf_model.generation_config.save_pretrained(folder)
        if self._base is None:
            base = self._auto_class().from_config(self.loaded.hf_model.config)
            base.load_state_dict(self.loaded.hf_model.state_dict() | self._frozen)
            if base.can_generate():
                base.generation_config = self.loaded.hf_model.generation_config
            # transformers takes all but the adapter's weights from the base's folder.
            transformers_files.write_model(base, folder / OWN_BASE)
            transformers_files.write_processor(self.loaded.processor(), folder / OWN_BASE)

    def refer_to(self, folder: Path, destination: Path) -> None:
        """Name a base inside by its absolute path. Any other would be looked for on the hub."""
        if self._base is None:
            base = (destination.resolve() / OWN_BASE).as_posix()
            config = files.read_json(folder / CONFIG_FILE) | {"base_model_name_or_path": base}
            (folder / CONFIG_FILE).write_bytes(files.json_bytes(config))

    def notes(self) -> list[str]:
        """Say why the folder alone is not enough."""
        if self._whole:
            reason = "transformers cannot load an adapter with its own head by itself"
        elif self._base:
            is_whisper = isinstance(self.loaded, WhisperRecogniser)
            settings = "language and task" if is_whisper else "decoding settings"
            reason = f"transformers by itself would take the {settings} from the base model"
        else:
            return super().notes()
        return [f"Load it with the lines for peft, since {reason}.", *super().notes()]

    def usage(self, folder: Path) -> list[Usage]:
        """Give the lines for ``PeftModel``."""
        path = literal(folder)
        arguments = [repr(self._base) if self._base else literal(folder / OWN_BASE)]
        arguments += [f"{name}={value}" for name, value in self._head_settings().items()]
        lines = [
            "import peft, transformers",
            f"base = transformers.{self.loaded.auto_class}.from_pretrained({', '.join(arguments)})",
        ]
        if self.loaded.hf_model.can_generate():
            config = f"transformers.GenerationConfig.from_pretrained({path})"
            lines.append(f"base.generation_config = {config}")
        lines += [
            f"model = peft.PeftModel.from_pretrained(base, {path}).merge_and_unload()",
            f"processor = transformers.AutoProcessor.from_pretrained({path})",
            *self.call.lines_after_loading(),
        ]
        return [Usage("peft", lines)]

    def _load(self, folder: Path) -> Any:
        transformers = hugging_face.import_transformers()
        path = str(folder)
        base = self._load_base(self._base or str(folder / OWN_BASE))
        if base.can_generate():
            base.generation_config = transformers.GenerationConfig.from_pretrained(path)
        model = hugging_face.import_peft().PeftModel.from_pretrained(base, path).merge_and_unload()
        return self.call.join(model, transformers.AutoProcessor.from_pretrained(path))

    def _auto_class(self) -> Any:
        return getattr(hugging_face.import_transformers(), self.loaded.auto_class)

    def _head_settings(self) -> dict[str, Any]:
        """Give the arguments that make room in the base model for a head that is new or grown."""
        if not self._whole:
            return {}
        config = self.loaded.hf_model.config
        blank = blank_field(config)
        return {
            "vocab_size": config.vocab_size,
            blank: getattr(config, blank),
            "ignore_mismatched_sizes": True,
        }

    def _load_base(self, name: str) -> HfModel:
        with hugging_face.loading(name):
            return self._auto_class().from_pretrained(
                name,
                dtype=torch.float32,
                trust_remote_code=False,
                use_kernels=False,
                **self._head_settings(),
            )

    def _is_base(self, name: str) -> bool:
        """Tell whether transformers finds the run's frozen weights under a name."""
        try:
            if not hf_checkpoints.is_transformers_model(Path(name)) or Adapter.find(name):
                return False
            weights = self._load_base(name).state_dict()
        except UsageError:
            # A hub that cannot be reached now is no reason to doubt it.
            return not Path(name).is_absolute()
        # Neither changes a transcript, and halfstep may have zeroed both.
        unused = ("k_proj.bias", "masked_spec_embed")
        return all(
            key in weights and torch.equal(weights[key], weight)
            for key, weight in self._frozen.items()
            if not key.endswith(unused)
        )


def _modules_trained_whole(loaded: PretrainedRecogniser) -> list[str]:
    """Name the layers that a run with LoRA trains beside its adapters."""
    model = loaded.hf_model
    if not isinstance(loaded, AnyRecogniser):
        return [_HEAD] if hasattr(model, _HEAD) else []
    head = set(loaded.kind.head(model))
    names = [name for name, weight in model.named_parameters() if weight in head]
    return list(dict.fromkeys(name.rpartition(".")[0] for name in names))
