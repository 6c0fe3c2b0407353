"""Undoing an optimizer's update."""

from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.runtime.cuda.transfer import copy_together

_Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]


class OptimizerSnapshot:
    """A copy of all that an optimizer's step can change: its parameters, state and attributes.

    The memory for the tensors is kept from one ``take`` to the next, so that a snapshot costs a few
    calls and no allocation.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._contents: list[tuple[_Container, _Container]] = []
        self._copies: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def take(self, max_bytes: int | None = None, on_host: bool = False) -> bool:
        """Copy the present state, unless that is larger than ``max_bytes``. Return which."""
        containers, tensors = _reachable_from(self._optimizer)
        if max_bytes is not None and sum(_bytes_of(tensor) for tensor in tensors) > max_bytes:
            self.release()
            return False
        self._contents = [(container, container.copy()) for container in containers]

        reusable = self._copies
        self._copies = {}
        to_refresh: dict[torch.device, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            copy = reusable.get(tensor)
            if copy is not None and _are_alike(copy, tensor):
                to_refresh[tensor.device].append(tensor)
            else:
                copy = tensor.to("cpu" if on_host else tensor.device, copy=True)
            self._copies[tensor] = copy
        for sources in to_refresh.values():
            copy_together([self._copies[tensor] for tensor in sources], sources)
        return True

    @torch.no_grad()
    def restore(self) -> None:
        """Put everything back as the last ``take`` found it."""
        for container, contents in self._contents:
            container.clear()
            if isinstance(container, dict | set):
                container.update(contents)
            else:
                container.extend(contents)
        for tensor, copy in self._copies.items():
            if tensor.shape == copy.shape:
                tensor.copy_(copy)
            else:
                tensor.data = copy.to(tensor.device, copy=True)

    def release(self) -> None:
        """Give up the copy and its memory."""
        self._contents = []
        self._copies = {}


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
            is_frozen = isinstance(node, nn.Parameter) and not node.requires_grad
            if not is_frozen and not nn.parameter.is_lazy(node):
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


def _bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _are_alike(copy: Tensor, tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    return (
        copy.shape == tensor.shape and copy.dtype == tensor.dtype and copy.device == tensor.device
    )
