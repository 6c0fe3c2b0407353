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

_DROPOUT_FUNCTIONS = (
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
    torch.dropout,
)
_DROPOUT_POSITION_IN_ATTENTION = 4  # of the argument dropout_p of scaled_dot_product_attention
_ELEMENTS_AT_ONCE = 2**21

_models_without_dropout: list[nn.Module] = []


def relative_error(gradient: Gradient, reference: Gradient, divisor: float = 1.0) -> float:
    """Return ``|gradient / divisor - reference| / |reference|``, in L2 norms over all parameters.

    Parameters without a reference gradient do not count. NaN counts as an infinite error. The
    reference may be on the host: it comes to the gradient's device a few megabytes at a time.
    """
    difference_norms = []
    reference_norms = []
    for actual, expected in zip(gradient, reference, strict=True):
        if expected is None:
            continue
        if actual is None:
            reference_norms.append(expected.to_dense().norm())
            difference_norms.append(reference_norms[-1])
            continue
        for actual_rows, expected_rows in zip(_slices(actual), _slices(expected), strict=True):
            on_device = expected_rows.to(actual_rows.device)
            reference_norms.append(on_device.norm())
            difference_norms.append((actual_rows / divisor - on_device).norm())
    if not reference_norms:
        return 0.0

    difference_norm = _total_norm(difference_norms)
    reference_norm = _total_norm(reference_norms)
    if reference_norm == 0:
        return 0.0 if difference_norm == 0 else math.inf
    error = difference_norm / reference_norm
    return math.inf if math.isnan(error) else error


def _slices(gradient: Tensor) -> Sequence[Tensor]:
    """Split a gradient into dense views of a few rows. A sparse one is made dense on the host."""
    dense = gradient.cpu().to_dense() if gradient.is_sparse else gradient
    if dense.numel() <= _ELEMENTS_AT_ONCE:
        return [dense]
    return dense.chunk(math.ceil(dense.numel() / _ELEMENTS_AT_ONCE))


def _total_norm(norms: list[Tensor]) -> float:
    # On the host, since Apple's GPU has no float64.
    devices = dict.fromkeys(norm.device for norm in norms)
    on_host = [
        torch.stack([norm for norm in norms if norm.device == device]).cpu().double()
        for device in devices
    ]
    return float(torch.cat(on_host).norm().item())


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
        _models_without_dropout.append(model)
        with _NoFunctionalDropout():
            yield
    finally:
        _models_without_dropout.pop()
        for module, name, probability in saved:
            setattr(module, name, probability)


def is_dropout_off() -> bool:
    """Return whether this is inside ``without_dropout``, which a model need not show."""
    return bool(_models_without_dropout)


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
            x = args[0] if args else kwargs["input"]
            # The model may go on to write to the result, which must not be its input then.
            return x if kwargs.get("inplace") else x.clone()
        if func is F.scaled_dot_product_attention:
            if len(args) > _DROPOUT_POSITION_IN_ATTENTION:
                args = list(args)
                args[_DROPOUT_POSITION_IN_ATTENTION] = 0.0
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)
