"""The Triton kernels of the Conformer and the fused norms, against their references."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import needs_triton
from torch import nn

from halfstep.models.conformer import (
    Attention,
    Conformer,
    ConformerConfig,
    FeedForward,
    relative_positions,
)
from halfstep.models.subsampling import Subsampling
from halfstep.ops.depthwise import DepthwiseConv
from halfstep.ops.dropout import Dropout
from halfstep.ops.linear import linear
from halfstep.ops.norm import add_norm, layer_norm
from halfstep.ops.packing import Packing
from halfstep.precision.agreement import without_dropout
from halfstep.precision.formats import Numerics
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda import kernels

pytestmark = needs_triton

CONFIG = ConformerConfig(
    bands=12, front_channels=4, width=12, layers=1, heads=2, hidden=20, kernel=5, dropout=0.0
)
CPU = torch.device("cpu")


def in_triton():
    return fast_paths.enabled(kernels.KERNEL_PATHS)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The names of the launched kernels. Memory that they leave unwritten holds NaN."""
    names = []
    launch = kernels.launch

    def record(kernel, *arguments, **constants):
        names.append(kernel.fn.__name__)
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr(kernels, "launch", record)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    yield names
    torch.use_deterministic_algorithms(False)


def randomised(module):
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return module


def assert_kernels_agree(compute, inputs, launches):
    """Compare the output of ``compute()`` and its gradients, with Triton and without."""
    results = []
    for context in (nullcontext(), in_triton()):
        with context:
            output = compute()
            grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            gradients = torch.autograd.grad(output, inputs, grad_output, allow_unused=True)
        results.append((output, gradients))
    assert launches
    torch.testing.assert_close(results[1], results[0], atol=2e-4, rtol=1e-4)


def with_filler(lengths):
    return Packing.with_sizes(lengths, len(lengths) + 1, max(lengths) + 2, sum(lengths) + 3)


@pytest.mark.parametrize("post_norm", [False, True])
@pytest.mark.parametrize("has_branch", [False, True])
def test_add_norm(launches, monkeypatch, has_branch, post_norm):
    monkeypatch.setattr("halfstep.ops.norm_kernels._BACKWARD_WARPS", 8)  # for several turns
    norm = randomised(nn.LayerNorm(300))
    x = (torch.randn(3, 3, 300) + 2).requires_grad_()
    branch = torch.randn(3, 3, 300, requires_grad=True)

    def compute():
        added = branch if has_branch else None
        return torch.stack(add_norm(norm, x, added, scale=0.5, post_norm=post_norm))

    assert_kernels_agree(compute, [x, branch, *norm.parameters()], launches)


@pytest.mark.parametrize("activation", [None, "silu", "gelu"])
def test_layer_norm(launches, activation):
    norm = randomised(nn.LayerNorm(12))
    x = torch.randn(12, 5, requires_grad=True)
    inputs = [x, *norm.parameters()]
    assert_kernels_agree(lambda: layer_norm(norm, x.T, activation=activation), inputs, launches)


def test_a_post_norm_gives_both_dtypes_and_takes_both_gradients():
    norm = randomised(nn.LayerNorm(12))
    x = torch.randn(5, 12, requires_grad=True)
    with in_triton(), torch.autocast("cpu", torch.float16):
        residual, output = add_norm(norm, x, reader=nn.Linear(12, 12), post_norm=True)
    torch.testing.assert_close(residual, norm(x))
    torch.testing.assert_close(output, norm(x).half())
    first, second = torch.randn(2, 5, 12).half()
    torch.testing.assert_close(
        torch.autograd.grad([residual, output], x, [first.float(), second]),
        torch.autograd.grad(norm(x), x, first.float() + second),
    )


def test_pins_and_hooks_are_respected(launches):
    model = FeedForward(CONFIG)
    x = torch.randn(5, CONFIG.width)

    def normed(*pins):
        numerics = Numerics("fp16", frozenset(pins))
        with in_triton(), numerics.kernels(model, CPU), numerics.forward(CPU):
            return layer_norm(model.norm, x, reader=model)

    assert normed().dtype == torch.float16
    assert normed("up").dtype == torch.float32
    launches.clear()
    assert normed("norm").dtype == torch.float32
    with model.norm.register_forward_hook(lambda module, inputs, output: 0 * output):
        assert not normed().any()
    assert not launches


def dropped_by_norm(dropout, x):
    return add_norm(nn.LayerNorm(x.shape[1]), torch.zeros_like(x), x, dropout=dropout).residual, x


def dropped_after_gelu(dropout, x):
    return dropout.after_activation("gelu", x), F.gelu(x)


def dropped_in_feed_forward(dropout, x):
    module = FeedForward(replace(CONFIG, width=x.shape[1], hidden=x.shape[1]))
    module.dropout = dropout
    for layer in (module.up, module.down):
        nn.init.eye_(layer.weight)
        nn.init.zeros_(layer.bias)
    return module(x), F.silu(x)


