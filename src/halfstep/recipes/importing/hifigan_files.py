"""The original HiFi-GAN's pair of files: ``g_STEP`` has the generator, and ``do_STEP`` the rest."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from halfstep.recipes.importing import adam_state, reading, weight_norm
from halfstep.recipes.importing.reading import ForeignCheckpoint
from halfstep.runtime.errors import UsageError

_FIRST_WEIGHT = "conv_pre.bias"
_KNOWN_ENTRIES = ("generator", "mpd", "msd", "optim_g", "optim_d", "steps", "epoch")

Weights = dict[str, Tensor]


def is_one(checkpoint: ForeignCheckpoint) -> bool:
    """Tell whether a checkpoint is either file, or a generator's bare state dict."""
    return _FIRST_WEIGHT in _generator_of(checkpoint) or _has_discriminators(checkpoint)


def read_pair(path: Path, checkpoint: ForeignCheckpoint) -> ForeignCheckpoint:
    """Join a file with the other of its step, under halfstep's names and in its shapes."""
    of_generator = checkpoint
    of_training = checkpoint
    if not _generator_of(checkpoint):
        of_generator = reading.read(_generator_beside(path))
    elif not _has_discriminators(checkpoint):
        beside = path.with_name(re.sub(r"^g_", "do_", path.name))
        if beside != path and beside.is_file():
            of_training = reading.read(beside)
    entries = of_generator.entries | of_training.entries

    generator = _renamed(_generator_of(of_generator), "generator.")
    # The original's optimizer has the scales first.
    discriminators = _renamed(reading.weights_in(entries.get("msd")), "discriminators.msd.")
    discriminators |= _renamed(reading.weights_in(entries.get("mpd")), "discriminators.mpd.")
    states = _adam_states(generator, entries.get("optim_g"))
    states |= _adam_states(discriminators, entries.get("optim_d"))
    weights = _with_weight_norm(generator) | discriminators
    return ForeignCheckpoint(
        weights={name: _without_width(weight) for name, weight in weights.items()},
        optimizer={"param_groups": [{"params": list(weights)}], "state": states},
        step=_step_of(path, entries),
        other_keys=[key for key in entries if key not in _KNOWN_ENTRIES],
    )


def _generator_of(checkpoint: ForeignCheckpoint) -> Weights:
    return reading.weights_in(checkpoint.entries.get("generator")) or checkpoint.weights


def _has_discriminators(checkpoint: ForeignCheckpoint) -> bool:
    return {"mpd", "msd"} <= checkpoint.entries.keys()


def _generator_beside(path: Path) -> Path:
    beside = path.with_name(re.sub(r"^do_", "g_", path.name))
    if beside == path or not beside.is_file():
        raise UsageError(
            f"{path} holds HiFi-GAN's discriminators, but not its generator. Put the two files of "
            "one step into one folder, under their names g_STEP and do_STEP."
        )
    return beside


def _step_of(path: Path, entries: dict[str, Any]) -> int | None:
    if isinstance(entries.get("steps"), int):
        return int(entries["steps"])
    in_name = re.fullmatch(r"(?:g|do)_([0-9]+)", path.stem)
    return int(in_name[1]) if in_name else None


def _renamed(weights: Weights, prefix: str) -> Weights:
    return {
        prefix + weight_norm.classic_name(key.removeprefix("discriminators.")): weight
        for key, weight in weights.items()
    }


def _with_weight_norm(weights: Weights) -> Weights:
    """Split the kernels of a generator whose weight norm was removed for inference."""
    split: Weights = {}
    for name, weight in weights.items():
        if name.endswith(".weight") and weight.ndim == 3:
            split |= weight_norm.split(name, weight)
        else:
            split[name] = weight
    return split


def _without_width(weight: Any) -> Any:
    """Drop the last axis of the period discriminators' 2-D kernels, which are one wide."""
    return weight.squeeze(3) if isinstance(weight, Tensor) and weight.ndim == 4 else weight


def _adam_states(weights: Weights, optimizer: Any) -> dict[str, Any]:
    """Give each parameter's state, or nothing if the optimizer has other parameters."""
    names = [name for name, weight in weights.items() if not _is_singular_vector(name, weight)]
    states = adam_state.states_in_order(optimizer)
    if len(states) != len(names):
        return {}
    return {
        name: {key: _without_width(value) for key, value in state.items()}
        for name, state in zip(names, states, strict=True)
        if isinstance(state, dict)
    }


def _is_singular_vector(name: str, weight: Tensor) -> bool:
    return name.endswith((".weight_u", ".weight_v")) and weight.ndim == 1
