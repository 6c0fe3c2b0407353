"""wav2vec2's transformer on packed frames. Each part keeps the stock one's children and names."""

import math
import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.ops.dropout import Dropout
from halfstep.ops.packing import Packing
from halfstep.runtime.autocast import softmax, to_autocast_dtype
from halfstep.runtime.fast_paths import compilable

_INNER_TAPS = 8
_MOST_SCORES = 1 << 24
"""A CPU's fused attention has no dropout. Beyond this many scores it is used all the same, since
keeping them for the backward pass would take gigabytes."""


class Adopted(nn.Module):
    """Shares a stock module's children and parameters, so that the state dicts are the same."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        for name, child in stock.named_children():
            self.add_module(name, Dropout(child.p) if isinstance(child, nn.Dropout) else child)
        for name, parameter in stock.named_parameters(recurse=False):
            self.register_parameter(name, parameter)

    def __getattr__(self, name: str) -> Any:  # for the type checker, which cannot know the names
        return super().__getattr__(name)


class PositionalConv(Adopted):
    def forward(self, x: Tensor) -> Tensor:
        """``(batch, time, width)``, zero where it is padding."""
        x, weight = to_autocast_dtype(x, self.conv.weight)
        kernel, groups = weight.shape[2], self.conv.groups
        if x.device.type == "cpu" and kernel % _INNER_TAPS == 0:
            x = _grouped_by_products(x, weight, groups) + self.conv.bias.to(x.dtype)
        else:
            x = F.conv1d(x.mT, weight, self.conv.bias, 1, kernel // 2, 1, groups).mT[
                :, : x.shape[1]
            ]
        out: Tensor = self.activation(x)
        return out


def _grouped_by_products(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    """A long grouped convolution as one batched product, since oneDNN's backward pass is slow.

    Unfolding all taps would copy the input 128 times. So the taps are cut into blocks: the input is
    unfolded within a block, and the blocks' outputs are shifted and added.
    """
    (batch, time, _), (_, size, kernel) = x.shape, weight.shape
    blocks, rows = kernel // _INNER_TAPS, time + _INNER_TAPS - 1
    x = F.pad(x.view(batch, time, groups, size).permute(2, 0, 1, 3), (0, 0, *[rows - time] * 2))
    patches = torch.cat([x[:, :, tap : tap + rows] for tap in range(_INNER_TAPS)], dim=3)
    matrices = weight.view(groups, size, size, blocks, _INNER_TAPS).permute(0, 3, 1, 4, 2)
    products = patches.flatten(1, 2) @ matrices.reshape(groups, blocks * size, -1).mT
    products = products.view(groups, batch, rows, blocks, size)
    summed: Tensor = _ShiftedSum.apply(products, time)  # type: ignore[no-untyped-call]
    return summed.permute(1, 2, 0, 3).flatten(2)


def _shifts(blocks: int, rows: int, time: int) -> list[tuple[int, slice, slice]]:
    """For each block of taps, the output frames that it reaches, and its rows that do."""
    found = []
    for block in range(blocks):
        shift = (block + 1) * _INNER_TAPS - 1 - blocks * _INNER_TAPS // 2
        if (first := max(-shift, 0)) < (last := min(time, rows - shift)):
            found.append((block, slice(first, last), slice(first + shift, last + shift)))
    return found


class _ShiftedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Tensor, time: int) -> Tensor:
        groups, batch, rows, blocks, size = ctx.shape = products.shape
        wide = torch.promote_types(products.dtype, torch.float32)
        out = products.new_zeros(groups, batch, time, size, dtype=wide)
        for block, frames, source in _shifts(blocks, rows, time):
            out[:, :, frames] += products[:, :, source, block]
        return out.to(products.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        out, grad = grad.new_zeros(ctx.shape), grad.contiguous()
        for block, frames, source in _shifts(ctx.shape[3], ctx.shape[2], grad.shape[2]):
            out[:, :, source, block] = grad[:, :, frames]
        return out, None


class Attention(Adopted):
    """What all keys share only shifts a query's scores, which the softmax undoes. So the keys lose
    their bias and their mean. In wav2vec2-base-960h that takes the largest score from 18,000, where
    bf16 counts in steps of 128, to about 100.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.heads, self.weight_dropout = stock.num_heads, Dropout(stock.dropout)
        nn.init.zeros_(self.k_proj.bias).requires_grad_(False)

    def forward(self, x: Tensor, packing: Packing, position_bias: Tensor | None) -> Tensor:
        centred, x = to_autocast_dtype(x - x.detach().mean(0), x)

        def by_head(packed: Tensor) -> Tensor:
            return torch.unflatten(packing.pad(packed), 2, (self.heads, -1)).transpose(1, 2)

        query, key, value = map(by_head, (self.q_proj(x), self.k_proj(centred), self.v_proj(x)))
        bias = None if position_bias is None else self._gate(by_head(x)) * position_bias
        if not packing.is_dense:
            bias = x.new_zeros(()) if bias is None else bias
            bias = torch.where(packing.is_padding[:, None, None], -math.inf, bias)
        rate = self.weight_dropout.p * self.training
        if x.is_cpu and query[..., 0].numel() * packing.time > _MOST_SCORES:
            rate = 0
        if rate and x.is_cpu:
            scores = (query * query.shape[3] ** -0.5) @ key.mT
            weights = softmax(scores if bias is None else scores.add_(bias))
            context = self.weight_dropout(weights) @ value
        else:
            context = F.scaled_dot_product_attention(query, key, value, bias, rate)
        out: Tensor = self.out_proj(packing.pack(context.transpose(1, 2)).flatten(1))
        return out

    def _gate(self, x: Tensor) -> Tensor:
        """WavLM scales the relative position bias by each query's content."""
        gates = self.gru_rel_pos_linear(x).unflatten(3, (2, -1)).sum(4).sigmoid()
        gate: Tensor = gates[..., :1] * (gates[..., 1:] * self.gru_rel_pos_const - 1) + 2
        return gate


