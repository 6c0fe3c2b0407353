"""Tensors whose rows are divided among the processes, as FSDP2 divides them (``DTensor``)."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from halfstep.runtime import distributed


def is_sharded(value: object) -> bool:
    """Return whether the value is a ``DTensor``, without importing that slow module."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """Return this process's rows, without a copy. Any other tensor is returned as it is."""
    rows: Tensor = tensor
    if is_sharded(tensor):
        with torch.no_grad():
            rows = tensor.to_local()
    return rows


def whole(tensor: Any) -> Tensor:
    """Join a sharded tensor's rows. All processes must call it."""
    with distributed.current().reporting_lost_ranks():
        joined: Tensor = tensor.full_tensor()
    return joined


def own_rows(tensor: Tensor, like: Any) -> Tensor:
    """View the rows of a whole tensor that this process holds of the sharded ``like``."""
    mesh = like.device_mesh
    count = math.ceil(len(tensor) / mesh.size())
    first = mesh.get_local_rank() * count
    return tensor[first : first + count]


def from_rows(rows: Tensor, like: Any) -> Tensor:
    """Make a sharded tensor of the shape of ``like`` from this process's rows, without a copy."""
    from torch.distributed.tensor import DTensor

    with torch.no_grad():
        return DTensor.from_local(
            rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )


def from_whole(tensor: Tensor, like: Tensor) -> Tensor:
    """Copy this process's rows of a whole tensor into one that is sharded as ``like`` is."""
    return from_rows(own_rows(tensor, like).to(like.device, copy=True), like)
