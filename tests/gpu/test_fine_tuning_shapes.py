"""wav2vec2's and Whisper's passes as a GPU runs them, against the passes of a CPU."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from checkpoints import ctc_config, save_whisper
from functorch.compile import aot_module_simplified, make_boxed_func
from models.tiny_models import perturb
from support import needs_triton

from halfstep.checkpoint import codec
from halfstep.data.features import batch_waveform
from halfstep.models.wav2vec2.encoder import Layer
from halfstep.models.wav2vec2.model import PackedCtcModel
from halfstep.models.whisper import Whisper, find_sinks
from halfstep.models.whisper import model as whisper_model
from halfstep.models.whisper.layers import DecoderLayer, EncoderLayer
from halfstep.ops import linear
from halfstep.precision.agreement import relative_error, without_dropout
from halfstep.recipes.common.hugging_face import add_lora
from halfstep.recipes.wav2vec2 import clips as wav2vec2_clips
from halfstep.recipes.wav2vec2 import recipe as wav2vec2
from halfstep.recipes.whisper import clips as whisper_clips
from halfstep.recipes.whisper import recipe as whisper
from halfstep.recipes.whisper.input_format import load_input_format
from halfstep.runtime import fast_paths, seeding, trees
from halfstep.runtime.cuda.kernels import KERNEL_PATHS

PROMPT = [257, 258, 262, 264]
ROWS_WITH_FILLER = 17


def noise(length):
    return np.random.default_rng(length).normal(0.01, 0.1, length).astype(np.float32)


def loss_and_gradient(model, loss, batch, seed, fixed_shapes=None):
    """Run a pass without dropout, and treat unused modules as the engine does."""
    seeding.reseed(seed)
    inputs, unused = fixed_shapes(model, batch) if fixed_shapes else (batch, [])
    model.zero_grad()
    with without_dropout(model):
        total, count = loss(model, inputs)
    total.backward()
    for module in unused:
        assert not any(p.grad.any() for p in module.parameters() if p.grad is not None)
        module.zero_grad()
    return total.item(), int(count), [parameter.grad for parameter in model.parameters()]


def assert_same_pass(model, loss, fixed_shapes, batch, seeds, monkeypatch, reference_batch=None):
    for seed in seeds:
        total, count, gradient = loss_and_gradient(model, loss, reference_batch or batch, seed)
        with monkeypatch.context() as as_on_a_gpu:
            as_on_a_gpu.setattr(linear, "_JOINED_ON", {"cpu"})
            as_on_a_gpu.setattr(whisper_model, "_ALIGNED_ON", {"cpu"})
            fixed_total, fixed_count, fixed_gradient = loss_and_gradient(
                model, loss, batch, seed, fixed_shapes
            )
        assert fixed_count == count
        assert fixed_total == pytest.approx(total, rel=1e-5)
        assert [part is None for part in fixed_gradient] == [part is None for part in gradient]
        assert relative_error(fixed_gradient, gradient) < 1e-4


def shapes_of(fixed):
    return tuple(tuple(tensor.shape) for tensor in trees.tensors(fixed.inputs))


# Whisper


@pytest.fixture(scope="module")
def whisper_folder(tmp_path_factory):
    return str(save_whisper(tmp_path_factory.mktemp("whisper"), seconds=12))


@pytest.fixture(scope="module")
def input_format(whisper_folder):
    return load_input_format(whisper_folder)


def tiny_whisper(folder, lora=False, **changes):
    hf_model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder, **changes)
    if lora:
        add_lora(hf_model, 2, whisper.WhisperRecogniser.lora_targets)
    perturb(hf_model)
    return Whisper(hf_model, find_sinks(hf_model)).train()


def whisper_batch(input_format, lengths, on_device=False, perturbs=False):
    clips = []
    for length in lengths:
        labels = list(range(1, 2 + length % 7))
        perturbation = batch_waveform.draw(length, 0, np.inf, None) if perturbs else None
        clips.append(whisper_clips.Clip("", noise(length), labels, 0, perturbation))
    return whisper_clips.collate(clips, input_format, on_device=on_device)


def whisper_loss(model, batch):
    return whisper.loss(model, batch, PROMPT)


def whisper_shapes(model, batch):
    return whisper.fixed_shapes(model, batch, PROMPT)


@pytest.mark.parametrize("on_device", [False, True], ids=["log-mels", "waveforms"])
@pytest.mark.parametrize(
    "lengths",
    [[83_000, 300], range(900, 900 + ROWS_WITH_FILLER), [185_000], [192_000]],
    ids=["filler positions", "a filler row", "too long to sample", "the whole window"],
)
def test_whispers_fixed_pass_is_the_exact_one_on_the_loaders_log_mels(
    whisper_folder, input_format, monkeypatch, lengths, on_device
):
    model = tiny_whisper(whisper_folder)
    batch = whisper_batch(input_format, lengths, on_device)
    loaders = whisper_batch(input_format, lengths)
    assert_same_pass(model, whisper_loss, whisper_shapes, batch, [0], monkeypatch, loaders)


@pytest.mark.parametrize("lora", [False, True])
def test_whispers_fixed_pass_drops_the_same_layers(whisper_folder, input_format, monkeypatch, lora):
    model = tiny_whisper(whisper_folder, lora, encoder_layerdrop=0.5, decoder_layerdrop=0.5)
    with torch.no_grad():  # with LoRA too, some gradient must be left when all layers are dropped
        model.model.decoder.layer_norm.requires_grad_(True)
    batch = whisper_batch(input_format, [9000, 4001, 5000], on_device=True, perturbs=True)
    assert_same_pass(model, whisper_loss, whisper_shapes, batch, range(5), monkeypatch)


def test_whispers_fixed_pass_can_take_the_whole_window(whisper_folder, input_format, monkeypatch):
    model = tiny_whisper(whisper_folder)
    model.silence_samples = None
    batch = whisper_batch(input_format, [83_000, 300], on_device=True)
    assert_same_pass(model, whisper_loss, whisper_shapes, batch, [0], monkeypatch)


@pytest.mark.parametrize("lengths", [[300], [20_000, 7001], [191_900, 192_000]])
def test_log_mels_on_the_device_are_the_loaders_even_under_autocast(input_format, lengths):
    expected = whisper_batch(input_format, lengths).mels
    with torch.autocast("cpu"):
        actual = whisper_batch(input_format, lengths, on_device=True).waves.log_mels()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_whispers_shapes_are_one_for_each_fixed_length(whisper_folder, input_format):
    model = tiny_whisper(whisper_folder)
    batches = [
        whisper_batch(input_format, [length], on_device=True)
        for length in range(512 * 160 + 160, 576 * 160, 1001)
    ]
    assert len({batch.waves.frames for batch in batches}) > 1
    assert len({shapes_of(whisper_shapes(model, batch)) for batch in batches}) == 1


# wav2vec2


def tiny_wav2vec2(model_type="wav2vec2", norm_first=False, lora=False, **changes):
    config = ctc_config(model_type, norm_first, layerdrop=0.5, **changes)
    hf_model = transformers.AutoModelForCTC.from_config(config)
    if lora:
        add_lora(hf_model, 2, wav2vec2.Wav2Vec2Recogniser.lora_targets)
    perturb(hf_model)
    hf_model.lm_head.requires_grad_(True)
    hf_model.freeze_feature_encoder()
    return PackedCtcModel(hf_model).train()


def wav2vec2_batch(lengths, augments):
    clips = []
    for length in lengths:
        masks = {}
        perturbation = None
        if augments:
            perturbation = batch_waveform.draw(length, 0, np.inf, None)
            frames = (perturbation.length - 400) // 320 + 1
            masks = {"time": np.random.random(frames) < 0.2, "channels": np.random.random(32) < 0.2}
        labels = list(range(5, 6 + length % 3))
        clips.append(wav2vec2_clips.Clip("", noise(length), labels, 0, masks, perturbation))
    return wav2vec2_clips.collate(clips)


def wav2vec2_loss(model, batch):
    return wav2vec2.loss(model, batch, blank=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora": True},
        {"model_type": "hubert"},
        {"model_type": "wavlm", "norm_first": True},
        {"norm_first": True, "adapter_attn_dim": 4},
    ],
    ids=["base", "LoRA", "HuBERT", "WavLM", "MMS"],
)
def test_wav2vec2s_fixed_pass_is_the_exact_one(monkeypatch, settings):
    np.random.seed(0)
    batch = wav2vec2_batch(range(2000, 2000 + 211 * ROWS_WITH_FILLER, 211), augments=True)
    model = tiny_wav2vec2(**settings)
    assert_same_pass(model, wav2vec2_loss, wav2vec2.fixed_shapes, batch, range(4), monkeypatch)


def test_wav2vec2s_group_norm_sees_the_samples_after_the_last_frame(monkeypatch):
    most_samples_of_16_frames = 400 + 16 * 320 - 1
    batch = wav2vec2_batch([most_samples_of_16_frames, 1500], augments=False)
    batch.waves[0, -300:] *= 30
    assert_same_pass(tiny_wav2vec2(), wav2vec2_loss, wav2vec2.fixed_shapes, batch, [0], monkeypatch)


def test_wav2vec2s_shapes_do_not_depend_on_the_speeds_or_the_labels():
    model = tiny_wav2vec2()
    batches = [wav2vec2_batch([length], augments=True) for length in range(30_000, 30_020)]
    fixed = [wav2vec2.fixed_shapes(model, batch) for batch in batches]
    times = {batch.inputs.lengths.packing.time for batch in fixed}
    assert len({shapes_of(batch) for batch in fixed}) == len(times) == 3


# Both


@pytest.fixture(params=["whisper", "wav2vec2"])
def parts(request):
    """A model's maker, its loss and fixed shapes, and a maker of batches as a GPU gets them."""
    if request.param == "wav2vec2":
        make_batch = partial(wav2vec2_batch, augments=True)
        return tiny_wav2vec2, wav2vec2_loss, wav2vec2.fixed_shapes, make_batch
    make_model = partial(
        tiny_whisper, request.getfixturevalue("whisper_folder"), decoder_layerdrop=0.5
    )
    input_format = request.getfixturevalue("input_format")
    make_batch = partial(whisper_batch, input_format, on_device=True, perturbs=True)
    return make_model, whisper_loss, whisper_shapes, make_batch


