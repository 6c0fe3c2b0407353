"""Copying a checkpoint's tensors to the host, with as short a wait as possible for a GPU.

The pinned memory that they are copied to is kept for the next checkpoint.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.checkpoint.codec import Tensors, host_copy

_BLOCK_BYTES = 1 << 28
"""PyTorch rounds pinned memory up to a power of two, which wastes little of such blocks."""
_MOST_OF_HOST_MEMORY = 0.25
"""Pinned memory cannot be swapped out, so a larger checkpoint is copied to ordinary memory."""
_MOST_OF_FREE_GPU_MEMORY = 0.25

_Key = tuple[str, str]
"""A file's stem, and a tensor's name in it."""


class Copies(NamedTuple):
    """Tensors on the host, by file stem. They may be read once ``wait`` has returned."""

    tensors: dict[str, Tensors]
    wait: Callable[[], None]


@dataclass(frozen=True)
class _Block:
    """Pinned memory for some tensors of one dtype, with a view for each of them."""

    memory: Tensor
    views: dict[_Key, Tensor]


class Staging:
    """Copies a run's checkpoints. A copy must have been written before the next is asked for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._layout: list[tuple[_Key, torch.Size, torch.dtype]] = []
        self._blocks: list[_Block] = []
        self._stream: torch.cuda.Stream | None = None

    @torch.no_grad()
    def copy(self, files: dict[str, Tensors], may_use_gpu_memory: bool) -> Copies:
        """Copy the tensors as they are now. Whatever is queued afterwards may change them."""
        sources = {
            (stem, name): x for stem, tensors in files.items() for name, x in tensors.items()
        }
        self._reserve({key: x for key, x in sources.items() if self._is_on_the_gpu(x)})
        views = {key: view for block in self._blocks for key, view in block.views.items()}
        copies: dict[str, Tensors] = {stem: {} for stem in files}
        for (stem, name), tensor in sources.items():
            copies[stem][name] = views[stem, name] if (stem, name) in views else host_copy(tensor)
        if not self._blocks:
            return Copies(copies, wait=lambda: None)

        done = torch.cuda.Event(blocking=True)
        if may_use_gpu_memory and self._has_room_on_the_gpu():
            done.record(self._copy_by_way_of_snapshots(sources))
        else:
            # The GPU waits for this, and the host does not.
            for key, view in views.items():
                view.copy_(sources[key], non_blocking=True)
            done.record(torch.cuda.current_stream(self._device))
        return Copies(copies, wait=done.synchronize)

    def _copy_by_way_of_snapshots(self, sources: dict[_Key, Tensor]) -> torch.cuda.Stream:
        """Copy within the GPU, which is many times as fast, and from there on a side stream.

        So the next steps run beside the slow copy, and their updates cannot reach what it reads.
        """
        main_stream = torch.cuda.current_stream(self._device)
        self._stream = self._stream or torch.cuda.Stream(self._device)
        for block in self._blocks:
            snapshot = torch.cat([sources[key].reshape(-1) for key in block.views])
            self._stream.wait_stream(main_stream)
            with torch.cuda.stream(self._stream):
                block.memory.copy_(snapshot, non_blocking=True)
            snapshot.record_stream(self._stream)
        return self._stream

    def _is_on_the_gpu(self, tensor: Tensor) -> bool:
        is_dense = tensor.layout == torch.strided and tensor.numel() > 0
        return tensor.is_cuda and tensor.device == self._device and is_dense

    def _has_room_on_the_gpu(self) -> bool:
        free_bytes, _ = torch.cuda.mem_get_info(self._device)
        needed_bytes = sum(block.memory.nbytes for block in self._blocks)
        return needed_bytes <= _MOST_OF_FREE_GPU_MEMORY * free_bytes

    def _reserve(self, tensors: dict[_Key, Tensor]) -> None:
        """Have pinned memory for these tensors, or none at all if the host cannot spare it."""
        layout = [(key, tensor.shape, tensor.dtype) for key, tensor in tensors.items()]
        if layout == self._layout:
            return
        self._layout = layout
        self._blocks = []
        if sum(x.nbytes for x in tensors.values()) > _MOST_OF_HOST_MEMORY * _host_bytes():
            return
        with suppress(RuntimeError):  # the system may limit pinned memory, as WSL does
            self._blocks = [_allocate(group) for group in _groups(tensors)]


def _groups(tensors: dict[_Key, Tensor]) -> list[dict[_Key, Tensor]]:
    """Put each tensor into the first block of its dtype that has room for it."""
    groups: list[dict[_Key, Tensor]] = []
    dtypes: list[torch.dtype] = []
    free_bytes: list[int] = []
    for key, tensor in tensors.items():
        for index, group in enumerate(groups):
            if dtypes[index] == tensor.dtype and tensor.nbytes <= free_bytes[index]:
                group[key] = tensor
                free_bytes[index] -= tensor.nbytes
                break
        else:
            groups.append({key: tensor})
            dtypes.append(tensor.dtype)
            free_bytes.append(_BLOCK_BYTES - tensor.nbytes)
    return groups


def _allocate(group: dict[_Key, Tensor]) -> _Block:
    sizes = [tensor.numel() for tensor in group.values()]
    dtype = next(iter(group.values())).dtype
    with torch.inference_mode(False):  # or no later save outside that mode could write to it
        memory = torch.empty(sum(sizes), dtype=dtype, device="cpu", pin_memory=True)
        parts = zip(group.items(), memory.split(sizes), strict=True)
        return _Block(memory, {key: part.view(tensor.shape) for (key, tensor), part in parts})


def _host_bytes() -> float:
    if not hasattr(os, "sysconf"):  # Windows, which refuses to pin too much by itself
        return float("inf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
