"""A model with its optimizer, seen as tensors: parameters, gradients, buffers, and their bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from halfstep.engine.sharding.base import Sharding
from halfstep.engine.step.optimizers import parameters_of, state_of
from halfstep.runtime import row_shards, torch_compat, trees
from halfstep.runtime.errors import DoesNotFit
from halfstep.runtime.system import memory


@dataclass
class Trainable:
    """The tensors that a step reads and changes. Nothing is cached but the device."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    sharding: Sharding = field(default_factory=Sharding)

    @cached_property
    def device(self) -> torch.device:
        """The device of the first parameter."""
        return next(self.model.parameters(), self.parameters()[0]).device

    def parameters(self) -> list[Tensor]:
        """Return the optimizer's parameters, in its order."""
        return parameters_of(self.optimizer)

    def parameters_outside_model(self) -> list[Tensor]:
        """Return the parameters that only the optimizer knows, such as a loss module's."""
        in_model = set(self.model.parameters())
        return [parameter for parameter in self.parameters() if parameter not in in_model]

    def stateful_buffers(self) -> list[Tensor]:
        """Return the buffers that are state, such as running means, and not caches or constants."""
        return [
            buffer
            for module in self.model.modules()
            for buffer in torch_compat.persistent_buffers(module)
            if buffer.device == self.device and not is_expanded(buffer)
        ]

    def gradients(self) -> list[Tensor]:
        """Return dense views of the gradients that exist. Sparse ones are coalesced for that."""
        gradients = []
        for parameter in self.parameters():
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad.values()
            gradients.append(row_shards.local(gradient))
        return gradients

    def own_gradients(self) -> list[Tensor | None]:
        """Return each parameter's whole gradient, after a pass that only measures."""
        return self.sharding.own_gradients(self.parameters())

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        """Return the L2 norm of this process's gradients together, as a scalar on the device."""
        if not self.sharding.reduces_in_the_pass:
            return total_norm(self.gradients(), self.device)
        unsharded = [p for p in self.parameters() if not row_shards.is_sharded(p)]
        gradients = [parameter.grad for parameter in unsharded if parameter.grad is not None]
        return total_norm([*gradients, *self.sharding.gradient_norms()], self.device)

    def synced_gradient_norm(self) -> float:
        """Return the norm of the gradient once it is synced. All processes must call it."""
        norm = self.sharding.synced_norm(self.parameters())
        return self.gradient_norm().item() if norm is None else norm

    def weights_are_finite(self) -> bool:
        """Check that no parameter holds NaN or plus infinity."""
        unsharded = [p for p in self.parameters() if not row_shards.is_sharded(p)]
        return self.sharding.shards_are_finite() and are_finite(unsharded)

    def resident_bytes(self) -> int:
        """Count the bytes of weights, buffers and optimizer state, as after the first update."""
        optimizer_state = trees.tensors(list(state_of(self.optimizer).values()))
        existing = [*self.model.parameters(), *self.model.buffers(), *optimizer_state]
        existing_bytes = memory.storage_bytes(map(row_shards.local, existing))
        needed = existing_bytes + self.future_state_bytes() + self.sharding.working_bytes
        if self.sharding.reduces_in_the_pass:  # where no memory counter sees them
            needed += self._trained_bytes()
        return needed

    def require_room(self, limit: int | None) -> None:
        """Raise if the device cannot hold what training needs whatever the batch."""
        needed = self.resident_bytes()
        if not self.sharding.reduces_in_the_pass:
            needed += self._trained_bytes()
        capacity = memory.capacity(self.device, limit)
        if needed > capacity:
            room = "the memory limit is" if capacity == limit else "the device has room for"
            raise DoesNotFit(
                "The weights, their gradients and the optimizer's state need "
                f"{memory.format_bytes(needed)}, and {room} {memory.format_bytes(capacity)}.",
                remedy="Train fewer parameters, as LoRA does, divide them among several devices "
                "with shard=, or use more memory.",
            )

    def future_state_bytes(self) -> int:
        """Estimate the bytes of optimizer state that the first update has yet to allocate."""
        if state_of(self.optimizer):
            return 0
        state_bytes = state_copies(self.optimizer) * self._trained_bytes()
        if self.sharding.name == "optimizer":
            return state_bytes // self.sharding.ranks
        return state_bytes

    def update_would_fit(self) -> bool:
        """Return whether the update has room beside all that is on the device now.

        Unless it is fused, it computes in a copy of the weights' size. It cannot be replayed, so
        this must be known beforehand.
        """
        if all(group.get("fused") for group in self.optimizer.param_groups):
            return True
        needed = self.future_state_bytes() + self._trained_bytes()
        try:
            torch.empty(needed, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError:
            return False
        return True

    def _trained_bytes(self) -> int:
        return sum(row_shards.local(p).nbytes for p in self.parameters() if p.requires_grad)


def state_copies(optimizer: torch.optim.Optimizer) -> int:
    """Estimate how many tensors of a parameter's size the optimizer keeps for each."""
    if not isinstance(optimizer, torch.optim.SGD):
        return 2  # as in Adam
    return 1 if optimizer.defaults["momentum"] else 0


def are_finite(weights: Sequence[Tensor]) -> bool:
    """Check that no tensor holds NaN or plus infinity.

    Minus infinity passes, since a parameter may hold it on purpose, as a CRF's do.
    """
    return all(
        weight.detach().max().item() < math.inf
        for weight in weights
        if weight.is_floating_point() and weight.numel()
    )


def is_expanded(tensor: Tensor) -> bool:
    """Return whether the tensor is a view made by ``expand``, which cannot be written to."""
    return 0 in tensor.stride()


def total_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the L2 norm of all tensors together, as a scalar on the device."""
    if not tensors:
        return torch.zeros((), device=device)
    norms = torch_compat.foreach_norm(tensors)
    on_device = [norm if norm.device == device else norm.to(device) for norm in norms]
    total: Tensor = torch.linalg.vector_norm(torch.stack(on_device))
    return total
