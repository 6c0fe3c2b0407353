"""Carrying over the state of Adam, which knows its parameters by their order only."""

from typing import Any

import torch

from halfstep.checkpoint.codec import Tensors
from halfstep.recipes.importing.layouts import NOT_A_WEIGHT, Layout
from halfstep.recipes.importing.reading import ForeignCheckpoint

_MOMENTS = ("exp_avg", "exp_avg_sq")
_BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def convert(checkpoint: ForeignCheckpoint, layout: Layout) -> Tensors:
    """Give ``NAME/step``, ``NAME/exp_avg`` and ``NAME/exp_avg_sq`` of each parameter with a state.

    The result is empty if the checkpoint has no optimizer state, or one that does not fit.
    """
    tensors = {}
    for key, state in _states_by_key(checkpoint, layout).items():
        name = layout.names[key]
        tensors[f"{name}/step"] = torch.tensor(float(state.get("step", 0)))
        for moment in _MOMENTS:
            tensors[f"{name}/{moment}"] = state[moment].float().contiguous().clone()
    return tensors


def parameter_count(tensors: Tensors) -> int:
    """Count the parameters in a result of ``convert``."""
    return sum(1 for name in tensors if name.endswith("/step"))


def _states_by_key(checkpoint: ForeignCheckpoint, layout: Layout) -> dict[str, Any]:
    """Match the states with the weights by order, or give nothing if their shapes disagree."""
    states = states_in_order(checkpoint.optimizer)
    keys = [key for key in checkpoint.weights if not key.endswith(_BATCH_NORM_BUFFERS)]
    if len(keys) != len(states):  # counters are buffers in some versions, and parameters in others
        keys = [key for key in keys if layout.names[key] != NOT_A_WEIGHT]
    if len(keys) != len(states):
        return {}

    states_by_key = {key: state for key, state in zip(keys, states, strict=True) if state}
    for key, state in states_by_key.items():
        for moment in _MOMENTS:
            if getattr(state.get(moment), "shape", None) != checkpoint.weights[key].shape:
                return {}
    return states_by_key


def states_in_order(optimizer: Any) -> list[Any]:
    """List each parameter's state or ``None``, or nothing if this is no optimizer's state dict."""
    states = []
    try:
        for group in optimizer["param_groups"]:
            for parameter_id in group["params"]:
                states.append(optimizer["state"].get(parameter_id))
    except (KeyError, TypeError, AttributeError):
        return []
    return states
