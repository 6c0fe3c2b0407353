"""Attention in bf16 as plain matmuls, a few heads at a time.

The reference implementation is ``F.scaled_dot_product_attention``. That multiplies with MKL, which
is slow on AMD's processors. ``bmm`` multiplies with oneDNN, which uses their bf16 instructions.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.runtime import torch_compat
from halfstep.runtime.autocast import softmax
from halfstep.runtime.system.hardware import processor

_CHUNK_SCORES = 1 << 21
"""How many scores are made at once, so that they stay in the cache. A chunk is at least a head."""


def pays(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> bool:
    """Tell whether ``attention`` takes these inputs, and is faster on them than PyTorch's."""
    if torch.compiler.is_compiling():
        return False
    if not all(x.is_cpu and x.dtype == torch.bfloat16 and x.numel() for x in (query, key, value)):
        return False
    if bias is not None and (bias.requires_grad or bias.shape[2] > 1):
        return False
    return processor().has_slow_blas and processor().has_matmul_instructions(torch.bfloat16)


def attention(query: Tensor, key: Tensor, value: Tensor, key_bias: Tensor | None) -> Tensor:
    """Attend within each head of ``(batch, heads, time, size)``.

    ``key_bias`` is added to the scores, and broadcasts to ``(batch, heads, 1, keys)``. It gets no
    gradient, and must not mask every key.
    """
    batch, heads, keys, size = key.shape
    if key_bias is not None:
        key_bias = key_bias.expand(batch, heads, 1, keys).reshape(-1, keys)
    scaled_query = query * size**-0.5
    by_head = [part.flatten(0, 1) for part in (scaled_query, key, value)]
    with torch.autocast("cpu", enabled=False):
        context: Tensor = _Attention.apply(*by_head, key_bias)  # type: ignore[no-untyped-call]
    return torch.unflatten(context, 0, (batch, heads))


def _chunks(query: Tensor, key: Tensor) -> Iterator[slice]:
    heads, queries, _ = query.shape
    heads_at_once = max(_CHUNK_SCORES // (queries * key.shape[1]), 1)
    for start in range(0, heads, heads_at_once):
        yield slice(start, start + heads_at_once)


class _Attention(torch.autograd.Function):
    """Attention on ``(heads, time, size)``. The backward pass makes the weights again.

    bf16 would round a score of 20 by up to 0.06, and so its weight by 6%. So a first matmul finds
    each query's largest score, and a second subtracts that before it rounds. For this, the factors
    have two more columns::

        [query, 1, -largest] @ [key, key_bias, 1].T = query @ key.T + key_bias - largest

    ``exp`` with sums in bf16 would be quicker than the softmax, but has half as much error again.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, key_bias: Tensor | None
    ) -> Tensor:
        """Compute the output, in the shape of the queries."""
        wide_query = F.pad(query, (0, 2), value=1)
        wide_query[:, :, -1] = 0
        wide_key = F.pad(key, (0, 2), value=1)
        wide_key[:, :, -2] = 0 if key_bias is None else key_bias

        output = query.new_empty(query.shape)
        for heads in _chunks(query, key):
            largest = (wide_query[heads] @ wide_key[heads].mT).amax(2)
            wide_query[heads, :, -1] = -largest
            weights = softmax(wide_query[heads] @ wide_key[heads].mT)
            torch.bmm(weights, value[heads], out=output[heads])
        ctx.save_for_backward(wide_query, wide_key, value)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """Return the gradients of the queries, the keys and the values."""
        wide_query, wide_key, value = ctx.saved_tensors
        query = wide_query[:, :, :-2].contiguous()
        key = wide_key[:, :, :-2].contiguous()
        grad_output = grad_output.contiguous()

        grad_query = query.new_empty(query.shape)
        # These two are made transposed, since oneDNN is slow with a large transposed left factor.
        grad_key = key.new_empty(key.mT.shape)
        grad_value = value.new_empty(value.mT.shape)
        for heads in _chunks(query, key):
            weights = softmax(wide_query[heads] @ wide_key[heads].mT)
            torch.bmm(grad_output[heads].mT, weights, out=grad_value[heads])
            grad_weights = grad_output[heads] @ value[heads].mT
            grad_scores = torch_compat.softmax_backward(grad_weights, weights, dim=2)
            torch.bmm(grad_scores, key[heads], out=grad_query[heads])
            torch.bmm(query[heads].mT, grad_scores, out=grad_key[heads])
        return grad_query, grad_key.mT, grad_value.mT, None
