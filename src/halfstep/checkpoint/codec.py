"""Nested Python values as JSON plus named tensors. Decoding imports and runs nothing."""

import collections
import dataclasses
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfstep.runtime import trees

Tensors = dict[str, Tensor]

_MOVED_CLASSES = {
    "halfstep.data.batch_augment:BatchChanges": "halfstep.data.features.batch_augment:BatchChanges",
    "halfstep.models.mmi:Graphs": "halfstep.ops.mmi:Graphs",
}
"""Where to find the classes that saved batches of earlier releases name."""


def host_copy(tensor: Tensor) -> Tensor:
    """A dense copy on the host that later steps cannot change, and that shares no storage."""
    return tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)


def encode(value: Any, tensors: Tensors, path: str, lossy: bool = False) -> Any:
    """``value`` as strict JSON. Its tensors are copied into ``tensors``, named by their path.

    An object of any other kind raises ``TypeError``, or with ``lossy`` is stored as its ``repr``.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    if isinstance(value, collections.deque):
        return {"$deque": encode(list(value), tensors, path, lossy), "maxlen": value.maxlen}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
        return encode(value.tolist(), tensors, path, lossy)
    if isinstance(value, Tensor | np.ndarray):
        while path in tensors:
            path += "'"
        tensors[path] = host_copy(value if isinstance(value, Tensor) else torch.tensor(value))
        return {"$tensor" if isinstance(value, Tensor) else "$array": path}
    if (children := trees.children(value)) is None:
        if lossy:
            return repr(value)
        raise TypeError(f"{path} is a {type(value).__name__}, which only pickle could store")
    parts = {key: encode(part, tensors, f"{path}.{key}", lossy) for key, part in children.items()}
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        return {"$record": f"{type(value).__module__}:{type(value).__qualname__}", "fields": parts}
    if not isinstance(value, Mapping):
        return list(parts.values()) if isinstance(value, list) else {"$tuple": list(parts.values())}
    if all(isinstance(key, str) and not key.startswith("$") for key in parts):
        return parts
    pairs = [[encode(key, tensors, path, lossy), part] for key, part in parts.items()]
    return {"$counter" if isinstance(value, collections.Counter) else "$dict": pairs}


def decode(value: Any, tensors: Tensors) -> Any:
    if isinstance(value, list):
        return [decode(part, tensors) for part in value]
    match value:
        case {"$float": text}:
            return float(text)
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return tensors[name].numpy()
        case {"$dtype": name} if isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        case {"$deque": parts, "maxlen": most}:
            return collections.deque(decode(parts, tensors), most)
        case {"$tuple": parts}:
            return tuple(decode(parts, tensors))
        case {"$dict": pairs}:
            return dict(decode(pairs, tensors))
        case {"$counter": pairs}:
            return collections.Counter(dict(decode(pairs, tensors)))
        case {"$record": name, "fields": fields}:
            return _record(name, decode(fields, tensors))
        case dict():
            return {key: decode(part, tensors) for key, part in value.items()}
    return value


def _record(name: str, fields: dict[str, Any]) -> Any:
    """The dataclass or named tuple itself if the program has defined it, else a stand-in."""
    module, _, qualified = _MOVED_CLASSES.get(name, name).partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, tuple) and hasattr(found, "_fields"):
        return tuple.__new__(found, fields.values())
    if not (isinstance(found, type) and dataclasses.is_dataclass(found)):
        return collections.namedtuple("Record", fields, rename=True)(*fields.values())
    record = object.__new__(found)
    for field in dataclasses.fields(found):
        object.__setattr__(record, field.name, fields.get(field.name))
    return record
