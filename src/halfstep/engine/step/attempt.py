"""The result of one forward and backward pass, whether it worked or not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.terms import DeviceTerms, TermSum, sums_on_host


@dataclass(frozen=True, kw_only=True)
class DeviceResults:
    """The scalars that decide a pass's fate, while they are still on the device."""

    total: Tensor
    count: Tensor
    divisor: Tensor
    """The gradient is that of ``total / divisor * loss_scale``."""
    loss_scale: float
    norm: Tensor
    newly_bad_buffers: Tensor | None
    terms: Sequence[DeviceTerms] = ()
    """The loss's named terms. They are only reported, so one that is not finite fails nothing."""

    @property
    def scalars(self) -> list[Tensor]:
        """Those of the scalars that the pass has."""
        scalars = [self.total, self.count, self.divisor, self.norm, self.newly_bad_buffers]
        return [scalar for scalar in scalars if scalar is not None]

    @cached_property
    def stacked(self) -> Tensor:
        """The scalars as one tensor."""
        return torch.stack([scalar.to(self.norm.device) for scalar in self.scalars])

    @property
    def for_host(self) -> Tensor:
        """The scalars and then the terms, for a single copy to the host."""
        if not self.terms:
            return self.stacked
        device = self.stacked.device
        return torch.cat([self.stacked, *(terms.numbers.to(device) for terms in self.terms)])


@dataclass
class Attempt:
    """How a pass went. It leaves the gradient of ``total * factor`` in ``.grad``."""

    total: float = 0.0
    """The sum of the micro-batches' losses."""
    count: float = 0.0
    """The sum of their counts."""
    factor: float = 1.0
    """What the loss was multiplied by before the backward pass. It includes the loss scale."""
    norm: float = 0.0
    """The norm of the gradient as it stands in ``.grad``."""
    buffers_finite: bool = True
    """Whether all buffers that were finite before the pass still are."""
    error: Exception | None = None
    """What the pass raised, unless it ran out of memory."""
    raised_on: MicroBatch | None = None
    """The micro-batch that raised ``error``."""
    out_of_memory_on: MicroBatch | None = None
    """The micro-batch that ran out of memory."""
    peak_bytes: int = 0
    """The most memory in use at once, if that was measured."""
    terms: dict[str, TermSum] = field(default_factory=dict)
    """The loss's named terms, summed over the micro-batches."""

    def fill_in(self, numbers: list[float], results: DeviceResults) -> None:
        """Take the values of ``results.for_host``."""
        scalar_count = len(results.scalars)
        self.total, self.count, divisor, self.norm, *newly_bad_buffers = numbers[:scalar_count]
        if results.terms:
            self.terms = sums_on_host(results.terms, numbers[scalar_count:])
        self.factor = results.loss_scale / divisor
        self.buffers_finite = sum(newly_bad_buffers) <= 0

    @property
    def completed(self) -> bool:
        """Whether the pass ran to its end, finite or not."""
        return self.error is None and self.out_of_memory_on is None

    @property
    def forward_ok(self) -> bool:
        """Whether the pass completed with a finite loss and finite buffers."""
        return self.completed and self.buffers_finite and math.isfinite(self.total + self.count)

    @property
    def ok(self) -> bool:
        """Whether the gradient can be trained on."""
        return self.forward_ok and math.isfinite(self.norm)

    @property
    def loss(self) -> float:
        """The mean loss, or NaN if there is none."""
        if not self.count or not self.forward_ok:
            return math.nan
        return self.total / self.count
