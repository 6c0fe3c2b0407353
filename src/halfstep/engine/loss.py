"""What a loss function returns."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Loss(NamedTuple):
    """A loss summed over a batch's examples, and the number of things summed (tokens, frames...).

    An update divides the totals of all its micro-batches, on all devices, by all their counts.
    Returning one also declares that the examples are independent, so the batch may be split.
    """

    total: Tensor
    count: Tensor | float  # type: ignore[assignment]  # shadows tuple.count on purpose


NamedTerms = Mapping[str, Tensor | Loss | float]
"""Figures to report beside a loss. They do not affect training.

A ``Loss`` has its own count. Anything else is a mean, and is weighted by the count of the loss.
"""

LossFunction = Callable[[Any, Any], Tensor | Loss | tuple[Tensor | Loss, NamedTerms]]
"""``loss_fn(model, batch)``. How a bare tensor's parts add up is found when a batch is split."""


def loss_and_terms(result: Any) -> tuple[Any, NamedTerms]:
    """Separate what a loss function returned into its loss and its named terms, if it has any."""
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping):
        return result[0], result[1]
    return result, {}