@pytest.mark.parametrize("drop", [dropped_by_norm, dropped_after_gelu, dropped_in_feed_forward])
def test_dropout_follows_the_seed_and_has_one_mask_for_both_passes(launches, drop):
    dropout = Dropout(0.25)
    x = (torch.rand(64, 32) + 0.5).requires_grad_()
    with in_triton():
        torch.manual_seed(1)
        output, undropped = drop(dropout, x)
        following, _ = drop(dropout, x)
        torch.manual_seed(1)
        repeated, _ = drop(dropout, x)
        with without_dropout(dropout):
            torch.testing.assert_close(*drop(dropout, x))
        torch.testing.assert_close(*drop(dropout.eval(), x))
    assert launches
    assert torch.equal(output, repeated)
    assert not torch.equal(output, following)
    assert (output == 0).float().mean() == pytest.approx(0.25, abs=0.04)
    expected = undropped * (output != 0) / 0.75
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        torch.autograd.grad(output.sum(), x), torch.autograd.grad(expected.sum(), x)
    )


def test_a_masks_elements_are_uncorrelated_with_each_other_and_with_the_next_mask(monkeypatch):
    size = 1 << 18
    monkeypatch.setattr("halfstep.ops.dropout_kernels._BLOCK", size)
    with in_triton():
        masks = [Dropout(0.5).after_activation("silu", torch.ones(size)) for _ in range(2)]
    first, second = (torch.fft.rfft(mask.sign() * 2 - 1) for mask in masks)
    own = torch.fft.irfft(first * first.conj())[1:]  # at every lag
    mutual = torch.fft.irfft(first * second.conj())
    assert torch.cat([own, mutual]).abs().max() < 6 * size**0.5


def test_packing_and_padding(launches):
    packing = with_filler([5, 1, 3])
    x = torch.randn(packing.batch, packing.time, 2, 150, requires_grad=True)
    assert_kernels_agree(lambda: packing.pad(packing.pack(x) + 1), [x], launches)


@pytest.mark.parametrize("rows", [3, 8, 9, 23])
def test_linear(launches, monkeypatch, rows):
    monkeypatch.setattr("halfstep.ops.linear_kernels._TILE", {"ROWS": 4, "COLUMNS": 4})
    monkeypatch.setattr("halfstep.ops.linear_kernels._MOST_ROWS_AT_ONCE", 8)
    monkeypatch.setattr("halfstep.ops.linear_kernels._MOST_GROUPS", 5)
    monkeypatch.setattr("halfstep.ops.linear._JOINED_ON", {"cpu"})
    layer = nn.Linear(3, 6)
    x = torch.randn(rows, 3, requires_grad=True)
    assert_kernels_agree(lambda: linear(x, layer), [x, *layer.parameters()], launches)


def test_feed_forward(launches):
    module = FeedForward(replace(CONFIG, width=40, hidden=136))
    x = torch.randn(134, 40, requires_grad=True)
    assert_kernels_agree(lambda: module(x), [x, *module.parameters()], launches)


@pytest.mark.parametrize(("lengths", "kernel"), [([66, 1], 3), ([2, 9], 9)])
def test_depthwise_convolution(launches, lengths, kernel):
    packing = with_filler(lengths)
    module = DepthwiseConv(6, kernel)
    x = torch.randn(packing.frames, 6, requires_grad=True)
    assert_kernels_agree(lambda: module.on_packed(x, packing), [x, *module.parameters()], launches)


def test_subsampling(launches, monkeypatch):
    monkeypatch.setattr("halfstep.ops.strided_convolutions_kernels._BACKWARD_PROGRAMS", 2)
    packing = with_filler([3, 1])
    module = Subsampling(bands=17, channels=5, width=4)
    features = torch.randn(packing.batch, 16, 17)

    def compute():
        return packing.pad(module(features, packing))

    assert_kernels_agree(compute, list(module.parameters()), launches)
    features[0, 2, 3] = torch.nan
    with in_triton():
        assert compute().isnan().any()


@pytest.mark.parametrize(("lengths", "heads"), [([70, 1], 1), ([3, 7, 5], 2)])
def test_attention(launches, monkeypatch, lengths, heads):
    monkeypatch.setattr("halfstep.ops.relative_attention_kernels._UTTERANCE_GROUPS", 2)
    packing = with_filler(lengths)
    module = randomised(Attention(replace(CONFIG, heads=heads)))
    x = torch.randn(packing.frames, CONFIG.width, requires_grad=True)
    positions = relative_positions(packing.time, CONFIG.width, CPU)
    inputs = [x, *module.parameters()]
    assert_kernels_agree(lambda: module(x, positions, packing, False), inputs, launches)


def test_the_whole_model(launches):
    packing = with_filler([4, 2])
    model = Conformer(CONFIG, classes=5)
    features = torch.randn(packing.batch, 20, CONFIG.bands)
    assert_kernels_agree(lambda: model(features, packing)[0], list(model.parameters()), launches)
