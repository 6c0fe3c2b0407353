"""Nested Python values as JSON plus named tensors. Decoding imports and runs nothing.

A value that JSON lacks becomes an object with a tag, such as ``{"$tuple": [1, 2]}``, or
``{"$tensor": name}`` for a tensor that is stored beside the JSON under that name.
"""

import base64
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

_NUMERIC_KINDS = "biufc"  # NumPy's codes for bool, int, unsigned int, float and complex

_MOVED_CLASSES = {
    "halfstep.data.batch_augment:BatchChanges": "halfstep.data.features.batch_augment:BatchChanges",
    "halfstep.models.mmi:Graphs": "halfstep.ops.mmi:Graphs",
}
"""Where to find the classes that saved batches of earlier releases name."""


class Uncopied(dict[str, Tensor]):
    """Takes the tensors of ``encode`` as they are, for a caller that copies them itself."""


def host_copy(tensor: Tensor) -> Tensor:
    """Make a dense copy on the host, which shares no storage and so cannot change later."""
    return tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)


def encode(value: Any, tensors: Tensors, path: str, lossy: bool = False) -> Any:
    """Convert ``value`` to strict JSON, and copy its tensors into ``tensors``.

    ``path`` is the value's dotted name, from which its tensors get theirs. An object that is no
    container, tensor or plain value raises ``TypeError``, or with ``lossy`` becomes its ``repr``.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, set | frozenset):
        return {"$set": encode(sorted(value, key=repr), tensors, path, lossy)}
    if isinstance(value, collections.deque):
        return {"$deque": encode(list(value), tensors, path, lossy), "maxlen": value.maxlen}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Tensor):
        return {"$tensor": _add_tensor(value, tensors, path)}
    if isinstance(value, np.ndarray):
        if value.dtype.kind in _NUMERIC_KINDS:
            return {"$array": _add_tensor(torch.from_numpy(value.copy()), tensors, path)}
        return encode(value.tolist(), tensors, path, lossy)
    return _encode_container(value, tensors, path, lossy)


def _add_tensor(tensor: Tensor, tensors: Tensors, path: str) -> str:
    """Put a copy of the tensor into ``tensors``, and return the name that it got."""
    name = path
    while name in tensors:  # the keys 1 and "1" give the same path, for example
        name += "'"
    tensors[name] = tensor.detach() if isinstance(tensors, Uncopied) else host_copy(tensor)
    return name


def _encode_container(value: Any, tensors: Tensors, path: str, lossy: bool) -> Any:
    children = trees.children(value)
    if children is None:
        if lossy:
            return repr(value)
        raise TypeError(f"{path} is a {type(value).__name__}, which only pickle could store")
    parts = {key: encode(part, tensors, f"{path}.{key}", lossy) for key, part in children.items()}

    is_named_tuple = hasattr(value, "_fields")
    if dataclasses.is_dataclass(value) or is_named_tuple or trees.is_padded_batch(type(value)):
        return {"$record": f"{type(value).__module__}:{type(value).__qualname__}", "fields": parts}
    if not isinstance(value, Mapping):
        items = list(parts.values())
        return items if isinstance(value, list) else {"$tuple": items}
    # A mapping is a JSON object, unless a key is no string or could be taken for a tag.
    if all(isinstance(key, str) and not key.startswith("$") for key in parts):
        return parts
    pairs = [[encode(key, tensors, path, lossy), part] for key, part in parts.items()]
    tag = "$counter" if isinstance(value, collections.Counter) else "$dict"
    return {tag: pairs}


def decode(value: Any, tensors: Tensors) -> Any:
    """Rebuild the value that ``encode`` turned into this JSON and these tensors."""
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
        case {"$device": name}:
            return torch.device(name)
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$set": parts}:
            return set(decode(parts, tensors))
        case {"$deque": parts, "maxlen": maxlen}:
            return collections.deque(decode(parts, tensors), maxlen)
        case {"$tuple": parts}:
            return tuple(decode(parts, tensors))
        case {"$dict": pairs}:
            return dict(decode(pairs, tensors))
        case {"$counter": pairs}:
            return collections.Counter(dict(decode(pairs, tensors)))
        case {"$record": name, "fields": fields}:
            return _decode_record(name, decode(fields, tensors))
        case dict():
            return {key: decode(part, tensors) for key, part in value.items()}
    return value


def _decode_record(name: str, fields: dict[str, Any]) -> Any:
    """Rebuild a dataclass or named tuple without calling its constructor.

    If the program has not defined that class, a named tuple with the same fields stands in.
    """
    cls = _loaded_class(_MOVED_CLASSES.get(name, name))
    if cls is not None and issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return tuple.__new__(cls, fields.values())
    if cls is not None and trees.is_padded_batch(cls):
        return trees.new_padded_batch(cls, fields)
    if cls is not None and dataclasses.is_dataclass(cls):
        record = object.__new__(cls)
        for field in dataclasses.fields(cls):
            object.__setattr__(record, field.name, fields.get(field.name))
        return record
    return collections.namedtuple("Record", fields, rename=True)(*fields.values())


def _loaded_class(name: str) -> type[Any] | None:
    """Find the class ``"module:qualified.name"`` among the modules that are imported already."""
    module_name, _, qualified_name = name.partition(":")
    value: object = sys.modules.get(module_name)
    for part in qualified_name.split("."):
        # Straight from the dict, since looking an attribute up can run code.
        value = getattr(value, "__dict__", {}).get(part)
    return value if isinstance(value, type) else None
