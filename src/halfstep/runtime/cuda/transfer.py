"""Copies to, from and on the GPU that take few calls and do not make the host wait."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.runtime import torch_compat, trees


def send(x: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device without waiting for it, where that is safe."""
    if device.type == "cuda" and _can_pin(x):
        # From pageable memory the driver may wait for the stream even with ``non_blocking``.
        x = x.pin_memory()
    # A copy to Apple's GPU blocks, or it might read the source after that is freed.
    return x.to(device, non_blocking=device.type not in ("cpu", "mps"))


def send_constant(x: Tensor, device: torch.device) -> Tensor:
    """Send a tensor that its caller caches. A pass may do so, since no graph need repeat it."""
    with torch_compat.without_operator_hooks():
        return send(x, device)


def send_batch(batch: Any, device: torch.device) -> Any:
    """Return a copy of the batch on the device, with its half-precision tensors in fp32.

    A GPU receives it on a stream of its own, and so while it still works on the last update or the
    last micro-batch.
    """

    def copy_to_device(x: Tensor) -> Tensor:
        if device.type == "cuda" and _can_pin(x):
            on_device = _send_on_copy_stream(x, device)
        else:
            on_device = send(x, device)
        if on_device.dtype in trees.HALF_TYPES:
            return on_device.float()
        # A loss function that writes into its batch must not change what a replay sees.
        return on_device.clone() if on_device is x else on_device

    return trees.map_tensors(copy_to_device, batch)


def send_contiguous(tree: Any, device: torch.device) -> Any:
    """Return the tree with every tensor contiguous and on the device, as a graph would get it."""
    return trees.map_tensors(lambda x: send(x.contiguous(), device), tree)


def copy_together(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each ``sources[i]`` into ``targets[i]``, with one call for each pair of dtypes."""
    # A single pair that differs from the rest would make PyTorch launch a kernel for each.
    groups: dict[Hashable, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        is_laid_out_alike = target.is_contiguous() and source.is_contiguous()
        groups[target.dtype, source.dtype, is_laid_out_alike].append((target, source))
    for pairs in groups.values():
        group_targets, group_sources = zip(*pairs, strict=True)
        torch_compat.foreach_copy_(group_targets, group_sources)


class Fetch:
    """A few numbers on their way to the host, which can meanwhile queue more work behind them."""

    def __init__(self, numbers: Tensor) -> None:
        self._numbers = numbers
        self._arrival = None
        if numbers.is_cuda:
            self._numbers = torch.empty(numbers.shape, dtype=numbers.dtype, pin_memory=True)
            self._numbers.copy_(numbers, non_blocking=True)
            self._arrival = torch.cuda.Event()
            self._arrival.record(torch.cuda.current_stream(numbers.device))

    def wait(self) -> list[Any]:
        """Wait for the numbers, and not for the work that was queued after them."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._numbers.tolist()


def _can_pin(x: Tensor) -> bool:
    return x.is_cpu and x.layout == torch.strided and x.is_contiguous() and not x.requires_grad


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _send_on_copy_stream(x: Tensor, device: torch.device) -> Tensor:
    main_stream = torch.cuda.current_stream(device)
    copy_stream = _copy_stream(device)
    with torch.cuda.stream(copy_stream):
        on_device = send(x, device)
    main_stream.wait_stream(copy_stream)
    with torch_compat.without_operator_hooks():  # a tracer has no use for this call
        on_device.record_stream(main_stream)  # or its memory could take the next batch while in use
    return on_device
