"""Combining the gradients of all processes, as an interface that can be replaced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from halfstep.engine.events import DivergenceFound
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import torch_compat
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import UsageError


class ScaledGradient(NamedTuple):
    """Describes what is in ``.grad``, so that unscaling can wait and be merged with clipping."""

    factor: float
    """What the parameters' ``.grad`` has yet to be multiplied by."""
    norm: float
    """The norm that it will have then."""


class GradientSync(Protocol):
    """Sums the processes' gradients. In a step, all processes make the same calls on it.

    A healthy step calls ``begin`` and ``finish``. One that is recovered calls ``begin``, ``abort``
    and, after the replays, ``finish``. One that is skipped ends with ``abort`` and no ``finish``.
    """

    def begin(self, trainable: Trainable) -> None:
        """Get ready for the step's first pass."""

    def finish(
        self, trainable: Trainable, local: ScaledGradient, is_used: Sequence[bool]
    ) -> ScaledGradient:
        """Leave the sum of all processes' gradients in ``.grad``.

        Args:
            trainable: Its ``.grad`` holds this process's gradient.
            local: Describes this process's part of the gradient of the mean loss.
            is_used: For each parameter, whether any process has a gradient for it.
        """

    def abort(self) -> None:
        """Discard whatever was started since ``begin``. It may be called twice in a row."""


@dataclass(frozen=True)
class SyncAfterVote:
    """All-reduces the gradients once every process has a good one.

    Nothing is sent during a pass, so a process that fails there strands no other. The price is that
    communication does not overlap with the backward pass.
    """

    world: World

    def begin(self, trainable: Trainable) -> None:
        """Do nothing: all the work is in ``finish``."""

    def finish(
        self, trainable: Trainable, local: ScaledGradient, is_used: Sequence[bool]
    ) -> ScaledGradient:
        """Sum the gradients, and give every process rank 0's buffers."""
        if self.world.size == 1:
            return local
        gradients = trainable.gradients()
        if gradients:
            torch_compat.foreach_mul_(gradients, local.factor)
        # All processes must send the same tensors. A parameter that none of them used keeps
        # ``None``, since a zero gradient would move its weights.
        for parameter, used in zip(trainable.parameters(), is_used, strict=True):
            if used and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad is not None and parameter.grad.is_sparse:
                raise UsageError("Sparse gradients work on one process only. Use sparse=False.")
        self.world.all_reduce_sum_tensors(trainable.gradients())  # COLLECTIVE
        # Through ``.data``, as a graph that is kept for a later loss holds batch norms' statistics.
        self.world.broadcast([buffer.data for buffer in trainable.stateful_buffers()])  # COLLECTIVE
        norm = trainable.gradient_norm().item()
        if not math.isfinite(norm):
            raise DivergenceFound("the sum of the processes' gradients is not finite")
        return ScaledGradient(factor=1.0, norm=norm)

    def abort(self) -> None:
        """Do nothing: nothing is under way before ``finish``."""
