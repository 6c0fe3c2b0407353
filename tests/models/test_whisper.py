"""Whisper's features and its sampled silence, against the transformers model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from checkpoints import save_whisper

from halfstep.models import whisper
from halfstep.recipes.whisper.clips import Clip, collate
from halfstep.recipes.whisper.input_format import load_input_format


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_whisper(tmp_path_factory.mktemp("whisper")))


@pytest.fixture(scope="module")
def model_input(folder):
    return load_input_format(folder)


def noise_clip(length, seed):
    samples = np.random.default_rng(seed).normal(0, 0.1, length).astype(np.float32)
    return Clip("", samples, [1], 0)


def whole_windows(clips, model_input):
    log_mel = model_input.log_mel
    mels = [log_mel.of_clip(clip.samples, log_mel.window_frames) for clip in clips]
    return torch.from_numpy(np.stack(mels))


@pytest.mark.parametrize("length", [300, 20_000, 479_900, 480_000])
def test_the_features_match_those_of_transformers(model_input, length):
    clip = noise_clip(length, seed=0)
    expected = model_input.extractor(clip.samples, sampling_rate=16000, return_tensors="pt")
    actual = whole_windows([clip], model_input)
    torch.testing.assert_close(actual, expected.input_features, atol=1e-4, rtol=0)


def test_sampled_silence_estimates_the_whole_window_and_dropping_it_does_not(folder, model_input):
    hf_model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    clips = [noise_clip(length, seed=length) for length in (9000, 5000)]
    mels = collate(clips, model_input).mels
    whole_window = whole_windows(clips, model_input)
    tokens = torch.randint(256, (2, 6))
    expected = hf_model(whole_window, decoder_input_ids=tokens).logits.flatten(0, 1)
    model = whisper.Whisper(hf_model, whisper.find_sinks(hf_model)).eval()
    assert model.state_dict().keys() == hf_model.state_dict().keys()

    def largest_error(draws):
        return (model(mels, tokens, torch.arange(12), draws) - expected).abs().max().item()

    np.random.seed(0)
    draws = model.draw(mels.shape[2])
    with_sampled_silence = largest_error(draws)
    model.silence_samples = None
    with_all_silence = largest_error(model.draw(mels.shape[2]))
    speech = torch.arange(mels.shape[2] // 2)
    without_silence = largest_error(
        replace(draws, positions=speech, stem_rows=speech, key_bias=None)
    )
    assert with_all_silence < 1e-5 < with_sampled_silence < without_silence / 10
