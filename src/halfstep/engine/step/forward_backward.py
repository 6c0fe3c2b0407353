"""The forward and backward pass of one micro-batch, as a call that can be replaced."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from halfstep.engine.loss import Loss, LossFunction
from halfstep.precision.formats import Numerics
from halfstep.runtime import trees
from halfstep.runtime.cuda import transfer
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES, FixedBatch, FixShapes
from halfstep.runtime.errors import UsageError
from halfstep.runtime.timers import PhaseTimer


class LossSums:
    """The running sums of gradient accumulation. They are scalars that stay on the device."""

    total: Tensor
    count: Tensor
    divisor: Tensor
    """What each micro-batch's loss is divided by for its backward pass."""

    def __init__(self, micro_batch_count: int, loss_scale: float) -> None:
        self.loss_scale = loss_scale
        self._micro_batch_count = micro_batch_count
        self._is_started = False

    def divisor_for(self, count: Tensor) -> Tensor:
        """Return the divisor, which the first micro-batch's count fixes for the whole pass.

        The true count is known only at the end, so this estimate stands in for it. That keeps the
        gradients at the size of a mean's, whatever the batch, as a loss scale needs.
        """
        if not self._is_started:
            self.divisor = torch.where(count > 0, count, 1) * self._micro_batch_count
            self.total = torch.zeros_like(count)
            self.count = torch.zeros_like(count)
            self._is_started = True
        return self.divisor

    def add(self, total: Tensor, count: Tensor) -> None:
        """Add one micro-batch's loss and count, after ``divisor_for``."""
        self.total = self.total + total.detach()
        self.count = self.count + count


class ForwardBackward(Protocol):
    """Computes one micro-batch's loss and gradient.

    ``Runner`` has seeded the generators and entered the pass's environment. It catches whatever is
    raised, and may undo the call and repeat it. So a call must not talk to other processes.
    """

    returns_sums: bool | None
    """Whether the loss is a ``Loss``, whose batch may be split. ``None`` until that is known."""

    def __call__(self, batch: Any, numerics: Numerics, sums: LossSums, timer: PhaseTimer) -> None:
        """Add the loss to ``sums``, and the gradient of the scaled loss to the ``.grad``s.

        The scaled loss is ``total / sums.divisor_for(count) * sums.loss_scale``. The batch is where
        the loader left it, and must not be changed.
        """


@dataclass
class EagerForwardBackward:
    """Calls the user's loss function under autocast, and then autograd."""

    model: nn.Module
    loss_fn: LossFunction
    device: torch.device
    fixed_shapes: FixShapes | None = None
    returns_sums: bool | None = None

    def __call__(self, batch: Any, numerics: Numerics, sums: LossSums, timer: PhaseTimer) -> None:
        with timer.device("transfer"):
            on_device = transfer.send_batch(batch, self.device)
            if self.fixed_shapes and FIXED_SHAPES.is_on:
                fixed = self.fixed_shapes(self.model, on_device)
                inputs = fixed.inputs if isinstance(fixed, FixedBatch) else fixed
                on_device = transfer.send_batch(inputs, self.device)
        with timer.device("forward"), numerics.forward(self.device):
            total, count = self._total_and_count(self.loss_fn(self.model, on_device))
        with timer.device("backward"):
            divisor = sums.divisor_for(count)
            if total.requires_grad:
                (total / divisor * sums.loss_scale).backward()
            sums.add(total, count)

    def _total_and_count(self, result: object) -> tuple[Tensor, Tensor]:
        """Turn what the loss function returned into two scalars of at least fp32."""
        self.returns_sums = isinstance(result, Loss)
        total, count = result if isinstance(result, Loss) else (result, 1)
        if not isinstance(total, Tensor) or total.numel() != 1:
            given = f"shape {tuple(total.shape)}" if isinstance(total, Tensor) else type(total)
            raise UsageError(
                f"The loss function must return a scalar tensor or Loss(total, count), not {given}."
            )
        total = trees.widen(total).reshape(())
        if isinstance(count, Tensor):
            return total, count.detach().reshape(()).to(total)
        return total, total.new_full((), count)
