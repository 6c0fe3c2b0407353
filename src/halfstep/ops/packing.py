"""Frames of many utterances laid end to end, so that no product is spent on padding."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.runtime.cuda.shapes import rounded
from halfstep.runtime.cuda.transfer import send

_ROUNDED_ON = {"cuda", "meta"}


class Packing:
    """Converts between packed ``(frames, ...)`` and zero-padded ``(batch, time, ...)`` tensors.

    The indices come from Python integers, so building one never waits for a GPU. There,
    ``time`` is one of a few sizes.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.batch, self.time = len(lengths), max(lengths)
        if device.type in _ROUNDED_ON:
            self.time = rounded(self.time, 16)
        real = np.arange(self.time) < np.asarray(lengths)[:, None]
        self.is_dense = (
            bool(real.all()) and device.type not in _ROUNDED_ON
        )  # one less case to compile
        self.is_padding = send(torch.from_numpy(~real), device)
        self._rows = send(torch.from_numpy(np.flatnonzero(real)), device)

    def pack(self, padded: Tensor) -> Tensor:
        """``(batch, time, ...)`` to ``(frames, ...)``."""
        flat = padded.flatten(0, 1)
        return flat if self.is_dense else flat.index_select(0, self._rows)

    def pad(self, packed: Tensor) -> Tensor:
        """``(frames, ...)`` to ``(batch, time, ...)``."""
        if not self.is_dense:
            zeros = packed.new_zeros(self.batch * self.time, *packed.shape[1:])
            packed = zeros.index_copy_(0, self._rows, packed)
        return torch.unflatten(packed, 0, (self.batch, self.time))


def fitted(padded: Tensor, length: int) -> Tensor:
    """``(batch, time, ...)`` cut, or filled with zeros, to that length."""
    if padded.shape[1] >= length:
        return padded[:, :length]
    return F.pad(padded, (*[0, 0] * (padded.ndim - 2), 0, length - padded.shape[1]))
