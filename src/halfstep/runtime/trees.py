"""Batches as trees: any nesting of tensors, lists, tuples, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

HALF_TYPES = (torch.float16, torch.bfloat16)


def children(node: Any) -> dict[Any, Any] | None:
    """A container's parts by key or index, or ``None`` for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def _rebuild(node: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(node, list | tuple):
        return getattr(node, "_make", type(node))(parts.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return parts
    clone = copy.copy(node)
    for key, part in parts.items():
        if isinstance(clone, MutableMapping):
            clone[key] = part
        else:
            object.__setattr__(clone, key, part)
    return clone


def map_tensors(function: Callable[[Tensor], Tensor], node: Any) -> Any:
    """The tree with each tensor replaced. Containers in which nothing changed are not copied."""
    if isinstance(node, Tensor):
        return function(node)
    if (parts := children(node)) is None:
        return node
    mapped = {key: map_tensors(function, part) for key, part in parts.items()}
    return node if all(mapped[key] is parts[key] for key in parts) else _rebuild(node, mapped)


def tensors(node: Any) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    elif parts := children(node):
        for part in parts.values():
            yield from tensors(part)


def widen(node: Any) -> Any:
    """The tree with its half-precision tensors in fp32."""
    return map_tensors(lambda x: x.float() if x.dtype in HALF_TYPES else x, node)


def element_count(node: Any) -> int:
    return sum(tensor.numel() for tensor in tensors(node))


def row_count(node: Any) -> int | None:
    """The first dimension that all of the tree's tensors share, if they share one."""
    sizes = {len(tensor) for tensor in tensors(node) if tensor.ndim}
    return sizes.pop() if len(sizes) == 1 else None


def take_rows(batch: Any, rows: Sequence[int]) -> Any:
    """Those examples of a batch. Lists with an entry for each example are cut with the tensors."""
    count = row_count(batch)

    def take(node: Any) -> Any:
        if isinstance(node, Tensor | np.ndarray):
            return node[list(rows)] if node.ndim and len(node) == count else node
        if (parts := children(node)) is None:
            return node
        is_list = type(node) in (list, tuple) and len(node) == count
        if is_list and not any(tensor.ndim for tensor in tensors(node)):
            return type(node)(node[row] for row in rows)
        return _rebuild(node, {key: take(part) for key, part in parts.items()})

    return take(batch)


def column(batch: Any, *names: str, on_host: bool = False) -> list[Any] | None:
    """The first of the named top-level fields that the batch has, as a list.

    With ``on_host``, one that would have to be fetched from a device does not count.
    """
    parts = children(batch) or {}
    for name in names:
        value = parts.get(name)
        if on_host and isinstance(value, Tensor) and not value.is_cpu:
            continue
        if isinstance(value, Tensor | np.ndarray):
            value = value.tolist()
        if value is not None:
            return list(value) if isinstance(value, list | tuple) else [value]
    return None
