"""A model with its optimizer, seen as tensors: parameters, gradients, buffers, and their bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from halfstep.runtime import torch_compat, trees
from halfstep.runtime.errors import DoesNotFit
from halfstep.runtime.system import memory


@dataclass
class Trainable:
    """The tensors that a step reads and changes. Nothing is cached but the device."""

    model: nn.Module
    optimizer: torch.optim.Optimizer

    @cached_property
    def device(self) -> torch.device:
        """The device of the first parameter."""
        return next(self.model.parameters(), self.parameters()[0]).device

    def parameters(self) -> list[Tensor]:
        """Return the optimizer's parameters, in its order."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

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
            gradients.append(gradient)
        return gradients

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        """Return the L2 norm of all gradients together, as a scalar on the device."""
        return _total_norm(self.gradients(), self.device)

    def weights_are_finite(self) -> bool:
        """Check that no parameter holds NaN or plus infinity.

        Minus infinity passes, since a parameter may hold it on purpose, as a CRF's do.
        """
        return all(
            parameter.detach().max().item() < math.inf
            for parameter in self.parameters()
            if parameter.is_floating_point() and parameter.numel()
        )

    def resident_bytes(self) -> int:
        """Count the bytes of weights, buffers and optimizer state, as after the first update."""
        optimizer_state = trees.tensors(list(self.optimizer.state.values()))
        existing = [*self.model.parameters(), *self.model.buffers(), *optimizer_state]
        return memory.storage_bytes(existing) + self.future_state_bytes()

    def require_room(self, limit: int | None) -> None:
        """Raise if the device cannot hold what training needs whatever the batch."""
        needed = self.resident_bytes() + self._trained_bytes()
        capacity = memory.capacity(self.device, limit)
        if needed > capacity:
            room = "the memory limit is" if capacity == limit else "the device has room for"
            raise DoesNotFit(
                "The weights, their gradients and the optimizer's state need "
                f"{memory.format_bytes(needed)}, and {room} {memory.format_bytes(capacity)}.",
                remedy="Train fewer parameters, as LoRA does, or use more memory.",
            )

    def future_state_bytes(self) -> int:
        """Estimate the bytes of optimizer state that the first update has yet to allocate."""
        if self.optimizer.state:
            return 0
        if not isinstance(self.optimizer, torch.optim.SGD):
            copies = 2  # as in Adam
        elif self.optimizer.defaults["momentum"]:
            copies = 1
        else:
            copies = 0
        return copies * self._trained_bytes()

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
        return sum(parameter.nbytes for parameter in self.parameters() if parameter.requires_grad)


def is_expanded(tensor: Tensor) -> bool:
    """Return whether the tensor is a view made by ``expand``, which cannot be written to."""
    return 0 in tensor.stride()


def _total_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), device=device)
    norms = torch_compat.foreach_norm(tensors)
    on_device = [norm if norm.device == device else norm.to(device) for norm in norms]
    total: Tensor = torch.linalg.vector_norm(torch.stack(on_device))
    return total
