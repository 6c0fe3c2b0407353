"""The recurrent layers with hand-written loops, against PyTorch's own modules."""

import pytest
import torch
from models.tiny_models import fast_and_reference
from support import CPU
from torch import nn

from halfstep.ops import tanh
from halfstep.ops.recurrent.layer import run_rnn
from halfstep.ops.recurrent.steps import PackedSteps
from halfstep.precision.agreement import relative_error
from halfstep.precision.formats import Numerics
from halfstep.runtime.system.hardware import Processor


def pretend_processor(monkeypatch, maker):
    monkeypatch.setattr(tanh, "processor", lambda: Processor(maker, frozenset()))


def run_both_ways(module, lengths):
    steps = PackedSteps(lengths, CPU)
    x = torch.randn(steps.frames, module.input_size)
    return fast_and_reference(module, lambda: [run_rnn(module, x, steps, module.use_reference)])


@pytest.mark.parametrize("width", [6, 140], ids=["directions joined", "directions apart"])
@pytest.mark.parametrize("rnn_class", [nn.LSTM, nn.GRU])
def test_layers_on_packed_frames_match_pytorchs(rnn_class, width):
    module = rnn_class(5, width, num_layers=2, bidirectional=True)
    fast, reference = run_both_ways(module, lengths=[4, 9, 1, 9])
    torch.testing.assert_close(fast, reference, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("maker", ["AMD", "Intel"])
def test_tanh_is_within_its_stated_error_and_keeps_what_is_not_finite(monkeypatch, maker):
    pretend_processor(monkeypatch, maker)
    edges = torch.tensor([0, torch.inf, -torch.inf, 3e38, -3e38, torch.nan])
    x = torch.cat([edges, torch.linspace(-12, 12, 100_001)])
    expected = x.double().tanh()
    out_of_place = tanh.tanh(x)
    in_place = tanh.tanh(x, out=x)
    for actual in (out_of_place, in_place, x):
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-7, equal_nan=True)
        assert actual[:5].tolist() == [0, 1, -1, 1, -1]


@pytest.mark.parametrize("rnn_class", [nn.LSTM, nn.GRU])
def test_wide_layers_match_pytorchs_where_tanh_is_a_sigmoid(monkeypatch, rnn_class):
    pretend_processor(monkeypatch, "AMD")
    fast, reference = run_both_ways(rnn_class(5, 256), lengths=[70] * 16 + [3, 40])
    assert relative_error(fast.outputs, reference.outputs) < 1e-5
    assert relative_error(fast.gradients, reference.gradients) < 1e-5


@pytest.mark.parametrize("rnn_class", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_800_steps_in_half_precision_keep_the_gradient_within_one_percent(precision, rnn_class):
    module = rnn_class(8, 96)
    steps = PackedSteps([800, 700], CPU)
    x = torch.randn(steps.frames, 8)

    def gradients(numerics):
        module.zero_grad()
        with numerics.kernels(module, CPU):
            with numerics.forward(CPU):
                total = run_rnn(module, x, steps).float().square().sum()
            total.backward()
        return [parameter.grad for parameter in module.parameters()]

    assert 0 < relative_error(gradients(Numerics(precision)), gradients(Numerics())) < 0.01
