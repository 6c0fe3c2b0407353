"""The written-out loops against their twins, which are made of PyTorch's own modules."""

import gc
from dataclasses import replace

import pytest
import torch
from operators import calls_a_frame
from torch import nn

from halfstep.models.ge2e import SpeakerEncoder, SpeakerEncoderConfig
from halfstep.models.tacotron import losses
from halfstep.models.tacotron.tacotron1 import Tacotron
from halfstep.models.tacotron.tacotron2 import Tacotron2
from halfstep.models.wavernn import generation, outputs
from halfstep.models.wavernn.model import WaveRnn, WaveRnnConfig
from halfstep.ops import tanh
from halfstep.ops.recurrent import cells, layer
from halfstep.ops.recurrent.steps import Steps
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.precision.formats import Numerics
from halfstep.recipes.tacotron.presets import PRESETS
from halfstep.runtime.system.hardware import Processor
from halfstep.runtime.system.memory import LiveBytes

CPU = torch.device("cpu")
TWO, ONE = (PRESETS[name]["tiny"].shape for name in ("tacotron2", "tacotron"))
SHAPES = {
    "tacotron2": TWO,
    "nvidia": replace(TWO, r=1, masked=False),
    "tacotron": ONE,
    "fatchord": replace(ONE, masked=False, has_stop=False),
    "first fatchord": replace(ONE, masked=False, has_stop=False, filters=0),
    "cloning": replace(ONE, speaker=5),
    "sv2tts": replace(ONE, speaker=5, masked=False),
}


def results(model, compute, plain):
    """The outputs and the gradients, with the same dropout."""
    model.plain = plain
    model.zero_grad()
    torch.manual_seed(1)
    found = compute()
    sum((x * torch.linspace(-1, 2, x.numel()).view(x.shape)).sum() for x in found).backward()
    return found, [p.grad for p in model.parameters()]


def synthesizer(name, dtype=torch.float32, lengths=(23, 40, 7), symbols=(9, 6, 11)):
    shape = SHAPES[name]
    model = (Tacotron2 if hasattr(shape, "r") else Tacotron)(shape, 12, 10).to(dtype)
    model.set_r(min(model.r, 3))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    speakers = torch.randn(len(lengths), 5, dtype=dtype) if getattr(shape, "speaker", 0) else None
    text = torch.randint(1, 12, (len(symbols), max(symbols)))
    mels = torch.randn(len(lengths), max(lengths), 10, dtype=dtype)
    return model, (text, list(symbols), mels, list(lengths), speakers)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", SHAPES)
def test_the_fast_decoder_gives_the_plain_ones_outputs_and_gradients(name, dtype, monkeypatch):
    monkeypatch.setitem(cells._BLOCK_ELEMENTS, "cpu", 400)  # so that there are several blocks
    model, inputs = synthesizer(name, dtype)

    def compute():
        return [x for x in vars(model(*inputs)).values() if x is not None]

    fast, plain = (results(model, compute, plain) for plain in (False, True))
    if dtype == torch.float64:
        torch.testing.assert_close(fast, plain, atol=1e-9, rtol=1e-9)
    assert relative_error(fast[0], plain[0]) < 1e-5 and relative_error(fast[1], plain[1]) < 1e-4


