"""WaveRNN's network: conditioning from mels, two GRUs and three linear layers on top.

Samples are flattened with time first, to ``(time * batch, width)``, where ``time = frames * hop``.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.wavernn import outputs
from halfstep.ops.conditioned_linear import conditioned_linear
from halfstep.ops.dtypes import at_least_fp32
from halfstep.ops.fusion import can_launch
from halfstep.ops.recurrent import padded
from halfstep.ops.recurrent.layer import Weights
from halfstep.ops.recurrent.steps import PackedSteps

MARGIN = 2
"""Frames on each side that condition, but get no samples."""

AUX_PARTS = 4
"""The auxiliary features have a part for the embedding, the second GRU, ``fc1`` and ``fc2``."""

_WINDOW = 2 * MARGIN + 1


@dataclass(frozen=True)
class WaveRnnConfig:
    """The sizes of a WaveRNN. The defaults are fatchord's."""

    factors: tuple[int, ...] = (5, 5, 11)
    """The upsampling factors from frames to samples."""
    mode: Literal["raw", "mol"] = "mol"
    """What is predicted: one of ``2^bits`` classes, or a mixture of logistics."""
    bits: int = 9
    mu_law: bool = True
    """For ``raw``, like ``bits``."""
    rnn: int = 512
    """The width of both GRUs."""
    dense: int = 512
    """The width of the linear layers on top."""
    channels: int = 128
    """The width of the conditioning network."""
    blocks: int = 10
    """Its residual blocks."""
    aux: int = 128
    """The auxiliary features that it gives for each frame."""

    @property
    def hop(self) -> int:
        """The samples in a frame."""
        return math.prod(self.factors)

    @property
    def label_bits(self) -> int:
        """The bits to which the training samples are quantised."""
        return self.bits if self.mode == "raw" else outputs.MIXTURE_BITS

    @property
    def is_companded(self) -> bool:
        """Whether the network reads and predicts samples under mu-law."""
        return self.mode == "raw" and self.mu_law


class Residual(nn.Module):
    """A residual block of two pointwise convolutions, which run as linear layers."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(channels, channels, kernel_size=1, bias=False)
        self.conv2 = nn.Conv1d(channels, channels, kernel_size=1, bias=False)
        self.norm1 = nn.BatchNorm1d(channels)
        self.norm2 = nn.BatchNorm1d(channels)

    def forward(self, x: Tensor) -> Tensor:
        """Transform ``(frames * batch, channels)``."""
        hidden = self.norm1(F.linear(x, self.conv1.weight[..., 0])).relu()
        output: Tensor = x + self.norm2(F.linear(hidden, self.conv2.weight[..., 0]))
        return output


class Conditioning(nn.Module):
    """A ResNet that gives each frame's auxiliary features, and the filters that upsample mels."""

    def __init__(self, config: WaveRnnConfig, bands: int) -> None:
        super().__init__()
        self.factors = config.factors
        self.conv_in = nn.Conv1d(bands, config.channels, kernel_size=_WINDOW, bias=False)
        self.norm = nn.BatchNorm1d(config.channels)
        self.blocks = nn.Sequential(*(Residual(config.channels) for _ in range(config.blocks)))
        self.conv_out = nn.Conv1d(config.channels, config.aux, kernel_size=1)
        filter_taps = [2 * factor + 1 for factor in config.factors]
        moving_averages = [torch.full((1, 1, 1, taps), 1 / taps) for taps in filter_taps]
        self.filters = nn.ParameterList(moving_averages)

    def forward(self, mels: Tensor) -> tuple[Tensor, Tensor]:
        """Map ``(batch, frames + 4, bands)`` to each frame's window of mels, and its features.

        They are ``(frames, batch, bands, 5)`` and ``(frames, batch, aux)``.
        """
        windows = mels.unfold(1, _WINDOW, 1).transpose(0, 1)
        frames, batch, _, _ = windows.shape
        x = F.linear(windows.flatten(0, 1).flatten(1), self.conv_in.weight.flatten(1))
        if len(x) == 1:
            x = x.expand(2, -1)  # batch statistics need two rows
        x = self.blocks(self.norm(x).relu())
        x = F.linear(x, self.conv_out.weight[..., 0], self.conv_out.bias)
        return windows, x[: frames * batch].unflatten(0, (frames, batch))

    def upsampling_basis(self) -> Tensor:
        """Express each sample's mel as a mix of its frame's window: ``(hop, 5)``.

        The upsampling is linear and the same for all bands, so it is run on five impulses only.
        """
        with torch.autocast(self.conv_in.weight.device.type, enabled=False):
            x = self.conv_in.weight.new_ones(_WINDOW).diag()
            for factor, weight in zip(self.factors, self.filters, strict=True):
                x = F.pad(x.repeat_interleave(factor, 1), (factor, factor))
                x = (x.unfold(1, 2 * factor + 1, 1) * weight.flatten()).sum(2)
        middle_frame = x.chunk(_WINDOW, 1)[MARGIN]
        return middle_frame.T


class ConditionedLinear(nn.Linear):
    """A linear layer whose last inputs are a frame's auxiliary features."""

    def forward(self, input: Tensor, by_frame: Tensor | None = None) -> Tensor:
        """Apply the layer. The features are in ``input``, or in ``(frames, 1, batch, aux / 4)``."""
        if by_frame is None:
            return super().forward(input)
        return conditioned_linear(input, by_frame, self.weight, self.bias)


