"""The result of one forward and backward pass, whether it worked or not."""

import math
from dataclasses import dataclass

from halfstep.engine.step.micro_batches import MicroBatch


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
