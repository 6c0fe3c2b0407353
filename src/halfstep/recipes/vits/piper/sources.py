"""Finding and reading a Piper voice: a file, a folder, or a name on the model hub."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from halfstep.checkpoint.codec import Tensors
from halfstep.data.audio import piper
from halfstep.models.vits import TRAINING_ONLY, Vits
from halfstep.recipes.store import description as description_file
from halfstep.recipes.vits.description import Description
from halfstep.recipes.vits.piper import checkpoints, onnx_weights, runtime, settings, shapes
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system import extras

_RUN_SETTINGS = "config.json"
_ONNX_NAME = re.compile(r".*\.onnx(\?.*)?", re.IGNORECASE)
"""wget keeps the query of a link in the file's name."""


@dataclass(frozen=True)
class Voice:
    """A Piper model under halfstep's names."""

    description: Description
    weights: Tensors
    """Only those that the file has. An ONNX voice lacks ``TRAINING_ONLY`` and discriminators."""
    step: int | None = None
    notes: tuple[str, ...] = ()
    """What the user should know of how it was read."""


def is_source(path: Path) -> bool:
    """Tell whether a path names a Piper voice or checkpoint, and not a model of halfstep's."""
    if path.is_dir():
        return not (path / description_file.FILE).exists() and bool(_files_in(path))
    if _ONNX_NAME.fullmatch(path.name.removesuffix(".json")):
        return True
    if path.exists():
        return path.is_file() and checkpoints.is_checkpoint(path)
    return bool(piper.VOICE_NAME.fullmatch(path.as_posix()))


def read(path: Path, settings_file: Path | None = None) -> Voice:
    """Read what ``is_source`` takes, with the JSON that is given or lies beside it.

    A name is downloaded. An ONNX voice is refused unless it speaks as it does in ONNX Runtime.
    """
    file = find(path)
    if _ONNX_NAME.fullmatch(file.name):
        return _read_onnx(file, settings_file or _settings_beside(file))
    return _read_checkpoint(file, settings_file or _settings_beside(file) or _run_settings(file))


def _files_in(folder: Path) -> list[Path]:
    patterns = ("*.onnx", "*.ckpt", "lightning_logs/*/checkpoints/*.ckpt")
    return sorted(file for pattern in patterns for file in folder.glob(pattern))


def find(path: Path) -> Path:
    """Give the ONNX file or the checkpoint that a path names."""
    if path.is_dir():
        files = _files_in(path)
        if len(files) != 1:
            raise UsageError(
                f"{path} holds {len(files)} voices or checkpoints. Give the file of one."
            )
        return files[0]
    if path.suffix == ".json" and _ONNX_NAME.fullmatch(path.stem):
        path = path.with_suffix("")
    if path.is_file():
        return path
    named = piper.VOICE_NAME.fullmatch(path.as_posix())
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


def _settings_beside(file: Path) -> Path | None:
    paths = [file.with_name(file.name + ".json"), file.with_suffix(".json")]
    paths += [file.with_suffix(".onnx.json"), file.with_name(_RUN_SETTINGS)]
    return next((path for path in paths if path.is_file()), None)


def _run_settings(checkpoint: Path) -> Path | None:
    """Find the JSON of a checkpoint in ``RUN/lightning_logs/VERSION/checkpoints``."""
    for folder in checkpoint.absolute().parents:
        if folder.name == "lightning_logs" and folder.with_name(_RUN_SETTINGS).is_file():
            return folder.with_name(_RUN_SETTINGS)
    return None


def _origin_of_symbols(file: Path, settings_file: Path) -> str:
    return f"The voice is {file.name}. Its symbols and speakers are those in {settings_file}."


def _read_onnx(file: Path, settings_file: Path | None) -> Voice:
    if settings_file is None:
        raise UsageError(
            f"{file} needs {file.name}.json beside it, which holds its symbols. If that has "
            "another name, as after a browser's download, rename it or give it to 'import' in "
            "--symbols."
        )
    named = onnx_weights.read(file)
    description = settings.read(settings_file, named.config)
    with torch.device("meta"):
        model = Vits(named.config)
    weights = shapes.fitted(file, named.tensors, model, may_lack=TRAINING_ONLY)
    notes = (
        _origin_of_symbols(file, settings_file),
        f"Of its {len(named.tensors)} tensors, {named.from_the_graph} were named by their place in "
        "the graph.",
        runtime.require_same_speech(file, description, weights),
    )
    return Voice(description, weights, notes=notes)


def _read_checkpoint(file: Path, settings_file: Path | None) -> Voice:
    checkpoint = checkpoints.read(file)
    if settings_file:
        description = settings.read(settings_file, checkpoint.config)
        note = _origin_of_symbols(file, settings_file)
    else:
        description = settings.assumed(file, checkpoint.config)
        note = (
            f"No {_RUN_SETTINGS} is beside {file.name}, so Piper's usual phonemes are assumed, in "
            f"{description.front_end.language}. For others, give 'import' that file in --symbols."
        )
    try:
        mels = settings.trained_mels(description.mels, checkpoint.hyper_parameters)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{file} has spectrogram settings that cannot be used: {error}.") from None
    if settings_file and mels.sample_rate != description.mels.sample_rate:
        raise UsageError(
            f"{file} was trained at {mels.sample_rate} Hz, and {settings_file} says "
            f"{description.mels.sample_rate} Hz. Give it its own JSON."
        )
    if not settings_file and "sample_rate" not in checkpoint.hyper_parameters:
        note += f" So is a sample rate of {mels.sample_rate} Hz."
    notes = (note, *checkpoint.notes)
    return Voice(replace(description, mels=mels), checkpoint.weights, checkpoint.step, notes)
