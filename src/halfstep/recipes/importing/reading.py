"""Reading another project's checkpoint without running any code that is pickled in it."""

import io
import pickle
import re
import warnings
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.runtime.errors import UsageError, first_line
from halfstep.runtime.system.console import say

MAX_BYTES = 8 << 30

_WEIGHTS = ("state_dict", "model_state", "model")
_OPTIMIZERS = ("optimizer", "optimizer_state")
_STEPS = ("iteration", "step")
_IGNORED = ("learning_rate",)


@dataclass
class Foreign:
    weights: dict[str, Tensor]
    optimizer: Any = None
    step: int | None = None
    others: list[str] = field(default_factory=list)
    """The entries that are none of those."""


def read(path: Path) -> Foreign:
    content, sibling = _load(path)
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds a {type(content).__name__}, not a checkpoint.")
    if "param_groups" in content:
        raise UsageError(f"{path} is an optimizer's state. Give the weights file beside it.")
    key = next((key for key in _WEIGHTS if isinstance(content.get(key), dict)), None)
    found = Foreign({}, sibling)
    if key:
        found.optimizer = next((content[k] for k in _OPTIMIZERS if content.get(k)), None)
        found.step = next((content[k] for k in _STEPS if isinstance(content.get(k), int)), None)
        found.others = [str(k) for k in content if k not in (key, *_OPTIMIZERS, *_STEPS, *_IGNORED)]
    for name, value in (content[key] if key else content).items():
        if isinstance(value, Tensor) and value.layout == torch.strided:
            value = value.float() if value.is_floating_point() else value
            found.weights[re.sub(r"^(module\.|_orig_mod\.)+", "", str(name))] = value.detach()
        else:
            found.others.append(str(name))
    return found


def _load(path: Path) -> tuple[Any, Any]:
    """The file's content, and that of the optimizer's file which fatchord's code puts beside it."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Give a checkpoint, such as latest_weights.pyt.")
    try:
        _require_size(path, path.stat().st_size)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _require_size(path, sum(member.file_size for member in archive.infolist()))
                if not any(name.endswith("data.pkl") for name in archive.namelist()):
                    return _load_packed(path, archive)
        content = _unpickle(path, path)
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}.") from None
    sibling = path.with_name(_optimizer_name(path.name))
    try:
        return content, _unpickle(
            sibling, sibling
        ) if sibling != path and sibling.is_file() else None
    except UsageError as error:
        say(f"Going on without the optimizer's state. {error}")
        return content, None


def _require_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES >> 30} GiB for a checkpoint.")


def _optimizer_name(name: str) -> str:
    return re.sub(r"weights(?=\.\w+$)", "optim", name)


def _load_packed(path: Path, archive: zipfile.ZipFile) -> tuple[Any, Any]:
    names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
    chosen = [n for n in names if re.search(r"(?<!optim)\.(pyt|pth?)$|checkpoint_\d+$", n)]
    if len(chosen) != 1:
        raise UsageError(
            f"{path} holds {len(chosen)} checkpoints. Unpack it, and give one of them."
        )
    wanted = dict.fromkeys(n for n in (chosen[0], _optimizer_name(chosen[0])) if n in names)
    content, *sibling = (_unpickle(io.BytesIO(archive.read(name)), path / name) for name in wanted)
    return content, sibling[0] if sibling else None


def _unpickle(file: Path | io.BytesIO, name: Path) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of old pickle protocols
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle may raise anything
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and wanted:
            raise UsageError(
                f"{name} holds pickled code ({wanted[1]}), which halfstep never runs. Load it "
                "where you trust it, and save only its state dict."
            ) from None
        raise UsageError(f"{name} is cut short, damaged or no PyTorch checkpoint.") from None
