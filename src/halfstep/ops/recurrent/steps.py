"""Sequences packed step by step, longest first, so that a row that has ended costs nothing.

There are four layouts:

- *padded*: ``(batch, time, ...)``, in the batch's order.
- *packed*: ``(frames, ...)``, as in PyTorch's ``PackedSequence``. First comes step 0 of all
  sequences, longest first, then step 1 of those that have one, and so on.
- a *state*: ``(batch + frames, ...)``, packed after ``batch`` rows for the step before the first.
- a *strip*: ``(places, channels)``, the sequences end to end with zeros between them, so that a
  convolution can run over all at once.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.runtime.cuda.shapes import bucketed_size
from halfstep.runtime.cuda.transfer import send

_STRIP_GAP = 8
"""Zero frames between two sequences of a strip: enough for a kernel of 17."""

_STRIP_MULTIPLE = 128
"""A strip's length is rounded up, since oneDNN and cuDNN plan again for each new shape."""


def first_rows(x: Tensor, rows: int) -> Tensor:
    """Return ``x[:rows]``, without the cost of making a view if that is all of it."""
    return x if x.shape[0] == rows else x[:rows]


def add_to_first_rows(total: Tensor, part: Tensor | None) -> Tensor:
    """Add in place what a later step passes back, which may have fewer rows or be nothing."""
    if part is not None:
        first_rows(total, part.shape[0]).add_(part)
    return total


class Block(NamedTuple):
    """A run of consecutive steps."""

    frames: slice
    """Where it lies in a packed tensor."""
    sizes: list[int]
    """The rows of each of its steps."""


class PackedSteps:
    """Converts between the layouts of a batch of sequences with these lengths.

    The indices come from Python integers, so building them never waits for a GPU.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.batch = len(lengths)
        self.time = max(lengths)
        self.device = device
        self._order = np.argsort(-np.asarray(lengths), kind="stable")
        self._sorted_lengths = np.asarray(lengths)[self._order]
        is_real = np.arange(self.time)[:, None] < self._sorted_lengths
        # Each packed frame's step, and its sequence's rank by length.
        self._step, self._rank = np.nonzero(is_real)
        self.frames = len(self._step)
        self.sizes: list[int] = is_real.sum(1).tolist()
        """The rows that each step still has."""
        self._step_starts = np.cumsum([0, *self.sizes])

    def _on_device(self, indices: NDArray[np.integer]) -> Tensor:
        return send(torch.from_numpy(indices), self.device)

    @cached_property
    def order(self) -> Tensor:
        """The batch's rows, longest first: ``(batch,)``."""
        return self._on_device(self._order)

    @cached_property
    def batch_rows(self) -> Tensor:
        """Each frame's row in the batch: ``(frames,)``."""
        return self._on_device(self._order[self._rank])

    @cached_property
    def reversed_frames(self) -> Tensor:
        """The permutation that reverses each sequence: ``(frames,)``."""
        steps_left = self._sorted_lengths[self._rank] - 1 - self._step
        return self._on_device(self._step_starts[steps_left] + self._rank)

    @cached_property
    def previous_frames(self) -> Tensor:
        """The frame before each, or itself if it is the first: ``(frames,)``."""
        previous_step = np.maximum(self._step - 1, 0)
        return self._on_device(self._step_starts[previous_step] + self._rank)

    @cached_property
    def _previous_in_state(self) -> Tensor:
        starts_in_state = np.append(0, self.batch + self._step_starts)
        return self._on_device(starts_in_state[self._step] + self._rank)

    @cached_property
    def _places_in_padded(self) -> Tensor:
        return self._on_device(self._order[self._rank] * self.time + self._step)

    @cached_property
    def _places_in_strip(self) -> Tensor:
        sequence_starts = np.cumsum([0, *(self._sorted_lengths + _STRIP_GAP)])
        return self._on_device(sequence_starts[self._rank] + self._step)

    def pack(self, padded: Tensor) -> Tensor:
        """Convert ``(batch, time, ...)`` to ``(frames, ...)``."""
        return padded[:, : self.time].flatten(0, 1).index_select(0, self._places_in_padded)

    def pad(self, packed: Tensor) -> Tensor:
        """Convert ``(frames, ...)`` to ``(batch, time, ...)``, with zeros as the padding."""
        padded = packed.new_zeros(self.batch * self.time, *packed.shape[1:])
        padded.index_copy_(0, self._places_in_padded, packed)
        return torch.unflatten(padded, 0, (self.batch, -1))

    def to_strip(self, packed: Tensor) -> Tensor:
        """Convert ``(frames, channels)`` to a strip, ``(places, channels)``."""
        needed = self.frames + _STRIP_GAP * self.batch
        places = math.ceil(needed / _STRIP_MULTIPLE) * _STRIP_MULTIPLE
        if not packed.is_cpu:
            places = bucketed_size(places, _STRIP_MULTIPLE)
        strip = packed.new_zeros(places, packed.shape[1])
        return strip.index_copy_(0, self._places_in_strip, packed)

    def from_strip(self, strip: Tensor, overhang: bool = False) -> Tensor:
        """Convert a strip to ``(frames, channels)``.

        With ``overhang``, ``batch`` more rows follow: the place after each sequence's end.
        """
        packed = strip.index_select(0, self._places_in_strip)
        if not overhang:
            return packed
        sequence_ends = np.cumsum(self._sorted_lengths + _STRIP_GAP) - _STRIP_GAP
        return torch.cat([packed, strip[self._on_device(sequence_ends)]])

    def split(self, packed: Tensor) -> Sequence[Tensor]:
        """Split ``(frames, ...)`` into a view for each step."""
        by_step: Sequence[Tensor] = packed.split_with_sizes(self.sizes)
        return by_step

    def new_state(self, like: Tensor, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocate a state, ``(batch + frames, width)``, that is zero before the first step."""
        state = like.new_empty(self.batch + self.frames, width, dtype=dtype)
        state[: self.batch] = 0
        return state

    def after(self, state: Tensor) -> Sequence[Tensor]:
        """Split a state into the view that each step writes."""
        return self.split(state[self.batch :])

    def before(self, state: Tensor, dim: int = 0) -> list[Tensor]:
        """Split a state, whose rows lie along ``dim``, into the view that each step reads."""
        written = state.split_with_sizes([self.batch, *self.sizes], dim)
        return [
            view if view.shape[dim] == rows else view.narrow(dim, 0, rows)
            for view, rows in zip(written[:-1], self.sizes, strict=True)
        ]

    def previous(self, state: Tensor, frames: slice = slice(None)) -> Tensor:
        """Gather the rows of a state that these frames read, as a packed tensor."""
        if self.sizes[-1] == self.batch:  # all sequences have the same length
            return state[: self.frames][frames]
        return state.index_select(0, self._previous_in_state[frames])

    def blocks(self, most_frames: int) -> list[Block]:
        """Divide the steps into blocks of up to ``most_frames`` frames, but at least one step."""
        steps_per_block = max(most_frames // self.batch, 1)
        blocks = []
        for start in range(0, self.time, steps_per_block):
            stop = min(start + steps_per_block, self.time)
            frames = slice(self._step_starts[start], self._step_starts[stop])
            blocks.append(Block(frames, self.sizes[start:stop]))
        return blocks
