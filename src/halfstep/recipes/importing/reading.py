"""Reading another project's checkpoint without running any code that is pickled in it."""

import io
import pickle
import re
import warnings
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from halfstep.recipes.importing import legacy_format
from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system.console import warn

_MAX_GIBIBYTES = 8

# What the projects call the entries of a checkpoint that holds more than a state dict.
_WEIGHTS_KEYS = ("state_dict", "model_state", "model")
_OPTIMIZER_KEYS = ("optimizer", "optimizer_state")
_STEP_KEYS = ("iteration", "step")
_IGNORED_KEYS = ("learning_rate",)

_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")
"""What data parallelism and ``torch.compile`` put before a weight's name."""
_CHECKPOINT_NAME = re.compile(r"(?<!optim)\.(pyt|pth?)$|checkpoint_\d+$")


@dataclass
class ForeignCheckpoint:
    """The content of another project's checkpoint, under that project's names."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: Any = None
    """The optimizer's state dict, or whatever the file had in its place."""
    step: int | None = None
    other_keys: list[str] = field(default_factory=list)
    """The entries that are none of those."""
    entries: dict[str, Any] = field(default_factory=dict)
    """All that the file has at its top level, except for tensors."""


class _Unpickled(NamedTuple):
    """The content of a file, and of the optimizer's file that fatchord's code puts beside it."""

    content: Any
    optimizer: Any = None


def read(path: Path) -> ForeignCheckpoint:
    """Read a checkpoint or a bare state dict, which may be in a zip archive."""
    content, optimizer = _load(path)
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds a {type(content).__name__}, not a checkpoint.")
    if "param_groups" in content:
        raise UsageError(f"{path} is an optimizer's state. Give the weights file beside it.")

    weights_key = _first_key(content, _WEIGHTS_KEYS, dict)
    if weights_key is None:
        checkpoint = ForeignCheckpoint(optimizer=optimizer)
        state_dict = content
    else:
        checkpoint = _all_but_weights(content, weights_key)
        state_dict = content[weights_key]
    checkpoint.weights = weights_in(state_dict)
    checkpoint.other_keys += [str(key) for key in state_dict if not _is_weight(state_dict[key])]
    checkpoint.entries = {str(key): content[key] for key in content if not _is_weight(content[key])}
    return checkpoint


def weights_in(state_dict: Any) -> dict[str, Tensor]:
    """Give a state dict's tensors in fp32, under the model's own names. Anything else has none."""
    weights = {}
    for key, value in state_dict.items() if isinstance(state_dict, dict) else ():
        if _is_weight(value):
            weight = value.float() if value.is_floating_point() else value
            weights[_WRAPPER_PREFIXES.sub("", str(key))] = weight.detach()
    return weights


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _first_key(content: dict[Any, Any], keys: tuple[str, ...], kind: type) -> str | None:
    """Give the first of the keys that has a value of this type."""
    return next((key for key in keys if isinstance(content.get(key), kind)), None)


def _all_but_weights(content: dict[Any, Any], weights_key: str) -> ForeignCheckpoint:
    step_key = _first_key(content, _STEP_KEYS, int)
    expected_keys = (weights_key, *_OPTIMIZER_KEYS, *_STEP_KEYS, *_IGNORED_KEYS)
    return ForeignCheckpoint(
        optimizer=next((content[key] for key in _OPTIMIZER_KEYS if content.get(key)), None),
        step=content[step_key] if step_key else None,
        other_keys=[str(key) for key in content if key not in expected_keys],
    )


def _load(path: Path) -> _Unpickled:
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Give a checkpoint, such as latest_weights.pyt.")
    try:
        _require_size(path, path.stat().st_size)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _require_size(path, sum(member.file_size for member in archive.infolist()))
                # PyTorch's own format is a zip archive too.
                is_pytorch_file = any(name.endswith("data.pkl") for name in archive.namelist())
                if not is_pytorch_file:
                    return _load_from_archive(path, archive)
        content = _unpickle_file(path)
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}.") from None
    return _Unpickled(content, _load_optimizer_beside(path))


def _load_optimizer_beside(path: Path) -> Any:
    optimizer_path = path.with_name(_optimizer_name(path.name))
    if optimizer_path == path or not optimizer_path.is_file():
        return None
    try:
        return _unpickle_file(optimizer_path)
    except (UsageError, OSError) as error:
        warn(f"Going on without the optimizer's state. {error}")
        return None


def _load_from_archive(path: Path, archive: zipfile.ZipFile) -> _Unpickled:
    def unpickle(member: str) -> Any:
        return _unpickle(io.BytesIO(archive.read(member)), path / member)

    members = [
        name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name
    ]
    checkpoints = [name for name in members if _CHECKPOINT_NAME.search(name)]
    if len(checkpoints) != 1:
        raise UsageError(
            f"{path} holds {len(checkpoints)} checkpoints. Unpack it, and give one of them."
        )
    [checkpoint] = checkpoints
    optimizer = _optimizer_name(checkpoint)
    if optimizer != checkpoint and optimizer in members:
        return _Unpickled(unpickle(checkpoint), unpickle(optimizer))
    return _Unpickled(unpickle(checkpoint))


def _optimizer_name(weights_name: str) -> str:
    """Give ``latest_optim.pyt`` for ``latest_weights.pyt``. Any other kind of name is unchanged."""
    return re.sub(r"weights(?=\.\w+$)", "optim", weights_name)


def _require_size(path: Path, size: int) -> None:
    if size > _MAX_GIBIBYTES * 2**30:
        raise UsageError(f"{path} is over the limit of {_MAX_GIBIBYTES} GiB for a checkpoint.")


def _unpickle_file(path: Path) -> Any:
    with path.open("rb") as file:
        return _unpickle(file, path)


def _unpickle(file: BinaryIO, name: Path) -> Any:
    """Load tensors and plain data only. ``name`` is for error messages."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of old pickle protocols
            return torch.load(legacy_format.as_zip(file), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle may raise anything
        refused_global = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused_global:
            raise UsageError(
                f"{name} holds pickled code ({refused_global[1]}), which halfstep never runs. Load "
                "it where you trust it, and save only its state dict."
            ) from None
        raise UsageError(f"{name} is cut short, damaged or no PyTorch checkpoint.") from None
