"""The text encoder: a Transformer with windowed relative positions, which gives the prior."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.vits.config import VitsConfig
from halfstep.models.vits.layers import ChannelNorm, Fp32Conv, Gaussian
from halfstep.ops.dropout import Dropout
from halfstep.ops.dtypes import at_least_fp32

_PADDING_SCORE = -1e4


class RelativeAttention(nn.Module):
    """Self-attention in which keys and values get an embedding of their distance from the query.

    That is the scheme of Shaw et al. (2018), except that a distance past the window adds nothing.
    All heads share the embeddings.
    """

    def __init__(self, config: VitsConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.head_size = config.width // config.heads
        self.conv_q = nn.Conv1d(config.width, config.width, 1)
        self.conv_k = nn.Conv1d(config.width, config.width, 1)
        self.conv_v = nn.Conv1d(config.width, config.width, 1)
        self.conv_o = nn.Conv1d(config.width, config.width, 1)
        for projection in (self.conv_q, self.conv_k, self.conv_v):
            nn.init.xavier_uniform_(projection.weight)
        shape = (1, 2 * config.window + 1, self.head_size)
        self.emb_rel_k = nn.Parameter(torch.randn(shape) / math.sqrt(self.head_size))
        self.emb_rel_v = nn.Parameter(torch.randn(shape) / math.sqrt(self.head_size))
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor, distances: Tensor) -> Tensor:
        """Transform ``(batch, width, time)``. ``distances`` comes from ``one_hot_distances``."""
        query = self._split_heads(self.conv_q(x)) / math.sqrt(self.head_size)
        key = self._split_heads(self.conv_k(x))
        value = self._split_heads(self.conv_v(x))

        score_by_distance = query @ self.emb_rel_k[0].T
        scores = query @ key.transpose(2, 3)
        scores = scores + torch.einsum("bhqd,qkd->bhqk", score_by_distance, distances)
        scores = scores.masked_fill(mask.unsqueeze(1) == 0, _PADDING_SCORE)
        weights = self.dropout(scores.softmax(-1, dtype=at_least_fp32(scores.dtype)))

        weight_by_distance = torch.einsum("bhqk,qkd->bhqd", weights, distances)
        attended = weights @ value + weight_by_distance @ self.emb_rel_v[0]
        output: Tensor = self.conv_o(attended.transpose(2, 3).flatten(1, 2))
        return output

    def _split_heads(self, x: Tensor) -> Tensor:
        """Turn ``(batch, width, time)`` into ``(batch, heads, time, head size)``."""
        return x.reshape(x.shape[0], self.heads, self.head_size, -1).transpose(2, 3)


def one_hot_distances(mask: Tensor, window: int) -> Tensor:
    """Return ``(time, time, 2 * window + 1)``: a 1 at each key's distance from each query."""
    places = torch.arange(mask.shape[2], device=mask.device)
    in_window = torch.arange(-window, window + 1, device=mask.device)
    distances = places[None, :] - places[:, None]
    return (distances[:, :, None] == in_window).to(mask.dtype)


class FeedForward(nn.Module):
    """Two convolutions with a ReLU between them."""

    def __init__(self, config: VitsConfig) -> None:
        super().__init__()
        padding = config.kernel // 2
        self.conv_1 = nn.Conv1d(config.width, config.hidden, config.kernel, padding=padding)
        self.dropout = Dropout(config.dropout)
        self.conv_2 = nn.Conv1d(config.hidden, config.width, config.kernel, padding=padding)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Transform ``(batch, width, time)``."""
        hidden = self.dropout(F.relu(self.conv_1(x * mask)))
        output: Tensor = self.conv_2(hidden * mask.to(hidden.dtype))
        return output


class Transformer(nn.Module):
    """Layers of attention and convolution, each followed by its norm."""

    def __init__(self, config: VitsConfig) -> None:
        super().__init__()
        layers = range(config.layers)
        self.window = config.window
        self.attn_layers = nn.ModuleList(RelativeAttention(config) for _ in layers)
        self.norm_layers_1 = nn.ModuleList(ChannelNorm(config.width) for _ in layers)
        self.ffn_layers = nn.ModuleList(FeedForward(config) for _ in layers)
        self.norm_layers_2 = nn.ModuleList(ChannelNorm(config.width) for _ in layers)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Transform ``(batch, width, time)``."""
        distances = one_hot_distances(mask, self.window)
        for attention, first_norm, feed_forward, second_norm in zip(
            self.attn_layers, self.norm_layers_1, self.ffn_layers, self.norm_layers_2, strict=True
        ):
            x = first_norm(x + self.dropout(attention(x, mask, distances)))
            x = second_norm(x + self.dropout(feed_forward(x, mask)))
        return x * mask


class TextEncoder(nn.Module):
    """Gives each symbol a hidden state, and a distribution over the latents of its frames."""

    def __init__(self, config: VitsConfig) -> None:
        super().__init__()
        self.scale = math.sqrt(config.width)
        self.emb = nn.Embedding(config.symbols, config.width)
        nn.init.normal_(self.emb.weight, std=1 / self.scale)
        self.encoder = Transformer(config)
        self.proj = Fp32Conv(config.width, 2 * config.latent)

    def forward(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Gaussian]:
        """Turn ``(batch, symbols)`` ids into ``(batch, width, symbols)`` states and the prior."""
        embedded = self.emb(ids).transpose(1, 2) * self.scale
        hidden = self.encoder(embedded * mask, mask)
        return hidden, Gaussian.from_channels(self.proj(hidden) * mask)
