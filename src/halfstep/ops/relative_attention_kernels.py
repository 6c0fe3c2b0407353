"""Self-attention with relative positions on packed frames, in Triton.

    scores[i, j] = content_query[i] . key[j] + position_query[i] . position_key[j - i]

where each query is ``query / sqrt(size)`` with its own bias. The softmax is flash attention's. The
second term is a matmul over the offsets ``j - i``, whose rows must each be shifted by one more
place. That happens in memory: it is stored by key, ``(frames, heads, time)``, and the scores'
gradient is read back by offset. Nothing is computed for padding.

The reference implementation is the Conformer's ``Attention``.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.linear_kernels import sum_rows
from halfstep.ops.packing import Packing
from halfstep.runtime.cuda import kernels
from halfstep.runtime.cuda.shapes import round_up

_TILE = 64
"""The queries, keys or offsets that a program owns."""
_UTTERANCE_GROUPS = 16
_WARPS = 4


class _Loop(NamedTuple):
    """How a program goes through the queries, keys or offsets that it does not own."""

    step_bytes: int
    """Over the size of an element: how many it takes in each turn."""
    stages: int


_LOOP = _Loop(step_bytes=128, stages=2)
_KEYS_LOOP = _Loop(step_bytes=64, stages=1)
"""That kernel holds two gradients. With more it would spill registers on Ampere."""


class RelativeAttention(torch.autograd.Function):
    """The attention, which gives zeros for filler frames."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        position_keys: Tensor,
        content_bias: Tensor,
        position_bias: Tensor,
        packing: Packing,
    ) -> Tensor:
        """Map ``(frames, 3, heads, size)`` to ``(frames, heads, size)``.

        ``position_keys (2 * time - 1, heads, size)`` has offset 0 in its middle.
        """
        frames, _, heads, size = qkv.shape
        qkv = qkv.contiguous()
        position_keys = position_keys.contiguous()
        queries = qkv.new_empty(frames, 2, heads, size)
        position_scores = qkv.new_empty(frames, heads, round_up(packing.time, _TILE))
        log_sums = qkv.new_empty((frames, heads), dtype=torch.float32)
        context = qkv.new_zeros(frames, heads, size)
        inputs = (qkv, position_keys, content_bias.contiguous(), position_bias.contiguous())
        outputs = (queries, position_scores, log_sums, context)
        _launch(attention_forward, _grid(packing, heads), qkv, packing, *inputs, *outputs)
        ctx.save_for_backward(qkv, position_keys, *outputs)
        ctx.packing = packing
        ctx.bias_shape = content_bias.shape
        return context

    @staticmethod
    def backward(ctx: Any, grad_context: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, None]:
        """Return the gradients of ``qkv``, the position keys and the two biases."""
        qkv, position_keys, queries, position_scores, log_sums, context = ctx.saved_tensors
        packing = ctx.packing
        _, _, heads, size = qkv.shape
        grid = _grid(packing, heads)
        grad_context = grad_context.contiguous()
        grad_qkv = torch.zeros_like(qkv)

        means = torch.empty_like(log_sums)
        _launch(attention_means, grid, qkv, packing, context, grad_context, means)

        grad_scores = torch.empty_like(position_scores)
        inputs = (qkv, queries, position_scores, log_sums, means, grad_context)
        outputs = (grad_scores, grad_qkv)
        _launch(attention_keys_backward, grid, qkv, packing, *inputs, *outputs, loop=_KEYS_LOOP)

        bias_sums = log_sums.new_empty(packing.batch * grid[0], 2, heads, size)
        tensors = (qkv, position_keys, grad_scores, grad_qkv, bias_sums)
        _launch(attention_queries_backward, grid, qkv, packing, *tensors)
        grad_content_bias, grad_position_bias = sum_rows(bias_sums).view(2, *ctx.bias_shape)

        groups = min(packing.batch, _UTTERANCE_GROUPS)
        key_sums = log_sums.new_empty(groups, *position_keys.shape)
        grid = (triton.cdiv(len(position_keys), _TILE), heads, groups)
        arguments = (queries, grad_scores, key_sums, packing.batch)
        _launch(attention_positions_backward, grid, qkv, packing, *arguments)
        return grad_qkv, key_sums.sum(0), grad_content_bias, grad_position_bias, None


