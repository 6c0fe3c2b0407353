"""A GPU's arithmetic on a CPU."""

import re
from pathlib import Path

import pytest
import torch
from probes import IN_FP32, IN_HALF
from support import CPU, distance, unhealed_gradient
from torch import nn

from halfstep.precision import cpu_matmul, formats
from halfstep.precision.formats import HALF, Numerics
from halfstep.runtime.system.hardware import Processor, processor


def under(precision, function):
    numerics = Numerics(precision)
    with numerics.kernels(nn.Identity(), CPU), numerics.forward(CPU):
        return function()


@pytest.mark.parametrize("precision", HALF)
def test_cudas_rules(precision):
    x = torch.rand(4, 4).to(HALF[precision])
    assert under(precision, lambda: {f(x).dtype for f in IN_FP32}) == {torch.float32}
    assert under(precision, lambda: {f(x).dtype for f in IN_HALF}) == {HALF[precision]}


def test_every_operation_in_cudas_lists_has_a_rule():
    header = Path(torch.__file__).with_name("include") / "ATen/autocast_mode.h"
    lists = header.read_text().partition("define AT_FORALL_LOWER_PRECISION_FP")[2]
    names = {".".join(filter(None, m)) for m in re.findall(r" _\((\w+)(?:, (\w+))?\)", lists)}
    names = {name for name in names if "dimname" not in name.lower()}  # named tensors, in 2.6
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    without = under("fp16", lambda: {n for n in names if not has_rule(f"aten::{n}", "AutocastCPU")})
    assert len(names) > 100 and all("_thnn_fused" in n or "flash" in n for n in without), without


def test_the_rules_end_with_the_rehearsal_and_yield_to_disabled_autocast():
    x = torch.rand(4, 4).bfloat16()
    assert under("bf16", torch.autocast("cpu", enabled=False)(x.exp)).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert x.exp().dtype == torch.einsum("ab,bc", x.float(), x.float()).dtype == torch.bfloat16
        assert (x**2).sum(1).dtype == torch.bfloat16


def test_a_block_that_turns_cudas_autocast_off_is_in_fp32():
    x = torch.rand(4, 4)

    def guarded():
        with torch.autocast("cuda", enabled=False):
            inside = x @ x
        return inside.dtype, (x @ x).dtype

    assert under("fp16", guarded) == (torch.float32, torch.float16)


def test_products_accumulate_in_fp32_and_store_in_half():
    ones, big = torch.ones(1, 4096), torch.full((1, 64), 100.0)
    assert under("fp16", lambda: ones @ ones.T).item() == 4096  # adding in fp16 stops at 2048
    assert under("fp16", lambda: big @ big.T).isinf()
    assert under("bf16", lambda: big @ big.T).item() == pytest.approx(640_000, 2**-8)


def test_tf32_rounds_operands_to_ten_bits():
    x = torch.tensor([[1 + 2**-10], [1 + 2**-12], [1e30], [torch.nan]])
    found = under("tf32", lambda: x @ torch.ones(1, 1)).flatten().tolist()
    assert found[:3] == [1 + 2**-10, 1.0, pytest.approx(1e30, 2**-10)] and found[3] != found[3]


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv1d(8, 8, 3), nn.ConvTranspose1d(8, 8, 3)
        self.lstm, self.gru = nn.LSTM(8, 4, 2, bidirectional=True), nn.GRU(8, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu")

    def forward(self, x):
        x = self.lstm(self.up(self.conv(x)).permute(2, 0, 1))[0]
        packed = self.gru(nn.utils.rnn.pack_padded_sequence(x, [12, 9, 5]))[0]
        return self.layer(nn.utils.rnn.pad_packed_sequence(packed)[0])[..., 0].exp().mean()


@pytest.mark.parametrize(("precision", "limit"), [("tf32", 0.005), ("fp16", 0.01), ("bf16", 0.06)])
def test_gradients_are_near_fp32s_but_not_equal(precision, limit):
    model, x = Everything(), torch.randn(3, 8, 12)
    found, exact = (unhealed_gradient(model, nn.Module.__call__, x, p) for p in (precision, "fp32"))
    assert 0 < distance(found, exact) < limit


def pretend(monkeypatch, name, *flags):
    monkeypatch.setattr(cpu_matmul, "processor", lambda: Processor(name, frozenset(flags)))


def test_native_bf16_agrees_with_widened(monkeypatch):
    model, x = Everything(), torch.randn(3, 8, 12)
    found = []
    for flags in ((), ("avx512_bf16",)):
        pretend(monkeypatch, "any", *flags)
        found.append(unhealed_gradient(model, nn.Module.__call__, x, "bf16"))
    assert distance(*found) < 0.06


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_onednn_takes_large_products_on_amd(monkeypatch, precision):
    model, x = nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 32, bias=False)), torch.randn(50, 64)
    loss_fn, calls = lambda m, x: m(x).square().mean(), []
    pretend(monkeypatch, "Intel", "avx512f")
    plain = unhealed_gradient(model, loss_fn, x, precision)
    product = cpu_matmul._onednn_product
    monkeypatch.setattr(cpu_matmul, "_onednn_product", lambda *a: calls.append(0) or product(*a))
    monkeypatch.setattr(cpu_matmul, "_ONEDNN_MIN_MULTIPLIES", 1000)
    monkeypatch.setattr(cpu_matmul, "_ONEDNN_MIN_WEIGHT", 1000)
    pretend(monkeypatch, "AMD", "avx512f")
    assert distance(unhealed_gradient(model, loss_fn, x, precision), plain) < 1e-4
    assert len(calls) >= 5


@pytest.mark.skipif(not processor().multiplies(torch.bfloat16), reason="needs bf16 instructions")
def test_a_bf16_layers_bias_is_added_inside_its_product(monkeypatch):
    model, x, calls = nn.Linear(64, 96), torch.randn(50, 64), []
    plain = unhealed_gradient(model, lambda m, x: m(x).square().mean(), x, "bf16")
    product = cpu_matmul._onednn_product
    monkeypatch.setattr(cpu_matmul, "_onednn_product", lambda *a: calls.append(0) or product(*a))
    monkeypatch.setattr(cpu_matmul, "_ONEDNN_MIN_MULTIPLIES", 1000)
    monkeypatch.setattr(cpu_matmul, "_ONEDNN_MIN_WEIGHT", 1000)
    found = unhealed_gradient(model, lambda m, x: m(x).square().mean(), x, "bf16")
    assert len(calls) == 1 and distance(found, plain) < 0.01


def test_tf32_flags_are_set_and_put_back():
    flags = lambda: (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32)  # noqa: E731
    before = flags()
    for enabled in (True, False):
        with formats.cuda_tf32(enabled):
            assert flags() == (enabled, enabled)
    assert flags() == before
