"""Sequences packed step by step, longest first, so that a row that has ended costs nothing."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.runtime.cuda.shapes import rounded
from halfstep.runtime.cuda.transfer import send

GAP = 8
"""Zero frames between two sequences of a strip: enough for a kernel of 17."""

_STRIP_MULTIPLE = 128
"""oneDNN and cuDNN plan again for each new shape."""


def head(x: Tensor, rows: int) -> Tensor:
    return x if x.shape[0] == rows else x[:rows]


class Steps:
    """Converts between padded ``(batch, time, ...)`` and packed ``(frames, ...)`` tensors.

    A *state* is packed too, after ``batch`` rows for the step before the first. The indices come
    from Python integers, so building them never waits for a GPU.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.batch, self.time = list(lengths), len(lengths), max(lengths)
        self.device, self._order = device, np.argsort(-np.asarray(lengths), kind="stable")
        self._sorted = np.asarray(lengths)[self._order]
        is_real = np.arange(self.time)[:, None] < self._sorted
        self._step, self._slot = np.nonzero(is_real)
        self.sizes: list[int] = is_real.sum(1).tolist()
        """The rows that each step still has."""
        self.frames, self._starts = len(self._step), np.cumsum([0, *self.sizes])

    def _index(self, values: NDArray[np.integer]) -> Tensor:
        return send(torch.from_numpy(values), self.device)

    @cached_property
    def order(self) -> Tensor:
        """The batch's rows, longest first."""
        return self._index(self._order)

    @cached_property
    def owners(self) -> Tensor:
        """Each frame's row in the batch."""
        return self._index(self._order[self._slot])

    @cached_property
    def mirrored(self) -> Tensor:
        """The permutation that reverses each sequence."""
        return self._index(self._starts[self._sorted[self._slot] - 1 - self._step] + self._slot)

    @cached_property
    def earlier(self) -> Tensor:
        """The frame before each, or itself if it is the first."""
        return self._index(self._starts[np.maximum(self._step - 1, 0)] + self._slot)

    @cached_property
    def _previous(self) -> Tensor:
        return self._index(np.append(0, self.batch + self._starts)[self._step] + self._slot)

    @cached_property
    def _padded(self) -> Tensor:
        return self._index(self._order[self._slot] * self.time + self._step)

    @cached_property
    def _stripped(self) -> Tensor:
        return self._index(np.cumsum([0, *(self._sorted + GAP)])[self._slot] + self._step)

    def places(self, rows: int) -> Tensor:
        """Each frame's place in a flattened ``(time, rows)`` whose rows are longest first."""
        return self._index(self._step * rows + self._slot)

    def pack(self, padded: Tensor) -> Tensor:
        return padded[:, : self.time].flatten(0, 1).index_select(0, self._padded)

    def pad(self, packed: Tensor) -> Tensor:
        zeros = packed.new_zeros(self.batch * self.time, *packed.shape[1:])
        return torch.unflatten(zeros.index_copy_(0, self._padded, packed), 0, (self.batch, -1))

    def to_strip(self, packed: Tensor) -> Tensor:
        """``(places, channels)``: the sequences end to end with gaps, for a convolution."""
        places = -(-(self.frames + GAP * self.batch) // _STRIP_MULTIPLE) * _STRIP_MULTIPLE
        places = places if packed.is_cpu else rounded(places, _STRIP_MULTIPLE)
        return packed.new_zeros(places, packed.shape[1]).index_copy_(0, self._stripped, packed)

    def from_strip(self, strip: Tensor, overhang: bool = False) -> Tensor:
        """With ``overhang``, the place after each sequence's end follows the packed frames."""
        packed = strip.index_select(0, self._stripped)
        if not overhang:
            return packed
        return torch.cat([packed, strip[self._index(np.cumsum(self._sorted + GAP) - GAP)]])

    def split(self, packed: Tensor) -> Sequence[Tensor]:
        parts: Sequence[Tensor] = packed.split_with_sizes(self.sizes)
        return parts

    def new_state(self, like: Tensor, *shape: int) -> Tensor:
        state = like.new_empty(self.batch + self.frames, *shape)
        state[: self.batch] = 0
        return state

    def after(self, state: Tensor) -> Sequence[Tensor]:
        """What each step writes."""
        return self.split(state[self.batch :])

    def before(self, state: Tensor, dim: int = 0) -> list[Tensor]:
        """What each step reads."""
        pairs = zip(
            state.split_with_sizes([self.batch, *self.sizes], dim), self.sizes, strict=False
        )
        return [x if x.shape[dim] == size else x.narrow(dim, 0, size) for x, size in pairs]

    def previous(self, state: Tensor, frames: slice = slice(None)) -> Tensor:
        """What the steps read, packed."""
        if self.sizes[-1] == self.batch:
            return state[: self.frames][frames]
        return state.index_select(0, self._previous[frames])

    def blocks_backwards(self, most_frames: int) -> list[tuple[slice, list[int]]]:
        """Runs of steps, the last first, each as its frames and its steps' sizes."""
        count = max(most_frames // self.batch, 1)
        spans = ((at, min(at + count, self.time)) for at in reversed(range(0, self.time, count)))
        return [(slice(self._starts[a], self._starts[b]), self.sizes[a:b]) for a, b in spans]
