"""Attention as matmuls in bf16, against PyTorch's in fp64."""

import math
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from halfstep.ops import cpu_attention, multi_head
from halfstep.precision import rehearsal
from halfstep.runtime.system.hardware import Processor

AMD_WITH_BF16 = Processor("AMD", frozenset({"avx512f", "avx512_bf16"}))


def reference(query, key, value, key_bias):
    mask = None if key_bias is None else key_bias.double()
    return F.scaled_dot_product_attention(query.double(), key.double(), value.double(), mask)


def draw_inputs(queries, keys, size=16):
    """Draw queries, keys and values for 2 rows and 3 heads, laid out as projections are."""
    torch.manual_seed(0)
    parts = [torch.randn(2, time, 3, size).bfloat16() for time in (queries, keys, keys)]
    return [part.transpose(1, 2) for part in parts]


def output_and_gradients(attention, inputs, key_bias):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = attention(*inputs, key_bias)
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [output, *torch.autograd.grad(output, inputs, grad_output.to(output.dtype))]


def errors(inputs, key_bias):
    results = output_and_gradients(cpu_attention.attention, inputs, key_bias)
    expected = output_and_gradients(reference, inputs, key_bias)
    return [
        (result.double() - right).norm() / right.double().norm()
        for result, right in zip(results, expected, strict=True)
    ]


@pytest.mark.parametrize("chunk_scores", [1, 4 * 21 * 37, 1 << 21])
@pytest.mark.parametrize(("queries", "keys", "size"), [(21, 37, 16), (1, 9, 64), (30, 30, 24)])
def test_values_and_gradients_are_the_references(monkeypatch, chunk_scores, queries, keys, size):
    monkeypatch.setattr(cpu_attention, "_CHUNK_SCORES", chunk_scores)
    assert max(errors(draw_inputs(queries, keys, size), key_bias=None)) < 0.01


@pytest.mark.parametrize("rows", [1, 2])
def test_a_bias_weighs_keys_and_minus_infinity_masks_them(rows):
    inputs = draw_inputs(21, 37)
    key_bias = (3 * torch.rand(rows, 1, 1, 37)).bfloat16().float()
    key_bias[..., -5:] = -math.inf

    assert max(errors(inputs, key_bias)) < 0.01
    _, _, grad_key, grad_value = output_and_gradients(cpu_attention.attention, inputs, key_bias)
    assert not grad_key[:, :, -5:].any()
    assert not grad_value[:, :, -5:].any()


def test_large_scores_lose_no_precision():
    query, key, value = draw_inputs(21, 37)
    query[..., 0] = 16
    key[..., 0] = 16  # which adds 64 to every score, where bf16 counts in halves
    output_error, _, key_error, value_error = errors([query, key, value], key_bias=None)
    assert max(output_error, key_error, value_error) < 0.01


def test_a_nan_reaches_the_output():
    query, key, value = draw_inputs(5, 7)
    key[1, 2, 3, 4] = math.nan
    is_nan = cpu_attention.attention(query, key, value, None).isnan()
    assert is_nan[1, 2].all()
    assert is_nan.sum() == is_nan[1, 2].numel()


def test_the_backward_pass_may_run_under_cudas_autocast_rules():
    inputs = draw_inputs(21, 37)
    with rehearsal.cuda_rules(), torch.autocast("cpu"):
        results = output_and_gradients(cpu_attention.attention, inputs, None)
    expected = output_and_gradients(cpu_attention.attention, inputs, None)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_neither_pass_saves_any_scores():
    saved_shapes = []

    def note(tensor):
        saved_shapes.append(tensor.shape[1:])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output_and_gradients(cpu_attention.attention, draw_inputs(21, 37), None)
    assert saved_shapes
    assert (21, 37) not in saved_shapes


def test_activation_checkpointing_changes_no_bit():
    def checkpointed(*inputs):
        return checkpoint(cpu_attention.attention, *inputs, use_reentrant=False)

    inputs = draw_inputs(21, 37)
    with torch.autocast("cpu"):
        results = output_and_gradients(checkpointed, inputs, None)
    expected = output_and_gradients(cpu_attention.attention, inputs, None)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("cpu", "dtype", "options", "is_taken"),
    [
        (AMD_WITH_BF16, torch.bfloat16, {}, True),
        (AMD_WITH_BF16, torch.float32, {}, False),
        (AMD_WITH_BF16, torch.bfloat16, {"is_causal": True}, False),
        (AMD_WITH_BF16, torch.bfloat16, {"dropout": 0.1}, False),
        (Processor("AMD", frozenset({"avx2"})), torch.bfloat16, {}, False),
        (Processor("Intel", frozenset({"avx512f", "amx_bf16"})), torch.bfloat16, {}, False),
    ],
)
def test_it_serves_plain_bf16_attention_on_amd_only(monkeypatch, cpu, dtype, options, is_taken):
    monkeypatch.setattr(cpu_attention, "processor", lambda: cpu)
    attention = Mock(wraps=cpu_attention.attention)
    monkeypatch.setattr(cpu_attention, "attention", attention)
    projections = [torch.randn(2, 9, 32).to(dtype) for _ in range(3)]

    context = multi_head.attend(projections, heads=2, **options)

    assert context.shape == (2, 9, 32)
    assert attention.called == is_taken


@pytest.mark.parametrize(("queries", "is_learned"), [(5, False), (1, True)])
def test_a_bias_of_each_query_or_a_learned_one_is_left_to_pytorch(monkeypatch, queries, is_learned):
    monkeypatch.setattr(cpu_attention, "processor", lambda: AMD_WITH_BF16)
    bias = torch.randn(2, 3, queries, 7, requires_grad=is_learned)
    assert not cpu_attention.pays(*draw_inputs(5, 7), bias)
