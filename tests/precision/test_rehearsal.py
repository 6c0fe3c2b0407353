"""A GPU's arithmetic on a CPU: its autocast rules, its matmuls, and the kernels behind them."""

import math
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from probes import FP32_PROBES, HALF_PROBES
from support import CPU, distance, plain_autocast_gradient
from torch import nn

from halfstep.precision import cpu_matmul, formats
from halfstep.precision.formats import HALF_DTYPES, Numerics
from halfstep.runtime.system.hardware import Processor, processor


def under(precision, function):
    """Call the function as a step in this precision would call a loss function."""
    numerics = Numerics(precision)
    with numerics.kernels(nn.Identity(), CPU), numerics.forward(CPU):
        return function()


@pytest.mark.parametrize("precision", HALF_DTYPES)
def test_operators_give_the_dtypes_that_they_give_on_cuda(precision):
    x = torch.rand(4, 4).to(HALF_DTYPES[precision])

    def output_dtypes(functions):
        return under(precision, lambda: {function(x).dtype for function in functions})

    assert output_dtypes(FP32_PROBES) == {torch.float32}
    assert output_dtypes(HALF_PROBES) == {HALF_DTYPES[precision]}


def operators_in_cudas_autocast_lists():
    """Read the names, as "name" or "name.overload", from the header that PyTorch ships."""
    header = Path(torch.__file__).with_name("include") / "ATen/autocast_mode.h"
    lists = header.read_text().partition("define AT_FORALL_LOWER_PRECISION_FP")[2]
    names = set()
    for name, overload in re.findall(r" _\((\w+)(?:, (\w+))?\)", lists):
        names.add(f"{name}.{overload}" if overload else name)
    return {name for name in names if "dimname" not in name.lower()}  # named tensors, in 2.6


def test_every_operator_in_cudas_lists_has_a_rule():
    names = operators_in_cudas_autocast_lists()
    assert len(names) > 100

    def names_without_a_rule():
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        return {name for name in names if not has_kernel(f"aten::{name}", "AutocastCPU")}

    for name in under("fp16", names_without_a_rule):
        assert "_thnn_fused" in name or "flash" in name  # which exist only on CUDA


def test_the_rules_end_with_the_rehearsal_and_yield_to_disabled_autocast():
    x = torch.rand(4, 4).bfloat16()
    exp_without_autocast = torch.autocast("cpu", enabled=False)(x.exp)
    assert under("bf16", exp_without_autocast).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert x.exp().dtype == torch.bfloat16
        assert torch.einsum("ab,bc", x.float(), x.float()).dtype == torch.bfloat16
        assert (x**2).sum(1).dtype == torch.bfloat16


def test_a_block_that_turns_cudas_autocast_off_is_in_fp32():
    x = torch.rand(4, 4)

    def dtypes_inside_and_outside():
        with torch.autocast("cuda", enabled=False):
            inside = x @ x
        outside = x @ x
        return inside.dtype, outside.dtype

    assert under("fp16", dtypes_inside_and_outside) == (torch.float32, torch.float16)


def test_matmuls_accumulate_in_fp32_and_store_in_half():
    ones = torch.ones(1, 4096)
    assert under("fp16", lambda: ones @ ones.T).item() == 4096  # adding in fp16 stops at 2048
    big = torch.full((1, 64), 100.0)
    assert under("fp16", lambda: big @ big.T).isinf()
    assert under("bf16", lambda: big @ big.T).item() == pytest.approx(640_000, rel=2**-8)


def test_tf32_rounds_operands_to_ten_bits():
    x = torch.tensor([[1 + 2**-10], [1 + 2**-12], [1e30], [torch.nan]])
    kept, rounded, large, nan = under("tf32", lambda: x @ torch.ones(1, 1)).flatten().tolist()
    assert kept == 1 + 2**-10
    assert rounded == 1.0
    assert large == pytest.approx(1e30, rel=2**-10)
    assert math.isnan(nan)


def test_tf32_keeps_a_nan_whose_bits_are_all_ones():
    x = torch.tensor([[-1], [2**31 - 1]], dtype=torch.int32).view(torch.float32)
    assert under("tf32", lambda: x @ torch.ones(1, 1)).isnan().all()


def test_tf32_keeps_infinities_and_leaves_its_operands_as_they_were():
    x = torch.tensor([[torch.inf], [-torch.inf], [1 + 2**-12]])
    before = x.clone()
    product = under("tf32", lambda: x @ torch.full((1, 1), 0.5))
    assert product.flatten().tolist() == [torch.inf, -torch.inf, 0.5]
    assert torch.equal(x, before)


