"""Units: the groups of parameters that FSDP2 shards, gathers and reduces together.

FSDP2 is not applied to the model's own modules, where it would communicate whenever one of them is
called, and only then. Each unit is a module of its own, which is told when to do so.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.step.activation_checkpointing import find_blocks
from halfstep.runtime import row_shards

_LARGE_SHARE = 1 / 16
"""Outside of the blocks, a module with this share of the weights is a unit by itself."""


def can_shard(parameter: Tensor) -> bool:
    """Return whether a parameter has rows to divide. Every process keeps the others whole."""
    return parameter.ndim > 0 and parameter.numel() > 0 and parameter.is_floating_point()


def plan_units(model: nn.Module) -> list[list[nn.Parameter]]:
    """Group the parameters by block, in the model's order. The first group, the rest, may be empty.

    A parameter that several modules share goes with the first of them.
    """
    blocks = set(find_blocks(model))
    total_bytes = sum(parameter.nbytes for parameter in model.parameters())
    groups: list[list[nn.Parameter]] = [[]]
    seen: set[nn.Parameter] = set()
    for module in model.modules():
        is_block = module in blocks
        own = [p for p in module.parameters(recurse=is_block) if can_shard(p) and p not in seen]
        seen.update(own)
        is_large = sum(parameter.nbytes for parameter in own) >= _LARGE_SHARE * total_bytes
        if own and (is_block or is_large):
            groups.append(own)
        else:
            groups[0] += own
    return groups


class _Holder(nn.Module):
    """The module that FSDP2 manages. Its forward pass only gives FSDP2's hooks a place."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, token: Tensor) -> Tensor:
        return token * 1


class Unit:
    """Some parameters, with their rows divided among the processes. All make the same calls."""

    def __init__(
        self, values: Sequence[Tensor], trained_dtype: torch.dtype, mesh: Any, device: torch.device
    ) -> None:
        """Shard whole tensors that are on the device. Those of another dtype must stay frozen."""
        from torch.distributed.fsdp import fully_shard

        self.whole_bytes = sum(value.nbytes for value in values)
        holder: Any = _Holder(  # whose class is about to gain FSDP2's methods
            [nn.Parameter(value, requires_grad=value.dtype == trained_dtype) for value in values]
        )
        fully_shard(holder, mesh=mesh)
        self._holder = holder
        self._holder.set_unshard_in_backward(False)
        with torch.enable_grad():
            self._output = self._holder(torch.zeros((), device=device, requires_grad=True))
        self._holder.unshard()
        self._whole: list[nn.Parameter] = list(self._holder.weights)
        self._holder.reshard()
        self.shards: list[nn.Parameter] = list(self._holder.weights)

    def gather(self) -> list[Tensor]:
        """All-gather the weights. They are valid only until ``release``."""
        self._holder.unshard()
        return [weight.detach() for weight in self._whole]

    def release(self) -> None:
        """Free the gathered weights. This alone is no collective call."""
        self._holder.reshard()

    def reduce(
        self, gradients: list[Tensor | None], is_used: Sequence[bool]
    ) -> list[Tensor | None]:
        """Reduce-scatter whole gradients, and return this process's rows of their mean.

        Zeros stand in where this process has no gradient and, by ``is_used``, another has. The
        list is emptied, so that FSDP2 can free the gradients early.
        """
        for weight, used in zip(self._whole, is_used, strict=True):
            gradient = gradients.pop(0)
            if used:
                weight.grad = weight.new_zeros(weight.shape) if gradient is None else gradient
        # FSDP2 reduces whatever gradients it finds, once a backward pass has gone through the unit.
        self._output.backward(retain_graph=True)
        rows = [None if s.grad is None else row_shards.local(s.grad) for s in self.shards]
        for shard in self.shards:
            shard.grad = None
        return rows
