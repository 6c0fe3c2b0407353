"""What a loss function returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Loss(NamedTuple):
    """A loss summed over a batch's examples, and the number of things summed (tokens, frames...).

    An update divides the totals of all its micro-batches, on all devices, by all their counts.
    Returning one also declares that the examples are independent, so the batch may be split.
    """

    total: Tensor
    count: Tensor | float  # type: ignore[assignment]  # shadows tuple.count on purpose


LossFunction = Callable[[Any, Any], Tensor | Loss]
"""``loss_fn(model, batch)``. A bare tensor is taken for a mean, so its batch is never split."""
