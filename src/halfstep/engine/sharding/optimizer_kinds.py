"""Which optimizers make the same update when their work is divided.

PyTorch's own are known. Any other is tried: a copy of it takes a few steps on tiny stand-ins for
the parameters, once on all of them and once on a share, and the results must agree.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim

from halfstep.engine.step.optimizers import copy_of, parameters_of
from halfstep.optim.muon import Muon
from halfstep.runtime import seeding

_BY_ELEMENT = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
_STAND_IN_SIDE = 4
_TRIAL_STEPS = 8
_TRIAL_LR = 0.01
"""It replaces a learning rate of zero, with which a warm-up may start."""

_Share = Callable[[int, Tensor], Tensor | None]
"""Given a stand-in's number and a tensor of its shape, gives the rows that a process has."""


def obstacle_to_dividing_parameters(optimizer: optim.Optimizer) -> str | None:
    """Say why each process cannot update only some of the parameters, if it cannot."""
    name = type(optimizer).__name__
    if _is_known(optimizer):
        return None
    if _wraps_another(optimizer):
        return f"{name} wraps another optimizer"
    if _agrees(optimizer, lambda number, tensor: tensor if number % 2 == 0 else None) is False:
        return f"{name}'s update of one parameter depends on the others"
    return None


def obstacle_to_dividing_rows(optimizer: optim.Optimizer) -> str | None:
    """Say why each process cannot update only some rows of every parameter, if it cannot."""
    name = type(optimizer).__name__
    if _is_known(optimizer):
        return None
    if _wraps_another(optimizer):
        return f"{name} wraps another optimizer"
    agrees = _agrees(optimizer, lambda _number, tensor: _first_half(tensor))
    if agrees is None:
        return f"{name} could not be tried on a part of each parameter"
    return None if agrees else f"{name}'s update needs whole parameters"


def _is_known(optimizer: optim.Optimizer) -> bool:
    """Return whether it is known to be divisible. Our Muon joins a matrix's rows by itself."""
    return type(optimizer) in (*_BY_ELEMENT, Muon)


def _wraps_another(optimizer: optim.Optimizer) -> bool:
    return any(isinstance(value, optim.Optimizer) for value in vars(optimizer).values())


def _first_half(tensor: Tensor) -> Tensor:
    return tensor[: (len(tensor) + 1) // 2] if tensor.ndim else tensor


def _agrees(optimizer: optim.Optimizer, share: _Share) -> bool | None:
    """Return whether a share moves as it does within the whole. ``None`` if the trial fails."""
    try:
        with warnings.catch_warnings(action="ignore"):
            moves = _trial(optimizer, lambda _number, tensor: tensor)
            moves_of_share = _trial(optimizer, share)
    except Exception:  # such as an optimizer that runs only on a GPU
        return None
    for number, move in moves_of_share.items():
        expected = share(number, moves[number])
        assert expected is not None
        if not torch.allclose(move, expected, rtol=1e-6, atol=1e-14):
            return False
    return True


def _trial(optimizer: optim.Optimizer, share: _Share) -> dict[int, Tensor]:
    """Step a copy of the optimizer on a share of the stand-ins, and return how far each moved."""
    generator = torch.Generator().manual_seed(0)
    parameters = parameters_of(optimizer)
    stand_ins: dict[int, Any] = {}  # by the identity of a parameter, as ``deepcopy`` wants them
    starts: dict[int, Tensor] = {}
    slopes: dict[int, Tensor] = {}
    for number, parameter in enumerate(parameters):
        shape = [min(side, _STAND_IN_SIDE) for side in parameter.shape]
        draws = torch.randn(2, *shape, dtype=torch.float64, generator=generator)
        start = share(number, draws[0])
        slope = share(number, draws[1])
        stand_ins[id(parameter)] = None if start is None else nn.Parameter(start.clone())
        if start is not None and slope is not None:
            starts[number] = start
            slopes[number] = slope
    trained = {number: stand_ins[id(parameters[number])] for number in starts}

    trial_copy = _copy_for(optimizer, stand_ins)
    with seeding.seeded(0):
        for step in range(_TRIAL_STEPS):
            for number, stand_in in trained.items():
                # Mostly one direction, which optimizers that adapt their step size react to.
                stand_in.grad = slopes[number] + (starts[number] * (step + 1)).sin()
            trial_copy.step()
    return {number: stand_in.detach() - starts[number] for number, stand_in in trained.items()}


def _copy_for(optimizer: optim.Optimizer, stand_ins: dict[int, Any]) -> optim.Optimizer:
    """Copy an optimizer without its state and hooks, for other parameters or ``None``."""
    trial_copy = copy_of(optimizer, {**stand_ins, id(optimizer.state): defaultdict(dict)})
    for group in trial_copy.param_groups:
        group["params"] = [stand_in for stand_in in group["params"] if stand_in is not None]
        if group.get("lr") == 0:
            group["lr"] = _TRIAL_LR
    return trial_copy
