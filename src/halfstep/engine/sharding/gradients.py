"""A sharded model's gradients: what a pass does with them, and how a step finishes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from halfstep.engine.events import DivergenceFound
from halfstep.engine.step.forward_backward import LossSums
from halfstep.engine.step.gradient_sync import ScaledGradient
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import row_shards, torch_compat
from halfstep.runtime.distributed import World


@dataclass
class PassGradients:
    """What this process keeps of its own gradient, which never exists whole on its device."""

    is_for_update: bool = False
    """If not, the pass only measures or diagnoses, and its gradient goes to the host."""
    sums: LossSums | None = None
    micro_batch_count: int = 0
    norms: list[Tensor] = field(default_factory=list)
    """Of each unit's gradient in each micro-batch. They tell whether this process has failed."""
    on_host: dict[Tensor, Tensor] = field(default_factory=dict)

    def begin_micro_batch(self, sums: LossSums) -> None:
        """Take note of the pass's sums, which say what its loss is multiplied by."""
        self.sums = sums
        self.micro_batch_count += 1

    def drop(self) -> None:
        """Forget the last pass."""
        self.sums = None
        self.micro_batch_count = 0
        self.norms = []
        self.on_host = {}

    @torch.no_grad()
    def take(
        self, parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None] | None:
        """Take a unit's gradients, and return what is to be reduced, if anything is.

        Each process divides its loss by a count of its own. What they add up is the gradient of
        the summed loss, without that divisor and without the loss scale.
        """
        with torch_compat.without_operator_hooks():
            present = [gradient for gradient in gradients if gradient is not None]
            norms = torch.stack(list(torch_compat.foreach_norm(present)))
            self.norms.append(torch.linalg.vector_norm(norms))
            if self.is_for_update:
                factor = self.to_summed_loss()
                return [None if g is None else (g * factor).contiguous() for g in gradients]
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if gradient is not None and parameter in self.on_host:
                    self.on_host[parameter].add_(gradient.cpu())
                elif gradient is not None:
                    self.on_host[parameter] = gradient.to("cpu", copy=True)
            return None

    def to_summed_loss(self) -> Tensor:
        """Return the factor that turns this pass's gradient into that of its summed loss."""
        assert self.sums is not None
        return self.sums.divisor / self.sums.loss_scale


@dataclass(frozen=True)
class ShardedSync:
    """The ``GradientSync`` of a sharded model, whose passes have done most of the reducing."""

    world: World
    gradients: PassGradients

    def begin(self, trainable: Trainable) -> None:
        """Do nothing: the pass itself reduces."""

    def finish(
        self, trainable: Trainable, local: ScaledGradient, is_used: Sequence[bool]
    ) -> ScaledGradient:
        """Sum the gradients of the parameters that are not sharded, and find the norm of all."""
        world = self.world
        rows = []
        whole = []
        for parameter, used in zip(trainable.parameters(), is_used, strict=True):
            if used and row_shards.is_sharded(parameter):
                rows.append(row_shards.local(parameter.grad))
            elif used:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                else:  # to match FSDP2's mean over the processes
                    parameter.grad.mul_(self.gradients.to_summed_loss() / world.size)
                whole.append(parameter.grad)
        world.all_reduce_sum_tensors(whole)  # COLLECTIVE
        world.broadcast(trainable.stateful_buffers())  # COLLECTIVE

        sums = self.gradients.sums
        own_count = 0.0 if sums is None else sums.count.item()
        [count] = world.all_reduce_sum([own_count])  # COLLECTIVE
        torch_compat.foreach_mul_([*rows, *whole], world.size / count)
        norm = synced_norm(trainable.parameters(), world)  # COLLECTIVE
        if not math.isfinite(norm):
            raise DivergenceFound("the sum of the processes' gradients is not finite")
        return ScaledGradient(factor=1.0, norm=norm)

    def abort(self) -> None:
        """Do nothing: a replay drops the gradients by itself."""


@torch.no_grad()
def synced_norm(parameters: Sequence[Tensor], world: World) -> float:
    """Return the norm of a synced gradient, of which each process has some rows."""
    counted_here = [
        row_shards.local(parameter.grad)
        for parameter in parameters
        if parameter.grad is not None and (world.is_main or row_shards.is_sharded(parameter))
    ]
    own_squares = 0.0
    if counted_here:
        norms = torch.stack(list(torch_compat.foreach_norm(counted_here)))
        own_squares = norms.double().square().sum().item()
    [squares] = world.all_reduce_sum([own_squares])  # COLLECTIVE
    return math.sqrt(squares)
