"""``--optimizer`` and ``--weight-decay``, on an optimizer that a recipe has made."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.engine.settings import OptimizerName
from halfstep.engine.step import optimizers
from halfstep.engine.step.optimizers import OneOrNamed
from halfstep.optim import muon
from halfstep.optim.muon import Muon
from halfstep.runtime.errors import UsageError

_ADAM_FAMILY = ("adam", "adamw", "muon")
"""They take one learning rate, and their state is the same where they make Adam's update."""
_SGD_MOMENTUM = 0.9


def name_of(optimizer: Optimizer) -> str:
    """Name an optimizer as ``--optimizer`` would."""
    if isinstance(optimizer, Muon):
        uses_muon = any(group["orthogonal"] and group["params"] for group in optimizer.param_groups)
        return "muon" if uses_muon else "adamw"
    return type(optimizer).__name__.lower()


def takes_same_lr(first: str, second: str) -> bool:
    """Tell whether a learning rate that suits one kind of optimizer suits the other."""
    return first == second or (first in _ADAM_FAMILY and second in _ADAM_FAMILY)


def replaced(optimizer: Optimizer, name: OptimizerName, model: nn.Module) -> Optimizer:
    """Give an optimizer of this kind, with the same groups, learning rates and weight decays."""
    old_name = name_of(optimizer)
    if name == old_name:
        return optimizer
    if isinstance(optimizer, Muon) and name == "adamw":
        for group in optimizer.param_groups:
            group["orthogonal"] = False
        return optimizer
    if not all(isinstance(group.get("lr"), float | int) for group in optimizer.param_groups):
        raise UsageError(
            f"The recipe's {type(optimizer).__name__} has no learning rate for --optimizer to take "
            "over. Leave that out."
        )

    stays_adam = takes_same_lr(name, old_name)
    keys = {"params", "lr", "weight_decay", *(("betas", "eps") if stays_adam else ())}
    groups = [
        {"weight_decay": 0.0} | {key: value for key, value in group.items() if key in keys}
        for group in optimizer.param_groups
        if group["params"]
    ]
    lr = getattr(optimizer, "defaults", groups[0]).get("lr", groups[0]["lr"])
    new = _make(name, groups, lr, model)
    if stays_adam:  # an imported model may have come with its moments
        state = optimizers.state_of(optimizer)
        for group in new.param_groups:
            if not group.get("orthogonal"):
                new.state.update({p: state[p] for p in group["params"] if p in state})
    return new


def _make(
    name: OptimizerName, groups: list[dict[str, Any]], lr: float, model: nn.Module
) -> Optimizer:
    if name == "adamw":
        return torch.optim.AdamW(groups, lr=lr, fused=True)
    if name == "adafactor":
        return torch.optim.Adafactor(groups, lr=lr)
    if name == "sgd":
        return torch.optim.SGD(groups, lr=lr, momentum=_SGD_MOMENTUM, nesterov=True)

    hidden = _hidden_matrices(model)
    parts = []
    for group in groups:
        for orthogonal in (True, False):
            parameters = [p for p in group["params"] if (p in hidden) == orthogonal]
            if parameters:
                parts.append(group | {"params": parameters, "orthogonal": orthogonal})
    if not any(part["orthogonal"] for part in parts):
        raise UsageError(
            "No hidden matrix that is trained is large enough for Muon. Use --optimizer adamw."
        )
    return Muon(parts, lr, weight_decay=0.0)


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Find the matrices of all layers but the first, the last, embeddings and grouped ones."""
    by_layer = []
    excluded: set[Tensor] = set()
    for module in model.modules():
        weights = [p for p in module.parameters(recurse=False) if p.ndim > 1]
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) or getattr(module, "groups", 1) != 1:
            excluded.update(module.parameters())
        if weights:
            by_layer.append(weights)
    hidden = {weight for weights in by_layer[1:-1] for weight in weights}
    return {weight for weight in hidden - excluded if muon.is_matrix(weight)}


def set_weight_decay(optimizer: Optimizer, decay: float) -> None:
    """Set the decay of the groups that have some. If none has, all get it."""
    if not all("weight_decay" in group for group in optimizer.param_groups):
        raise UsageError(
            f"The recipe's {type(optimizer).__name__} has no weight decay. Leave out "
            "--weight-decay, or choose another --optimizer."
        )
    decayed = [group for group in optimizer.param_groups if group["weight_decay"]]
    for group in decayed or optimizer.param_groups:
        group["weight_decay"] = decay
        if not decayed and isinstance(optimizer, Muon):
            group["decays_vectors"] = False


def hold(optimizer: OneOrNamed, keys: Collection[str]) -> None:
    """Keep these values of the groups as they are now, whatever checkpoint is loaded.

    A resume renews only the settings that a checkpoint lists, and it lists none if the run began
    with imported moments.
    """
    for one in optimizers.by_name(optimizer).values():
        held = [{key: group[key] for key in keys if key in group} for group in one.param_groups]
        with suppress(AttributeError):  # a wrapper need not have an Optimizer's hooks
            one.register_load_state_dict_post_hook(partial(_put_back, held))


def _put_back(held: list[dict[str, Any]], optimizer: Optimizer) -> None:
    for group, values in zip(optimizer.param_groups, held, strict=False):
        group.update(values)


def weight_decays(optimizer: Optimizer) -> list[float]:
    """Give the different decays in use, in ascending order. 0 counts only if it is alone."""
    decays = {float(group.get("weight_decay") or 0) for group in optimizer.param_groups}
    return sorted(decays - {0}) or [0.0]