@pytest.mark.parametrize("width", [6, 140])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_layers_on_packed_frames_are_the_stock_ones(kind, width):
    module, steps = kind(5, width, 2, bidirectional=True), Steps([4, 9, 1, 9], CPU)
    x = torch.randn(steps.frames, 5)

    def compute():
        return [layer.run(module, x, steps, module.plain)]

    fast, plain = (results(module, compute, plain) for plain in (False, True))
    torch.testing.assert_close(fast, plain, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("maker", ["AMD", "Intel"])
def test_tanh_is_within_its_stated_error_and_keeps_what_is_not_finite(monkeypatch, maker):
    monkeypatch.setattr(tanh, "processor", lambda: Processor(maker, frozenset()))
    edges = torch.tensor([0, torch.inf, -torch.inf, 3e38, -3e38, torch.nan])
    x = torch.cat([edges, torch.linspace(-12, 12, 100_001)])
    wanted = x.double().tanh()
    for found in (tanh.tanh(x), tanh.tanh(x, x), x):
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=2e-7, equal_nan=True)
        assert found[:5].tolist() == [0, 1, -1, 1, -1]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_wide_layers_are_the_stock_ones_where_tanh_is_a_sigmoid(monkeypatch, kind):
    monkeypatch.setattr(tanh, "processor", lambda: Processor("AMD", frozenset()))
    module, steps = kind(5, 256), Steps([70] * 16 + [3, 40], CPU)
    x = torch.randn(steps.frames, 5)

    def compute():
        return [layer.run(module, x, steps, module.plain)]

    fast, plain = (results(module, compute, plain) for plain in (False, True))
    assert relative_error(fast[0], plain[0]) < 1e-5 and relative_error(fast[1], plain[1]) < 1e-5


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a12_800_steps_in_half_precision_keep_the_gradient_within_one_percent(precision, kind):
    module, steps, found = kind(8, 96), Steps([800, 700], CPU), []
    x = torch.randn(steps.frames, 8)
    for numerics in (Numerics(precision), Numerics()):
        module.zero_grad()
        with numerics.kernels(module, CPU):
            with numerics.forward(CPU):
                total = layer.run(module, x, steps).float().square().sum()
            total.backward()
        found.append([p.grad for p in module.parameters()])
    assert 0 < relative_error(*found) < 0.01


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["tacotron2", "tacotron", "cloning"])
def test_c9_padding_changes_nothing_in_a_synthesizer(name, training):
    model, (text, _, mels, _, speakers) = synthesizer(name, torch.float64, (10, 30), (4, 12))
    # Batch statistics are of all real frames, so in training the clip is its own company.
    rows = slice(1 if training else 2)
    with without_dropout(model.train(training)):
        voices = (None, None) if speakers is None else (speakers[:1], speakers[rows])
        alone = model(text[:1, :4], [4], mels[:1, :10], [10], voices[0])
        padded = model(text[rows], [4, 12][rows], mels[rows], [10, 30][rows], voices[1])
    torch.testing.assert_close(padded.mels[:1, :10], alone.mels)
    torch.testing.assert_close(padded.attention[:1, :4, :4], alone.attention)
    assert not padded.attention[0, :, 4:].any()
    if not training:
        with without_dropout(model):
            other = model(
                text[1:], [12], mels[1:], [30], None if speakers is None else speakers[1:]
            )
        parts = (alone, mels[:1, :10], [10]), (other, mels[1:], [30])
        total = sum(losses.reconstruction(model, *part)[0] for part in parts)
        torch.testing.assert_close(
            losses.reconstruction(model, padded, mels, [10, 30]), (total, 40)
        )


@pytest.mark.parametrize("name", SHAPES)
def test_speaking_is_teacher_forcing_on_its_own_output(name):
    model, (text, _, _, _, speakers) = synthesizer(name, torch.float64, (9,), (9,))
    model.stop_threshold = -99
    if model.stop:
        model.stop.bias.data[:] = -99
    with without_dropout(model.eval()):
        spoken, stopped = model.speak(text[0], None if speakers is None else speakers[0], 12)
        forced = model(text, [9], spoken.rough, [12], speakers)
    assert not stopped
    torch.testing.assert_close(forced.rough[:, :12], spoken.rough)


def test_the_fast_decoder_makes_under_128_operator_calls_a_step():
    def loss(frames):
        model, inputs = synthesizer("nvidia", lengths=(frames,) * 3)
        return model(*inputs).mels.sum()

    assert 50 < calls_a_frame(loss) < 128


