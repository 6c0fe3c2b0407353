"""The Tacotrons' kernels in Triton's interpreter, each against the code that it stands for."""

import copy

import pytest
import torch
from support import needs_triton
from torch import nn

from halfstep.models.tacotron.attention import Attention
from halfstep.models.tacotron.layouts import PaddedSteps
from halfstep.ops.masked_batch_norm import masked_batch_norm
from halfstep.ops.recurrent.cells import StateNoise
from halfstep.ops.recurrent.layer import Weights
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda.kernels import TRITON

pytestmark = needs_triton

KERNELS = frozenset({TRITON.name})

VARIANTS = {
    "Tacotron 2's": (nn.LSTMCell, {}),
    "SV2TTS's": (nn.GRUCell, {"history": ("cumulative",), "biased": ("query",), "padding": "zero"}),
    "fatchord's": (nn.GRUCell, {"biased": ("location",), "padding": "ignored", "sigmoid": True}),
    "no location": (nn.GRUCell, {"history": ()}),
}


def with_gradients(outputs, inputs):
    """List the outputs, and their gradients under a seeded weighting."""
    generator = torch.Generator().manual_seed(0)
    weightings = [torch.randn(output.shape, generator=generator) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, weightings)]


def assert_the_kernels_attend_right(variant, time, width, text_lengths):
    cell_class, options = VARIANTS[variant]
    attention = Attention(width, width + 1, width, filters=3, taps=5, **options)
    cell = cell_class(3 + width + 1, width)
    rows = len(text_lengths)
    steps = PaddedSteps(torch.full((rows,), time), time)
    x = torch.randn(steps.frames, 3, requires_grad=True)
    values = torch.randn(rows, max(text_lengths) + 2, width + 1, requires_grad=True)
    noise = None
    if cell_class is nn.LSTMCell:
        noise = StateNoise(2.0 * torch.randint(2, (steps.frames, width)))

    def run(paths):
        memory = attention.make_memory(values, torch.tensor(text_lengths))
        with fast_paths.enabled(paths):
            attended = attention.unroll(Weights.of(cell), x, memory, steps, noise, False)
        return with_gradients(attended, [x, values, *attention.parameters(), *cell.parameters()])

    torch.testing.assert_close(run(KERNELS), run(frozenset()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_of_the_attention(variant):
    assert_the_kernels_attend_right(variant, time=2, width=4, text_lengths=[5, 2])


@pytest.mark.slow
def test_attention_over_several_blocks_and_over_a_row_of_filler(monkeypatch):
    from halfstep.ops.attention_rnn import launches

    smallest = launches.Tiling(
        cell_weights=1,
        symbols=16,
        score_columns=16,
        context_symbols=16,
        context_columns=16,
        sum_columns=16,
        sum_turns=2,
    )
    monkeypatch.setattr(launches, "TILING", smallest)
    assert_the_kernels_attend_right("Tacotron 2's", time=3, width=18, text_lengths=[35, 0, 16])


@pytest.mark.parametrize("paths", [frozenset(), KERNELS])
@pytest.mark.parametrize(("frames", "channels"), [(3, 2), (150, 70)])
def test_batch_norm_sees_only_the_real_frames(paths, frames, channels):
    norm = nn.BatchNorm1d(channels)
    nn.init.normal_(norm.weight)
    reference = copy.deepcopy(norm)
    is_real = torch.arange(frames) % 3 != 1
    x = (torch.randn(frames, channels) + 5).requires_grad_()
    with fast_paths.enabled(paths):
        output = masked_batch_norm(norm, x, is_real)

    actual = with_gradients([output[is_real]], [x, *norm.parameters()])
    expected = with_gradients([reference(x[is_real])], [x, *reference.parameters()])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(norm.state_dict(), reference.state_dict())
