"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for everything else.

Muon replaces each matrix's momentum by the nearest orthogonal matrix. On a small corpus it reaches
in a few hundred steps what AdamW needs thousands for.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from halfstep.runtime import row_shards, torch_compat

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
_MOMENTUM = 0.95
_ADAM_BETAS = (0.9, 0.98)
_ADAM_EPSILON = 1e-8
_ADAM_UPDATE_RMS = 0.2
"""The typical size of AdamW's update. Muon's is scaled to it, so both take one learning rate."""
_MIN_MATRIX_SIDE = 16
"""A parameter with fewer rows or columns than this gets AdamW."""


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring every singular value of ``(count, rows, columns)`` near 1, by Newton-Schulz iteration.

    An iteration is ``X = (a + b G + c G^2) X``, with the Gram matrix ``G = X X^T``. It runs on the
    Gram matrix of the shorter side, so the longer is touched twice only.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    gram = matrices @ matrices.mT
    all_factors = None
    for iterations_left in reversed(range(_NEWTON_SCHULZ_ITERATIONS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        all_factors = factor if all_factors is None else factor @ all_factors
        if iterations_left:
            gram = factor @ gram @ factor
    assert all_factors is not None
    return all_factors @ matrices


class Muon(torch.optim.Optimizer):
    """An optimizer that gives Muon to groups with ``orthogonal=True``, and AdamW to the rest.

    A group may also have AdamW's ``betas`` and ``eps``, and ``decays_vectors=False``, which spares
    its biases and gains the weight decay.
    """

    # Scalars on the device, which the caller of ``step`` may set as for PyTorch's fused optimizers.
    grad_scale: Tensor | None = None
    """What the gradients are first divided by, in place."""
    found_inf: Tensor | None = None
    """If it is 1, the step changes neither the parameters nor the state."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, weight_decay: float) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "orthogonal": False, "fused": True}
        super().__init__(groups, defaults)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        with torch.no_grad():
            for group in self.param_groups:
                parameters = [p for p in group["params"] if p.grad is not None]
                if not parameters:
                    continue
                if group["orthogonal"] and row_shards.is_sharded(parameters[0]):
                    self._sharded_muon_step(parameters, group)
                elif group["orthogonal"]:
                    self._muon_step(parameters, group)
                elif group.get("decays_vectors", True):
                    self._adamw_step(parameters, group)
                else:
                    vectors = [p for p in parameters if p.ndim <= 1]
                    self._adamw_step([p for p in parameters if p.ndim > 1], group)
                    self._adamw_step(vectors, group | {"weight_decay": 0.0})

    def _states(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        """Return each parameter's state of that name, which starts as zeros."""
        for parameter in parameters:
            state = self.state[parameter]
            if name not in state:
                is_scalar = name == "step"
                state[name] = parameter.new_zeros(()) if is_scalar else torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]

    def _adamw_step(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        beta1, beta2 = group.get("betas", _ADAM_BETAS)
        adamw(
            params=parameters,
            grads=_gradients(parameters),
            exp_avgs=self._states(parameters, "exp_avg"),
            exp_avg_sqs=self._states(parameters, "exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=self._states(parameters, "step"),
            fused=True,
            grad_scale=self.grad_scale,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group.get("eps", _ADAM_EPSILON),
            maximize=False,
        )

    def _muon_step(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """Update the matrices, with those of one shape orthogonalised as one batch."""
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        if self.grad_scale is not None:
            torch_compat.foreach_mul_(_gradients(parameters), self.grad_scale.reciprocal())
        for shape, matrices in by_shape.items():
            gradients = _gradients(matrices)
            momenta = self._states(matrices, "momentum")
            with _undone_if(self.found_inf, [*matrices, *momenta]):
                torch_compat.foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
                nesterov = torch.stack(gradients).lerp_(torch.stack(momenta), _MOMENTUM)
                nesterov = nesterov.flatten(2)  # a convolution's taps count as inputs
                step_size = _step_size(group["lr"], *nesterov.shape[1:])
                torch_compat.foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
                torch_compat.foreach_add_(
                    matrices, list(orthogonalise(nesterov).reshape(-1, *shape)), alpha=-step_size
                )

    def _sharded_muon_step(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """Update this process's rows of each matrix. All processes orthogonalise the whole."""
        momenta = map(row_shards.local, self._states(parameters, "momentum"))
        for matrix, momentum in zip(parameters, momenta, strict=True):
            gradient = row_shards.local(matrix.grad)
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            own_nesterov = row_shards.from_rows(gradient.lerp(momentum, _MOMENTUM), matrix)
            nesterov = row_shards.whole(own_nesterov).flatten(1)  # COLLECTIVE
            update = orthogonalise(nesterov[None]).reshape(matrix.shape)
            rows = row_shards.local(matrix)
            rows.mul_(1 - group["lr"] * group["weight_decay"])
            step_size = _step_size(group["lr"], *nesterov.shape)
            rows.add_(row_shards.own_rows(update, matrix), alpha=-step_size)


def _step_size(lr: float, rows: int, columns: int) -> float:
    """An orthogonal matrix's RMS is 1 / sqrt(its longer side)."""
    return lr * _ADAM_UPDATE_RMS * math.sqrt(max(rows, columns))


@contextmanager
def _undone_if(flag: Tensor | None, tensors: list[Tensor]) -> Iterator[None]:
    """Have the device put tensors of one shape back as they were, if the flag is set."""
    if flag is None:
        yield
        return
    before = torch.stack(tensors)
    yield
    torch_compat.foreach_copy_(tensors, list(torch.where(flag > 0, before, torch.stack(tensors))))


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def for_model(model: nn.Module, lr: float, orthogonal: bool, ends: Collection[str]) -> Muon:
    """Build a model's optimizer, without weight decay. Without ``orthogonal`` it is all AdamW.

    ``ends`` names the input and output modules. They face the data, and always get AdamW.
    """
    muon_parameters: list[Tensor] = []
    adamw_parameters: list[Tensor] = []
    for name, parameter in model.named_parameters():
        module_name, _, _ = name.rpartition(".")
        if orthogonal and is_matrix(parameter) and module_name not in ends:
            muon_parameters.append(parameter)
        else:
            adamw_parameters.append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": adamw_parameters},
        {"params": muon_parameters, "orthogonal": True},
    ]
    return Muon(groups, lr=lr, weight_decay=0.0)


def is_matrix(parameter: Tensor) -> bool:
    """Tell whether a parameter has rows and columns enough for Muon's update."""
    return parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= _MIN_MATRIX_SIDE
