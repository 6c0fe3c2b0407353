"""wav2vec2's transformer on packed frames. Each part has the children of transformers' own."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.models.replacement import Replacement
from halfstep.ops import layerdrop, multi_head
from halfstep.ops.dropout import Dropout
from halfstep.ops.grouped_convolution import grouped_convolution
from halfstep.ops.layerdrop import KeptLayers
from halfstep.ops.linear import Joined, can_join, linear
from halfstep.ops.norm import add_norm, layer_norm
from halfstep.ops.packing import Packing
from halfstep.runtime.autocast import softmax, to_autocast_dtype
from halfstep.runtime.fast_paths import compilable

_MOST_SCORES = 1 << 24
"""A CPU's fused attention has no dropout. Beyond this many scores it is used all the same, since
keeping them for the backward pass would take gigabytes."""


class Frames(NamedTuple):
    """What every layer's attention needs to know of the packed frames."""

    packing: Packing
    shares: Tensor | None
    """``(1, frames)``: each frame's share in a mean, unless there are no filler frames."""
    position_bias: Tensor | None
    """WavLM's, ``(heads, time, time)``."""


class PositionalConv(Replacement):
    """The positional embedding, which is a long grouped convolution."""

    def forward(self, x: Tensor) -> Tensor:
        """Transform ``(batch, time, width)``, which must be zero where it is padding."""
        x, weight = to_autocast_dtype(x, self._weight())
        x = grouped_convolution(x, weight, self.conv.bias, self.conv.groups)
        output: Tensor = self.activation(x)
        return output

    def _weight(self) -> Tensor:
        """Apply the weight norm. PyTorch's CUDA kernel for a last axis runs only a few blocks."""
        gain: Tensor = self.conv.parametrizations.weight.original0
        direction: Tensor = self.conv.parametrizations.weight.original1
        if direction.is_cpu:
            weight: Tensor = self.conv.weight
            return weight
        return direction * (gain / direction.square().sum((0, 1), keepdim=True).sqrt())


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

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        """Transform packed ``(frames, width)``."""
        dropout = self.weight_dropout.p if self.training else 0.0
        [half_x] = to_autocast_dtype(x)
        projections = self._project(x, half_x, frames)
        if frames.position_bias is None and multi_head.has_kernel(projections, self.heads):
            context = multi_head.attend_packed(projections, self.heads, frames.packing, dropout)
        else:
            context = self._attend_padded(projections, half_x, frames, dropout)
        return linear(context, self.out_proj)

    def _project(self, x: Tensor, half_x: Tensor, frames: Frames) -> multi_head.Projections:
        """Make the queries, the centred keys and the values."""
        shares = frames.shares
        mean = x.detach().mean(0) if shares is None else (shares @ half_x.detach())[0]
        if not can_join(x, self.q_proj, self.k_proj, self.v_proj):
            [centred] = to_autocast_dtype(x - mean)
            return [self.q_proj(half_x), self.k_proj(centred), self.v_proj(half_x)]

        # The matmul adds its bias before it rounds, so a bias can centre the keys as well.
        joined = Joined(self.q_proj, self.k_proj, self.v_proj)
        joined.biases[1] = F.linear(-mean, joined.weights[1])
        return [joined(half_x)]

    def _attend_padded(
        self, projections: multi_head.Projections, x: Tensor, frames: Frames, dropout: float
    ) -> Tensor:
        packing = frames.packing
        padded = multi_head.split([packing.pad(joined) for joined in projections])
        query, key, value = (self._split_heads(part) for part in padded)
        bias = self._score_bias(x, frames)

        if x.is_cpu and packing.batch * self.heads * packing.time**2 > _MOST_SCORES:
            dropout = 0.0
        if x.is_cpu and dropout:
            scores = (query * query.shape[3] ** -0.5) @ key.mT
            if bias is not None:
                scores.add_(bias)
            context = self.weight_dropout(softmax(scores)) @ value
        else:
            context = multi_head.attend_by_head(query, key, value, bias, dropout=dropout)
        return packing.pack(context.transpose(1, 2)).flatten(1)

    def _split_heads(self, padded: Tensor) -> Tensor:
        """Convert ``(batch, time, width)`` to ``(batch, heads, time, head size)``."""
        return torch.unflatten(padded, 2, (self.heads, -1)).transpose(1, 2)

    def _score_bias(self, x: Tensor, frames: Frames) -> Tensor | None:
        """Compute what is added to the scores: WavLM's position bias, and the padding's mask."""
        packing = frames.packing
        bias = None
        if frames.position_bias is not None:
            bias = self._position_gate(self._split_heads(packing.pad(x))) * frames.position_bias
        if packing.is_dense:
            return bias
        if bias is None:
            bias = x.new_zeros(())
        return torch.where(packing.masked_keys[:, None, None], -math.inf, bias)

    def _position_gate(self, x: Tensor) -> Tensor:
        """Compute WavLM's scale on each query's position bias: ``(batch, heads, time, 1)``."""
        gates = self.gru_rel_pos_linear(x).unflatten(3, (2, -1)).sum(4).sigmoid()
        gate_a = gates[..., :1]
        gate_b = gates[..., 1:]
        gate: Tensor = gate_a * (gate_b * self.gru_rel_pos_const - 1) + 2
        return gate