def test_a_gpus_batch_can_be_split(parts):
    make_model, loss, fixed_shapes, make_batch = parts
    model = make_model().eval()
    batch = make_batch([9000, 3001, 5000])
    whole, count, _ = loss_and_gradient(model, loss, batch, 0, fixed_shapes)
    halves = [
        loss_and_gradient(model, loss, trees.take_rows(batch, rows), 0, fixed_shapes)
        for rows in ([0], [1, 2])
    ]
    assert sum(half[0] for half in halves) == pytest.approx(whole, rel=1e-5)
    assert sum(half[1] for half in halves) == count


@needs_triton
@pytest.mark.slow
def test_the_fused_kernels_drop_the_same_layers(parts):
    make_model, loss, fixed_shapes, make_batch = parts
    model = make_model()
    batch = make_batch([2500, 1500])
    seed = 1
    seeding.reseed(seed)
    assert len(fixed_shapes(model, batch).unused) == 1
    total, _, expected = loss_and_gradient(model, loss, batch, seed)
    with fast_paths.enabled(KERNEL_PATHS):
        fused_total, _, actual = loss_and_gradient(model, loss, batch, seed, fixed_shapes)
    assert fused_total == pytest.approx(total, rel=1e-5)
    assert relative_error(actual, expected) < 1e-4


