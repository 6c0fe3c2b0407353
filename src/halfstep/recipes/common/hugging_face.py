"""The optional packages transformers and peft: importing them, loading with them, and LoRA."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import torch

from halfstep.recipes.store import saved
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system import extras
from halfstep.runtime.system.console import is_interactive

# The packages are optional, and most attributes of these objects come from a model's JSON files.
HfConfig: TypeAlias = Any
HfModel: TypeAlias = Any
HfExtractor: TypeAlias = Any
HfTokenizer: TypeAlias = Any

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")

_PACKAGES = "'transformers>=5' peft"


def import_transformers() -> ModuleType:
    """Import transformers and silence its logging, or say how to install it."""
    transformers: ModuleType = extras.require("transformers", "A pretrained model", _PACKAGES)
    major_version = int(transformers.__version__.partition(".")[0])
    if major_version < 5:
        remedy = extras.install_command(_PACKAGES)
        raise UsageError(f"This needs transformers 5 or newer. Run: {remedy}")
    transformers.logging.set_verbosity_error()
    if not is_interactive():
        transformers.logging.disable_progress_bar()
    return transformers


def import_peft() -> Any:
    """Import peft, or say how to install it."""
    return extras.require("peft", "LoRA", _PACKAGES)


@contextmanager
def loading(name: str) -> Iterator[ModuleType]:
    """Give transformers, and turn any failure to load ``name`` with it into a ``UsageError``."""
    transformers = import_transformers()
    try:
        yield transformers
    except (UsageError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub, its client, JSON, pickle and safetensors each have kinds
        if Path(name).exists():
            raise UsageError(f"Cannot load {name}: {first_line(error)}.") from None
        raise UsageError(
            f"{name} is not a folder, and the hub does not give it ({first_line(error)}). Check "
            "the name and the network; a private model needs HF_TOKEN."
        ) from None


def run_files(*parts: Any) -> dict[str, bytes]:
    """Give what the parts' ``save_pretrained`` write, as entries of ``Recipe.files``."""
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            part.save_pretrained(folder)
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        return {
            f"{saved.PRETRAINED}/{path.relative_to(folder).as_posix()}": path.read_bytes()
            for path in paths
        }


def lora_config(rank: int, targets: Sequence[str]) -> Any:
    """Give peft's description of the adapters that halfstep trains."""
    return import_peft().LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(targets))


def add_lora(model: HfModel, rank: int, targets: Sequence[str]) -> Any:
    """Put LoRA adapters into the model and freeze the rest. The result can merge them."""
    lora_model = import_peft().LoraModel(model, lora_config(rank, targets), "default")
    forget_adapters(model)
    return lora_model


def forget_adapters(model: HfModel) -> None:
    """Remove peft's mark, with which the model would be saved as an adapter, also once merged."""
    model.__dict__.pop("peft_config", None)
