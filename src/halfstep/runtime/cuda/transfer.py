"""Copies from the host that do not make it wait for the GPU."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from halfstep.runtime import trees


def _can_pin(x: Tensor) -> bool:
    return x.is_cpu and x.layout == torch.strided and x.is_contiguous() and not x.requires_grad


def send(x: Tensor, device: torch.device) -> Tensor:
    """From pageable memory the driver may wait for the stream even with ``non_blocking``."""
    if device.type == "cuda" and _can_pin(x):
        x = x.pin_memory()
    # Apple's GPU may read the source after it is freed.
    return x.to(device, non_blocking=device.type not in ("cpu", "mps"))


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def send_batch(batch: Any, device: torch.device) -> Any:
    """A copy of the batch, with its half-precision tensors in fp32.

    A GPU receives it on a stream of its own, and so while it still works on the last update or the
    last micro-batch.
    """

    def copied(x: Tensor) -> Tensor:
        if device.type == "cuda" and _can_pin(x):
            main, side = torch.cuda.current_stream(device), _copy_stream(device)
            with torch.cuda.stream(side):
                moved = send(x, device)
            main.wait_stream(side)
            with _disable_current_modes():  # a tracer has no use for it
                moved.record_stream(main)  # or its memory could take the next batch while in use
        else:
            moved = send(x, device)
        if moved.dtype in trees.HALF_TYPES:
            return moved.float()
        # A loss function that writes into its batch must not change what a replay sees.
        return moved.clone() if moved is x else moved

    return trees.map_tensors(copied, batch)
