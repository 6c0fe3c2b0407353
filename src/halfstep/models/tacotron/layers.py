"""The Tacotrons' layers without attention, on packed frames, so that none sees padding."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.dropout import Dropout
from halfstep.ops.recurrent import layer
from halfstep.ops.recurrent.steps import Steps


class Prenet(nn.Module):
    """With ``always``, its dropout stays on in evaluation mode, where it keeps speech varied."""

    def __init__(self, sizes: Sequence[int], bias: bool, always: bool) -> None:
        super().__init__()
        pairs = itertools.pairwise(sizes)
        self.layers = nn.ModuleList(nn.Linear(a, b, bias=bias) for a, b in pairs)
        self.dropout, self.always = Dropout(0.5), always

    def forward(self, x: Tensor) -> Tensor:
        for linear in self.layers:
            x = linear(x).relu()
            x = self.dropout(x) if self.training else F.dropout(x, self.dropout.p, self.always)
        return x


class Convolution(nn.Module):
    """A convolution over time, and a batch norm whose statistics are of real frames."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, bias: bool, relu: bool = False
    ) -> None:
        super().__init__()
        self.conv, self.norm = (
            nn.Conv1d(inputs, outputs, kernel, bias=bias),
            nn.BatchNorm1d(outputs),
        )
        self.relu = relu

    def forward(self, strip: Tensor, steps: Steps, overhang: bool = False) -> Tensor:
        """A strip is a channels-last image of height 1, which both oneDNN and cuDNN like best."""
        image, weight = strip[None, None].permute(0, 3, 1, 2), self.conv.weight[:, :, None]
        image = F.conv2d(image, weight, self.conv.bias, padding=(0, weight.shape[3] // 2))
        x = steps.from_strip(image.permute(0, 2, 3, 1).flatten(0, 2), overhang)
        x = x.relu() if self.relu else x
        out: Tensor = self.norm(x.expand(2, -1) if len(x) == 1 else x)
        return out if len(out) == steps.frames else out[: steps.frames]


class Highway(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.value, self.gate = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        value = self.value(x).relu()
        return torch.lerp(x.to(value.dtype), value, self.gate(x).sigmoid())


class Cbhg(nn.Module):
    """A bank of convolutions, highways and a bidirectional GRU."""

    def __init__(
        self, inputs: int, kernels: int, channels: int, projection: int, highways: int, rnn: int
    ) -> None:
        super().__init__()
        sizes = range(1, kernels + 1)
        self.bank = nn.ModuleList(Convolution(inputs, channels, k, False, True) for k in sizes)
        self.first = Convolution(kernels * channels, projection, 3, False, True)
        self.second = Convolution(projection, inputs, 3, False)
        self.widen = (
            nn.Linear(inputs, channels, bias=False) if inputs != channels else nn.Identity()
        )
        self.highways = nn.Sequential(*(Highway(channels) for _ in range(highways)))
        self.rnn = nn.GRU(channels, rnn, bidirectional=True)

    def forward(self, x: Tensor, steps: Steps, plain: bool, masked: bool) -> Tensor:
        """The original code's batch statistics include the frame that an even kernel adds."""
        strip = steps.to_strip(x)
        y = torch.cat(
            [unit(strip, steps, k % 2 == 0 and not masked) for k, unit in enumerate(self.bank, 1)],
            1,
        )
        y = torch.maximum(y, y.index_select(0, steps.earlier))
        y = self.second(steps.to_strip(self.first(steps.to_strip(y), steps)), steps)
        return layer.run(self.rnn, self.highways(self.widen(x + y)), steps, plain)