def _grid(packing: Packing, heads: int) -> tuple[int, int, int]:
    return triton.cdiv(packing.time, _TILE), heads, packing.batch


def _launch(
    kernel: Any,
    grid: tuple[int, ...],
    qkv: Tensor,
    packing: Packing,
    *arguments: Any,
    loop: _Loop = _LOOP,
) -> None:
    """Launch a kernel with its own arguments, followed by those that all of them take."""
    _, _, heads, size = qkv.shape
    kernels.launch(
        kernel,
        grid,
        *arguments,
        packing.starts,
        packing.lengths,
        packing.time,
        HEADS=heads,
        SIZE=size,
        COLUMNS=max(triton.next_power_of_2(size), 16),
        TILE=_TILE,
        STEP=loop.step_bytes // qkv.element_size(),
        num_warps=_WARPS,
        num_stages=loop.stages,
    )


_jit = triton.jit(do_not_specialize=["starts", "lengths", "time", "batch"])


@triton.jit
def _load(vectors, index, is_real, STRIDE: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr):
    """Load the vectors of one head that have these indices, or zeros: ``(indices, COLUMNS)``."""
    column = tl.arange(0, COLUMNS)[None, :]
    at = index[:, None] * STRIDE + column
    return tl.load(vectors + at, is_real[:, None] & (column < SIZE), 0.0)


@triton.jit
def _store(vectors, index, is_real, values, STRIDE: tl.constexpr, SIZE: tl.constexpr):
    """Store what ``_load`` loads."""
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(vectors + index[:, None] * STRIDE + column, values, is_real[:, None] & (column < SIZE))


@triton.jit
def _utterance(starts, lengths, row):
    """Return an utterance's first packed frame, and its length."""
    return tl.load(starts + row), tl.load(lengths + row).to(tl.int32)


@triton.jit
def _score_rows(scores, start, i, time, HEADS: tl.constexpr, TILE: tl.constexpr):
    """Point to the first score of each query ``i``, for the program's head."""
    keys = (time + TILE - 1) // TILE * TILE
    return scores + (start * HEADS + tl.program_id(1)) * keys + i * HEADS * keys


@_jit
def attention_forward(
    qkv,
    position_keys,
    content_bias,
    position_bias,
    queries,
    position_scores,
    log_sums,
    context,
    starts,
    lengths,
    time,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """Attend from a tile of queries, and save what the backward pass needs of them."""
    WIDTH: tl.constexpr = HEADS * SIZE
    start, length = _utterance(starts, lengths, tl.program_id(2))
    first = tl.program_id(0) * TILE
    if first >= length:
        return
    head = tl.program_id(1) * SIZE
    qkv += start * 3 * WIDTH + head
    queries += start * 2 * WIDTH + head
    position_keys += (time - 1) * WIDTH + head
    dtype = qkv.dtype.element_ty
    i = first + tl.arange(0, TILE)
    is_query = i < length
    score_rows = _score_rows(position_scores, start, i[:, None], time, HEADS, TILE)

    column = tl.arange(0, COLUMNS)[None, :]
    query = _load(qkv, i, is_query, 3 * WIDTH, SIZE, COLUMNS).to(tl.float32) * SIZE**-0.5
    content_query = (query + tl.load(content_bias + head + column, column < SIZE, 0.0)).to(dtype)
    position_query = (query + tl.load(position_bias + head + column, column < SIZE, 0.0)).to(dtype)
    _store(queries, i, is_query, content_query, 2 * WIDTH, SIZE)
    _store(queries + WIDTH, i, is_query, position_query, 2 * WIDTH, SIZE)

    for first_offset in range(1 - first - TILE, length - first, STEP):
        offset = first_offset + tl.arange(0, STEP)
        by_offset = _load(position_keys, offset, tl.abs(offset) < length, WIDTH, SIZE, COLUMNS)
        shifted = i[:, None] + offset[None, :]
        is_pair = is_query[:, None] & (shifted >= 0) & (shifted < length)
        tl.store(score_rows + shifted, tl.dot(position_query, tl.trans(by_offset)), is_pair)
    tl.debug_barrier()  # other threads read these scores than wrote them

    largest = tl.full((TILE,), float("-inf"), tl.float32)
    weight_sum = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, COLUMNS), tl.float32)
    for first_key in range(0, length, STEP):
        j = first_key + tl.arange(0, STEP)
        is_key = j < length
        key = _load(qkv + WIDTH, j, is_key, 3 * WIDTH, SIZE, COLUMNS)
        value = _load(qkv + 2 * WIDTH, j, is_key, 3 * WIDTH, SIZE, COLUMNS)
        # Whole rows load faster. What they hold beyond the last key was never written.
        scores = tl.load(score_rows + j[None, :], is_query[:, None], 0.0).to(tl.float32)
        scores += tl.dot(content_query, tl.trans(key))
        scores = tl.where(is_key[None, :], scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - new_largest[:, None])
        decay = tl.exp(largest - new_largest)
        weight_sum = weight_sum * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(dtype), value, total * decay[:, None])
        largest = new_largest
    _store(context + start * WIDTH + head, i, is_query, total / weight_sum[:, None], WIDTH, SIZE)
    log_sum_at = log_sums + (start + i) * HEADS + tl.program_id(1)
    tl.store(log_sum_at, largest + tl.log(weight_sum), is_query)


