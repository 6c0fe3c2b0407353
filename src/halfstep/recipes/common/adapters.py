"""An adapter that PEFT saved: finding its base model, and merging it into that."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from halfstep.recipes.common import hugging_face
from halfstep.recipes.common.hugging_face import HfModel
from halfstep.runtime.errors import UsageError

CONFIG_FILE = "adapter_config.json"
OWN_BASE = "adapter_base"
"""The folder inside an exported adapter that holds its base model, if that is nowhere else."""

_BASE_FIELD = "base_model_name_or_path"
_WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_HEAD_WEIGHTS = ("lm_head.weight", "ctc_head.weight", "decoder.embedding.weight")
"""Each has a row for each class. The last is a transducer's, whose joiner may have more."""


@dataclass(frozen=True)
class Adapter:
    """An adapter and its base model. Each is a folder or a name on the hub."""

    name: str
    base: str

    @classmethod
    def find(cls, name: str) -> Self | None:
        """Give the adapter at ``name``, if that is one."""
        with hugging_face.loading(name) as transformers:
            config_path = transformers.utils.find_adapter_config_file(name)
            if config_path is None:
                return None
            base = json.loads(Path(config_path).read_bytes()).get(_BASE_FIELD)
        if has_whole_weights(Path(name)):
            raise UsageError(
                f"{name} holds both a whole model and a PEFT adapter, which may or may not be "
                "merged into it already. Give each its own folder."
            )
        return cls(name, _locate_base(name, base))

    def head_classes(self) -> int | None:
        """Give the number of classes of the head, if the adapter was saved with one."""
        with hugging_face.loading(self.name):
            weights = hugging_face.import_peft().load_peft_weights(self.name, device="cpu")
        for key, weight in weights.items():
            if key.endswith(_HEAD_WEIGHTS):
                return len(weight)
        return None

    def merged_into(self, model: HfModel) -> HfModel:
        """Give the base model with the adapter in its weights, all of which are trainable."""
        peft = hugging_face.import_peft()
        with hugging_face.loading(self.name), warnings.catch_warnings(action="ignore"):
            config = peft.PeftConfig.from_pretrained(self.name)
            config.megatron_config = None  # it would import a module that the file names
            adapted = peft.PeftModel(model, config)
            self._require_fit(adapted.load_adapter(self.name, "default", torch_device="cpu"))
            merged = adapted.merge_and_unload()
        hugging_face.forget_adapters(merged)
        return merged.requires_grad_(True)

    def _require_fit(self, loaded: Any) -> None:
        """Refuse an adapter of which PEFT could not place every weight, as it only warns."""
        misfits = [*loaded.unexpected_keys, *loaded.missing_keys]
        if misfits:
            raise UsageError(
                f"The PEFT adapter {self.name} does not fit its base model {self.base}: only one "
                f"of them has a place for '{misfits[0]}'. Check {_BASE_FIELD} in its {CONFIG_FILE}."
            )


def has_whole_weights(folder: Path) -> bool:
    """Tell whether a folder has the weights of a whole model, as transformers saves them."""
    return any(any(folder.glob(pattern)) for pattern in _WHOLE_WEIGHTS)


def _locate_base(adapter: str, base: object) -> str:
    """Find the base model. A relative path is from where training ran, so from some parent.

    An adapter that halfstep exported may have it inside, wherever that has been moved to.
    """
    inside = Path(adapter, OWN_BASE)
    if str(base).endswith(OWN_BASE) and (inside / "config.json").is_file():
        return inside.as_posix()
    if not base or not isinstance(base, str):
        problem = "it does not name its base model"
    else:
        for folder in (Path(), Path(adapter), *Path(adapter).absolute().parents):
            if (folder / base / "config.json").is_file():
                return (folder / base).as_posix()
        if hugging_face.HUB_NAME.fullmatch(base):
            return base
        problem = f"its base model {base} is not there"
    raise UsageError(
        f"{adapter} is a PEFT adapter, and {problem}. Set {_BASE_FIELD} in its {CONFIG_FILE} to "
        "that model's folder or its name on the hub, or merge the two yourself: "
        "PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(folder)."
    )
