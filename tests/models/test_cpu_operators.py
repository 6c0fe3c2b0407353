"""The CPU's own forms of a convolution and a matmul, against PyTorch's."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from halfstep.ops import matmul
from halfstep.ops.strip_convolution import strip_convolution
from halfstep.runtime import torch_compat
from halfstep.runtime.system.hardware import Processor


@pytest.mark.parametrize("places", [1, 23])
@pytest.mark.parametrize("taps", [1, 2, 5, 16])
@pytest.mark.parametrize("trained", [(0, 1, 2), (0,), (1,), (2,)])
def test_a_strips_values_and_gradients_are_those_of_conv1d(trained, taps, places):
    shapes = [(places, 3), (4, 3, taps), (4,)]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    inputs = [tensors[number].requires_grad_() for number in trained]
    strip, weight, bias = tensors

    output = strip_convolution(strip, weight, bias)
    expected = F.conv1d(strip.T, weight, bias, padding=taps // 2).T

    torch.testing.assert_close(output, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(output, inputs, weights), torch.autograd.grad(expected, inputs, weights)
    )


@pytest.mark.skipif(not torch_compat.has_onednn_packing(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("maker", "instructions", "rows", "is_packed"),
    [
        ("AMD", "avx2", 16, True),
        ("AMD", "avx2", 200, False),
        ("Intel", "avx512f", 200, False),
        ("AMD", "avx512f", 200, True),
    ],
)
def test_a_matrix_is_packed_for_many_rows_only_where_blas_is_slow(
    monkeypatch, maker, instructions, rows, is_packed
):
    monkeypatch.setattr(matmul, "processor", lambda: Processor(maker, frozenset({instructions})))
    pack = Mock(wraps=torch_compat.onednn_pack)
    monkeypatch.setattr(torch_compat, "onednn_pack", pack)
    x = torch.randn(rows, 128)
    weight = torch.randn(256, 128)
    bias = torch.randn(256)

    with torch.no_grad():
        output = matmul.PackedMatmul(weight, rows, bias)(x)

    assert pack.called == is_packed
    torch.testing.assert_close(output, F.linear(x, weight, bias), atol=1e-4, rtol=1e-4)