def test_a_gpus_batch_can_be_saved(parts):
    make_model, loss, _, make_batch = parts
    model = make_model()
    batch = make_batch([9000, 3001])
    tensors = {}
    saved = codec.decode(codec.encode(batch, tensors, "batch"), tensors)
    assert (
        loss_and_gradient(model, loss, saved, 0)[0] == loss_and_gradient(model, loss, batch, 0)[0]
    )


def test_saved_batches_without_the_fields_for_a_gpu_open(whisper_folder, input_format):
    cases = [
        (tiny_whisper(whisper_folder), whisper_loss, whisper_batch(input_format, [9000]), "waves"),
        (tiny_wav2vec2(), wav2vec2_loss, wav2vec2_batch([9000], augments=False), "perturbations"),
    ]
    for model, loss, batch, field in cases:
        tensors = {}
        encoded = codec.encode(batch, tensors, "batch")
        del encoded["fields"][field]
        total, _, _ = loss_and_gradient(model, loss, codec.decode(encoded, tensors), 0)
        assert total == loss_and_gradient(model, loss, batch, 0)[0]


@pytest.mark.slow
def test_a_few_compiled_graphs_serve_every_layer_and_shape(parts, monkeypatch):
    graphs = []

    def record(graph, _inputs):
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    backend = partial(aot_module_simplified, fw_compiler=record)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    for layer in (Layer, EncoderLayer, DecoderLayer):
        monkeypatch.setattr(layer, "forward", fast_paths.compilable(layer.forward.__wrapped__))
    monkeypatch.setattr(linear, "_JOINED_ON", {"cpu"})
    make_model, loss, fixed_shapes, make_batch = parts
    model = make_model(lora=True)

    for rows, longest in zip(range(8, 1, -1), range(7000, 84_000, 11_000), strict=True):
        batch = make_batch([longest - 100 * row for row in range(rows)])
        _, _, expected = loss_and_gradient(model, loss, batch, 0, fixed_shapes)
        with fast_paths.enabled(frozenset({fast_paths.COMPILED.name})):
            _, _, actual = loss_and_gradient(model, loss, batch, 0, fixed_shapes)
        assert relative_error(actual, expected) < 1e-4
    # Forward and backward, for each kind of layer and for its first, whose input is frozen.
    assert 0 < len(graphs) <= 8
