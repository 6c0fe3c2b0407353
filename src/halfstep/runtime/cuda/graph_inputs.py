"""The buffers from which CUDA graphs read their inputs, and filling them in two calls."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.runtime import trees
from halfstep.runtime.cuda.shapes import round_up
from halfstep.runtime.cuda.transfer import copy_together

_ALIGNMENT_BYTES = 512
"""That of PyTorch's allocator, so that a graph gets the same kernels as the eager pass."""


class Arena:
    """Memory for the inputs of many graphs. They overlap, since only one graph runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)

    def take(self, size: int) -> Tensor:
        """Return the first ``size`` bytes. If it has to grow, earlier graphs keep their block."""
        if size > len(self._memory):
            self._memory = self._memory.new_empty(2 * size)
        return self._memory[:size]


class GraphInputs:
    """A tree of tensors at fixed addresses on the device, for trees of one ``signature``."""

    def __init__(self, example: Any, arena: Arena, device: torch.device) -> None:
        tensors = list(trees.tensors(example))
        self._comes_from_the_host = [tensor.device.type != device.type for tensor in tensors]
        from_the_host, on_the_device = self._by_origin(tensors)

        host_bytes = _total_bytes(from_the_host)
        memory = arena.take(host_bytes + _total_bytes(on_the_device))
        self._host_part = memory[:host_bytes]
        self._device_buffers = _lay_out(on_the_device, memory[host_bytes:])

        host_buffers = iter(_lay_out(from_the_host, self._host_part))
        device_buffers = iter(self._device_buffers)
        buffers = (
            next(host_buffers if is_host else device_buffers)
            for is_host in self._comes_from_the_host
        )
        self.tree = trees.map_tensors(lambda _: next(buffers), example)

    def fill(self, tree: Any) -> None:
        """Copy a tree's values into the buffers. Those on the host travel as one pinned block."""
        from_the_host, on_the_device = self._by_origin(list(trees.tensors(tree)))
        copy_together(self._device_buffers, on_the_device)
        if not from_the_host:
            return
        # PyTorch's allocator hands this memory out again only after the copy has been made.
        pinned = torch.empty(len(self._host_part), dtype=torch.uint8, pin_memory=True)
        for staged, tensor in zip(_lay_out(from_the_host, pinned), from_the_host, strict=True):
            staged.copy_(tensor)
        self._host_part.copy_(pinned, non_blocking=True)

    def _by_origin(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        from_the_host: list[Tensor] = []
        on_the_device: list[Tensor] = []
        for tensor, is_host in zip(tensors, self._comes_from_the_host, strict=True):
            (from_the_host if is_host else on_the_device).append(tensor)
        return from_the_host, on_the_device


def signature(node: Any, name: object = "batch") -> Hashable:
    """Return all of a tree but its tensors' values: its structure, shapes, dtypes and constants.

    Raises:
        TypeError: A leaf looks like data of the examples, and not like a constant.
    """
    if isinstance(node, Tensor):
        return node.shape, node.dtype, node.device.type
    parts = trees.children(node)
    is_list_of_values = isinstance(node, list) and node and not list(trees.tensors(node))
    if is_list_of_values or (parts is None and not isinstance(node, Hashable)):
        raise TypeError(
            f"fixed_shapes returned the {type(node).__name__} '{name}', which a CUDA graph cannot "
            "read: make it a tensor, or leave it out"
        )
    kind: type = type(node)
    if parts is None:
        return kind, node
    return kind, tuple((key, signature(part, key)) for key, part in parts.items())


def _total_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(round_up(tensor.nbytes, _ALIGNMENT_BYTES) for tensor in tensors)


def _lay_out(tensors: Sequence[Tensor], memory: Tensor) -> list[Tensor]:
    """Return a contiguous view of the bytes for each tensor, one after another."""
    views = []
    offset = 0
    for tensor in tensors:
        view = memory[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        # ``data`` has a version counter of its own, so a write to one input does not make autograd
        # believe that the others have changed.
        views.append(view.data)
        offset += round_up(tensor.nbytes, _ALIGNMENT_BYTES)
    return views
