"""Undoing an optimizer's update."""

from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.runtime.cuda.transfer import copy_together

_Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]
_Layout = tuple[torch.Size, torch.dtype, torch.device]


class OptimizerSnapshot:
    """A copy of all that an optimizer's step can change: its parameters, state and attributes.

    The memory for the tensors is kept from one ``take`` to the next, so that a snapshot costs a few
    calls and no allocation.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._contents: list[tuple[_Container, _Container]] = []
        self._tensors: list[Tensor] = []
        self._layouts: list[_Layout] = []
        self._copies: list[Tensor] = []

    @torch.no_grad()
    def take(self, max_bytes: int | None = None, on_host: bool = False) -> bool:
        """Copy the present state, unless that is larger than ``max_bytes``. Return which."""
        containers, tensors = _reachable_from(self._optimizer)
        layouts = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        can_reuse = layouts == self._layouts
        if not can_reuse and max_bytes is not None and sum(map(_bytes_of, tensors)) > max_bytes:
            self.release()
            return False
        self._contents = [(container, container.copy()) for container in containers]
        self._tensors = tensors
        if can_reuse:
            self._refresh_copies()
            return True
        self._layouts = []
        self._copies = []  # first, so that their memory is free
        self._copies = [one.to("cpu" if on_host else one.device, copy=True) for one in tensors]
        if not on_host and all(tensor.layout == torch.strided for tensor in tensors):
            self._layouts = layouts
        return True

    def _refresh_copies(self) -> None:
        places: dict[torch.device, list[int]] = defaultdict(list)
        for place, (_, _, device) in enumerate(self._layouts):
            places[device].append(place)
        for own in places.values():
            copies = [self._copies[place] for place in own]
            copy_together(copies, [self._tensors[place] for place in own])

    @torch.no_grad()
    def restore(self) -> None:
        """Put everything back as the last ``take`` found it."""
        for container, contents in self._contents:
            container.clear()
            if isinstance(container, dict | set):
                container.update(contents)
            else:
                container.extend(contents)
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            if tensor.shape == copy.shape:
                tensor.copy_(copy)
            else:
                tensor.data = copy.to(tensor.device, copy=True)

    def release(self) -> None:
        """Give up the copy and its memory."""
        self._contents = []
        self._tensors = []
        self._layouts = []
        self._copies = []


def _reachable_from(optimizer: Optimizer) -> tuple[list[_Container], list[Tensor]]:
    """List the containers and tensors in an optimizer, and in any optimizer that it wraps."""
    containers: list[_Container] = []
    tensors = []
    seen = set()
    pending: list[Any] = [vars(optimizer)]
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Tensor):
            if type(node) is Tensor or not _is_frozen_or_lazy(node):  # the first test is far faster
                tensors.append(node)
        elif isinstance(node, dict):
            containers.append(node)
            pending += node.values()
        elif isinstance(node, list | set | deque):
            containers.append(node)
            pending += node
        elif isinstance(node, tuple):
            pending += node
        elif isinstance(node, Optimizer):
            pending.append(vars(node))
    return containers, tensors


def _is_frozen_or_lazy(tensor: Tensor) -> bool:
    is_frozen = not tensor.requires_grad and isinstance(tensor, nn.Parameter)
    return is_frozen or nn.parameter.is_lazy(tensor)


def _bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
