"""Whisper's transformer layers. Each has the children of transformers' own."""

from typing import Any

from torch import Tensor, nn

from halfstep.models.replacement import Replacement
from halfstep.ops import multi_head
from halfstep.ops.linear import linear, project
from halfstep.ops.norm import add_norm
from halfstep.runtime.fast_paths import compilable


class Attention(Replacement):
    """Attention to its own input, or to the encoder's output."""

    def __init__(self, original: Any, is_causal: bool = False) -> None:
        super().__init__(original)
        self.heads = original.num_heads
        self.is_causal = is_causal
        self.weight_dropout = nn.Dropout(original.dropout)

    def forward(
        self, x: Tensor, memory: Tensor | None = None, key_bias: Tensor | None = None
    ) -> Tensor:
        """Transform ``(batch, length, width)``. ``key_bias (keys,)`` is added to the scores."""
        if memory is None:
            projections = project(x, self.q_proj, self.k_proj, self.v_proj)
        else:
            projections = [linear(x, self.q_proj), *project(memory, self.k_proj, self.v_proj)]
        context = multi_head.attend(
            projections,
            self.heads,
            key_bias=key_bias,
            dropout=self.weight_dropout.p if self.training else 0.0,
            is_causal=self.is_causal,
        )
        return linear(context, self.out_proj)


class _Layer(Replacement):
    """What the encoder's and the decoder's layers share."""

    def __init__(self, original: Any, is_causal: bool) -> None:
        super().__init__(original)
        self.self_attn = Attention(original.self_attn, is_causal)
        self.dropout = nn.Dropout(original.dropout)
        self.activation_dropout = nn.Dropout(original.activation_dropout)

    def _add_and_feed_forward(self, x: Tensor, attended: Tensor) -> Tensor:
        norm = self.final_layer_norm
        x, normed = add_norm(norm, x, attended, dropout=self.dropout, reader=self.fc1)
        hidden = self.activation_dropout(self.activation_fn(linear(normed, self.fc1)))
        output: Tensor = x + self.dropout(linear(hidden, self.fc2))
        return output


class EncoderLayer(_Layer):
    """Self-attention, and a feed-forward block."""

    def __init__(self, original: Any) -> None:
        super().__init__(original, is_causal=False)

    @compilable
    def forward(self, x: Tensor, key_bias: Tensor | None) -> Tensor:
        """Transform ``(batch, positions, width)``."""
        x, normed = add_norm(self.self_attn_layer_norm, x, reader=self.self_attn)
        return self._add_and_feed_forward(x, self.self_attn(normed, key_bias=key_bias))


class DecoderLayer(_Layer):
    """Causal self-attention, attention to the encoder's output, and a feed-forward block."""

    def __init__(self, original: Any) -> None:
        super().__init__(original, is_causal=True)
        self.encoder_attn = Attention(original.encoder_attn)

    @compilable
    def forward(self, x: Tensor, memory: Tensor, key_bias: Tensor | None) -> Tensor:
        """Transform ``(batch, tokens, width)``, given ``memory (batch, positions, width)``."""
        x, normed = add_norm(self.self_attn_layer_norm, x, reader=self.self_attn)
        x, normed = add_norm(
            self.encoder_attn_layer_norm,
            x,
            self.self_attn(normed),
            dropout=self.dropout,
            reader=self.encoder_attn,
        )
        return self._add_and_feed_forward(x, self.encoder_attn(normed, memory, key_bias))
