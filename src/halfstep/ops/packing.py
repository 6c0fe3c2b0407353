"""Frames of many utterances laid end to end, so that no matmul is spent on padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.ops.fusion import can_fuse
from halfstep.runtime import trees
from halfstep.runtime.cuda.shapes import bucketed_size, fixed_length, fixed_rows, round_up
from halfstep.runtime.cuda.transfer import send

_ROUNDED_ON = {"cuda", "meta"}
"""The device types on which the padded length is rounded up to one of a few sizes."""
_TIME_MULTIPLE = 16
_FIXED_TIME_MULTIPLE = 4
_FILL_LEVELS = 4
"""A fixed number of packed frames is so many quarters of ``batch * time``. Clips of like lengths
always need all four, so the third size adds shapes only for batches with much padding to save."""


@dataclass(frozen=True)
class Packing:
    """Converts between packed ``(frames, ...)`` and zero-padded ``(batch, time, ...)`` tensors.

    It is built on the host from Python integers, so it never waits for a GPU. To reach a fixed
    shape, a batch may end in *filler rows*, of length 0, and the packed frames in *filler frames*,
    which belong to no utterance. ``pack`` makes those zero and ``pad`` drops them, so they get no
    gradient from layers that treat each frame by itself.
    """

    lengths: Tensor
    """``(batch,)``"""
    starts: Tensor
    """``(batch,)``: each utterance's first packed frame."""
    is_padding: Tensor
    """``(batch, time)``"""
    masked_keys: Tensor
    """``is_padding`` but for a filler row's first frame: a softmax over nothing would be NaN."""
    is_filler: Tensor
    """``(frames,)``"""
    padded_indices: Tensor
    """``(frames,)``: where each frame lies in ``batch * time``, or 0 for a filler frame."""
    packed_indices: Tensor
    """``(batch * time,)``: the inverse of ``padded_indices``, or 0 for padding."""
    is_exact: bool = False
    """Whether no size is rounded. Never on a GPU, which has fewer cases to compile."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Self:
        """Make a packing without filler, on the device. On a GPU, ``time`` is rounded up."""
        is_exact = device.type not in _ROUNDED_ON
        time = max(lengths) if is_exact else bucketed_size(max(lengths), _TIME_MULTIPLE)
        on_host = cls.with_sizes(lengths, len(lengths), time, sum(lengths), is_exact=is_exact)
        on_device: Self = trees.map_tensors(lambda tensor: send(tensor, device), on_host)
        return on_device

    @classmethod
    def fixed(cls, lengths: Sequence[int]) -> Self:
        """Make a packing on the host, with all three sizes rounded up to fixed shapes."""
        batch = fixed_rows(len(lengths))
        time = fixed_length(max(lengths), _FIXED_TIME_MULTIPLE)
        frames = round_up(sum(lengths), batch * time // _FILL_LEVELS)
        return cls.with_sizes(lengths, batch, time, frames)

    @classmethod
    def with_sizes(
        cls, lengths: Sequence[int], batch: int, time: int, frames: int, *, is_exact: bool = False
    ) -> Self:
        """Make a packing on the host, with sizes that are at least what the lengths need."""
        row_lengths = np.zeros(batch, np.int64)
        row_lengths[: len(lengths)] = lengths
        is_padding = np.arange(time) >= row_lengths[:, None]
        masked_keys = is_padding.copy()
        masked_keys[:, :1] = False

        real_indices = np.flatnonzero(~is_padding)
        real_frames = len(real_indices)
        padded_indices = np.zeros(frames, np.int64)
        padded_indices[:real_frames] = real_indices
        packed_indices = np.zeros(batch * time, np.int64)
        packed_indices[real_indices] = np.arange(real_frames)
        is_filler = np.zeros(frames, bool)
        is_filler[real_frames:] = True
        return cls(
            lengths=torch.from_numpy(row_lengths),
            starts=torch.from_numpy(row_lengths.cumsum() - row_lengths),
            is_padding=torch.from_numpy(is_padding),
            masked_keys=torch.from_numpy(masked_keys),
            is_filler=torch.from_numpy(is_filler),
            padded_indices=torch.from_numpy(padded_indices),
            packed_indices=torch.from_numpy(packed_indices),
            is_exact=is_exact,
        )

    @property
    def batch(self) -> int:
        """The number of rows, with filler rows."""
        return self.is_padding.shape[0]

    @property
    def time(self) -> int:
        """The padded length."""
        return self.is_padding.shape[1]

    @property
    def frames(self) -> int:
        """The number of packed frames, with filler frames."""
        return self.is_filler.shape[0]

    @property
    def is_dense(self) -> bool:
        """Whether packing is only a reshape."""
        return self.is_exact and self.frames == self.batch * self.time

    def pack(self, padded: Tensor) -> Tensor:
        """Convert ``(batch, time, ...)`` to ``(frames, ...)``."""
        flat = padded.flatten(0, 1)
        if self.is_dense:
            return flat
        if self.is_exact:
            return flat.index_select(0, self.padded_indices)
        packed: Tensor = _Gather.apply(flat, self._to_packed(), self._to_padded())  # type: ignore[no-untyped-call]
        return packed

    def pad(self, packed: Tensor) -> Tensor:
        """Convert ``(frames, ...)`` to ``(batch, time, ...)``."""
        if self.is_dense:
            flat = packed
        elif self.is_exact:
            zeros = packed.new_zeros(self.batch * self.time, *packed.shape[1:])
            flat = zeros.index_copy_(0, self.padded_indices, packed)
        else:
            flat = _Gather.apply(packed, self._to_padded(), self._to_packed())  # type: ignore[no-untyped-call]
        return torch.unflatten(flat, 0, (self.batch, self.time))

    def _to_packed(self) -> "_Sources":
        return _Sources(self.padded_indices, self.is_filler)

    def _to_padded(self) -> "_Sources":
        return _Sources(self.packed_indices, self.is_padding.flatten())


class _Sources(NamedTuple):
    """For each row of a result: the row that it is copied from, unless it is zero."""

    indices: Tensor
    is_zero: Tensor


class _Gather(torch.autograd.Function):
    """Copies rows, none of them twice. So the backward pass is a gather too, and needs no sums."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: _Sources, inverse: _Sources) -> Tensor:
        """Gather along the first dimension."""
        ctx.inverse = inverse
        return _gather(rows, sources)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        """Return the gradient of ``rows``."""
        return _gather(grad_output, ctx.inverse), None, None


def _gather(rows: Tensor, sources: _Sources) -> Tensor:
    if can_fuse(rows):
        from halfstep.ops import packing_kernels

        return packing_kernels.gather(rows, *sources)
    is_zero = sources.is_zero.view(-1, *[1] * (rows.ndim - 1))
    return rows.index_select(0, sources.indices).masked_fill_(is_zero, 0)


def pad_or_trim(padded: Tensor, length: int) -> Tensor:
    """Bring ``(batch, time, ...)`` to ``length`` by trimming its end or adding zeros there."""
    if padded.shape[1] >= length:
        return padded[:, :length]
    later_dimensions = (0, 0) * (padded.ndim - 2)
    return F.pad(padded, (*later_dimensions, 0, length - padded.shape[1]))
