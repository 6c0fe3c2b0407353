"""The Conformer encoder (Gulati et al., 2020) with a CTC head.

Between attention and convolution the frames are packed, ``(frames, width)``, so the matmuls never
see padding and an utterance's output does not depend on what shares its batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.subsampling import Subsampling, subsampled_length
from halfstep.ops.depthwise import DepthwiseConv
from halfstep.ops.dropout import Dropout
from halfstep.ops.fusion import can_fuse, can_launch, has_tensor_cores
from halfstep.ops.linear import linear
from halfstep.ops.norm import Normed, add_norm, layer_norm
from halfstep.ops.packing import Packing
from halfstep.runtime import cpu_compilation
from halfstep.runtime.autocast import softmax, to_autocast_dtype
from halfstep.runtime.cuda.kernels import TRITON_ATTENTION
from halfstep.runtime.fast_paths import FastPath, compilable
from halfstep.runtime.trees import widen

FUSED = FastPath("fused attention")

_MAX_TIMESCALE = 10_000
_LARGEST_KERNEL_HEAD = 64
_MOST_HIDDEN_THAT_GAINS_ON_A_CPU = 256


@dataclass(frozen=True)
class ConformerConfig:
    """The sizes of a Conformer. The defaults are snowfall's."""

    bands: int = 80
    """Mel bands of the input."""
    front_channels: int = 256
    """Channels of the subsampling convolutions."""
    width: int = 256
    layers: int = 12
    heads: int = 4
    hidden: int = 2048
    """The width inside the feed-forward modules."""
    kernel: int = 31
    """Taps of the depthwise convolution."""
    dropout: float = 0.1


