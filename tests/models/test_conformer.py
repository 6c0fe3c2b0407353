"""The Conformer, and each fast path against its plain twin."""

import pytest
import torch
import torch.nn.functional as F
from support import distance

from halfstep.models import subsampling
from halfstep.models.conformer import Attention, Conformer, ConformerConfig, relative_positions
from halfstep.models.subsampling import Subsampling, subsampled_length
from halfstep.ops.depthwise import DepthwiseConv
from halfstep.ops.dropout import Dropout
from halfstep.ops.packing import Packing
from halfstep.optim.muon import Muon, orthogonalise
from halfstep.recipes.conformer.presets import PRESETS

TINY = PRESETS["tiny"].shape


def assert_twins(fast, plain, inputs):
    weight = torch.randn_like(plain)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(
        torch.autograd.grad(fast, inputs, weight), torch.autograd.grad(plain, inputs, weight)
    )


@pytest.mark.parametrize(("time", "kernel"), [(1, 7), (16, 3), (37, 31)])
def test_depthwise_convolution(time, kernel):
    conv = DepthwiseConv(6, kernel).double()
    x = torch.randn(3, time, 6, dtype=torch.float64, requires_grad=True)
    assert_twins(conv(x), conv.plain(x), [x, *conv.parameters()])


@pytest.mark.parametrize(("bands", "lengths"), [(80, [7]), (23, [50, 33, 8])])
def test_subsampling(monkeypatch, bands, lengths):
    monkeypatch.setattr(subsampling, "_CHUNK_ELEMENTS", 500)
    front, x = (
        Subsampling(bands, 5, 8).double(),
        torch.randn(len(lengths), lengths[0], bands).double(),
    )
    packing = Packing(list(map(subsampled_length, lengths)), x.device)
    weights = [*front.first.parameters(), *front.second.parameters()]
    assert_twins(front.chunked(x, packing), front.plain(x, packing), weights)


def test_attention_follows_its_equation():
    attention, x = Attention(TINY), torch.randn(5, TINY.width)
    for bias in (attention.content_bias, attention.position_bias):
        bias.data.normal_()
    table = relative_positions(5, TINY.width, x.device)
    q, k, v = attention.qkv(attention.norm(x)).view(5, 3, TINY.heads, -1).unbind(1)
    q, r = q / q.shape[-1] ** 0.5, attention.position(table).view(9, TINY.heads, -1)
    by_pair = r[4 - (torch.arange(5)[:, None] - torch.arange(5))]  # row 4 is distance 0
    scores = torch.einsum("ihd,jhd->hij", q + attention.content_bias.squeeze(), k)
    scores += torch.einsum("ihd,ijhd->hij", q + attention.position_bias.squeeze(), by_pair)
    wanted = attention.out(torch.einsum("hij,jhd->ihd", scores.softmax(-1), v).flatten(1))
    for fused in (False, True):
        torch.testing.assert_close(attention(x, table, Packing([5], x.device), fused), wanted)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("frames", [7, 50])
def test_c9_output_does_not_depend_on_padding(training, frames):
    model = Conformer(ConformerConfig(**vars(TINY) | {"dropout": 0.0}), 9).train(training)
    batch = torch.randn(2, 3 * frames, TINY.bands)
    batch[1, frames:] = torch.nan
    alone, [length] = model(batch[1:, :frames], [frames])
    padded, _ = model(batch, [3 * frames, frames])
    torch.testing.assert_close(padded[1, :length], alone[0], atol=2e-5, rtol=0)


def test_base_is_snowfalls_size():
    with torch.device("meta"):
        model = Conformer(PRESETS["base"].shape, 87)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == 33.5


@pytest.mark.parametrize("name", ["silu", "gelu"])
def test_dropout_after_an_activation_is_the_two_in_turn(name):
    dropout, x, found = Dropout(0.3), torch.randn(9, 20, requires_grad=True), []
    for both in (lambda: dropout.after(name, x), lambda: dropout(getattr(F, name)(x))):
        torch.manual_seed(0)
        found.append((out := both(), *torch.autograd.grad(out.sin().sum(), x)))
    torch.testing.assert_close(*found)


def test_a_nan_passes_through_the_front_end():
    features = torch.randn(1, 40, 20)
    features[0, 9, 3] = torch.nan
    assert Subsampling(20, 64, 8)(features, Packing([9], features.device)).isnan().any()


def test_taped_dropout_is_dropout():
    dropout, ones = Dropout(0.1), torch.ones(300, 2048)
    first, second = dropout(ones), dropout(ones)
    assert first.unique().tolist() == [0, pytest.approx(1 / 0.9)]
    assert first.mean().item() == pytest.approx(1, abs=0.003)
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs() < 0.01
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first) and dropout.eval()(ones) is ones


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalise_keeps_directions_and_levels_sizes(shape):
    matrices = torch.randn(3, *shape) * 1e-4
    u, _, vt = torch.linalg.svd(matrices, full_matrices=False)
    found = orthogonalise(matrices)
    sizes = torch.linalg.svdvals(found)
    assert 0.6 < sizes.min() < sizes.max() < 1.25 and distance(found, u @ vt) < 0.3


def test_muons_other_groups_get_adamw():
    ours, theirs = (torch.ones(4, 4, requires_grad=True) for _ in range(2))
    optimizers = (
        Muon([{"params": [ours]}], 0.1, 0.05),
        torch.optim.AdamW([theirs], 0.1, (0.9, 0.98), weight_decay=0.05),
    )
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(4, 4)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
