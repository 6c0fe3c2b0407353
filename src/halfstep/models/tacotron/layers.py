"""The Tacotrons' layers without attention, on the frames of a layout. None sees padding."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.tacotron.layouts import PaddedSteps, delayed, run_rnn
from halfstep.ops.dropout import Dropout
from halfstep.ops.masked_batch_norm import masked_batch_norm
from halfstep.ops.recurrent.steps import PackedSteps, first_rows
from halfstep.ops.strip_convolution import strip_convolution


class Prenet(nn.Module):
    """Linear layers, each with a ReLU and heavy dropout.

    With ``always_drops``, the dropout stays on in evaluation mode, where it keeps speech varied.
    """

    fixed_dropout = ("dropout",)

    def __init__(self, sizes: Sequence[int], bias: bool, always_drops: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear(inputs, outputs, bias=bias) for inputs, outputs in itertools.pairwise(sizes)
        )
        self.dropout = Dropout(0.5)
        self.always_drops = always_drops

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(frames, sizes[0])`` to ``(frames, sizes[-1])``."""
        for linear in self.layers:
            x = linear(x).relu()
            if self.training:
                x = self.dropout(x)
            else:
                x = F.dropout(x, self.dropout.p, training=self.always_drops)
        return x


class Convolution(nn.Module):
    """A convolution over time, perhaps a ReLU, and a batch norm over real frames only."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, bias: bool, relu: bool = False
    ) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, bias=bias)
        self.norm = nn.BatchNorm1d(outputs)
        self.relu = relu

    def forward(self, strip: Tensor, steps: PackedSteps, overhang: bool = False) -> Tensor:
        """Map the result of ``steps.to_strip`` to packed ``(frames, outputs)``.

        With ``overhang``, the frame after each sequence's end counts in the batch statistics.
        """
        if isinstance(steps, PaddedSteps):
            return self._run_padded(strip, steps, overhang)
        x = steps.from_strip(strip_convolution(strip, self.conv.weight, self.conv.bias), overhang)
        if self.relu:
            x = x.relu()
        if len(x) == 1:
            x = x.expand(2, -1)  # batch statistics need two rows
        output: Tensor = self.norm(x)
        return output if len(output) == steps.frames else output[: steps.frames]

    def _run_padded(self, x: Tensor, steps: PaddedSteps, overhang: bool) -> Tensor:
        # The layout is a channels-last image as it stands, with time running down it.
        image = steps.by_step(x)[None].permute(0, 3, 1, 2)
        weight = self.conv.weight[..., None]
        image = F.conv2d(image, weight, self.conv.bias, padding=(weight.shape[2] // 2, 0))
        is_real = steps.is_real_or_overhang if overhang else steps.is_real
        x = first_rows(image.permute(0, 2, 3, 1).flatten(0, 2), len(is_real))
        if self.relu:
            x = x.relu()
        return first_rows(masked_batch_norm(self.norm, x, is_real), steps.frames)


class Highway(nn.Module):
    """A highway layer: a gate chooses between the input and a transformation of it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = nn.Linear(width, width)
        self.gate = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Transform ``(frames, width)``."""
        value = self.value(x).relu()
        return torch.lerp(x.to(value.dtype), value, self.gate(x).sigmoid())


class CbhgSizes(NamedTuple):
    """The sizes of a CBHG module."""

    kernels: int
    """The bank has a convolution of each size from 1 to this."""
    channels: int
    projection: int
    rnn: int
    """The width of each of the GRU's two directions."""


class Cbhg(nn.Module):
    """A bank of convolutions, highway layers and a bidirectional GRU."""

    def __init__(self, inputs: int, sizes: CbhgSizes, highways: int) -> None:
        super().__init__()
        channels = sizes.channels
        self.bank = nn.ModuleList(
            Convolution(inputs, channels, kernel, bias=False, relu=True)
            for kernel in range(1, sizes.kernels + 1)
        )
        bank_width = sizes.kernels * channels
        self.first = Convolution(bank_width, sizes.projection, kernel=3, bias=False, relu=True)
        self.second = Convolution(sizes.projection, inputs, kernel=3, bias=False)
        self.widen = (
            nn.Linear(inputs, channels, bias=False) if inputs != channels else nn.Identity()
        )
        self.highways = nn.Sequential(*(Highway(channels) for _ in range(highways)))
        self.rnn = nn.GRU(channels, sizes.rnn, bidirectional=True)

    def forward(self, x: Tensor, steps: PackedSteps, use_reference: bool, masked: bool) -> Tensor:
        """Map packed ``(frames, inputs)`` to ``(frames, 2 * rnn)``."""
        y = self._run_bank(steps.to_strip(x), steps, masked)
        y = torch.maximum(y, delayed(y, steps))  # max pooling of width 2
        y = self.first(steps.to_strip(y), steps)
        y = self.second(steps.to_strip(y), steps)
        x = self.highways(self.widen(x + y))
        return run_rnn(self.rnn, x, steps, use_reference)

    def _run_bank(self, strip: Tensor, steps: PackedSteps, masked: bool) -> Tensor:
        outputs = []
        for kernel, convolution in enumerate(self.bank, start=1):
            # The original code's batch statistics include the frame that an even kernel adds.
            overhang = kernel % 2 == 0 and not masked
            outputs.append(convolution(strip, steps, overhang))
        return torch.cat(outputs, 1)