def relative_positions(time: int, width: int, device: torch.device) -> Tensor:
    """Make sinusoids of distances ``time - 1`` down to ``1 - time``: ``(2 * time - 1, width)``."""
    distances = torch.arange(time - 1, -time, -1, device=device, dtype=torch.float32)
    log_increment = -math.log(_MAX_TIMESCALE) / width
    frequencies = torch.exp(torch.arange(0, width, 2, device=device) * log_increment)
    angles = distances[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


class FeedForward(nn.Module):
    """Two linear layers with a SiLU between them."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.up = nn.Linear(config.width, config.hidden)
        self.dropout = Dropout(config.dropout)
        self.down = nn.Linear(config.hidden, config.width)

    def forward(self, x: Tensor) -> Tensor:
        """Transform packed ``(frames, width)``, which has been through ``norm``."""
        if can_fuse(x, self.up, self.dropout, self.down) and has_tensor_cores(x):
            return self._in_triton(x)
        output: Tensor = self.down(self.dropout.after_activation("silu", self.up(x)))
        return output

    def _in_triton(self, x: Tensor) -> Tensor:
        from halfstep.ops.dropout_kernels import draw_mask
        from halfstep.ops.feed_forward_kernels import FusedFeedForward

        inputs = to_autocast_dtype(
            x, self.up.weight, self.up.bias, self.down.weight, self.down.bias
        )
        output: Tensor = FusedFeedForward.apply(*inputs, draw_mask(self.dropout, x.device))  # type: ignore[no-untyped-call]
        return output


class Attention(nn.Module):
    """Self-attention with Transformer-XL's relative positions.

    Query ``i`` scores key ``j`` with
    ``(query[i] + content_bias) . key[j] + (query[i] + position_bias) . position[i - j]``.
    """

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.head_size = config.width // config.heads
        self.norm = nn.LayerNorm(config.width)
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.position = nn.Linear(config.width, config.width, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(config.heads, 1, 1, self.head_size))
        self.position_bias = nn.Parameter(torch.zeros(config.heads, 1, 1, self.head_size))
        self.out = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, positions: Tensor, packing: Packing, fused: bool) -> Tensor:
        """Transform packed ``(frames, width)``, which has been through ``norm``.

        ``positions`` comes from ``relative_positions``.
        """
        qkv = linear(x, self.qkv).view(-1, 3, self.heads, self.head_size)
        position_keys = self.position(positions).view(-1, self.heads, self.head_size)
        fits_kernel = self.head_size <= _LARGEST_KERNEL_HEAD and qkv.dtype == position_keys.dtype
        if can_launch(qkv) and has_tensor_cores(qkv) and fits_kernel and TRITON_ATTENTION.is_on:
            from halfstep.ops.relative_attention_kernels import RelativeAttention

            biases = (self.content_bias, self.position_bias)
            context = RelativeAttention.apply(qkv, position_keys, *biases, packing)  # type: ignore[no-untyped-call]
        else:
            context = self._attend(qkv, position_keys, packing, fused)
        return linear(context.flatten(1), self.out)

    def _attend(self, qkv: Tensor, position_keys: Tensor, packing: Packing, fused: bool) -> Tensor:
        """Map ``(frames, 3, heads, size)`` to ``(frames, heads, size)``, on the padded batch."""
        qkv = packing.pad(qkv)
        query, key, value = qkv.permute(2, 3, 0, 1, 4).contiguous()  # (heads, batch, time, size)
        query = query * self.head_size**-0.5  # before the matmul, which could overflow fp16

        position_scores = self._position_scores(query, position_keys)
        query = query + self.content_bias.to(query.dtype)
        padding_mask = torch.where(packing.masked_keys[:, None], -math.inf, query.new_zeros(()))
        if fused:
            context = F.scaled_dot_product_attention(
                query, key, value, attn_mask=position_scores + padding_mask, scale=1.0
            )
        else:
            context = _attention_weights(query, key, position_scores, padding_mask) @ value
        return packing.pack(context.permute(1, 2, 0, 3))

    def _position_scores(self, query: Tensor, position_keys: Tensor) -> Tensor:
        """Score each key by its distance from each query: ``(heads, batch, time, time)``."""
        heads, batch, time, _ = query.shape
        query = query + self.position_bias.to(query.dtype)
        by_distance = query.flatten(1, 2) @ position_keys.permute(1, 2, 0)
        by_distance = by_distance.view(heads, batch, time, -1)
        if self.training and query.is_cpu:
            return _strided_shift(by_distance)
        return _relative_shift(by_distance)


def _attention_weights(
    query: Tensor, key: Tensor, position_scores: Tensor, padding_mask: Tensor
) -> Tensor:
    """Compute the softmax of the content scores, the position scores and the mask."""
    if not cpu_compilation.is_active():
        return softmax((query @ key.mT).add_(position_scores).add_(padding_mask))

    # Here the matmul adds the mask. A compiled softmax that added it would take thrice as long.
    heads, batch, time, _ = query.shape
    mask_of_each_head = padding_mask.repeat(heads, 1, 1)
    scores = torch.baddbmm(mask_of_each_head, query.flatten(0, 1), key.flatten(0, 1).mT)
    scores.add_(position_scores.flatten(0, 1))
    return softmax(scores).view(heads, batch, time, time)


def _relative_shift(by_distance: Tensor) -> Tensor:
    """View ``(..., query, 2 * time - 1)`` scores by distance as ``(..., query, key)``."""
    time = by_distance.shape[-2]
    if time == 1:
        return by_distance
    # With rows that are one element shorter, each query's row starts one distance earlier.
    shifted = by_distance.flatten(-2)[..., time - 1 : -1]
    return torch.unflatten(shifted, -1, (time, 2 * time - 2))[..., :time]


def _strided_shift(by_distance: Tensor) -> Tensor:
    """Do as ``_relative_shift`` does, with half the copies in the backward pass.

    The tensor must be contiguous from the start of its storage. It is for training only, since an
    exported model would keep the strides of one length.
    """
    heads, batch, time, distances = by_distance.shape
    strides = (batch * time * distances, time * distances, distances - 1, 1)
    return by_distance.as_strided((heads, batch, time, time), strides, storage_offset=time - 1)


class Convolution(nn.Module):
    """A gated depthwise convolution between two pointwise layers.

    It is normalised by frame, not by batch, so that gradient accumulation does not change a step.
    """

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.gate = nn.Linear(config.width, 2 * config.width)
        self.depthwise = DepthwiseConv(config.width, config.kernel)
        self.depthwise_norm = nn.LayerNorm(config.width)
        self.out = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        """Transform packed ``(frames, width)``, which has been through ``norm``."""
        x = self.depthwise.on_packed(F.glu(linear(x, self.gate)), packing)
        x = layer_norm(self.depthwise_norm, x, activation="silu", reader=self.out)
        return linear(x, self.out)


class Block(nn.Module):
    """Attention and convolution, between two feed-forward modules of half weight.

    The block applies each module's ``norm``, so as to fuse it with the sum before it.
    """

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.feed_forward_in = FeedForward(config)
        self.attention = Attention(config)
        self.convolution = Convolution(config)
        self.feed_forward_out = FeedForward(config)
        self.norm = nn.LayerNorm(config.width)
        self.dropout = Dropout(config.dropout)

    @compilable
    def forward(self, x: Tensor, positions: Tensor, packing: Packing, fused: bool) -> Tensor:
        """Transform packed ``(frames, width)``."""
        x, normed = add_norm(self.feed_forward_in.norm, x, reader=self.feed_forward_in)
        branch = self.feed_forward_in(normed)
        x, normed = self._add(x, branch, scale=0.5, reader=self.attention)
        branch = self.attention(normed, positions, packing, fused)
        x, normed = self._add(x, branch, scale=1.0, reader=self.convolution)
        branch = self.convolution(normed, packing)
        x, normed = self._add(x, branch, scale=1.0, reader=self.feed_forward_out)
        branch = self.feed_forward_out(normed)
        return add_norm(self.norm, x, branch, dropout=self.dropout, scale=0.5).output

    def _add(
        self, x: Tensor, branch: Tensor, scale: float, reader: FeedForward | Attention | Convolution
    ) -> Normed:
        """Add a module's output to the residual, and normalise the sum for the next module."""
        return add_norm(reader.norm, x, branch, dropout=self.dropout, scale=scale, reader=reader)


class Conformer(nn.Module):
    """Maps features to log-probabilities of ``classes`` units, of which 0 is CTC's blank."""

    def __init__(self, config: ConformerConfig, classes: int) -> None:
        super().__init__()
        self.config = config
        self.subsampling = Subsampling(config.bands, config.front_channels, config.width)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.head = nn.Linear(config.width, classes)

    @property
    def gains_by_compiling_on_a_cpu(self) -> bool:
        """Whether enough of a step lies outside the matmuls, which compiling leaves as they are."""
        return self.config.hidden <= _MOST_HIDDEN_THAT_GAINS_ON_A_CPU

    @property
    def heads(self) -> list[nn.Linear]:
        """The layers that have an output for each class."""
        return [self.head]

    def forward(self, features: Tensor, lengths: Sequence[int] | Packing) -> tuple[Tensor, Any]:
        """Map ``(batch, time, bands)`` to ``(batch, time / 4, classes)``, with the new lengths."""
        packing, frames = self.packing_of(lengths, features.device)
        return packing.pad(self.head(self.encode(features, packing)).log_softmax(-1)), frames

    @staticmethod
    def packing_of(lengths: Sequence[int] | Packing, device: torch.device) -> tuple[Packing, Any]:
        """Give the packing of the subsampled frames, and their lengths.

        For a list of lengths those are a list. In its place may stand that packing already, and
        then they are its tensor.
        """
        if isinstance(lengths, Packing):
            return lengths, lengths.lengths
        lengths = [subsampled_length(length) for length in lengths]
        return Packing.of(lengths, device), lengths

    def encode(self, features: Tensor, packing: Packing) -> Tensor:
        """Map ``(batch, time, bands)`` to packed ``(frames, width)``, which the head takes."""
        width = self.config.width
        x = widen(self.subsampling(features, packing)) * math.sqrt(width)
        x = self.dropout(x)
        positions = relative_positions(packing.time, width, x.device).to(features.dtype)
        for block in self.blocks:
            x = block(x, positions, packing, FUSED.is_on)
        states: Tensor = self.dropout(x)
        return states