@_jit
def attention_means(
    context,
    grad_context,
    means,
    starts,
    lengths,
    time,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """Write each query's weighted mean of its weights' gradients, which the softmax subtracts."""
    WIDTH: tl.constexpr = HEADS * SIZE
    start, length = _utterance(starts, lengths, tl.program_id(2))
    origin = start * WIDTH + tl.program_id(1) * SIZE
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    output = _load(context + origin, i, i < length, WIDTH, SIZE, COLUMNS).to(tl.float32)
    grad = _load(grad_context + origin, i, i < length, WIDTH, SIZE, COLUMNS).to(tl.float32)
    tl.store(means + (start + i) * HEADS + tl.program_id(1), tl.sum(output * grad, 1), i < length)


@_jit
def attention_keys_backward(
    qkv,
    queries,
    position_scores,
    log_sums,
    means,
    grad_context,
    grad_scores,
    grad_qkv,
    starts,
    lengths,
    time,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """Write the gradients of a tile of keys, of their values and of their scores."""
    WIDTH: tl.constexpr = HEADS * SIZE
    start, length = _utterance(starts, lengths, tl.program_id(2))
    if tl.program_id(0) * TILE >= length:
        return
    head = tl.program_id(1) * SIZE
    qkv += start * 3 * WIDTH + head
    grad_qkv += start * 3 * WIDTH + head
    queries += start * 2 * WIDTH + head
    grad_context += start * WIDTH + head
    log_sums += start * HEADS + tl.program_id(1)
    means += start * HEADS + tl.program_id(1)
    dtype = qkv.dtype.element_ty
    j = tl.program_id(0) * TILE + tl.arange(0, TILE)
    is_key = j < length
    key = _load(qkv + WIDTH, j, is_key, 3 * WIDTH, SIZE, COLUMNS)
    value = _load(qkv + 2 * WIDTH, j, is_key, 3 * WIDTH, SIZE, COLUMNS)

    grad_key = tl.zeros((TILE, COLUMNS), tl.float32)
    grad_value = tl.zeros((TILE, COLUMNS), tl.float32)
    for first_query in range(0, length, STEP):  # scores are (keys, queries) here
        i = first_query + tl.arange(0, STEP)
        is_query = i < length
        query = _load(queries, i, is_query, 2 * WIDTH, SIZE, COLUMNS)
        grad = _load(grad_context, i, is_query, WIDTH, SIZE, COLUMNS)
        log_sum = tl.load(log_sums + i * HEADS, is_query, float("inf"))
        mean = tl.load(means + i * HEADS, is_query, 0.0)
        score_rows = _score_rows(position_scores, start, i[None, :], time, HEADS, TILE)
        scores = tl.load(score_rows + j[:, None], is_query[None, :], 0.0).to(tl.float32)
        scores += tl.dot(key, tl.trans(query))
        weights = tl.where(is_key[:, None], tl.exp(scores - log_sum[None, :]), 0.0)
        grad_value = tl.dot(weights.to(dtype), grad, grad_value)
        grad_score = (weights * (tl.dot(value, tl.trans(grad)) - mean[None, :])).to(dtype)
        grad_key = tl.dot(grad_score, query, grad_key)
        grad_rows = _score_rows(grad_scores, start, i[None, :], time, HEADS, TILE)
        tl.store(grad_rows + j[:, None], grad_score, is_query[None, :])
    _store(grad_qkv + WIDTH, j, is_key, grad_key, 3 * WIDTH, SIZE)
    _store(grad_qkv + 2 * WIDTH, j, is_key, grad_value, 3 * WIDTH, SIZE)


@_jit
def attention_queries_backward(
    qkv,
    position_keys,
    grad_scores,
    grad_qkv,
    bias_sums,
    starts,
    lengths,
    time,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """Write the gradient of a tile of queries, and its share of the two biases' gradients."""
    WIDTH: tl.constexpr = HEADS * SIZE
    start, length = _utterance(starts, lengths, tl.program_id(2))
    first = tl.program_id(0) * TILE
    head = tl.program_id(1) * SIZE
    qkv += start * 3 * WIDTH + head
    position_keys += (time - 1) * WIDTH + head
    i = first + tl.arange(0, TILE)
    is_query = i < length
    grad_rows = _score_rows(grad_scores, start, i[:, None], time, HEADS, TILE)

    grad_content = tl.zeros((TILE, COLUMNS), tl.float32)
    grad_position = tl.zeros((TILE, COLUMNS), tl.float32)
    if first < length:
        for first_key in range(0, length, STEP):
            j = first_key + tl.arange(0, STEP)
            key = _load(qkv + WIDTH, j, j < length, 3 * WIDTH, SIZE, COLUMNS)
            grad_by_key = tl.load(grad_rows + j[None, :], is_query[:, None], 0.0)
            grad_content = tl.dot(grad_by_key, key, grad_content)
        for first_offset in range(1 - first - TILE, length - first, STEP):
            offset = first_offset + tl.arange(0, STEP)
            by_offset = _load(position_keys, offset, tl.abs(offset) < length, WIDTH, SIZE, COLUMNS)
            shifted = i[:, None] + offset[None, :]
            is_pair = is_query[:, None] & (shifted >= 0) & (shifted < length)
            grad_by_offset = tl.load(grad_rows + shifted, is_pair, 0.0)
            grad_position = tl.dot(grad_by_offset, by_offset, grad_position)
    grad_query = (grad_content + grad_position) * SIZE**-0.5
    _store(grad_qkv + start * 3 * WIDTH + head, i, is_query, grad_query, 3 * WIDTH, SIZE)

    share = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    column = tl.arange(0, COLUMNS)
    own_sums = bias_sums + share * 2 * WIDTH + head + column
    tl.store(own_sums, tl.sum(grad_content, 0), column < SIZE)
    tl.store(own_sums + WIDTH, tl.sum(grad_position, 0), column < SIZE)


@_jit
def attention_positions_backward(
    queries,
    grad_scores,
    key_sums,
    batch,
    starts,
    lengths,
    time,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """Write the share that every n-th utterance has in the gradient of a tile of position keys."""
    WIDTH: tl.constexpr = HEADS * SIZE
    head = tl.program_id(1) * SIZE
    group = tl.program_id(2)
    first_offset = tl.program_id(0) * TILE - (time - 1)
    offset = first_offset + tl.arange(0, TILE)

    total = tl.zeros((TILE, COLUMNS), tl.float32)
    for row in range(group, batch, tl.num_programs(2)):
        start, length = _utterance(starts, lengths, row)
        position_queries = queries + (start * 2 + 1) * WIDTH + head
        # Only these queries have a key at one of the offsets.
        earliest = tl.maximum(1 - first_offset - TILE, 0)
        for first_query in range(earliest, tl.minimum(length - first_offset, length), STEP):
            i = first_query + tl.arange(0, STEP)
            query = _load(position_queries, i, i < length, 2 * WIDTH, SIZE, COLUMNS)
            shifted = i[:, None] + offset[None, :]
            is_pair = (i < length)[:, None] & (shifted >= 0) & (shifted < length)
            grad_rows = _score_rows(grad_scores, start, i[:, None], time, HEADS, TILE)
            total = tl.dot(tl.trans(tl.load(grad_rows + shifted, is_pair, 0.0)), query, total)
    own_sums = key_sums + (group * (2 * time - 1) + time - 1) * WIDTH + head
    _store(own_sums, offset, offset < time, total, WIDTH, SIZE)
