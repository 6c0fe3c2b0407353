"""Finding and reading a Piper voice: a file, a folder, or a name on the model hub."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch

from halfstep.checkpoint.codec import Tensors
from halfstep.data.audio import piper
from halfstep.models.vits import TRAINING_ONLY, Vits
from halfstep.recipes.store import config as run_config
from halfstep.recipes.vits.description import Description
from halfstep.recipes.vits.piper import onnx_weights, settings, shapes
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system import extras

_VOICE_NAME = re.compile(
    rf"(?:{piper.REPOSITORY}/(?:.+/)?)?"
    r"(?P<name>(?P<locale>(?P<language>[a-z]{2,3})_[A-Z]{2})-(?P<speaker>\w+)"
    r"-(?P<quality>x_low|low|medium|high))(?:\.onnx)?"
)


@dataclass(frozen=True)
class Voice:
    """A Piper model under halfstep's names."""

    description: Description
    weights: Tensors
    """Only those that the file has. An ONNX voice lacks ``TRAINING_ONLY`` and discriminators."""
    file: Path
    step: int | None = None
    notes: tuple[str, ...] = ()
    """What the user should know of how it was read."""


def is_source(path: Path) -> bool:
    """Tell whether a path names a Piper voice or checkpoint, and not a model of halfstep's."""
    if path.is_dir():
        return not is_model_folder(path) and bool(_files_in(path))
    if path.suffix in (".onnx", ".ckpt") or path.name.endswith(".onnx.json"):
        return True
    return not path.exists() and bool(_VOICE_NAME.fullmatch(path.as_posix()))


def is_model_folder(path: Path) -> bool:
    """Tell a run or model folder from Piper's training folder, which has a ``config.json`` too."""
    return (path / run_config.FILE).exists() and (path / "model.json").exists()


def read(path: Path) -> Voice:
    """Read what ``is_source`` takes. A name is downloaded."""
    file = _find(path)
    return _read_onnx(file)


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.onnx")) or sorted(folder.glob("*.ckpt"))


def _find(path: Path) -> Path:
    if path.is_dir():
        files = _files_in(path)
        if len(files) != 1:
            raise UsageError(f"{path} holds {len(files)} voices. Give the file of one.")
        return files[0]
    if path.name.endswith(".onnx.json"):
        path = path.with_suffix("")
    if path.is_file():
        return path
    named = _VOICE_NAME.fullmatch(path.as_posix())
    if named is None:
        raise UsageError(f"{path} does not exist. Give a file, or a name like en_US-john-medium.")
    return _download("{language}/{locale}/{speaker}/{quality}/{name}.onnx".format_map(named))


def _download(file: str) -> Path:
    extras.require("huggingface_hub", "Downloading a voice", "huggingface_hub")
    try:
        return piper.download(file)
    except Exception as error:  # the hub and its client each have kinds
        raise UsageError(
            f"{Path(file).stem} is not a file, and {piper.REPOSITORY} on the hub does not give it "
            f"({first_line(error)}). Check the name and the network."
        ) from None


def _read_onnx(file: Path) -> Voice:
    beside = [file.with_name(f"{file.name}.json"), file.with_suffix(".json")]
    settings_file = next((path for path in beside if path.is_file()), None)
    if settings_file is None:
        raise UsageError(f"{file} needs {beside[0].name} beside it, which holds its symbols.")
    named = onnx_weights.read(file)
    description = settings.read(settings_file, named.config)
    with torch.device("meta"):
        model = Vits(named.config)
    weights = shapes.fitted(file, named.tensors, model, may_lack=TRAINING_ONLY)
    note = (
        f"Of its {len(named.tensors)} tensors, {named.from_the_graph} were named by their place in "
        "the graph."
    )
    return Voice(description, weights, file, notes=(note,))
