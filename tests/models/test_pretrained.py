import numpy as np
import pytest
import torch
import transformers
from checkpoints import ctc_config, save_whisper

from halfstep.data.batching.padding import stacked
from halfstep.models import whisper
from halfstep.models.wav2vec2 import front_end
from halfstep.models.wav2vec2.model import Packed, Stock, for_training
from halfstep.ops import packing
from halfstep.recipes.whisper.clips import Clip, collate
from halfstep.recipes.whisper.recogniser import input_of


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("kind", ["wav2vec2", "hubert", "wavlm"])
def test_c9_a_packed_batch_gives_what_the_stock_model_gives_each_clip_alone(kind, stable):
    stock = transformers.AutoModelForCTC.from_config(ctc_config(kind, stable)).double().eval()
    stock.freeze_feature_encoder()
    for parameter in stock.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    waves = [torch.randn(length).double() + 0.3 for length in (60_000, 19_000, 400)]
    alone = [stock(wave[None]).logits[0].log_softmax(-1) for wave in waves]
    wanted = gradients(stock, sum(out[:, 5].sum() for out in alone))

    packed = for_training(stock, takes_mask=stable).eval()
    assert isinstance(packed, Packed) and packed.state_dict().keys() == stock.state_dict().keys()
    log_probs, frames = packed(stacked(waves), list(map(len, waves)))
    for row, out in enumerate(alone):
        torch.testing.assert_close(log_probs[row, : frames[row]], out)
    found = gradients(packed, log_probs[..., 5].sum())
    torch.testing.assert_close(found, {name: wanted[name] for name in found})


@pytest.mark.parametrize(("kind", "stable"), [("wav2vec2", False), ("wavlm", True)])
def test_a_whole_batch_with_rounded_frames_as_on_a_gpu_is_the_same(monkeypatch, kind, stable):
    model = (
        Packed(transformers.AutoModelForCTC.from_config(ctc_config(kind, stable))).double().eval()
    )
    inputs = (
        torch.randn(2, 9000).double(),
        [9000, 4000],
        (torch.rand(2, 27) < 0.2, torch.rand(2, 32) < 0.2),
    )
    wanted, _ = model(*inputs)
    monkeypatch.setattr(packing, "_ROUNDED_ON", {"cpu"})
    monkeypatch.setattr(front_end, "_CHUNKED_ON", set())
    found, _ = model(*inputs)
    assert (wanted.shape[1], found.shape[1]) == (27, 32)
    torch.testing.assert_close(found[:, :27], wanted)


def test_attention_with_dropout_takes_the_same_path_but_for_the_dropout():
    rates = dict.fromkeys(
        ["hidden_dropout", "activation_dropout", "final_dropout", "layerdrop"], 0.0
    )
    config = ctc_config(attention_dropout=1e-12, **rates)
    packed = Packed(transformers.AutoModelForCTC.from_config(config))
    inputs = torch.randn(2, 9000), [9000, 4000]
    torch.testing.assert_close(packed.train()(*inputs), packed.eval()(*inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("takes_mask", [False, True])
def test_other_architectures_keep_their_checkpoints_rule_about_masks(takes_mask):
    stock = transformers.AutoModelForCTC.from_config(ctc_config("data2vec-audio", True)).eval()
    model, waves = for_training(stock, takes_mask).eval(), torch.randn(2, 8000)
    waves[1, 3000:] = 0
    mask = (torch.arange(8000) < torch.tensor([[8000], [3000]])).long() if takes_mask else None
    log_probs, frames = model(waves, [8000, 3000])
    assert isinstance(model, Stock) and frames == [24, 9]
    torch.testing.assert_close(log_probs, stock(waves, mask).logits.log_softmax(-1))


@pytest.fixture(scope="module")
def small_whisper(tmp_path_factory):
    folder = str(save_whisper(tmp_path_factory.mktemp("whisper")))
    return transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder), input_of(folder)


@pytest.mark.parametrize("length", [300, 20_000, 479_900, 480_000])
def test_whispers_features_are_the_stock_ones(small_whisper, length):
    form, samples = small_whisper[1], np.random.default_rng(0).normal(0, 0.1, length).astype("f")
    wanted = form.extractor(samples, sampling_rate=16000, return_tensors="pt").input_features
    found = collate([Clip("", samples, [1], 0)], form, whole_window=True).mels
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_sampled_silence_estimates_the_whole_window_and_cutting_it_off_does_not(small_whisper):
    stock, form = small_whisper
    clips = [
        Clip("", np.random.default_rng(n).normal(0, 0.1, n).astype("f"), [1], 0)
        for n in (9000, 5000)
    ]
    mels, whole = (collate(clips, form, full).mels for full in (False, True))
    tokens, scored = torch.randint(256, (2, 6)), torch.arange(12)
    wanted = stock(whole, decoder_input_ids=tokens).logits.flatten(0, 1)
    model = whisper.Whisper(stock, whisper.find_sinks(stock)).eval()
    assert model.state_dict().keys() == stock.state_dict().keys()

    def error():
        return (model(mels, tokens, scored) - wanted).abs().max().item()

    np.random.seed(0)
    sampled, model.sampled = error(), None
    exact = error()
    model._places = lambda heard, _: (np.arange(heard), np.ones(heard))
    assert exact < 1e-5 < sampled < error() / 10
