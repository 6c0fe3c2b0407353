"""The folded convolution against PyTorch's."""

import pytest
import torch
import torch.nn.functional as F

from halfstep.ops import folded_convolution


@pytest.mark.parametrize("length", [1, 38, 64])
@pytest.mark.parametrize(("taps", "stride"), [(41, 2), (41, 4), (19, 2), (21, 4)])
def test_values_and_gradients_are_those_of_conv1d(taps, stride, length):
    shapes = [(2, 6, length), (9, 2, taps), (9,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    x, kernel, bias = inputs
    assert folded_convolution.pays(x, kernel, stride, groups=3)

    folded = folded_convolution.convolve(x[:, :, None], kernel, bias, stride, groups=3)[:, :, 0]
    expected = F.conv1d(x, kernel, bias, stride, taps // 2, groups=3)

    torch.testing.assert_close(folded, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(folded, inputs, weights), torch.autograd.grad(expected, inputs, weights)
    )