@pytest.mark.parametrize("name", ["tacotron2", "tacotron"])
def test_a_pass_frees_its_tensors_without_the_garbage_collector(name):
    model, inputs = synthesizer(name)
    gc.disable()
    try:
        for _ in range(2):  # the first pass makes PyTorch import things, which keep frames alive
            with LiveBytes(0, None) as counter:
                model(*inputs).mels.sum().backward()
                model.zero_grad()
    finally:
        gc.enable()
    assert counter.live < 0.01 * counter.peak


def test_the_alignment_score_tells_a_diagonal_from_flat_and_stuck_attention():
    diagonal = torch.eye(16).repeat_interleave(3, 0)
    flat, stuck = torch.rand(48, 16).div(20).softmax(1), torch.eye(16)[[0] * 48]
    assert losses.alignment(diagonal) == 1 and losses.alignment(flat) < 0.01 > losses.alignment(
        stuck
    )
    astray = [losses.off_diagonal(a[None], [48], [16]) for a in (diagonal, flat)]
    assert astray[0] < 0.02 * astray[1]


def vocoder(mode):
    model = WaveRnn(WaveRnnConfig((2, 3, 2), mode, 5, True, 10, 12, 8, 1, 8), 7).double()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("mode", ["raw", "mol"])
def test_wavernn_trains_and_generates_as_its_twin_does(mode):
    model = vocoder(mode)
    labels, mels = torch.randint(2**model.shape.label_bits, (3, 25)), torch.randn(3, 6, 7).double()
    fast, plain = (results(model, lambda: [model.nll(labels, mels)], p) for p in (False, True))
    torch.testing.assert_close(fast, plain)
    for frames in (1, 3, 40):
        mels, waves = torch.randn(frames, 7).double(), []
        for model.plain in (False, True):
            waves.append(generation.generate(model.eval(), mels, 70, 12, torch.manual_seed(0)))
        assert waves[0].shape == (12 * frames,) and waves[0].std() > 0.01
        torch.testing.assert_close(*waves)


def test_c9_a_vocoders_output_does_not_depend_on_its_batch_or_on_what_follows():
    model, samples, mels = (
        vocoder("raw").eval(),
        torch.rand(2, 72).double(),
        torch.randn(2, 10, 7).double(),
    )
    torch.testing.assert_close(model(samples, mels)[:24, :1], model(samples[:1, :24], mels[:1, :6]))


def test_folds_are_joined_at_constant_power():
    weights = torch.stack([generation.unfold(torch.eye(3)[:, [i] * 50], 10) for i in range(3)])
    torch.testing.assert_close(weights.square().sum(0), torch.ones(130))


def test_the_mixture_is_a_distribution_and_is_safe_in_half_precision():
    parameters = torch.cat([torch.randn(10), torch.rand(10) - 0.5, torch.linspace(-12, -2, 10)])
    values = outputs.as_input(torch.arange(2**16), 16).double()
    inside = values[values.abs() <= 0.999]
    total = outputs.mixture_nll(parameters.double(), inside).neg().exp().sum()
    assert total.item() == pytest.approx(1, abs=0.01)
    extreme = torch.tensor([[60.0] * 10 + [0.5] * 10 + [scale] * 10 for scale in (-40, -9, 40)])
    narrow = extreme.half().requires_grad_()
    with torch.autocast("cpu", torch.float16):
        nll = outputs.mixture_nll(narrow, torch.tensor([0.5, -0.9, 1.0]))
    nll.sum().backward()
    assert nll.isfinite().all() and narrow.grad[1:].isfinite().all() and nll[0] < 1e-3


@pytest.mark.parametrize("pools", ["last", "mean"])
def test_c9_padding_changes_nothing_in_an_embedding(pools):
    model, mels = (
        SpeakerEncoder(SpeakerEncoderConfig(12, 2, 8, 30, 2, "logs", pools), 40),
        torch.randn(2, 60, 40),
    )
    torch.testing.assert_close(model(mels, [20, 60])[:1], model(mels[:1, :20]))
