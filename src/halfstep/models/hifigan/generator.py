"""HiFi-GAN's generator, which is also the decoder of VITS, with the original's weight names."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.hifigan.layers import (
    SLOPE,
    Convolution,
    Norm,
    Upsampling,
    as_image,
    weights_of,
)
from halfstep.ops.dtypes import at_least_fp32

_OUTER_KERNEL = 7
_LAST_SLOPE = 0.01


@dataclass(frozen=True, kw_only=True)
class GeneratorConfig:
    """The generator's sizes. The defaults are those of V1."""

    channels: int = 512
    """Before the first stage. Each stage halves them."""
    factors: tuple[int, ...] = (8, 8, 2, 2)
    """By how much each stage upsamples."""
    upsampling_kernels: tuple[int, ...] = (16, 16, 4, 4)
    block_type: Literal[1, 2] = 1
    """In type 1, an undilated convolution follows each dilated one."""
    block_kernels: tuple[int, ...] = (3, 7, 11)
    """A stage has one residual block for each."""
    block_dilations: tuple[tuple[int, ...], ...] = ((1, 3, 5), (1, 3, 5), (1, 3, 5))

    @property
    def hop(self) -> int:
        """The samples that it makes of one frame."""
        return math.prod(self.factors)


class PairedBlock(nn.Module):
    """A residual block of type 1."""

    def __init__(self, channels: int, size: int, dilations: tuple[int, ...], norm: Norm) -> None:
        super().__init__()
        self.convs1 = nn.ModuleList(
            Convolution(channels, channels, size, dilation=dilation, norm=norm)
            for dilation in dilations
        )
        self.convs2 = nn.ModuleList(
            Convolution(channels, channels, size, norm=norm) for _ in dilations
        )

    def forward(self, x: Tensor) -> Tensor:
        """Add each pair's result to its input."""
        weights = weights_of([*self.convs1, *self.convs2])
        for dilated, plain in zip(self.convs1, self.convs2, strict=True):
            hidden = dilated(F.leaky_relu(x, SLOPE), weights[dilated])
            x = x + plain(F.leaky_relu(hidden, SLOPE), weights[plain])
        return x


class SingleBlock(nn.Module):
    """A residual block of type 2."""

    def __init__(self, channels: int, size: int, dilations: tuple[int, ...], norm: Norm) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            Convolution(channels, channels, size, dilation=dilation, norm=norm)
            for dilation in dilations
        )

    def forward(self, x: Tensor) -> Tensor:
        """Add each convolution's result to its input."""
        weights = weights_of(self.convs)
        for dilated in self.convs:
            x = x + dilated(F.leaky_relu(x, SLOPE), weights[dilated])
        return x


class Generator(nn.Module):
    """Turns frames into samples, by transposed convolutions and residual blocks.

    Args:
        config: Its sizes.
        inputs: The channels of a frame.
        speaker_channels: The size of a speaker's embedding, if it takes one.
        norm: Of the stages' convolutions: ``"weight"`` or ``"none"``.
        plain_ends: As in VITS, the first and last convolution have no norm, and the last no bias.
    """

    def __init__(
        self,
        config: GeneratorConfig,
        inputs: int,
        *,
        speaker_channels: int = 0,
        norm: Norm = "weight",
        plain_ends: bool = False,
    ) -> None:
        super().__init__()
        self.config = config
        end_norm: Norm = "none" if plain_ends else norm
        block = PairedBlock if config.block_type == 1 else SingleBlock
        channels = config.channels
        self.conv_pre = Convolution(inputs, channels, _OUTER_KERNEL, norm=end_norm)
        self.ups = nn.ModuleList()
        self.resblocks = nn.ModuleList()
        for factor, size in zip(config.factors, config.upsampling_kernels, strict=True):
            self.ups.append(Upsampling(channels, channels // 2, size, factor, norm))
            channels //= 2
            for kernel, dilations in zip(config.block_kernels, config.block_dilations, strict=True):
                self.resblocks.append(block(channels, kernel, dilations, norm))
        self.conv_post = Convolution(channels, 1, _OUTER_KERNEL, bias=not plain_ends, norm=end_norm)
        self.cond = None
        if speaker_channels:
            self.cond = Convolution(speaker_channels, config.channels, 1, norm="none")

    def forward(self, frames: Tensor, speaker: Tensor | None = None) -> Tensor:
        """Turn ``(batch, inputs, frames)`` into ``(batch, frames * hop)`` samples, in fp32.

        ``speaker`` is ``(batch, speaker_channels, 1)``.
        """
        x = self.conv_pre(frames)
        if self.cond is not None:
            x = x + self.cond(speaker)
        is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        is_exported = is_traced or torch.compiler.is_compiling()
        if not is_exported:  # other programs expect one-dimensional convolutions
            x = as_image(x)
        per_stage = len(self.config.block_kernels)
        for stage, upsample in enumerate(self.ups):
            x = upsample(F.leaky_relu(x, SLOPE))
            total = self.resblocks[stage * per_stage](x)
            for index in range(1, per_stage):
                total = total + self.resblocks[stage * per_stage + index](x)
            x = total / per_stage
        # In bf16 the samples would have 8 bits, whose noise swamps the gradient of quiet mel bands.
        with torch.autocast(x.device.type, enabled=False):
            x = self.conv_post(F.leaky_relu(x, _LAST_SLOPE).to(at_least_fp32(x.dtype)))
        return torch.tanh(x.flatten(1).float())
