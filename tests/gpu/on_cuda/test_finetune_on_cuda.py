"""wav2vec2 and Whisper on a GPU: their attention kernels, and their passes in fixed shapes."""

import math

import numpy as np
import pytest
import torch
from gpu_rig import fp32_gradient

from halfstep.ops import multi_head
from halfstep.ops.packing import Packing
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.runtime import fast_paths, trees
from halfstep.runtime.cuda.fixed_shapes import FIXED_SHAPES
from halfstep.runtime.cuda.kernels import KERNEL_PATHS

HEADS = 12
WIDTH = 768
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3}


def output_and_gradients(function, projections, dtype, *paths):
    projections = [joined.to(dtype).requires_grad_() for joined in projections]
    torch.manual_seed(0)
    with fast_paths.enabled(frozenset(paths)):
        output = function(projections)
    grad_output = torch.randn_like(output, dtype=torch.float32).to(dtype)
    gradients = torch.autograd.grad(output, projections, grad_output)
    return [tensor.float() for tensor in (output, *gradients)]


@pytest.fixture
def device(cuda_rig):
    pytest.importorskip("triton")
    if torch.cuda.get_device_capability(cuda_rig.device) < (8, 0):
        pytest.skip("the attention kernels need a newer GPU")
    return cuda_rig.device


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_attention_with_a_key_bias_agrees(device, dtype, record_finding):
    query = torch.randn(4, 75, WIDTH, device=device).to(dtype)
    keys_and_values = torch.randn(4, 720, 2 * WIDTH, device=device).to(dtype)
    key_bias = torch.rand(720, device=device)
    key_bias[-70:] = -math.inf

    def attend(projections):
        return multi_head.attend(projections, HEADS, key_bias=key_bias)

    actual = output_and_gradients(attend, [query, keys_and_values], dtype, *KERNEL_PATHS)
    expected = output_and_gradients(attend, [query, keys_and_values], torch.float32)
    errors = [relative_error([a], [b]) for a, b in zip(actual, expected, strict=True)]
    record_finding(f"largest error {max(errors):.2%}")
    assert max(errors) < TOLERANCES[dtype]


def test_packed_attention_with_dropout_repeats_and_its_gradient_is_its_own(device):
    packing = Packing.with_sizes([500, 3, 129], batch=4, time=512, frames=640)
    packing = trees.map_tensors(lambda tensor: tensor.to(device), packing)
    joined = torch.randn(640, 3 * WIDTH, device=device).half().requires_grad_()
    grad_output = torch.randn(640, WIDTH, device=device).half()

    def one_pass():
        torch.manual_seed(0)
        output = multi_head.attend_packed([joined], HEADS, packing, dropout=0.1)
        return output, *torch.autograd.grad(output, joined, grad_output)

    output, gradient = one_pass()
    assert all(map(torch.equal, (output, gradient), one_pass()))
    assert not gradient[packing.is_filler].any()
    # The output is linear in the values, so these two sums are the same if the masks are.
    by_output = (output.float() * grad_output).sum(0).view(HEADS, -1)
    by_values = (joined.float() * gradient).sum(0)[2 * WIDTH :].view(HEADS, -1)
    assert relative_error([by_values], [by_output]) < 5e-3


@pytest.mark.parametrize("name", ["wav2vec2", "whisper"])
def test_the_pass_in_fixed_shapes_agrees(rig, name, record_finding):
    recipe = rig.recipe(name)
    [batch] = recipe.data.load([np.arange(3)], seed=0, epoch=0)
    paths = [FIXED_SHAPES.name, *KERNEL_PATHS] if rig.is_gpu else [FIXED_SHAPES.name]
    with without_dropout(recipe.model):
        expected = fp32_gradient(recipe.model, recipe.loss, batch)
        actual = fp32_gradient(
            recipe.model, recipe.loss, batch, *paths, fixed_shapes=recipe.fixed_shapes
        )
    error = relative_error(actual, expected)
    record_finding(f"gradient error {error:.4%}")
    assert error < 2e-3