class WaveRnn(nn.Module):
    """A vocoder that predicts each sample from those before it and from the mels."""

    def __init__(self, config: WaveRnnConfig, bands: int) -> None:
        super().__init__()
        self.config = config
        self.use_reference = False
        """Whether to run the reference implementation, which is made of PyTorch's own layers."""
        aux = config.aux // AUX_PARTS
        output_size = 2**config.bits if config.mode == "raw" else outputs.MIXTURE_OUTPUTS
        self.conditioning = Conditioning(config, bands)
        self.embed = nn.Linear(1 + bands + aux, config.rnn)
        self.rnn1 = nn.GRU(config.rnn, config.rnn)
        self.rnn2 = nn.GRU(config.rnn + aux, config.rnn)
        self.fc1 = ConditionedLinear(config.rnn + aux, config.dense)
        self.fc2 = ConditionedLinear(config.dense + aux, config.dense)
        self.fc3 = nn.Linear(config.dense, output_size)

    def forward(self, samples: Tensor, mels: Tensor, fixed_shapes: bool = False) -> Tensor:
        """Predict the sample after each of ``samples (batch, time)``: ``(time, batch, outputs)``.

        ``mels`` is ``(batch, time / hop + 4, bands)``. ``fixed_shapes`` says that the pass is for a
        CUDA graph, where the GRUs' Triton kernels pay.
        """
        batch, time = samples.shape
        with torch.autocast(mels.device.type, enabled=False):  # it is cheap, and sensitive
            windows, aux = self.conditioning(mels)
        upsampled = self.conditioning.upsampling_basis() @ windows.flatten(1, 2).mT
        embed_aux, rnn2_aux, fc1_aux, fc2_aux = aux[:, None].chunk(AUX_PARTS, 3)

        samples = samples.T[..., None].to(upsampled.dtype)
        inputs = torch.cat([samples, upsampled.view(time, batch, -1)], 2)
        inputs = self._append_features(inputs, embed_aux)
        x = self.embed(inputs)
        uses_kernels = fixed_shapes and can_launch(x, self.rnn1, self.rnn2)
        if self.use_reference or not (x.is_cpu or uses_kernels):  # a GPU has cuDNN
            x = x + _run_pytorch_gru(self.rnn1, x, batch)
            x = x + _run_pytorch_gru(self.rnn2, self._append_features(x, rnn2_aux), batch)
            x = self.fc1(self._append_features(x, fc1_aux)).relu_()
            x = self.fc2(self._append_features(x, fc2_aux)).relu_()
        else:
            unroll = partial(_unroll, batch=batch, uses_kernels=uses_kernels)
            rnn1 = Weights.of(self.rnn1, "_l0")
            rnn2 = Weights.of(self.rnn2, "_l0")
            # The projected inputs are the largest tensors here, so no variable keeps them alive.
            x += unroll(rnn1, F.linear(inputs, *self.fold_embedding_into_rnn1()))
            x = x + unroll(
                rnn2, conditioned_linear(x, rnn2_aux, rnn2.input_weight, rnn2.input_bias)
            )
            x = self.fc1(x, fc1_aux).relu_()
            x = self.fc2(x, fc2_aux).relu_()
        output: Tensor = self.fc3(x).view(time, batch, -1)
        return output

    def _append_features(self, x: Tensor, by_frame: Tensor) -> Tensor:
        """Put each frame's features, ``(frames, 1, batch, aux / 4)``, beside all of its samples."""
        by_sample = by_frame.to(x.dtype).expand(-1, self.config.hop, -1, -1)
        frames, hop, batch, _ = by_sample.shape
        return torch.cat([x.view(frames, hop, batch, -1), by_sample], 3).flatten(0, 2)

    def fold_embedding_into_rnn1(self) -> tuple[Tensor, Tensor]:
        """Compute the first GRU's input weight and bias for the embedding's far narrower input."""
        rnn1 = Weights.of(self.rnn1, "_l0")
        with torch.autocast(rnn1.input_weight.device.type, enabled=False):
            return rnn1.input_weight @ self.embed.weight, rnn1.project(self.embed.bias)

    def nll(self, labels: Tensor, mels: Tensor, fixed_shapes: bool = False) -> Tensor:
        """Compute the negative log-likelihood of each label but the first: ``(time, batch)``.

        ``labels`` is ``(batch, time + 1)``.
        """
        values = outputs.labels_to_values(labels, self.config.label_bits)
        values = values.to(at_least_fp32(self.fc3.weight.dtype))
        predicted = self(values[:, :-1], mels, fixed_shapes)
        if self.config.mode == "mol":
            return outputs.mixture_nll(predicted, values[:, 1:].T)
        targets = labels[:, 1:].T
        nll = F.cross_entropy(predicted.flatten(0, 1), targets.flatten(), reduction="none")
        return nll.view(targets.shape)


def _unroll(gru: Weights, projected: Tensor, batch: int, uses_kernels: bool) -> Tensor:
    """Map ``(time * batch, 3 * width)`` to the hidden states, ``(time * batch, width)``."""
    time = len(projected) // batch
    if uses_kernels:
        return padded.unroll(gru, projected.view(time, batch, -1)).flatten(0, 1)
    return gru.unroll(projected, PackedSteps([time] * batch, projected.device))


def _run_pytorch_gru(gru: nn.GRU, x: Tensor, batch: int) -> Tensor:
    """Map ``(time * batch, inputs)`` to ``(time * batch, width)``, in the same dtype."""
    hidden: Tensor = gru(x.view(len(x) // batch, batch, -1))[0]
    return hidden.flatten(0, 1).to(x.dtype)
