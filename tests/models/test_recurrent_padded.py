"""The recurrent layers of a fixed-shape pass, against PyTorch's modules."""

import pytest
import torch
from support import needs_triton
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from halfstep.ops.recurrent import padded
from halfstep.ops.recurrent.cells import StateNoise
from halfstep.ops.recurrent.layer import Weights
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda.kernels import TRITON

WIDTH = 90
"""Three rows of it take more than one of the kernels' blocks."""


@pytest.fixture(params=["no Triton", pytest.param("Triton", marks=needs_triton)])
def _each_implementation(request):
    paths = {TRITON.name} if request.param == "Triton" else set()
    with fast_paths.enabled(frozenset(paths)):
        yield


def assert_same_with_gradients(actual, expected, inputs):
    """Compare two results, and their gradients under one random weighting."""
    weighting = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, weighting),
        torch.autograd.grad(expected, inputs, weighting),
    )


def run_packed(module, x, lengths):
    """Run a module on the rows that have a length, and give zeros for all padding."""
    has_steps = lengths > 0
    packed = pack_padded_sequence(x[:, has_steps], lengths[has_steps], enforce_sorted=False)
    outputs, _ = pad_packed_sequence(module(packed)[0], total_length=len(x))
    all_rows = outputs.new_zeros(*x.shape[:2], outputs.shape[2])
    all_rows[:, has_steps] = outputs
    return all_rows


@pytest.mark.usefixtures("_each_implementation")
@pytest.mark.parametrize("module_class", [nn.LSTM, nn.GRU])
def test_both_directions_equal_pytorchs_on_rows_of_any_length(module_class):
    module = module_class(3, WIDTH, bidirectional=True)
    x = torch.randn(4, 3, 3, requires_grad=True)
    lengths = torch.tensor([2, 0, 4])
    actual = padded.run_rnn(module, x, lengths)
    assert_same_with_gradients(actual, run_packed(module, x, lengths), [x, *module.parameters()])


@pytest.mark.usefixtures("_each_implementation")
@pytest.mark.parametrize("time", [1, 2])
def test_layers_are_stacked_and_need_no_lengths(time):
    module = nn.GRU(3, 4, num_layers=2)
    x = torch.randn(2, time, 3, requires_grad=True)
    actual = padded.run_rnn(module, x.transpose(0, 1))
    expected, _ = module(x.transpose(0, 1))
    assert_same_with_gradients(actual, expected, [x, *module.parameters()])


@pytest.mark.usefixtures("_each_implementation")
@pytest.mark.parametrize("is_zoneout", [False, True])
def test_noise_on_the_state_equals_a_loop_of_pytorchs_cell(is_zoneout):
    cell = nn.LSTMCell(3, WIDTH)
    x = torch.randn(3, 2, 3, requires_grad=True)
    masks = torch.randint(2, (3, 2, WIDTH)) * (1.0 if is_zoneout else 2.0)
    noise = StateNoise(masks, is_zoneout)

    hidden = cell_state = torch.zeros(2, WIDTH)
    expected = []
    for step_input, mask in zip(x, masks, strict=True):
        new_hidden, cell_state = cell(step_input, (hidden, cell_state))
        hidden = noise.apply(mask, new_hidden, hidden)
        expected.append(hidden)

    weights = Weights.of(cell)
    actual = padded.unroll(weights, weights.project(x), noise=noise)
    assert_same_with_gradients(actual, torch.stack(expected), [x, *cell.parameters()])