class ManyLayers(nn.Module):
    """Convolutions, recurrent layers and attention, from ``(3, 8, 12)`` to a loss."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 3)
        self.up = nn.ConvTranspose1d(8, 8, 3)
        self.lstm = nn.LSTM(8, 4, num_layers=2, bidirectional=True)
        self.gru = nn.GRU(8, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu")

    def forward(self, x):
        x = self.up(self.conv(x)).permute(2, 0, 1)
        x, _ = self.lstm(x)
        packed, _ = self.gru(nn.utils.rnn.pack_padded_sequence(x, [12, 9, 5]))
        x, _ = nn.utils.rnn.pad_packed_sequence(packed)
        return self.layer(x)[..., 0].exp().mean()


def models_own_loss(model, x):
    return model(x)


def mean_square(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize(("precision", "limit"), [("tf32", 0.005), ("fp16", 0.01), ("bf16", 0.06)])
def test_gradients_are_near_fp32s_but_not_equal(precision, limit):
    model = ManyLayers()
    x = torch.randn(3, 8, 12)
    gradient = plain_autocast_gradient(model, models_own_loss, x, precision)
    reference = plain_autocast_gradient(model, models_own_loss, x, "fp32")
    assert 0 < distance(gradient, reference) < limit


def pretend_processor(monkeypatch, name, *flags):
    monkeypatch.setattr(cpu_matmul, "processor", lambda: Processor(name, frozenset(flags)))


def test_native_bf16_agrees_with_widened(monkeypatch):
    model = ManyLayers()
    x = torch.randn(3, 8, 12)
    pretend_processor(monkeypatch, "any")
    widened = plain_autocast_gradient(model, models_own_loss, x, "bf16")
    pretend_processor(monkeypatch, "any", "avx512_bf16")
    native = plain_autocast_gradient(model, models_own_loss, x, "bf16")
    assert distance(widened, native) < 0.06


def spy_on_onednn(monkeypatch):
    """Make small matmuls count as large. Return a mock that records those that go to oneDNN."""
    spy = Mock(wraps=cpu_matmul._onednn_matmul)
    monkeypatch.setattr(cpu_matmul, "_onednn_matmul", spy)
    monkeypatch.setattr(cpu_matmul, "_ONEDNN_MIN_MULTIPLIES", 1000)
    monkeypatch.setattr(cpu_matmul, "_ONEDNN_MIN_WEIGHT_ELEMENTS", 1000)
    return spy


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_onednn_takes_large_matmuls_on_amd_with_avx512_only(monkeypatch, precision):
    model = nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 32, bias=False))
    x = torch.randn(50, 64)
    onednn = spy_on_onednn(monkeypatch)

    pretend_processor(monkeypatch, "Intel", "avx512f")
    reference = plain_autocast_gradient(model, mean_square, x, precision)
    pretend_processor(monkeypatch, "AMD", "avx2")
    plain_autocast_gradient(model, mean_square, x, precision)
    assert onednn.call_count == 0

    pretend_processor(monkeypatch, "AMD", "avx512f")
    gradient = plain_autocast_gradient(model, mean_square, x, precision)
    assert onednn.call_count >= 5
    assert distance(gradient, reference) < 1e-4


@pytest.mark.skipif(
    not processor().has_matmul_instructions(torch.bfloat16), reason="needs bf16 instructions"
)
def test_a_bf16_layers_bias_is_added_inside_its_matmul(monkeypatch):
    model = nn.Linear(64, 96)
    x = torch.randn(50, 64)
    reference = plain_autocast_gradient(model, mean_square, x, "bf16")
    onednn = spy_on_onednn(monkeypatch)
    gradient = plain_autocast_gradient(model, mean_square, x, "bf16")
    assert onednn.call_count == 1
    assert distance(gradient, reference) < 0.01


@pytest.mark.parametrize(("maker", "calls"), [("AMD", 2), ("Intel", 0)])
def test_onednn_takes_the_fp32_matmuls_of_a_bf16_step_on_amd_only(monkeypatch, maker, calls):
    def loss_in_fp32(model, x):
        with torch.autocast("cpu", enabled=False):
            return mean_square(model, x)

    model = nn.Linear(64, 96, bias=False)
    x = torch.randn(50, 64)
    reference = plain_autocast_gradient(model, mean_square, x, "fp32")
    onednn = spy_on_onednn(monkeypatch)
    pretend_processor(monkeypatch, maker, "avx512f", "avx512_bf16")
    gradient = plain_autocast_gradient(model, loss_in_fp32, x, "bf16")
    assert onednn.call_count == calls
    assert distance(gradient, reference) < 1e-5


def test_tf32_flags_are_set_and_put_back():
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = flags()
    for enabled in (True, False):
        with formats.cuda_tf32(enabled):
            assert flags() == (enabled, enabled)
    assert flags() == before
