"""The network: conditioning from mels, two GRUs and three layers on top."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.wavernn import outputs
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import Steps

MARGIN = 2
"""Frames on each side that condition, but get no samples."""


@dataclass(frozen=True)
class WaveRnnConfig:
    """The defaults are fatchord's."""

    factors: tuple[int, ...] = (5, 5, 11)
    mode: Literal["raw", "mol"] = "mol"
    bits: int = 9
    mu_law: bool = True
    """For ``raw``, like ``bits``."""
    rnn: int = 512
    dense: int = 512
    channels: int = 128
    blocks: int = 10
    aux: int = 128

    @property
    def hop(self) -> int:
        return math.prod(self.factors)

    @property
    def label_bits(self) -> int:
        return self.bits if self.mode == "raw" else outputs.MIXTURE_BITS

    @property
    def is_companded(self) -> bool:
        return self.mode == "raw" and self.mu_law


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv1d(channels, channels, 1, bias=False) for _ in range(2))
        self.norm1, self.norm2 = nn.BatchNorm1d(channels), nn.BatchNorm1d(channels)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(F.linear(x, self.conv1.weight[..., 0])).relu()
        out: Tensor = x + self.norm2(F.linear(y, self.conv2.weight[..., 0]))
        return out


class Conditioning(nn.Module):
    def __init__(self, shape: WaveRnnConfig, bands: int) -> None:
        super().__init__()
        self.factors = shape.factors
        self.conv_in = nn.Conv1d(bands, shape.channels, 2 * MARGIN + 1, bias=False)
        self.norm = nn.BatchNorm1d(shape.channels)
        self.blocks = nn.Sequential(*(Residual(shape.channels) for _ in range(shape.blocks)))
        self.conv_out = nn.Conv1d(shape.channels, shape.aux, 1)
        averages = (torch.full((1, 1, 1, 2 * s + 1), 1 / (2 * s + 1)) for s in shape.factors)
        self.filters = nn.ParameterList(averages)

    def forward(self, mels: Tensor) -> tuple[Tensor, Tensor]:
        """``(batch, frames + 4, bands)`` to each frame's window of mels, and its features.

        They are ``(frames, batch, bands, 5)`` and ``(frames, batch, aux)``.
        """
        windows = mels.unfold(1, 2 * MARGIN + 1, 1).transpose(0, 1)
        x = F.linear(windows.flatten(0, 1).flatten(1), self.conv_in.weight.flatten(1))
        x = x.expand(2, -1) if len(x) == 1 else x  # batch statistics need two
        x = F.linear(
            self.blocks(self.norm(x).relu()), self.conv_out.weight[..., 0], self.conv_out.bias
        )
        return windows, x[: windows[..., 0, 0].numel()].unflatten(0, windows.shape[:2])

    def basis(self) -> Tensor:
        """``(hop, 5)``: each sample's mel as a mix of five frames.

        The upsampling is linear and the same for all bands, so it is run on five impulses only.
        """
        with torch.autocast(self.conv_in.weight.device.type, enabled=False):
            x = self.conv_in.weight.new_ones(2 * MARGIN + 1).diag()
            for factor, weight in zip(self.factors, self.filters, strict=True):
                x = F.pad(x.repeat_interleave(factor, 1), (factor, factor))
                x = (x.unfold(1, 2 * factor + 1, 1) * weight.flatten()).sum(2)
        return x.chunk(2 * MARGIN + 1, 1)[MARGIN].T


class _PlusFrames(torch.autograd.Function):
    """Adds ``(frames, 1, batch, width)`` to ``(frames * hop * batch, width)``, in place. Autograd
    would copy the whole gradient, as it does for any write through a view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, by_frame: Tensor) -> Tensor:
        ctx.shape = len(by_frame), -1, *by_frame.shape[2:]
        ctx.mark_dirty(x)
        x.view(ctx.shape).add_(by_frame)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.reshape(ctx.shape).sum(1, keepdim=True)


def _conditioned(x: Tensor, by_frame: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A linear layer on each sample beside its frame, whose part is computed once a frame."""
    own, shared = weight.split([x.shape[1], by_frame.shape[3]], 1)
    parts = F.linear(x, own), F.linear(by_frame, shared, bias)
    out: Tensor = _PlusFrames.apply(*parts)  # type: ignore[no-untyped-call]
    return out


