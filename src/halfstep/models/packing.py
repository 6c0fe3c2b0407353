"""Frames of many utterances laid end to end, so that no product is spent on padding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Packing:
    """Converts between packed ``(frames, ...)`` and zero-padded ``(batch, time, ...)`` tensors.

    The indices come from Python integers, so building one never waits for a GPU.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.batch, self.time = len(lengths), max(lengths)
        real = np.arange(self.time) < np.asarray(lengths)[:, None]
        self.is_dense = bool(real.all())
        self.is_padding = torch.from_numpy(~real).to(device, non_blocking=True)
        self._rows = torch.from_numpy(np.flatnonzero(real)).to(device, non_blocking=True)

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