class FeedForward(Replacement):
    """Two linear layers around an activation. The caller applies ``output_dropout``."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.is_gelu = type(original.intermediate_act_fn).__name__ == "GELUActivation"

    def forward(self, x: Tensor) -> Tensor:
        """Transform packed ``(frames, width)``."""
        x = linear(x, self.intermediate_dense)
        if self.is_gelu:
            x = self.intermediate_dropout.after_activation("gelu", x)
        else:
            x = self.intermediate_dropout(self.intermediate_act_fn(x))
        return linear(x, self.output_dense)


class Layer(Replacement):
    """A transformer layer, with its norms before or after the residual connections."""

    def __init__(self, original: Any, norm_first: bool) -> None:
        super().__init__(original)
        self.attention = Attention(original.attention)
        self.feed_forward = FeedForward(original.feed_forward)
        self.norm_first = norm_first

    @compilable
    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        """Transform packed ``(frames, width)``."""
        if not self.norm_first:
            x, normed = add_norm(
                self.layer_norm,
                x,
                self.attention(x, frames),
                dropout=self.dropout,
                reader=self.feed_forward,
                post_norm=True,
            )
            dropout = self.feed_forward.output_dropout
            branch = self.feed_forward(normed)
            return add_norm(self.final_layer_norm, x, branch, dropout=dropout).output

        x, normed = add_norm(self.layer_norm, x, reader=self.attention)
        branch = self.attention(normed, frames)
        x, normed = add_norm(
            self.final_layer_norm, x, branch, dropout=self.dropout, reader=self.feed_forward
        )
        x = x + self.feed_forward.output_dropout(self.feed_forward(normed))
        output: Tensor = x + self.adapter_layer(x) if hasattr(self, "adapter_layer") else x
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
        self._bucket_of = None
        if hasattr(original.layers[0].attention, "rel_attn_embed"):
            self._bucket_of = original.layers[0].attention._relative_positions_bucket

    def draw_layers(self) -> tuple[bool, ...]:
        """Draw which layers layerdrop keeps."""
        if not self.training:
            return (True,) * len(self.layers)
        if self._bucket_of is None:
            return layerdrop.draw(len(self.layers), self.layerdrop)
        # As in transformers, WavLM never drops the layer that owns the position bias.
        return (True, *layerdrop.draw(len(self.layers) - 1, self.layerdrop))

    def forward(self, x: Tensor, packing: Packing, kept_layers: KeptLayers) -> Tensor:
        """Transform packed ``(frames, width)``."""
        positions = packing.pack(self.pos_conv_embed(packing.pad(x)))
        x = x.to(self.layer_norm.weight.dtype)
        x = x + positions if self.norm_first else add_norm(self.layer_norm, x, positions).output
        x = self.dropout(x)

        shares = None
        if not packing.is_exact:
            is_real = (~packing.is_filler[None]).to(x.dtype)
            [shares] = to_autocast_dtype(is_real / is_real.sum())
        position_bias = None
        if self._bucket_of is not None:
            position_bias = self._position_bias(packing.time, x.device)
        frames = Frames(packing, shares, position_bias)
        x = layerdrop.run_layers(self.layers, kept_layers, x, frames)
        return layer_norm(self.layer_norm, x) if self.norm_first else x

    def _position_bias(self, time: int, device: torch.device) -> Tensor:
        """Compute WavLM's ``(heads, time, time)``. Some transformers do it on the host."""
        assert self._bucket_of is not None
        times = torch.arange(time, device=device)
        buckets = self._bucket_of(times - times[:, None])
        attention: Any = self.layers[0].attention
        embedded: Tensor = attention.rel_attn_embed(buckets)
        return embedded.permute(2, 0, 1)
