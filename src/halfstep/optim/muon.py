"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for everything else.

Muon replaces each matrix's momentum by the nearest orthogonal matrix. On a small corpus it reaches
in a few hundred steps what AdamW needs thousands for.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_MOMENTUM = 0.95
_ADAM_UPDATE_RMS = 0.2
_NARROWEST = 16


def orthogonalise(matrices: Tensor) -> Tensor:
    """``(count, rows, columns)`` with every singular value brought near 1.

    The iteration runs on the Gram matrix of the shorter side, so the longer is touched twice only.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    gram, product = matrices @ matrices.mT, None
    for remaining in reversed(range(_ITERATIONS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        if remaining:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ matrices


class Muon(torch.optim.Optimizer):
    """Groups with ``orthogonal=True`` get Muon, scaled to AdamW's update size; the rest AdamW."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, weight_decay: float) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "orthogonal": False, "fused": True}
        super().__init__(groups, defaults)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with torch.no_grad():
            for group in self.param_groups:
                if used := [p for p in group["params"] if p.grad is not None]:
                    (self._muon if group["orthogonal"] else self._adamw)(used, group)

    def _states(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        for p in parameters:
            if name not in self.state[p]:
                self.state[p][name] = p.new_zeros(()) if name == "step" else torch.zeros_like(p)
        return [self.state[p][name] for p in parameters]

    def _adamw(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        adamw(
            parameters,
            [p.grad for p in parameters if p.grad is not None],
            self._states(parameters, "exp_avg"),
            self._states(parameters, "exp_avg_sq"),
            [],
            self._states(parameters, "step"),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.98,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        for shape, alike in by_shape.items():
            gradients = [p.grad for p in alike if p.grad is not None]
            momenta = self._states(alike, "momentum")
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            nesterov = torch.stack(gradients).lerp_(torch.stack(momenta), _MOMENTUM)
            nesterov = nesterov.flatten(2)  # a convolution's taps count as inputs
            size = group["lr"] * _ADAM_UPDATE_RMS * math.sqrt(max(nesterov.shape[1:]))
            torch._foreach_mul_(alike, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(
                alike, list(orthogonalise(nesterov).reshape(-1, *shape)), alpha=-size
            )


def for_model(model: nn.Module, lr: float, orthogonal: bool, ends: Collection[str]) -> Muon:
    """Without weight decay. The modules named in ``ends`` face the data, and always get AdamW."""
    hidden, rest = list[Tensor](), list[Tensor]()
    for name, parameter in model.named_parameters():
        is_matrix = parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= _NARROWEST
        is_hidden = is_matrix and name.rpartition(".")[0] not in ends
        (hidden if is_hidden and orthogonal else rest).append(parameter)
    return Muon([{"params": rest}, {"params": hidden, "orthogonal": True}], lr, 0.0)
