"""The kernels for layerdrop and cross-entropy, in the interpreter, against their references."""

import itertools
import math

import pytest
import torch
from support import needs_triton
from torch import nn

from halfstep.ops.cross_entropy import IGNORED, summed_cross_entropy
from halfstep.ops.layerdrop import run_layers
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda.kernels import KERNEL_PATHS

pytestmark = needs_triton

WITH_KERNELS = KERNEL_PATHS


class Residual(nn.Linear):
    def forward(self, x, factor):
        return x + factor * super().forward(x).tanh()


@pytest.mark.parametrize("kept", list(itertools.product([True, False], repeat=2)))
@pytest.mark.parametrize("is_frozen", [False, True])
def test_layerdrop_on_the_device_is_skipping_the_layers(kept, is_frozen):
    layers = nn.ModuleList(Residual(24, 24) for _ in kept)
    x = torch.randn(3, 60, 24, requires_grad=not is_frozen)
    scale = torch.randn(24, requires_grad=True)
    inputs = [tensor for tensor in (x, scale, *layers.parameters()) if tensor.requires_grad]

    def results(kept_layers):
        output = run_layers(layers, kept_layers, x, 0.5)
        loss = (output * scale).square().mean()
        return output, *torch.autograd.grad(loss, inputs, materialize_grads=True)

    with fast_paths.enabled(WITH_KERNELS):
        actual = results(torch.tensor(kept))
    torch.testing.assert_close(actual, results(kept))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("classes", [7, 5000])
def test_cross_entropy_is_pytorchs(dtype, classes):
    logits = (8 * torch.randn(4, classes)).to(dtype)
    logits[:, -2] = -1e4
    logits.requires_grad_()
    targets = torch.tensor([0, IGNORED, classes - 1, 3])

    def results():
        total = summed_cross_entropy(logits, targets)
        return total, *torch.autograd.grad(3 * total, logits)

    with fast_paths.enabled(WITH_KERNELS):
        actual = results()
    torch.testing.assert_close(actual, results())


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_cross_entropy_does_not_hide_an_overflow(value):
    logits = torch.zeros(1, 9)
    logits[0, 5] = value
    with fast_paths.enabled(WITH_KERNELS):
        assert not summed_cross_entropy(logits, torch.tensor([0])).isfinite()