class FeedForward(Adopted):
    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.is_gelu = type(stock.intermediate_act_fn).__name__ == "GELUActivation"

    def forward(self, x: Tensor) -> Tensor:
        x = self.intermediate_dense(x)
        if self.is_gelu:
            x = self.intermediate_dropout.after("gelu", x)
        else:
            x = self.intermediate_dropout(self.intermediate_act_fn(x))
        out: Tensor = self.output_dropout(self.output_dense(x))
        return out


class Layer(Adopted):
    def __init__(self, stock: Any, norm_first: bool) -> None:
        super().__init__(stock)
        self.attention, self.feed_forward = (
            Attention(stock.attention),
            FeedForward(stock.feed_forward),
        )
        self.norm_first = norm_first

    @compilable
    def forward(self, x: Tensor, packing: Packing, position_bias: Tensor | None) -> Tensor:
        if self.norm_first:
            x = x + self.dropout(self.attention(self.layer_norm(x), packing, position_bias))
            x = x + self.feed_forward(self.final_layer_norm(x))
            out: Tensor = x + self.adapter_layer(x) if hasattr(self, "adapter_layer") else x
        else:
            x = self.layer_norm(x + self.dropout(self.attention(x, packing, position_bias)))
            out = self.final_layer_norm(x + self.feed_forward(x))
        return out


class Encoder(Adopted):
    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.norm_first, self.layerdrop = stock.config.do_stable_layer_norm, stock.config.layerdrop
        self.pos_conv_embed = PositionalConv(stock.pos_conv_embed)
        self.layers = nn.ModuleList(Layer(layer, self.norm_first) for layer in stock.layers)
        self._relative = getattr(stock.layers[0].attention, "compute_bias", None)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        """``(frames, width)``"""
        positions = packing.pack(self.pos_conv_embed(packing.pad(x)))
        x = x.to(self.layer_norm.weight.dtype) + positions
        x = self.dropout(x if self.norm_first else self.layer_norm(x))
        bias = self._relative and self._relative(packing.time, packing.time)
        for number, layer in enumerate(self.layers):
            is_needed = number == 0 and self._relative  # as in the stock WavLM
            if not self.training or is_needed or random.random() >= self.layerdrop:
                x = layer(x, packing, bias)
        out: Tensor = self.layer_norm(x) if self.norm_first else x
        return out
