"""Comparing the gradient of one precision with that of another."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfstep.runtime import torch_compat

Gradient = Sequence[Tensor | None]
"""One entry for each parameter, which is ``None`` if the parameter has no gradient."""

_DROPOUT_FUNCTIONS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout)
_DROPOUT_POSITION_IN_ATTENTION = 4  # of the argument dropout_p of scaled_dot_product_attention


def relative_error(gradient: Gradient, reference: Gradient) -> float:
    """Return ``|gradient - reference| / |reference|``, in L2 norms over all parameters.

    Parameters without a reference gradient do not count. NaN counts as an infinite error.
    """
    difference_norms = []
    reference_norms = []
    for actual, expected in zip(gradient, reference, strict=True):
        if expected is None:
            continue
        expected = expected.to_dense()
        reference_norms.append(expected.norm())
        if actual is None:
            difference_norms.append(expected.norm())
        else:
            difference_norms.append((actual.to_dense() - expected).norm())
    if not reference_norms:
        return 0.0

    difference_norm = _total_norm(difference_norms)
    reference_norm = _total_norm(reference_norms)
    if reference_norm == 0:
        return 0.0 if difference_norm == 0 else math.inf
    error = difference_norm / reference_norm
    return math.inf if math.isnan(error) else error


def _total_norm(norms: list[Tensor]) -> float:
    # On the host, since Apple's GPU has no float64.
    return float(torch.stack(norms).cpu().double().norm().item())


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Turn dropout off and leave the rest of training mode on.

    CUDA's kernels may draw other masks for another dtype from the same seed, and that difference
    would drown the one that rounding makes.
    """
    saved = [(module, name, getattr(module, name)) for module, name in _dropout_attributes(model)]
    for module, name, _ in saved:
        setattr(module, name, 0.0)
    try:
        with _NoFunctionalDropout():
            yield
    finally:
        for module, name, probability in saved:
            setattr(module, name, probability)


def _dropout_attributes(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yield each module that keeps a dropout probability, with the name of that attribute."""
    dropout_classes = torch_compat.dropout_classes()
    for module in model.modules():
        if isinstance(module, dropout_classes):
            yield module, "p"
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            yield module, "dropout"


class _NoFunctionalDropout(TorchFunctionMode):
    """Turns off the dropout that a model calls as a function, also inside fused attention."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUT_FUNCTIONS:
            return args[0] if args else kwargs["input"]
        if func is F.scaled_dot_product_attention:
            if len(args) > _DROPOUT_POSITION_IN_ATTENTION:
                args = list(args)
                args[_DROPOUT_POSITION_IN_ATTENTION] = 0.0
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)
