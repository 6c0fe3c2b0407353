"""The fixed buckets in which gradients are summed over the processes.

The order in which a ring adds up a number depends on its place in its bucket. So the buckets depend
on nothing but the model, and a resumed run gets the same bits. The order in which they are sent
changes no bit, and follows the backward pass.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from halfstep.engine.step.trainable import Trainable
from halfstep.runtime import torch_compat
from halfstep.runtime.errors import UsageError

# The last bucket cannot overlap, so there should be many. A small one wastes the link.
_BUCKET_COUNT = 24
_LEAST_BYTES = 2**20
_MOST_BYTES = 32 * 2**20

_ALIGNMENT_ELEMENTS = 4  # a GPU's optimizer kernels read 16 bytes at a time


class Bucket:
    """Parameters of one dtype and device, whose gradients travel as one flat tensor."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = sorted(parameters, key=lambda p: p.numel() % _ALIGNMENT_ELEMENTS != 0)
        self._shapes = [parameter.shape for parameter in self.parameters]
        self._strides = [torch.empty_like(p, device="meta").stride() for p in self.parameters]
        self._element_count = sum(shape.numel() for shape in self._shapes)
        self._dtype = parameters[0].dtype
        self._device = parameters[0].device

    def still_fits(self) -> bool:
        """Return whether no parameter has been resized or converted."""
        return all(
            parameter.shape == shape and parameter.dtype == self._dtype
            for parameter, shape in zip(self.parameters, self._shapes, strict=True)
        )

    def zeros(self) -> Tensor:
        """Return the flat tensor of a process that has no gradient."""
        return torch.zeros(self._element_count, dtype=self._dtype, device=self._device)

    def pack(self) -> tuple[Tensor, list[Tensor]]:
        """Copy the gradients into a new flat tensor. Return that, and each parameter's view."""
        gradients = [parameter.grad for parameter in self.parameters]
        present = [gradient for gradient in gradients if gradient is not None]
        require_dense(present)
        if len(present) < len(gradients):
            flat = self.zeros()
        else:
            flat = torch.empty(self._element_count, dtype=self._dtype, device=self._device)
        views = []
        offset = 0
        for shape, stride in zip(self._shapes, self._strides, strict=True):
            views.append(flat.as_strided(shape, stride, offset))
            offset += shape.numel()
        if present:
            pairs = zip(views, gradients, strict=True)
            targets = [view for view, gradient in pairs if gradient is not None]
            torch_compat.foreach_copy_(targets, present)
        return flat, views


def require_dense(gradients: Iterable[Tensor]) -> None:
    """Refuse gradients that cannot be packed."""
    if any(gradient.is_sparse for gradient in gradients):
        raise UsageError("Sparse gradients work on one process only. Use sparse=False.")


def make_buckets(trainable: Trainable, trained: Sequence[Tensor]) -> list[Bucket]:
    """Group neighbouring parameters, from the model's last to its first."""
    wanted = dict.fromkeys(trained)
    in_model = [parameter for parameter in trainable.model.parameters() if parameter in wanted]
    in_order = dict.fromkeys([*in_model, *wanted])
    even_share = sum(parameter.nbytes for parameter in wanted) // _BUCKET_COUNT
    limit = min(max(even_share, _LEAST_BYTES), _MOST_BYTES)

    groups: list[list[Tensor]] = []
    open_groups: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in reversed(in_order):
        kind = (parameter.dtype, parameter.device)
        group, group_bytes = open_groups.get(kind, ([], 0))
        if not group or group_bytes + parameter.nbytes > limit:
            group = []
            group_bytes = 0
            groups.append(group)
        group.append(parameter)
        open_groups[kind] = (group, group_bytes + parameter.nbytes)
    return [Bucket(group) for group in groups]


def in_order_of_arrival(buckets: Sequence[Bucket], arrivals: Mapping[Tensor, int]) -> list[Bucket]:
    """Sort the buckets by when their last gradient came. One without any follows its neighbour."""
    ready_at = {}
    latest = 0
    for bucket in buckets:
        latest = max((arrivals[p] for p in bucket.parameters if p in arrivals), default=latest)
        ready_at[bucket] = latest
    return sorted(buckets, key=ready_at.__getitem__)
