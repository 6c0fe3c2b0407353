"""The Conformer encoder (Gulati et al., 2020) with a CTC head.

Between attention and convolution the frames are packed, ``(frames, width)``, so the matrix products
never see padding and an utterance's output does not depend on what shares its batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.subsampling import Subsampling, subsampled_length
from halfstep.ops.depthwise import DepthwiseConv
from halfstep.ops.dropout import Dropout
from halfstep.ops.packing import Packing
from halfstep.runtime.autocast import softmax
from halfstep.runtime.fast_paths import FastPath, compilable
from halfstep.runtime.trees import widen

FUSED = FastPath("fused attention")


@dataclass(frozen=True)
class ConformerConfig:
    """The sizes of a Conformer. The defaults are snowfall's."""

    bands: int = 80
    front_channels: int = 256
    width: int = 256
    layers: int = 12
    heads: int = 4
    hidden: int = 2048
    kernel: int = 31
    dropout: float = 0.1


def relative_positions(time: int, width: int, device: torch.device) -> Tensor:
    """Sinusoids of the distances ``time - 1`` down to ``1 - time``: ``(2 * time - 1, width)``."""
    distances = torch.arange(time - 1, -time, -1, device=device, dtype=torch.float32)
    rates = torch.exp(torch.arange(0, width, 2, device=device) * (-math.log(10_000) / width))
    angles = distances[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


class FeedForward(nn.Module):
    def __init__(self, shape: ConformerConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(shape.width)
        self.up = nn.Linear(shape.width, shape.hidden)
        self.dropout = Dropout(shape.dropout)
        self.down = nn.Linear(shape.hidden, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(self.dropout.after("silu", self.up(self.norm(x))))
        return out


class Attention(nn.Module):
    """Self-attention with Transformer-XL's relative positions."""

    def __init__(self, shape: ConformerConfig) -> None:
        super().__init__()
        self.heads, self.head_size = shape.heads, shape.width // shape.heads
        self.norm = nn.LayerNorm(shape.width)
        self.qkv = nn.Linear(shape.width, 3 * shape.width)
        self.position = nn.Linear(shape.width, shape.width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(shape.heads, 1, 1, self.head_size))
        self.position_bias = nn.Parameter(torch.zeros(shape.heads, 1, 1, self.head_size))
        self.out = nn.Linear(shape.width, shape.width)

    def forward(self, x: Tensor, positions: Tensor, packing: Packing, fused: bool) -> Tensor:
        heads, batch, time = self.heads, packing.batch, packing.time
        qkv = packing.pad(self.qkv(self.norm(x))).view(batch, time, 3, heads, self.head_size)
        query, key, value = qkv.permute(2, 3, 0, 1, 4).contiguous()  # (heads, batch, time, size)
        query = query * self.head_size**-0.5  # before the product, which could overflow fp16

        distances = self.position(positions).view(-1, heads, self.head_size).permute(1, 2, 0)
        by_distance = (query + self.position_bias.to(query.dtype)).flatten(1, 2) @ distances
        by_place = _by_key(by_distance.view(heads, batch, time, -1))
        query = query + self.content_bias.to(query.dtype)
        hidden = torch.where(packing.is_padding[:, None], -math.inf, query.new_zeros(()))
        if fused:
            context = F.scaled_dot_product_attention(
                query, key, value, by_place + hidden, scale=1.0
            )
        else:
            context = softmax((query @ key.mT).add_(by_place).add_(hidden)) @ value
        out: Tensor = self.out(packing.pack(context.permute(1, 2, 0, 3)).flatten(1))
        return out


def _by_key(by_distance: Tensor) -> Tensor:
    """``(..., query, 2 * time - 1)`` scores by distance, viewed as ``(..., query, key)``."""
    time = by_distance.shape[-2]
    if time == 1:
        return by_distance
    shifted = by_distance.flatten(-2)[..., time - 1 : -1]
    return torch.unflatten(shifted, -1, (time, 2 * time - 2))[..., :time]


class Convolution(nn.Module):
    """Normalised by frame, not by batch, so that splitting a step does not change its update."""

    def __init__(self, shape: ConformerConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(shape.width)
        self.gate = nn.Linear(shape.width, 2 * shape.width)
        self.depthwise = DepthwiseConv(shape.width, shape.kernel)
        self.depthwise_norm = nn.LayerNorm(shape.width)
        self.out = nn.Linear(shape.width, shape.width)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        x = packing.pack(self.depthwise(packing.pad(F.glu(self.gate(self.norm(x))))))
        out: Tensor = self.out(F.silu(self.depthwise_norm(x)))
        return out


class Block(nn.Module):
    def __init__(self, shape: ConformerConfig) -> None:
        super().__init__()
        self.feed_forward_in = FeedForward(shape)
        self.attention = Attention(shape)
        self.convolution = Convolution(shape)
        self.feed_forward_out = FeedForward(shape)
        self.norm = nn.LayerNorm(shape.width)
        self.dropout = Dropout(shape.dropout)

    @compilable
    def forward(self, x: Tensor, positions: Tensor, packing: Packing, fused: bool) -> Tensor:
        x = x.add(self.dropout(self.feed_forward_in(x)), alpha=0.5)
        x = x + self.dropout(self.attention(x, positions, packing, fused))
        x = x + self.dropout(self.convolution(x, packing))
        x = x.add(self.dropout(self.feed_forward_out(x)), alpha=0.5)
        out: Tensor = self.norm(x)
        return out


class Conformer(nn.Module):
    """Features to log-probabilities of ``classes`` units, of which 0 is CTC's blank."""

    def __init__(self, shape: ConformerConfig, classes: int) -> None:
        super().__init__()
        self.shape = shape
        self.subsampling = Subsampling(shape.bands, shape.front_channels, shape.width)
        self.dropout = Dropout(shape.dropout)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.head = nn.Linear(shape.width, classes)

    def forward(self, features: Tensor, lengths: Sequence[int]) -> tuple[Tensor, list[int]]:
        """``(batch, time, bands)`` to ``(batch, time / 4, classes)``, with the new lengths."""
        lengths = [subsampled_length(length) for length in lengths]
        packing = Packing(lengths, features.device)
        x = self.dropout(widen(self.subsampling(features, packing)) * math.sqrt(self.shape.width))
        positions = relative_positions(packing.time, self.shape.width, x.device).to(features.dtype)
        for block in self.blocks:
            x = block(x, positions, packing, FUSED.is_on)
        return packing.pad(self.head(self.dropout(x)).log_softmax(-1)), lengths
