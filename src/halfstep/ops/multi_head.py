"""Multi-head attention for wav2vec2 and Whisper: PyTorch's, as the reference, and Triton's.

PyTorch's fastest kernel takes no mask and no bias. cuDNN's takes both, but plans for seconds at
each new shape. The Triton kernels take a bias on the keys, or packed frames, at any shape.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from halfstep.ops import cpu_attention
from halfstep.ops.packing import Packing
from halfstep.runtime.cuda import kernels
from halfstep.runtime.trees import HALF_TYPES

Projections = Sequence[Tensor]
"""Queries, keys and values, each ``(..., width)``. Neighbours may be joined along that axis."""

_KERNEL_HEAD_SIZES = (16, 32, 64)
_KERNEL_CAPABILITY = (8, 0)
"""Triton uses no tensor cores on older GPUs."""
_FORWARD_BLOCKS = {"QUERY_BLOCK": 128, "KEY_BLOCK": 64, "num_warps": 8, "num_stages": 3}
_QUERY_GRADIENT_BLOCKS = {"QUERY_BLOCK": 64, "KEY_BLOCK": 64, "num_warps": 4, "num_stages": 2}
_KEY_GRADIENT_BLOCKS = {"QUERY_BLOCK": 32, "KEY_BLOCK": 64, "num_warps": 4, "num_stages": 3}


def split(projections: Projections) -> list[Tensor]:
    """Give views of the queries, the keys and the values."""
    if len(projections) == 3:
        return list(projections)
    width = _width(projections)
    return [
        part
        for joined in projections
        for part in ([joined] if joined.shape[-1] == width else joined.split(width, -1))
    ]


def attend(
    projections: Projections,
    heads: int,
    *,
    key_bias: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
) -> Tensor:
    """Attend within each row of ``(batch, time, ...)`` projections: ``(batch, queries, width)``.

    ``key_bias (keys,)`` is added to all scores. It gets no gradient, and must not mask every key.
    """
    if not is_causal and has_kernel(projections, heads):
        problem = _Problem(heads, dropout, key_bias, packing=None)
        output: Tensor = _Attention.apply(problem, *projections)  # type: ignore[no-untyped-call]
        return output
    query, key, value = (
        torch.unflatten(part, 2, (heads, -1)).transpose(1, 2) for part in split(projections)
    )
    bias = None if key_bias is None else key_bias[None, None, None]
    context = attend_by_head(query, key, value, bias, dropout=dropout, is_causal=is_causal)
    return context.transpose(1, 2).flatten(2)


def attend_by_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    *,
    dropout: float,
    is_causal: bool = False,
) -> Tensor:
    """Attend on ``(batch, heads, time, size)``, without Triton. ``bias`` has four axes too."""
    if not (is_causal or dropout) and cpu_attention.pays(query, key, value, bias):
        return cpu_attention.attention(query, key, value, bias)
    with without_cudnn():
        return F.scaled_dot_product_attention(
            query, key, value, bias, dropout_p=dropout, is_causal=is_causal
        )


def attend_packed(projections: Projections, heads: int, packing: Packing, dropout: float) -> Tensor:
    """Attend within each utterance of packed ``(frames, ...)``, if ``has_kernel`` allows it."""
    problem = _Problem(heads, dropout, key_bias=None, packing=packing)
    output: Tensor = _Attention.apply(problem, *projections)  # type: ignore[no-untyped-call]
    return output


def has_kernel(projections: Projections, heads: int) -> bool:
    """Return whether the Triton kernels are on, and take these projections."""
    first = projections[0]
    if torch.compiler.is_compiling():
        return False
    if first.is_cuda and torch.cuda.get_device_capability(first.device) < _KERNEL_CAPABILITY:
        return False
    return (
        kernels.TRITON.is_on
        and first.dtype in HALF_TYPES
        and all(part.dtype == first.dtype for part in projections)
        and _width(projections) // heads in _KERNEL_HEAD_SIZES
        and kernels.TRITON_ATTENTION.is_on
    )


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Keep PyTorch's attention from cuDNN, which it prefers on some GPUs. Also a decorator."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends):
        yield


def _width(projections: Projections) -> int:
    return sum(joined.shape[-1] for joined in projections) // 3


class _Problem(NamedTuple):
    """All that attention takes beside the projections."""

    heads: int
    dropout: float
    key_bias: Tensor | None
    packing: Packing | None

    def sizes(self, query: Tensor, key: Tensor) -> tuple[int, int, int]:
        """Count the utterances, and the most queries and keys that one has."""
        if self.packing:
            return self.packing.batch, self.packing.time, self.packing.time
        return len(query), query.shape[1], key.shape[1]

    def allocate_like(self, tensor: Tensor) -> Tensor:
        """Make a contiguous result. The kernels do not write filler frames."""
        allocate = tensor.new_zeros if self.packing else tensor.new_empty
        return allocate(tensor.shape)


class _Attention(torch.autograd.Function):
    """Attention in Triton. Joined projections get a joined gradient, which no kernel must copy."""

    @staticmethod
    def forward(ctx: Any, problem: _Problem, *projections: Tensor) -> Tensor:
        """Compute the output, in the shape of the queries."""
        from halfstep.ops import multi_head_kernels

        projections = tuple(joined.contiguous() for joined in projections)
        query, key, value = split(projections)
        batch, queries, keys = problem.sizes(query, key)
        output = problem.allocate_like(query)
        log_sums = query.new_empty(batch, problem.heads, queries, dtype=torch.float32)
        draws = None
        if problem.dropout:
            shape = (batch, problem.heads, queries + keys)
            draws = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=query.device)

        tensors = (query, key, value, output, log_sums)
        _launch(multi_head_kernels.attend, tensors, problem, draws, _FORWARD_BLOCKS)
        ctx.problem = problem
        ctx.save_for_backward(output, log_sums, draws, *projections)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the projections."""
        from halfstep.ops.multi_head_kernels import key_gradients, query_gradient

        problem = ctx.problem
        output, log_sums, draws, *projections = ctx.saved_tensors
        inputs = split(projections)
        grad_output = grad_output.contiguous()
        gradients = [problem.allocate_like(joined) for joined in projections]
        grad_query, grad_key, grad_value = split(gradients)
        baselines = torch.empty_like(log_sums)

        tensors = (*inputs, output, grad_output, grad_query, log_sums, baselines)
        _launch(query_gradient, tensors, problem, draws, _QUERY_GRADIENT_BLOCKS)
        tensors = (*inputs, grad_output, grad_key, grad_value, log_sums, baselines)
        _launch(key_gradients, tensors, problem, draws, _KEY_GRADIENT_BLOCKS, by_keys=True)
        return None, *gradients


