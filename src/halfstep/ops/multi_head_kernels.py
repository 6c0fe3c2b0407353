"""Triton kernels for multi-head attention, in the manner of FlashAttention (Dao, 2023).

A program takes one block of queries or of keys, of one head of one utterance, and loops over the
blocks of the other kind. The backward pass computes the scores twice, once for each kind, so that
no two programs add to the same gradient. Scores are in powers of two.

An utterance's frames are rows of ``heads * HEAD_SIZE`` values. ``queries`` and ``keys`` count them,
unless ``PACKED``: then they are the most, and ``starts`` and ``lengths`` give each utterance's own.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST_SCORE = tl.constexpr(-1e30)
_HASH_MULTIPLIER = tl.constexpr(-1640531535)  # 2**32 over the golden ratio, as a signed integer

_SIZES = ["heads", "queries", "keys", "threshold"]


@triton.jit
def _span(starts, lengths, utterance, most, PACKED: tl.constexpr):
    """Give an utterance's first row, and its number of rows."""
    if PACKED:
        start = tl.load(starts + utterance).to(tl.int64)
        length = tl.load(lengths + utterance).to(tl.int32)
    else:
        start = utterance.to(tl.int64) * most
        length = most
    return start, length


@triton.jit
def _load_rows(pointer, stride, rows, count, HEAD_SIZE: tl.constexpr):
    offsets = rows[:, None] * stride + tl.arange(0, HEAD_SIZE)[None, :]
    return tl.load(pointer + offsets, mask=rows[:, None] < count, other=0.0)


@triton.jit
def _store_rows(pointer, stride, rows, count, values, HEAD_SIZE: tl.constexpr):
    offsets = rows[:, None] * stride + tl.arange(0, HEAD_SIZE)[None, :]
    tl.store(pointer + offsets, values.to(pointer.dtype.element_ty), mask=rows[:, None] < count)


@triton.jit
def _key_bias(bias, key_rows, key_count, HAS_BIAS: tl.constexpr):
    """Give what is added to these keys' scores. It also masks those past the end."""
    if HAS_BIAS:
        values = tl.load(bias + key_rows, mask=key_rows < key_count, other=float("-inf"))
        return values.to(tl.float32) * _LOG2_E
    return tl.where(key_rows < key_count, 0.0, float("-inf"))


@triton.jit
def _is_kept(query_draws, key_draws, threshold):
    """Make dropout's mask from one random integer for each query and one for each key.

    This is tabulation hashing, so any three of its elements are independent. The multiplication
    hides the relation between the four corners of a rectangle.
    """
    return (query_draws ^ key_draws) * _HASH_MULTIPLIER >= threshold


