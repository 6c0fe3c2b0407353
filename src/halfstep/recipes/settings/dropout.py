"""``--dropout``: finding where a model keeps its dropout rates."""

from collections.abc import Iterator

from torch import nn

from halfstep.runtime import torch_compat
from halfstep.runtime.errors import UsageError

_OF_POSITIONS = "dropout_positions"
"""Parakeet's drops position encodings, which its models were trained without."""


def set_rate(model: nn.Module, rate: float) -> None:
    """Give every dropout layer this rate."""
    places = list(_places(model))
    if not places:
        raise UsageError("This model has no dropout layer that --dropout may set. Leave it out.")
    for module, attribute in places:
        setattr(module, attribute, rate)


def rates(model: nn.Module) -> list[float]:
    """Give the different rates that ``set_rate`` would replace, in ascending order."""
    return sorted({float(getattr(module, attribute)) for module, attribute in _places(model)})


def _places(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yield each module in training mode that has a rate, with the attribute that holds it.

    A module spares the children and attributes that it names in ``fixed_dropout``.
    """
    fixed = getattr(module, "fixed_dropout", ())
    if module.training:
        yield from ((module, name) for name in _rate_attributes(module) if name not in fixed)
    for name, child in module.named_children():
        if name not in fixed:
            yield from _places(child)


def _rate_attributes(module: nn.Module) -> list[str]:
    if isinstance(module, torch_compat.dropout_classes()):
        return ["p"]
    if isinstance(module, nn.RNNBase):  # which drops between its layers
        return ["dropout"] if module.num_layers > 1 else []
    # transformers and nn.MultiheadAttention keep plain numbers, and call F.dropout.
    return [
        name
        for name, value in vars(module).items()
        if "dropout" in name and name != _OF_POSITIONS
        if type(value) in (float, int) and 0 <= value < 1
    ]