class Dense(nn.Linear):
    def forward(self, input: Tensor, by_frame: Tensor | None = None) -> Tensor:
        if by_frame is None:
            return super().forward(input)
        return _conditioned(input, by_frame, self.weight, self.bias)


class WaveRnn(nn.Module):
    def __init__(self, shape: WaveRnnConfig, bands: int) -> None:
        super().__init__()
        self.shape, aux = shape, shape.aux // 4
        self.plain = False
        """Use the stock GRUs."""
        self.conditioning = Conditioning(shape, bands)
        self.embed = nn.Linear(1 + bands + aux, shape.rnn)
        self.rnn1, self.rnn2 = nn.GRU(shape.rnn, shape.rnn), nn.GRU(shape.rnn + aux, shape.rnn)
        self.fc1, self.fc2 = (
            Dense(shape.rnn + aux, shape.dense),
            Dense(shape.dense + aux, shape.dense),
        )
        self.fc3 = nn.Linear(
            shape.dense, 2**shape.bits if shape.mode == "raw" else outputs.MIXTURE_OUTPUTS
        )

    def forward(self, samples: Tensor, mels: Tensor) -> Tensor:
        """``(batch, time)`` and ``(batch, time / hop + 4, bands)`` to ``(time, batch, out)``."""
        (batch, time), hop = samples.shape, self.shape.hop
        with torch.autocast(mels.device.type, enabled=False):  # it is cheap, and sensitive
            windows, aux = self.conditioning(mels)
        upsampled = self.conditioning.basis() @ windows.flatten(1, 2).mT
        a1, a2, a3, a4 = aux[:, None].chunk(4, 3)

        def beside(x: Tensor, by_frame: Tensor) -> Tensor:
            by_sample = by_frame.to(x.dtype).expand(-1, hop, -1, -1)
            return torch.cat([x.view(*by_sample.shape[:3], -1), by_sample], 3).flatten(0, 2)

        first = [samples.T[..., None].to(upsampled.dtype), upsampled.view(time, batch, -1)]
        inputs, steps = beside(torch.cat(first, 2), a1), Steps([time] * batch, mels.device)
        x = self.embed(inputs)
        if self.plain or not x.is_cpu:
            x = x + self.rnn1(x.view(time, batch, -1))[0].flatten(0, 1).to(x.dtype)
            x = x + self.rnn2(beside(x, a2).view(time, batch, -1))[0].flatten(0, 1).to(x.dtype)
            x = self.fc2(beside(self.fc1(beside(x, a3)).relu_(), a4)).relu_()
        else:
            lower, upper = (Weights.of(gru, "_l0") for gru in (self.rnn1, self.rnn2))
            x += lower.recur(F.linear(inputs, *self.through_embedding()), steps)
            x = x + upper.recur(_conditioned(x, a2, upper.input, upper.input_bias), steps)
            x = self.fc2(self.fc1(x, a3).relu_(), a4).relu_()
        out: Tensor = self.fc3(x).view(time, batch, -1)
        return out

    def through_embedding(self) -> tuple[Tensor, Tensor]:
        """The first GRU's input weight and bias for the embedding's own, far narrower, input."""
        gru = Weights.of(self.rnn1, "_l0")
        with torch.autocast(gru.input.device.type, enabled=False):
            return gru.input @ self.embed.weight, gru.project(self.embed.bias)

    def nll(self, labels: Tensor, mels: Tensor) -> Tensor:
        """Of each of ``labels (batch, frames * hop + 1)`` but the first: ``(time, batch)``."""
        values = outputs.as_input(labels, self.shape.label_bits).to(self.fc3.weight.dtype)
        predicted = self(values[:, :-1], mels)
        if self.shape.mode == "mol":
            return outputs.mixture_nll(predicted, values[:, 1:].T)
        targets = labels[:, 1:].T
        nll = F.cross_entropy(predicted.flatten(0, 1), targets.flatten(), reduction="none")
        return nll.view(targets.shape)