@triton.jit(do_not_specialize=_SIZES)
def attend(
    query,
    key,
    value,
    output,
    log_sums,
    bias,
    starts,
    lengths,
    draws,
    query_stride,
    key_stride,
    heads,
    queries,
    keys,
    threshold,
    scale,
    kept_share,
    HEAD_SIZE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    PACKED: tl.constexpr,
    DROPS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Write a block of queries' output, and the logarithms of their softmax's denominators."""
    utterance = tl.program_id(2)
    head = tl.program_id(1)
    query_start, query_count = _span(starts, lengths, utterance, queries, PACKED)
    key_start, key_count = _span(starts, lengths, utterance, keys, PACKED)
    if tl.program_id(0) * QUERY_BLOCK >= query_count:
        return
    width = heads * HEAD_SIZE
    query += query_start * query_stride + head * HEAD_SIZE
    output += query_start * width + head * HEAD_SIZE
    key += key_start * key_stride + head * HEAD_SIZE
    value += key_start * key_stride + head * HEAD_SIZE
    log_sums += (utterance * heads + head) * queries

    query_rows = tl.program_id(0) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    query_block = _load_rows(query, query_stride, query_rows, query_count, HEAD_SIZE)
    if DROPS:
        draws += (utterance * heads + head) * (queries + keys)
        query_draws = tl.load(draws + query_rows, mask=query_rows < query_count, other=0)

    largest = tl.full([QUERY_BLOCK], _LOWEST_SCORE, tl.float32)
    total = tl.zeros([QUERY_BLOCK], tl.float32)
    context = tl.zeros([QUERY_BLOCK, HEAD_SIZE], tl.float32)
    for first_key in range(0, key_count, KEY_BLOCK):
        key_rows = first_key + tl.arange(0, KEY_BLOCK)
        key_block = _load_rows(key, key_stride, key_rows, key_count, HEAD_SIZE)
        value_block = _load_rows(value, key_stride, key_rows, key_count, HEAD_SIZE)
        key_bias = _key_bias(bias, key_rows, key_count, HAS_BIAS)
        scores = tl.dot(query_block, tl.trans(key_block)) * (scale * _LOG2_E) + key_bias[None, :]

        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_largest[:, None])
        correction = tl.exp2(largest - new_largest)
        total = total * correction + tl.sum(weights, 1)
        largest = new_largest
        if DROPS:
            key_draws = tl.load(draws + queries + key_rows, mask=key_rows < key_count, other=0)
            is_kept = _is_kept(query_draws[:, None], key_draws[None, :], threshold)
            weights = tl.where(is_kept, weights, 0.0)
        context = tl.dot(weights.to(value_block.dtype), value_block, context * correction[:, None])

    context *= (1 / (total * kept_share))[:, None]
    _store_rows(output, width, query_rows, query_count, context, HEAD_SIZE)
    tl.store(log_sums + query_rows, largest + tl.log2(total), mask=query_rows < query_count)


@triton.jit(do_not_specialize=_SIZES)
def query_gradient(
    query,
    key,
    value,
    output,
    grad_output,
    grad_query,
    log_sums,
    baselines,
    bias,
    starts,
    lengths,
    draws,
    query_stride,
    key_stride,
    heads,
    queries,
    keys,
    threshold,
    scale,
    kept_share,
    HEAD_SIZE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    PACKED: tl.constexpr,
    DROPS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Write a block of queries' gradient, and their baselines, which ``key_gradients`` reads.

    A query's baseline is the weighted mean of its weights' gradients, which the softmax subtracts.
    """
    utterance = tl.program_id(2)
    head = tl.program_id(1)
    query_start, query_count = _span(starts, lengths, utterance, queries, PACKED)
    key_start, key_count = _span(starts, lengths, utterance, keys, PACKED)
    if tl.program_id(0) * QUERY_BLOCK >= query_count:
        return
    width = heads * HEAD_SIZE
    query += query_start * query_stride + head * HEAD_SIZE
    grad_query += query_start * query_stride + head * HEAD_SIZE
    output += query_start * width + head * HEAD_SIZE
    grad_output += query_start * width + head * HEAD_SIZE
    key += key_start * key_stride + head * HEAD_SIZE
    value += key_start * key_stride + head * HEAD_SIZE
    log_sums += (utterance * heads + head) * queries
    baselines += (utterance * heads + head) * queries

    query_rows = tl.program_id(0) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    is_query = query_rows < query_count
    query_block = _load_rows(query, query_stride, query_rows, query_count, HEAD_SIZE)
    grad_block = _load_rows(grad_output, width, query_rows, query_count, HEAD_SIZE)
    output_block = _load_rows(output, width, query_rows, query_count, HEAD_SIZE)
    baseline = tl.sum(grad_block.to(tl.float32) * output_block.to(tl.float32), 1) * kept_share
    tl.store(baselines + query_rows, baseline, mask=is_query)
    log_sum = tl.load(log_sums + query_rows, mask=is_query, other=float("inf"))
    if DROPS:
        draws += (utterance * heads + head) * (queries + keys)
        query_draws = tl.load(draws + query_rows, mask=is_query, other=0)

    gradient = tl.zeros([QUERY_BLOCK, HEAD_SIZE], tl.float32)
    for first_key in range(0, key_count, KEY_BLOCK):
        key_rows = first_key + tl.arange(0, KEY_BLOCK)
        key_block = _load_rows(key, key_stride, key_rows, key_count, HEAD_SIZE)
        value_block = _load_rows(value, key_stride, key_rows, key_count, HEAD_SIZE)
        key_bias = _key_bias(bias, key_rows, key_count, HAS_BIAS)
        scores = tl.dot(query_block, tl.trans(key_block)) * (scale * _LOG2_E) + key_bias[None, :]
        weights = tl.exp2(scores - log_sum[:, None])
        grad_weights = tl.dot(grad_block, tl.trans(value_block))
        if DROPS:
            key_draws = tl.load(draws + queries + key_rows, mask=key_rows < key_count, other=0)
            is_kept = _is_kept(query_draws[:, None], key_draws[None, :], threshold)
            grad_weights = tl.where(is_kept, grad_weights, 0.0)
        grad_scores = weights * (grad_weights - baseline[:, None])
        gradient = tl.dot(grad_scores.to(key_block.dtype), key_block, gradient)

    gradient *= scale / kept_share
    _store_rows(grad_query, query_stride, query_rows, query_count, gradient, HEAD_SIZE)


@triton.jit(do_not_specialize=_SIZES)
def key_gradients(
    query,
    key,
    value,
    grad_output,
    grad_key,
    grad_value,
    log_sums,
    baselines,
    bias,
    starts,
    lengths,
    draws,
    query_stride,
    key_stride,
    heads,
    queries,
    keys,
    threshold,
    scale,
    kept_share,
    HEAD_SIZE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    PACKED: tl.constexpr,
    DROPS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Write the gradients of a block of keys and of their values. Scores are (keys, queries)."""
    utterance = tl.program_id(2)
    head = tl.program_id(1)
    query_start, query_count = _span(starts, lengths, utterance, queries, PACKED)
    key_start, key_count = _span(starts, lengths, utterance, keys, PACKED)
    if tl.program_id(0) * KEY_BLOCK >= key_count:
        return
    width = heads * HEAD_SIZE
    query += query_start * query_stride + head * HEAD_SIZE
    grad_output += query_start * width + head * HEAD_SIZE
    key_offset = key_start * key_stride + head * HEAD_SIZE
    log_sums += (utterance * heads + head) * queries
    baselines += (utterance * heads + head) * queries

    key_rows = tl.program_id(0) * KEY_BLOCK + tl.arange(0, KEY_BLOCK)
    key_block = _load_rows(key + key_offset, key_stride, key_rows, key_count, HEAD_SIZE)
    value_block = _load_rows(value + key_offset, key_stride, key_rows, key_count, HEAD_SIZE)
    key_bias = _key_bias(bias, key_rows, key_count, HAS_BIAS)
    if DROPS:
        draws += (utterance * heads + head) * (queries + keys)
        key_draws = tl.load(draws + queries + key_rows, mask=key_rows < key_count, other=0)

    key_sum = tl.zeros([KEY_BLOCK, HEAD_SIZE], tl.float32)
    value_sum = tl.zeros([KEY_BLOCK, HEAD_SIZE], tl.float32)
    for first_query in range(0, query_count, QUERY_BLOCK):
        query_rows = first_query + tl.arange(0, QUERY_BLOCK)
        is_query = query_rows < query_count
        query_block = _load_rows(query, query_stride, query_rows, query_count, HEAD_SIZE)
        grad_block = _load_rows(grad_output, width, query_rows, query_count, HEAD_SIZE)
        log_sum = tl.load(log_sums + query_rows, mask=is_query, other=float("inf"))
        baseline = tl.load(baselines + query_rows, mask=is_query, other=0.0)

        scores = tl.dot(key_block, tl.trans(query_block)) * (scale * _LOG2_E) + key_bias[:, None]
        weights = tl.exp2(scores - log_sum[None, :])
        grad_weights = tl.dot(value_block, tl.trans(grad_block))
        kept_weights = weights
        if DROPS:
            query_draws = tl.load(draws + query_rows, mask=is_query, other=0)
            is_kept = _is_kept(query_draws[None, :], key_draws[:, None], threshold)
            kept_weights = tl.where(is_kept, weights, 0.0)
            grad_weights = tl.where(is_kept, grad_weights, 0.0)
        grad_scores = weights * (grad_weights - baseline[None, :])
        value_sum = tl.dot(kept_weights.to(grad_block.dtype), grad_block, value_sum)
        key_sum = tl.dot(grad_scores.to(query_block.dtype), query_block, key_sum)

    key_sum *= scale / kept_share
    value_sum *= 1 / kept_share
    _store_rows(grad_key + key_offset, key_stride, key_rows, key_count, key_sum, HEAD_SIZE)
    _store_rows(grad_value + key_offset, key_stride, key_rows, key_count, value_sum, HEAD_SIZE)
