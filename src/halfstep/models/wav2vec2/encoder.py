"""wav2vec2's transformer on packed frames. Each part has the children of transformers' own."""

import math
import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.wav2vec2.replacement import Replacement
from halfstep.ops.dropout import Dropout
from halfstep.ops.grouped_convolution import grouped_convolution
from halfstep.ops.packing import Packing
from halfstep.runtime.autocast import softmax, to_autocast_dtype
from halfstep.runtime.fast_paths import compilable

_MOST_SCORES = 1 << 24
"""A CPU's fused attention has no dropout. Beyond this many scores it is used all the same, since
keeping them for the backward pass would take gigabytes."""


class PositionalConv(Replacement):
    """The positional embedding, which is a long grouped convolution."""

    def forward(self, x: Tensor) -> Tensor:
        """Transform ``(batch, time, width)``, which must be zero where it is padding."""
        x, weight = to_autocast_dtype(x, self.conv.weight)
        x = grouped_convolution(x, weight, self.conv.bias, self.conv.groups)
        output: Tensor = self.activation(x)
        return output


class Attention(Replacement):
    """Self-attention, with keys that are centred so that half precision can hold the scores.

    What all keys share only shifts a query's scores, which the softmax undoes. So the keys lose
    their bias and their mean. In wav2vec2-base-960h that takes the largest score from 18,000, where
    bf16 counts in steps of 128, to about 100.
    """

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.heads = original.num_heads
        self.weight_dropout = Dropout(original.dropout)
        nn.init.zeros_(self.k_proj.bias).requires_grad_(False)

    def forward(self, x: Tensor, packing: Packing, position_bias: Tensor | None) -> Tensor:
        """Transform packed ``(frames, width)``. WavLM has a bias, ``(heads, time, time)``."""
        centred, x = to_autocast_dtype(x - x.detach().mean(0), x)
        query = self.q_proj(x)
        key = self.k_proj(centred)
        value = self.v_proj(x)
        query = self._split_heads(query, packing)
        key = self._split_heads(key, packing)
        value = self._split_heads(value, packing)
        bias = self._score_bias(x, packing, position_bias)

        dropout = self.weight_dropout.p if self.training else 0.0
        if x.is_cpu and packing.batch * self.heads * packing.time**2 > _MOST_SCORES:
            dropout = 0.0
        if x.is_cpu and dropout:
            scores = (query * query.shape[3] ** -0.5) @ key.mT
            if bias is not None:
                scores.add_(bias)
            context = self.weight_dropout(softmax(scores)) @ value
        else:
            context = F.scaled_dot_product_attention(query, key, value, bias, dropout_p=dropout)
        output: Tensor = self.out_proj(packing.pack(context.transpose(1, 2)).flatten(1))
        return output

    def _split_heads(self, packed: Tensor, packing: Packing) -> Tensor:
        """Convert ``(frames, width)`` to ``(batch, heads, time, head size)``."""
        return torch.unflatten(packing.pad(packed), 2, (self.heads, -1)).transpose(1, 2)

    def _score_bias(
        self, x: Tensor, packing: Packing, position_bias: Tensor | None
    ) -> Tensor | None:
        """Compute what is added to the scores: WavLM's position bias, and the padding's mask."""
        bias = None
        if position_bias is not None:
            bias = self._position_gate(self._split_heads(x, packing)) * position_bias
        if packing.is_dense:
            return bias
        if bias is None:
            bias = x.new_zeros(())
        return torch.where(packing.is_padding[:, None, None], -math.inf, bias)

    def _position_gate(self, x: Tensor) -> Tensor:
        """Compute WavLM's scale on each query's position bias: ``(batch, heads, time, 1)``."""
        gates = self.gru_rel_pos_linear(x).unflatten(3, (2, -1)).sum(4).sigmoid()
        gate_a = gates[..., :1]
        gate_b = gates[..., 1:]
        gate: Tensor = gate_a * (gate_b * self.gru_rel_pos_const - 1) + 2
        return gate


class FeedForward(Replacement):
    """Two linear layers with an activation between them."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.is_gelu = type(original.intermediate_act_fn).__name__ == "GELUActivation"

    def forward(self, x: Tensor) -> Tensor:
        """Transform packed ``(frames, width)``."""
        x = self.intermediate_dense(x)
        if self.is_gelu:
            x = self.intermediate_dropout.after_activation("gelu", x)
        else:
            x = self.intermediate_dropout(self.intermediate_act_fn(x))
        output: Tensor = self.output_dropout(self.output_dense(x))
        return output


class Layer(Replacement):
    """A transformer layer, with its norms before or after the residual connections."""

    def __init__(self, original: Any, norm_first: bool) -> None:
        super().__init__(original)
        self.attention = Attention(original.attention)
        self.feed_forward = FeedForward(original.feed_forward)
        self.norm_first = norm_first

    @compilable
    def forward(self, x: Tensor, packing: Packing, position_bias: Tensor | None) -> Tensor:
        """Transform packed ``(frames, width)``."""
        if self.norm_first:
            x = x + self.dropout(self.attention(self.layer_norm(x), packing, position_bias))
            x = x + self.feed_forward(self.final_layer_norm(x))
            output: Tensor = x + self.adapter_layer(x) if hasattr(self, "adapter_layer") else x
        else:
            x = self.layer_norm(x + self.dropout(self.attention(x, packing, position_bias)))
            output = self.final_layer_norm(x + self.feed_forward(x))
        return output


class Encoder(Replacement):
    """The positional embedding and all transformer layers."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.norm_first = original.config.do_stable_layer_norm
        self.layerdrop = original.config.layerdrop
        self.pos_conv_embed = PositionalConv(original.pos_conv_embed)
        self.layers = nn.ModuleList(Layer(layer, self.norm_first) for layer in original.layers)
        # Only WavLM has this.
        self._compute_position_bias = getattr(original.layers[0].attention, "compute_bias", None)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        """Transform packed ``(frames, width)``."""
        positions = packing.pack(self.pos_conv_embed(packing.pad(x)))
        x = x.to(self.layer_norm.weight.dtype) + positions
        if not self.norm_first:
            x = self.layer_norm(x)
        x = self.dropout(x)

        position_bias = None
        if self._compute_position_bias is not None:
            position_bias = self._compute_position_bias(packing.time, packing.time)
        for index, layer in enumerate(self.layers):
            # As in transformers, WavLM never drops the layer that owns the position bias.
            is_needed = index == 0 and position_bias is not None
            if not self.training or is_needed or random.random() >= self.layerdrop:
                x = layer(x, packing, position_bias)

        output: Tensor = self.layer_norm(x) if self.norm_first else x
        return output
