"""The lengths of a batch's sequences, which may be on the host or on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.runtime.cuda.transfer import send

Lengths = Sequence[int] | Tensor
"""One for each row. Inside a CUDA graph they must be an integer tensor on the device."""


def lengths_on(device: torch.device, lengths: Lengths) -> Tensor:
    """Return the lengths as a contiguous ``(batch,)`` tensor on the device, without waiting."""
    return send(torch.as_tensor(lengths), device).contiguous()
