"""How the Tacotrons lay a batch's frames out: packed, or padded for a pass in fixed shapes.

The model is written once, on ``(frames, ...)`` tensors. Lengths in a list give the packed layout.
Lengths in a tensor stay on the device and give the padded one, where a row of length 0 is filler.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.ops.lengths import Lengths
from halfstep.ops.recurrent import layer, padded
from halfstep.ops.recurrent.cells import StateNoise
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import PackedSteps


class PaddedSteps(PackedSteps):
    """A flattened ``(time, rows)``: the packed layout of rows that all have all steps.

    What lies past a row's length is finite, and is cleared on the way to any other layout. No index
    comes from the host, so a CUDA graph can hold all of this.
    """

    def __init__(self, lengths: Tensor, time: int) -> None:
        super().__init__([time] * len(lengths), lengths.device)
        self.lengths = lengths

    @cached_property
    def order(self) -> Tensor:
        """The batch's rows, in their own order: ``(batch,)``."""
        return torch.arange(self.batch, device=self.device)

    @cached_property
    def is_real(self) -> Tensor:
        """Which frames lie within their row's length: ``(frames,)``."""
        return _is_within(self.lengths, self.time)

    @cached_property
    def is_real_or_overhang(self) -> Tensor:
        """The same over one more step, with the frame after each sequence's end."""
        return _is_within(self.lengths + self.lengths.sign(), self.time + 1)

    def by_step(self, packed: Tensor) -> Tensor:
        """View ``(frames, ...)`` as ``(time, batch, ...)``."""
        return torch.unflatten(packed, 0, (self.time, self.batch))

    def pack(self, padded: Tensor) -> Tensor:
        """Convert ``(batch, time, ...)`` to ``(frames, ...)``."""
        return padded[:, : self.time].transpose(0, 1).flatten(0, 1)

    def pad(self, packed: Tensor) -> Tensor:
        """Convert ``(frames, ...)`` to ``(batch, time, ...)``, with zeros as the padding."""
        return self.by_step(self.to_strip(packed)).transpose(0, 1)

    def to_strip(self, packed: Tensor) -> Tensor:
        """Clear the padding of ``(frames, ...)``. A convolution runs down the rows side by side."""
        is_real = self.is_real.view(-1, *[1] * (packed.ndim - 1))
        return packed.where(is_real, 0)


def _is_within(lengths: Tensor, time: int) -> Tensor:
    return (torch.arange(time, device=lengths.device)[:, None] < lengths).flatten()


def layout_for(lengths: Lengths, most: int, device: torch.device) -> PackedSteps:
    """Lay out sequences of these lengths. Only the padded layout reads ``most``, as its time."""
    if isinstance(lengths, Tensor):
        return PaddedSteps(lengths, most)
    return PackedSteps(lengths, device)


def divided(lengths: Lengths, divisor: int) -> Lengths:
    """Divide each length, rounding up."""
    if isinstance(lengths, Tensor):
        return (lengths + (divisor - 1)) // divisor
    return [(length + divisor - 1) // divisor for length in lengths]


def as_the_longest(lengths: Lengths, extend: Callable[[Any], Any] = lambda x: x) -> Lengths:
    """Give every sequence the length of the longest, or what ``extend`` makes of that."""
    if isinstance(lengths, Tensor):
        return lengths.sign().mul_(extend(lengths.amax()))
    return [extend(max(lengths))] * len(lengths)


def delayed(x: Tensor, steps: PackedSteps) -> Tensor:
    """Give each of ``(frames, width)`` the frame before it, or itself if it is the first."""
    if isinstance(steps, PaddedSteps):
        return torch.cat([x[: steps.batch], x[: -steps.batch]])
    return x.index_select(0, steps.previous_frames)


def repeated(x: Tensor, steps: PackedSteps) -> Tensor:
    """Give each frame its row of ``(batch, width)``."""
    if isinstance(steps, PaddedSteps):
        return x.repeat(steps.time, 1)
    return x.index_select(0, steps.batch_rows)


def run_rnn(module: nn.RNNBase, x: Tensor, steps: PackedSteps, use_reference: bool) -> Tensor:
    """Run an ``nn.LSTM`` or ``nn.GRU``: ``(frames, inputs)`` to ``(frames, outputs)``."""
    if isinstance(steps, PaddedSteps):
        return padded.run_rnn(module, steps.by_step(x), steps.lengths).flatten(0, 1)
    return layer.run_rnn(module, x, steps, use_reference)


def run_lstm(cell: nn.Module, x: Tensor, steps: PackedSteps, noise: StateNoise | None) -> Tensor:
    """Run an ``nn.LSTMCell`` over all steps: ``(frames, inputs)`` to ``(frames, width)``."""
    weights = Weights.of(cell)
    projected = weights.project(x)
    if not isinstance(steps, PaddedSteps):
        return weights.unroll(projected, steps, noise)
    if noise:
        noise = replace(noise, mask=steps.by_step(noise.mask))
    return padded.unroll(weights, steps.by_step(projected), noise=noise).flatten(0, 1)
