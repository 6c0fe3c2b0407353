"""The packed forward pass for wav2vec2, HuBERT and WavLM, against the transformers model."""

import pytest
import torch
import transformers
from checkpoints import ctc_config
from models.tiny_models import perturb

from halfstep.data.batching.padding import pad_and_stack
from halfstep.models.wav2vec2 import front_end
from halfstep.models.wav2vec2.model import PackedCtcModel, PaddedCtcModel, wrap_ctc_model
from halfstep.ops import packing


def random_hf_model(model_type="wav2vec2", norm_first=False, **changes):
    return transformers.AutoModelForCTC.from_config(ctc_config(model_type, norm_first, **changes))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("model_type", ["wav2vec2", "hubert", "wavlm"])
def test_a_packed_batch_gives_what_transformers_gives_each_clip_alone(model_type, norm_first):
    hf_model = random_hf_model(model_type, norm_first).double().eval()
    hf_model.freeze_feature_encoder()
    perturb(hf_model)
    lengths = [60_000, 19_000, 400]
    waves = [torch.randn(length).double() + 0.3 for length in lengths]
    alone = [hf_model(wave[None]).logits[0].log_softmax(-1) for wave in waves]
    expected_gradients = gradients(hf_model, sum(log_probs[:, 5].sum() for log_probs in alone))

    model = wrap_ctc_model(hf_model, takes_mask=norm_first).eval()
    assert isinstance(model, PackedCtcModel)
    assert model.state_dict().keys() == hf_model.state_dict().keys()
    log_probs, frames = model(pad_and_stack(waves), lengths)
    for row, expected in enumerate(alone):
        torch.testing.assert_close(log_probs[row, : frames[row]], expected)
    actual_gradients = gradients(model, log_probs[..., 5].sum())
    expected_gradients = {name: expected_gradients[name] for name in actual_gradients}
    torch.testing.assert_close(actual_gradients, expected_gradients)


@pytest.mark.parametrize(("model_type", "norm_first"), [("wav2vec2", False), ("wavlm", True)])
def test_a_whole_batch_with_rounded_frames_as_on_a_gpu_is_the_same(
    monkeypatch, model_type, norm_first
):
    model = PackedCtcModel(random_hf_model(model_type, norm_first)).double().eval()
    waves = torch.randn(2, 9000).double()
    lengths = [9000, 4000]
    time_mask = torch.rand(2, 27) < 0.2
    channel_mask = torch.rand(2, 32) < 0.2
    expected, _ = model(waves, lengths, (time_mask, channel_mask))

    monkeypatch.setattr(packing, "_ROUNDED_ON", {"cpu"})
    monkeypatch.setattr(front_end, "_CHUNKED_ON", set())
    actual, _ = model(waves, lengths, (time_mask, channel_mask))
    assert expected.shape[1] == 27
    assert actual.shape[1] == 32
    torch.testing.assert_close(actual[:, :27], expected)


def test_attention_with_vanishing_dropout_matches_the_fused_attention():
    hf_model = random_hf_model(
        attention_dropout=1e-12,
        hidden_dropout=0.0,
        activation_dropout=0.0,
        final_dropout=0.0,
        layerdrop=0.0,
    )
    model = PackedCtcModel(hf_model)
    waves = torch.randn(2, 9000)
    with_dropout = model.train()(waves, [9000, 4000])
    fused = model.eval()(waves, [9000, 4000])
    torch.testing.assert_close(with_dropout, fused, atol=1e-4, rtol=0)


@pytest.mark.parametrize("takes_mask", [False, True])
def test_other_architectures_keep_their_checkpoints_rule_about_masks(takes_mask):
    hf_model = random_hf_model("data2vec-audio", norm_first=True).eval()
    model = wrap_ctc_model(hf_model, takes_mask).eval()
    waves = torch.randn(2, 8000)
    waves[1, 3000:] = 0
    attention_mask = None
    if takes_mask:
        attention_mask = (torch.arange(8000) < torch.tensor([[8000], [3000]])).long()

    log_probs, frames = model(waves, [8000, 3000])
    assert isinstance(model, PaddedCtcModel)
    assert frames == [24, 9]
    torch.testing.assert_close(log_probs, hf_model(waves, attention_mask).logits.log_softmax(-1))
