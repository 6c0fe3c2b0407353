"""Combining the gradients of all processes, as an interface that can be replaced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from halfstep.engine.events import DivergenceFound
from halfstep.engine.step.attempt import Attempt
from halfstep.engine.step.buckets import require_dense
from halfstep.engine.step.overlap import Overlap
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import torch_compat
from halfstep.runtime.distributed import World


class ScaledGradient(NamedTuple):
    """Describes what is in ``.grad``, so that unscaling can wait and be merged with clipping."""

    factor: float
    """What the parameters' ``.grad`` has yet to be multiplied by."""
    norm: float
    """The norm that it will have then."""
    to_total: float = 1.0
    """What would make it the gradient of the summed loss instead."""
    total_count: float = 1.0
    """The count of all processes. ``factor`` is ``to_total / total_count``, to rounding."""

    @classmethod
    def of(cls, attempt: Attempt, total_count: float) -> "ScaledGradient":
        """Describe a pass's part of the gradient of the mean loss over all processes."""
        to_mean = 1 / (attempt.factor * total_count)
        return cls(
            factor=to_mean,
            norm=attempt.norm * to_mean,
            to_total=1 / attempt.factor,
            total_count=total_count,
        )


class GradientSync(Protocol):
    """Sums the processes' gradients. In a step, all processes make the same calls on it.

    A healthy step calls ``begin`` and ``finish``. One that is recovered calls ``begin``, ``abort``
    and, after the replays, ``finish``. One that is skipped ends with ``abort`` and no ``finish``.
    """

    def begin(self, trainable: Trainable) -> Overlap | None:
        """Get ready for the step's first pass. Return what that is to send through, if anything."""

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

    It is for a lone process, and for a framework, which does not say which micro-batch is the last.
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
        pairs = zip(trainable.parameters(), is_used, strict=True)
        used = [parameter for parameter, is_in_use in pairs if is_in_use]
        sum_after_the_pass(self.world, used, local.factor)  # COLLECTIVE
        return finish_on_all(self.world, trainable, factor=1.0)  # COLLECTIVE

    def abort(self) -> None:
        """Do nothing: nothing is under way before ``finish``."""


def sum_after_the_pass(world: World, used: Sequence[Tensor], factor: float) -> None:
    """Sum ``factor`` times the gradients of parameters for which some process has one.

    A parameter that none of them used must keep ``None``, since a zero gradient would move it.
    """
    if not used:
        return
    gradients = []
    for parameter in used:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    require_dense(gradients)
    torch_compat.foreach_mul_(gradients, factor)
    world.all_reduce_sum_tensors(gradients)  # COLLECTIVE


def finish_on_all(world: World, trainable: Trainable, factor: float) -> ScaledGradient:
    """Give every process rank 0's buffers, and describe a summed gradient that lacks ``factor``."""
    # Through ``.data``, as a graph that is kept for a later loss holds batch norms' statistics.
    world.broadcast([buffer.data for buffer in trainable.stateful_buffers()])  # COLLECTIVE
    norm = trainable.gradient_norm().item()
    if not math.isfinite(norm):
        raise DivergenceFound("the sum of the processes' gradients is not finite")
    return ScaledGradient(factor=factor, norm=norm * factor)
