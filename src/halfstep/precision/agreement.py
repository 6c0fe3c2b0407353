"""Comparing the gradient of one precision with that of another."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Gradient = Sequence[Tensor | None]


def relative_error(gradient: Gradient, reference: Gradient) -> float:
    differences, sizes = [], []
    for found, wanted in zip(gradient, reference, strict=True):
        if wanted is not None:
            wanted = wanted.to_dense()
            sizes.append(wanted.norm())
            differences.append((wanted if found is None else found.to_dense() - wanted).norm())
    if not sizes:
        return 0.0
    # On the host, since Apple's GPU has no float64.
    difference, size = (torch.stack(n).cpu().double().norm().item() for n in (differences, sizes))
    error = difference / size if size else math.inf if difference else 0.0
    return math.inf if math.isnan(error) else error


class _NoFunctionalDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout):
            return args[0] if args else kwargs["input"]
        if func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Turn dropout off and leave the rest of training mode on.

    CUDA's kernels may draw other masks for another type from the same seed, and that difference
    would drown the one that rounding makes.
    """
    rates = [(m, "p") for m in model.modules() if isinstance(m, nn.modules.dropout._DropoutNd)]
    inner = (m for m in model.modules() if isinstance(m, nn.RNNBase | nn.MultiheadAttention))
    saved = [(m, name, getattr(m, name)) for m, name in [*rates, *((m, "dropout") for m in inner)]]
    for module, name, _ in saved:
        setattr(module, name, 0.0)
    try:
        with _NoFunctionalDropout():
            yield
    finally:
        for module, name, rate in saved:
            setattr(module, name, rate)
