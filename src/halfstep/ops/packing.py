"""Frames of many utterances laid end to end, so that no matmul is spent on padding."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.runtime.cuda.shapes import bucketed_size
from halfstep.runtime.cuda.transfer import send

_ROUNDED_ON = {"cuda", "meta"}
"""The device types on which the padded length is rounded up to one of a few sizes."""
_TIME_MULTIPLE = 16


class Packing:
    """Converts between packed ``(frames, ...)`` and zero-padded ``(batch, time, ...)`` tensors.

    The indices come from Python integers, so building one never waits for a GPU. There,
    ``time`` is one of a few sizes.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        is_rounded = device.type in _ROUNDED_ON
        self.batch = len(lengths)
        self.time = bucketed_size(max(lengths), _TIME_MULTIPLE) if is_rounded else max(lengths)
        is_real = np.arange(self.time) < np.asarray(lengths)[:, None]
        self.is_dense = bool(is_real.all()) and not is_rounded
        """Whether packing is only a reshape. Never on a GPU, which has one less case to compile."""
        self.is_padding = send(torch.from_numpy(~is_real), device)
        """``(batch, time)``"""
        self._real_rows = send(torch.from_numpy(np.flatnonzero(is_real)), device)

    def pack(self, padded: Tensor) -> Tensor:
        """Convert ``(batch, time, ...)`` to ``(frames, ...)``."""
        flat = padded.flatten(0, 1)
        return flat if self.is_dense else flat.index_select(0, self._real_rows)

    def pad(self, packed: Tensor) -> Tensor:
        """Convert ``(frames, ...)`` to ``(batch, time, ...)``."""
        if not self.is_dense:
            zeros = packed.new_zeros(self.batch * self.time, *packed.shape[1:])
            packed = zeros.index_copy_(0, self._real_rows, packed)
        return torch.unflatten(packed, 0, (self.batch, self.time))


def pad_or_trim(padded: Tensor, length: int) -> Tensor:
    """Bring ``(batch, time, ...)`` to ``length`` by trimming its end or adding zeros there."""
    if padded.shape[1] >= length:
        return padded[:, :length]
    later_dimensions = (0, 0) * (padded.ndim - 2)
    return F.pad(padded, (*later_dimensions, 0, length - padded.shape[1]))
