"""The Triton kernels for multi-head attention, in the interpreter, against PyTorch's operators."""

import math

import pytest
import torch
from support import needs_triton

from halfstep.ops import multi_head
from halfstep.ops.packing import Packing
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda.kernels import KERNEL_PATHS

pytestmark = needs_triton

HEADS = 2
WIDTH = 32


def with_kernels():
    return fast_paths.enabled(KERNEL_PATHS)


def results(function, projections, dtype):
    """Give the output and the projections' gradients, in float64."""
    projections = [joined.to(dtype).requires_grad_() for joined in projections]
    output = function(projections)
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(output, projections, grad_output.to(dtype))
    return [tensor.double() for tensor in (output, *gradients)]


def assert_agrees(function, reference, projections):
    with with_kernels():
        assert multi_head.has_kernel(projections, HEADS)
        actual = results(function, projections, torch.float16)
    expected = results(reference, projections, torch.float64)
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=2e-3)


@pytest.mark.parametrize(
    "shapes",
    [[(2, 133, 3)], [(2, 5, 1), (2, 70, 2)], [(1, 70, 1), (1, 9, 1), (1, 9, 1)]],
    ids=["joined", "to a memory", "apart"],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_kernels_match_pytorchs_attention(shapes, has_bias):
    projections = [torch.randn(batch, time, parts * WIDTH).half() for batch, time, parts in shapes]
    key_bias = torch.randn(shapes[-1][1])
    key_bias[-3:] = -math.inf

    def attend(parts):
        bias = key_bias.to(torch.promote_types(parts[0].dtype, torch.float32))
        return multi_head.attend(parts, HEADS, key_bias=bias if has_bias else None)

    assert_agrees(attend, attend, projections)


def test_packed_utterances_attend_within_themselves_and_filler_gets_zeros():
    lengths = [3, 70, 1]
    packing = Packing.with_sizes(lengths, batch=4, time=136, frames=80)

    def each_alone(parts):
        *utterances, filler = parts[0].split([*lengths, 6])
        outputs = [multi_head.attend([frames[None]], HEADS)[0] for frames in utterances]
        return torch.cat([*outputs, 0 * filler[:, :WIDTH]])

    def packed(parts):
        return multi_head.attend_packed(parts, HEADS, packing, dropout=0)

    assert_agrees(packed, each_alone, [torch.randn(80, 3 * WIDTH).half()])


def test_dropout_has_its_rate_and_the_same_mask_in_both_passes():
    keys = WIDTH // HEADS
    query = torch.randn(2, 130, WIDTH).half()
    key = torch.randn(2, keys, WIDTH).half()

    def attend(parts):
        torch.manual_seed(0)
        return multi_head.attend(parts, HEADS, dropout=0.25)

    def by_head(x):
        return x.unflatten(2, (HEADS, -1)).transpose(1, 2)

    # With equal scores and the identity for values, the output is the mask.
    identity = torch.eye(keys).repeat(2, 1, HEADS).half()
    with with_kernels():
        is_kept = by_head(attend([0 * query, key, identity])) > 0
    assert is_kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    correlations = torch.corrcoef(is_kept.movedim(2, 3).flatten(0, 2).float()).triu(1)
    assert correlations.abs().max() < 0.45

    def reference(parts):
        query, key, value = map(by_head, parts)
        weights = (query @ key.mT / math.sqrt(keys)).softmax(3)
        return (weights * is_kept / 0.75 @ value).transpose(1, 2).flatten(2)

    assert_agrees(attend, reference, [query, key, torch.randn_like(key)])