def _launch(
    kernel: Any,
    tensors: Sequence[Tensor],
    problem: _Problem,
    draws: Tensor | None,
    blocks: dict[str, int],
    by_keys: bool = False,
) -> None:
    """Launch a program for each block of queries, or of keys. ``tensors`` starts with those two."""
    query, key, *_ = tensors
    batch, queries, keys = problem.sizes(query, key)
    rows = keys if by_keys else queries
    block = blocks["KEY_BLOCK" if by_keys else "QUERY_BLOCK"]
    head_size = query.shape[-1] // problem.heads
    packing = problem.packing
    # A dropped weight is one whose random 32-bit signed integer is below this.
    threshold = int(problem.dropout * 2**32) - 2**31
    kernels.launch(
        kernel,
        (math.ceil(rows / block), problem.heads, batch),
        *tensors,
        problem.key_bias,
        packing.starts if packing else None,
        packing.lengths if packing else None,
        draws,
        query.stride(-2),
        key.stride(-2),
        problem.heads,
        queries,
        keys,
        threshold,
        head_size**-0.5,
        1.0 - problem.dropout,
        HEAD_SIZE=head_size,
        HAS_BIAS=problem.key_bias is not None,
        PACKED=packing is not None,
        DROPS=draws is not None,
        **blocks,
    )
