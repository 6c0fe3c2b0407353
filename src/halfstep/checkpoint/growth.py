"""Widening a run's checkpoints to a model that has gained output classes or input symbols."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from halfstep.checkpoint import bundle, weights
from halfstep.checkpoint.bundle import Bundle
from halfstep.checkpoint.store import BEST, CheckpointStore

_OPTIMIZER_TENSOR = re.compile(
    r"(?:objectives\W(?P<name>.+)\W)?optimizer\W+state\W+(?P<parameter>\d+)\W"
)

_Optimizers = torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer]


def grow_checkpoints(run_dir: Path, model: nn.Module, optimizer: _Optimizers) -> None:
    """Add the model's new rows to every saved set of weights, and to the optimizer's moments.

    All of them are written again, since any may yet be rolled back to, averaged or chosen.
    """
    store = CheckpointStore(run_dir)
    intact = store.intact(lambda _step, _cause: None, only=("model",))
    newest = next((checkpoint for _step, checkpoint in intact), None)
    if newest is None or not weights.mismatch(model, newest.tensors["model"]):
        return
    # The newest goes last, so that work which was cut short is taken up again.
    for folder in (run_dir / BEST, *map(store.path, store.steps())):
        try:
            saved = bundle.read(folder)
        except bundle.DamagedError:
            continue  # a run may have no best weights, and a resume names a damaged checkpoint
        if _grow(saved, model, optimizer):
            bundle.write(folder, saved)


def _grow(saved: Bundle, model: nn.Module, optimizer: _Optimizers) -> bool:
    """Widen a bundle in memory, and tell whether it needed that and now fits the model."""
    stored = saved.tensors["model"]
    if not weights.mismatch(model, stored):
        return False
    for key, initial in weights.state_tensors(model).items():
        if key in stored and _lacks_rows(stored[key], initial):
            stored[key] = torch.cat([stored[key], initial[len(stored[key]) :].detach().cpu()])
    averages = saved.tensors.get(bundle.EMA, {})
    for key, average in averages.items():
        if _lacks_rows(average, stored[key]):
            averages[key] = torch.cat([average, stored[key][len(average) :]])
    for key, buffer in model.named_buffers():
        if key in stored and stored[key].shape != buffer.shape:  # a table of pairs of classes
            stored[key] = buffer.cpu().clone()

    named = optimizer.items() if isinstance(optimizer, Mapping) else [(None, optimizer)]
    parameters = {
        name: [parameter for group in one.param_groups for parameter in group["params"]]
        for name, one in named
    }
    moments = saved.tensors.get("optimizer", {})
    for key, moment in moments.items():
        match = _OPTIMIZER_TENSOR.match(key)
        if match is None or match["name"] not in parameters:
            continue
        parameter = parameters[match["name"]][int(match["parameter"])]
        if _lacks_rows(moment, parameter):
            # With zeros, Adam's first steps on those rows would be many times too large.
            new_rows = moment.mean(0, keepdim=True).expand_as(parameter)[len(moment) :]
            moments[key] = torch.cat([moment, new_rows])
    return not weights.mismatch(model, stored)


def _lacks_rows(stored: Tensor, current: Tensor) -> bool:
    if not stored.ndim or stored.ndim != current.ndim:
        return False
    return stored.shape[1:] == current.shape[1:] and len(stored) < len(current)
