"""Copies from the host that do not make it wait for the GPU."""

import functools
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
