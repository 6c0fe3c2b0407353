"""Finding the parts of a transformers checkpoint, which people seldom have in one folder.

A Trainer saves the weights in ``out/checkpoint-500``, and scripts save the tokenizer in ``out``.
An adapter has only a few weights, and leaves the rest to its base model.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from halfstep.data.audio import piper
from halfstep.recipes.common import adapters, hugging_face
from halfstep.recipes.common.adapters import Adapter
from halfstep.recipes.common.hugging_face import HfConfig
from halfstep.recipes.store.config import FILE as CONFIG_FILE
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files
from halfstep.runtime.system.console import warn

T = TypeVar("T")

_TRAINER_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_FOREIGN_SUFFIXES = (".pt", ".pth", ".ckpt", ".nemo", ".bin", ".gguf", ".onnx")


def is_transformers_model(model: Path) -> bool:
    """Tell whether ``model`` is a folder that transformers or PEFT saved, or a name on the hub."""
    if files.is_missing(model):
        if not hugging_face.HUB_NAME.fullmatch(model.as_posix()):
            return False
        # Where runs/a is a run, runs/b is a typo.
        return not any(model.parent.glob("*/metrics.jsonl"))
    if (model / adapters.CONFIG_FILE).is_file():
        return True
    if _newest_of_unfinished(model):
        return False
    try:
        return "model_type" in json.loads((model / CONFIG_FILE).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def refuse_lookalike(model: Path) -> None:
    """Say what ``model`` is, if it is neither halfstep's nor transformers' but a usual mistake."""
    if model.is_file() and is_transformers_model(model.parent):
        raise UsageError(f"{model} is one file of a model. Give its folder: {model.parent}")
    if model.is_file() and model.suffix in _FOREIGN_SUFFIXES:
        raise UsageError(
            f"{model} is another program's checkpoint. A pretrained recogniser must be in "
            "transformers' format, and 'halfstep import' converts Tacotron, WaveRNN, GE2E, "
            "HiFi-GAN and Piper's voices."
        )
    if not model.exists() and piper.VOICE_NAME.fullmatch(model.as_posix()):
        raise UsageError(f"{model} names a Piper voice. 'halfstep import' makes a model of it.")
    if not model.exists():
        raise UsageError(
            f"{model} does not exist. Give a run or model folder, a folder that transformers "
            "saved, or a name on the hub with its owner, such as openai/whisper-tiny."
        )
    if any(model.glob("*.onnx.json")) and not (model / CONFIG_FILE).exists():
        raise UsageError(f"{model} holds a Piper voice. 'halfstep import' makes a model of it.")
    if (model / "model.bin").is_file():
        raise UsageError(
            f"{model} is a CTranslate2 model, as faster-whisper uses. Give the transformers model "
            "that it was converted from."
        )
    newest = _newest_of_unfinished(model)
    if newest:
        raise UsageError(
            f"{model} is a Trainer's output without a final model. Give one of its checkpoints, "
            f"such as the newest: {newest}"
        )


def load_config(name: str) -> HfConfig:
    """Load the config of a folder or of a model on the hub. An adapter has its base model's."""
    adapter = Adapter.find(name)
    source = adapter.base if adapter else name
    with hugging_face.loading(source) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if "/" in str(config._attn_implementation):  # a kernel on the hub, which is code
        config._attn_implementation = None
    head_classes = adapter.head_classes() if adapter else None
    if head_classes:
        config.vocab_size = head_classes
    return config


def places(name: str) -> list[str]:
    """List where a checkpoint's tokenizer and feature extractor may be, nearest first."""
    found = [name]
    folder = Path(name).resolve()
    if folder.is_dir() and (_step_of(folder) or (folder / "trainer_state.json").exists()):
        found.append(folder.parent.as_posix())
    adapter = Adapter.find(name)
    if adapter:
        found += places(adapter.base)
    return found


def find_part(
    name: str, part: str, load: Callable[[str], T | None], last_resorts: Iterable[str] = ()
) -> T | None:
    """Load a part of a checkpoint from the first place that has it, and say if that is another.

    Args:
        name: The checkpoint.
        part: What is looked for, in words.
        load: Gives the part at a place, or ``None`` if it is not there.
        last_resorts: Further places.
    """
    for place in (*places(name), *last_resorts):
        with hugging_face.loading(place):
            found = load(place)
        if found is not None:
            if place != name:
                warn(f"{name} has no {part}, so that of {place} is used.")
            return found
    return None


def has_file(place: str, *file_names: str) -> bool:
    """Tell whether a folder, or a model on the hub that can be reached, has one of these files."""
    cached_file = hugging_face.import_transformers().utils.cached_file
    for file_name in file_names:
        try:
            if cached_file(place, file_name):
                return True
        except OSError:
            continue
    return False


def find_extractor(name: str, extractor_class: type[T]) -> T | None:
    """Load a checkpoint's feature extractor, if it has one in any of its places."""

    def load(place: str) -> T | None:
        if not has_file(place, "preprocessor_config.json", "processor_config.json"):
            return None
        extractor: T = extractor_class.from_pretrained(place)  # type: ignore[attr-defined]
        return extractor

    return find_part(name, "feature extractor", load)


def _newest_of_unfinished(output: Path) -> Path | None:
    """Find the newest checkpoint of a Trainer's output, if that has no weights of its own yet."""
    checkpoints = list(filter(_step_of, output.glob("checkpoint-*")))
    if not checkpoints or adapters.has_whole_weights(output):
        return None
    return max(checkpoints, key=lambda folder: _step_of(folder) or 0)


def _step_of(folder: Path) -> int | None:
    match = _TRAINER_CHECKPOINT.fullmatch(folder.name)
    return int(match[1]) if match else None
