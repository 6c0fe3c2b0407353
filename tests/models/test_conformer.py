"""The Conformer, and each of its kernels against the reference implementation."""

from dataclasses import replace

import pytest
import torch

from halfstep.models.conformer import Attention, Conformer, relative_positions
from halfstep.models.subsampling import Subsampling, subsampled_length
from halfstep.ops import strided_convolutions
from halfstep.ops.depthwise import DepthwiseConv
from halfstep.ops.packing import Packing
from halfstep.recipes.conformer.presets import PRESETS

TINY = PRESETS["tiny"].config


def assert_same_output_and_gradients(fast, reference, inputs):
    grad_output = torch.randn_like(reference)
    torch.testing.assert_close(fast, reference)
    torch.testing.assert_close(
        torch.autograd.grad(fast, inputs, grad_output),
        torch.autograd.grad(reference, inputs, grad_output),
    )


@pytest.mark.parametrize(("time", "kernel"), [(1, 7), (16, 3), (37, 31)])
def test_the_depthwise_convolution_matches_pytorchs(time, kernel):
    conv = DepthwiseConv(channels=6, kernel=kernel).double()
    x = torch.randn(3, time, 6, dtype=torch.float64, requires_grad=True)
    assert_same_output_and_gradients(conv(x), conv.reference(x), [x, *conv.parameters()])


@pytest.mark.parametrize(("bands", "lengths"), [(80, [7]), (23, [50, 33, 8])])
def test_subsampling_by_matmuls_matches_pytorchs_convolutions(monkeypatch, bands, lengths):
    monkeypatch.setattr(strided_convolutions, "_chunk_rows", lambda _: 6)  # for several chunks
    subsampling = Subsampling(bands, channels=5, width=8).double()
    features = torch.randn(len(lengths), max(lengths), bands).double()
    packing = Packing.of([subsampled_length(length) for length in lengths], features.device)
    assert_same_output_and_gradients(
        fast=subsampling.convolve_by_matmuls(features, packing),
        reference=subsampling.reference(features, packing),
        inputs=[*subsampling.first.parameters(), *subsampling.second.parameters()],
    )


def test_a_nan_passes_through_the_subsampling():
    features = torch.randn(1, 40, 20)
    features[0, 9, 3] = torch.nan
    subsampling = Subsampling(bands=20, channels=64, width=8)
    assert subsampling(features, Packing.of([9], features.device)).isnan().any()


@pytest.mark.parametrize("fused", [False, True])
def test_attention_follows_its_equation(fused):
    time = 5
    attention = Attention(TINY)
    attention.content_bias.data.normal_()
    attention.position_bias.data.normal_()
    x = torch.randn(time, TINY.width)
    positions = relative_positions(time, TINY.width, x.device)

    query, key, value = attention.qkv(x).view(time, 3, TINY.heads, -1).unbind(1)
    query = query / query.shape[-1] ** 0.5
    by_distance = attention.position(positions).view(2 * time - 1, TINY.heads, -1)
    distances = torch.arange(time)[:, None] - torch.arange(time)
    by_pair = by_distance[time - 1 - distances]  # the middle row is distance 0
    scores = torch.einsum("ihd,jhd->hij", query + attention.content_bias.squeeze(), key)
    scores += torch.einsum("ihd,ijhd->hij", query + attention.position_bias.squeeze(), by_pair)
    context = torch.einsum("hij,jhd->ihd", scores.softmax(-1), value)
    expected = attention.out(context.flatten(1))

    torch.testing.assert_close(
        attention(x, positions, Packing.of([time], x.device), fused), expected
    )


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("frames", [7, 50])
def test_the_output_does_not_depend_on_padding(training, frames):
    model = Conformer(replace(TINY, dropout=0.0), classes=9).train(training)
    batch = torch.randn(2, 3 * frames, TINY.bands)
    batch[1, frames:] = torch.nan
    alone, [length] = model(batch[1:, :frames], [frames])
    padded, _ = model(batch, [3 * frames, frames])
    torch.testing.assert_close(padded[1, :length], alone[0], atol=2e-5, rtol=0)


def test_the_base_preset_has_snowfalls_size():
    with torch.device("meta"):
        model = Conformer(PRESETS["base"].config, classes=87)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    assert round(parameters / 1e6, 1) == 33.5
