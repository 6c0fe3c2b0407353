"""Batches as trees: any nesting of tensors, lists, tuples, mappings and dataclasses.

SpeechBrain's ``PaddedBatch`` is a container too. It is known by its name, and never imported.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

HALF_TYPES = (torch.float16, torch.bfloat16)

_PADDED_BATCH_PRIVATE = "_PaddedBatch__"


def children(node: Any) -> dict[Any, Any] | None:
    """Return a container's parts by key, field name or index, or ``None`` for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple):
        keys = getattr(node, "_fields", range(len(node)))  # a named tuple has fields
        return dict(zip(keys, node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if is_padded_batch(type(node)):
        attributes = vars(node).items()
        return {name: x for name, x in attributes if not name.startswith(_PADDED_BATCH_PRIVATE)}
    return None


def is_padded_batch(cls: type) -> bool:
    """Return whether the class is SpeechBrain's ``PaddedBatch``, or is derived from it."""
    return hasattr(cls, "at_position") and "PaddedBatch" in [base.__name__ for base in cls.__mro__]


def new_padded_batch(cls: type, fields: dict[str, Any]) -> Any:
    """Make a ``PaddedBatch`` of fields that are padded already, which its constructor cannot."""
    with_tensors = [name for name, value in fields.items() if list(tensors(value))]
    private = {
        "keys": list(fields),
        "padded_keys": [name for name in with_tensors if hasattr(fields[name], "lengths")],
        "device_prep_keys": with_tensors,
        "length": row_count(fields),
    }
    batch: Any = object.__new__(cls)
    vars(batch).update(fields)
    vars(batch).update({_PADDED_BATCH_PRIVATE + name: value for name, value in private.items()})
    return batch


def is_manifest(node: Any) -> bool:
    """Return whether it is one of Lhotse's cuts or the like: deep, and no input of the model."""
    return type(node).__module__.startswith("lhotse.")


def with_children(node: Any, parts: dict[Any, Any]) -> Any:
    """Return a container like ``node`` that holds ``parts``. A read-only mapping becomes a dict."""
    if isinstance(node, list | tuple):
        from_iterable = getattr(node, "_make", type(node))  # a named tuple has _make
        return from_iterable(parts.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return parts
    clone = copy.copy(node)
    for key, part in parts.items():
        if isinstance(clone, MutableMapping):
            clone[key] = part
        else:
            object.__setattr__(clone, key, part)  # a dataclass, which may be frozen
    length_name = _PADDED_BATCH_PRIVATE + "length"
    if is_padded_batch(type(clone)) and length_name in vars(clone):
        setattr(clone, length_name, row_count(parts) or len(node))
    return clone


def map_tensors(function: Callable[[Tensor], Tensor], node: Any) -> Any:
    """Return the tree with ``function`` applied to each tensor.

    Containers in which nothing changed are not copied.
    """
    if isinstance(node, Tensor):
        return function(node)
    parts = None if is_manifest(node) else children(node)
    if parts is None:
        return node
    mapped = {key: map_tensors(function, part) for key, part in parts.items()}
    if all(mapped[key] is parts[key] for key in parts):
        return node
    return with_children(node, mapped)


def tensors(node: Any) -> Iterator[Tensor]:
    """Yield the tree's tensors, depth first."""
    if isinstance(node, Tensor):
        yield node
        return
    parts = None if is_manifest(node) else children(node)
    if parts is not None:
        for part in parts.values():
            yield from tensors(part)


def widen(node: Any) -> Any:
    """Return the tree with its half-precision tensors cast to fp32."""
    return map_tensors(_half_to_fp32, node)


def _half_to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_TYPES else tensor


def element_count(node: Any) -> int:
    """Count the elements of all of the tree's tensors."""
    return sum(tensor.numel() for tensor in tensors(node))


def row_count(node: Any) -> int | None:
    """Return the batch size: the first dimension of the tree's tensors, if they all share one."""
    sizes = {len(tensor) for tensor in tensors(node) if tensor.ndim > 0}
    return sizes.pop() if len(sizes) == 1 else None


def take_rows(batch: Any, rows: Sequence[int]) -> Any:
    """Return a batch of only these examples.

    Lists with an entry for each example, such as their transcripts, are indexed like the tensors.
    """
    batch_size = row_count(batch)

    def take(node: Any) -> Any:
        if isinstance(node, Tensor | np.ndarray):
            has_rows = node.ndim > 0 and len(node) == batch_size
            return node[list(rows)] if has_rows else node
        parts = children(node)
        if parts is None:
            return node
        if _has_an_entry_per_example(node, batch_size):
            return type(node)(node[row] for row in rows)
        return with_children(node, {key: take(part) for key, part in parts.items()})

    return take(batch)


def _has_an_entry_per_example(node: Any, batch_size: int | None) -> bool:
    if type(node) not in (list, tuple) or len(node) != batch_size:
        return False
    # A tuple of batched tensors may have that length by chance.
    return all(tensor.ndim == 0 for tensor in tensors(node))


def column(batch: Any, *names: str, on_host: bool = False) -> list[Any] | None:
    """Return the first of the named top-level fields that the batch has, as a list.

    With ``on_host``, one that would have to be fetched from a device does not count.
    """
    fields = children(batch) or {}
    for name in names:
        value = fields.get(name)
        if value is None:
            continue
        if on_host and isinstance(value, Tensor) and not value.is_cpu:
            continue
        if isinstance(value, Tensor | np.ndarray):
            value = value.tolist()
        return list(value) if isinstance(value, list | tuple) else [value]
    return None
