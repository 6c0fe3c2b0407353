"""Reading Piper's training checkpoints, which Lightning writes. Nothing pickled in one is run."""

import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.checkpoint.codec import Tensors
from halfstep.models.hifigan.discriminators import VITS, Discriminators
from halfstep.models.vits import QUALITIES, Vits, VitsConfig
from halfstep.recipes.importing import weight_norm
from halfstep.recipes.vits.piper import shapes
from halfstep.runtime.errors import UsageError, first_line

DISCRIMINATORS = "discriminators."
"""How the names of the discriminators' weights start in a stored model."""

_GENERATOR = "model_g."
_MEMBERS = "model_d.discriminators."
_BYTES_TO_SEARCH = 2**20


class Checkpoint(NamedTuple):
    """What a training checkpoint holds, under halfstep's names."""

    config: VitsConfig
    weights: Tensors
    hyper_parameters: dict[str, Any]
    step: int | None
    notes: list[str]


class _Inert:
    """Stands for each class and function that a checkpoint names, such as ``PosixPath``."""

    def __new__(cls, *_arguments: Any) -> "_Inert":
        return super().__new__(cls)

    def __setstate__(self, _state: Any) -> None:
        """Keep nothing."""


def is_checkpoint(path: Path) -> bool:
    """Tell, without unpickling it, whether a file has the weights of Piper's trainer."""
    try:
        with zipfile.ZipFile(path) as archive:
            [pickled] = [name for name in archive.namelist() if name.endswith("data.pkl")]
            with archive.open(pickled) as file:
                return f"{_GENERATOR}enc_p.".encode() in file.read(_BYTES_TO_SEARCH)
    except Exception:  # a damaged archive may raise anything
        return False


def read(path: Path) -> Checkpoint:
    """Read the model, its posterior encoder, and the discriminators if they are the usual ones."""
    content = _unpickle(path)
    try:
        return _convert(path, content)
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise UsageError(f"{path} is incomplete, or its model was changed: {error!r}.") from None


def _unpickle(path: Path) -> Any:
    """Load tensors and plain data. The file's other objects come out as ``_Inert``."""
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is cut short or is no checkpoint. Copy or download it again.")
    try:
        stand_ins: list[Any] = [
            (dict if name.endswith(".AttributeDict") else _Inert, name)
            for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
        ]
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # a damaged pickle may raise anything
        raise UsageError(
            f"{path} is damaged, or holds pickled code, which halfstep never runs. Load it where "
            "you trust it, and save only its state_dict and hyper_parameters."
        ) from None


def _convert(path: Path, content: dict[str, Any]) -> Checkpoint:
    state_dict = content.get("state_dict", content)
    tensors = {
        weight_norm.classic_name(name): tensor.detach()
        for name, tensor in state_dict.items()
        if isinstance(tensor, Tensor)
    }
    hyper_parameters = content.get("hyper_parameters")
    if not isinstance(hyper_parameters, dict):
        hyper_parameters = {}
    generator = _under(_GENERATOR, tensors)
    if not generator:
        raise UsageError(f"{path} is not a checkpoint of Piper's trainer.")
    if not shapes.count(generator, "dp.flows"):
        raise UsageError(f"{path} has no stochastic duration predictor, which halfstep's VITS has.")

    notes: list[str] = []
    config = _config(generator, hyper_parameters, notes)
    with torch.device("meta"):
        model = Vits(config)
    weights = shapes.fitted(path, generator, model)
    try:
        weights |= _discriminators(path, _under(_MEMBERS, tensors))
    except UsageError as error:
        notes.append(f"Its discriminators are left out: {first_line(error)}")
    others = {name.split(".")[0] for name in tensors if not name.startswith((_GENERATOR, _MEMBERS))}
    notes += [f"Could not place: {name}" for name in sorted(others)]
    step = content.get("global_step")
    return Checkpoint(
        config, weights, hyper_parameters, step if isinstance(step, int) else None, notes
    )


def _under(prefix: str, tensors: Tensors) -> Tensors:
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors[name] for name in names}


def _config(generator: Tensors, hyper_parameters: dict[str, Any], notes: list[str]) -> VitsConfig:
    """Work out the sizes. What the file does not say of its decoder is assumed, and noted."""
    is_high = shapes.count(generator, "dec.resblocks.0.convs1") > 0
    quality = "high" if is_high else "medium"
    usual = QUALITIES[quality].decoder
    keys = ("upsample_rates", "resblock_dilation_sizes")
    if all(key in hyper_parameters for key in keys):
        return shapes.config_of(generator, *(hyper_parameters[key] for key in keys))
    notes.append(f"It does not give its decoder's strides and dilations: {quality}'s are assumed.")
    return shapes.config_of(generator, usual.factors, usual.block_dilations)


def _discriminators(path: Path, members: Tensors) -> Tensors:
    """Rename the members: the first looks at one scale, and the others at periods."""
    if not members:
        raise UsageError("it has none.")
    renamed = {}
    for name, tensor in members.items():
        number, _, rest = name.partition(".")
        member = "msd.0" if number == "0" else f"mpd.{int(number) - 1}"
        renamed[f"{member}.{rest}"] = tensor.squeeze(3) if tensor.ndim == 4 else tensor
    with torch.device("meta"):
        model = Discriminators(VITS)
    fitted = shapes.fitted(path, renamed, model)
    return {DISCRIMINATORS + name: tensor for name, tensor in fitted.items()}
