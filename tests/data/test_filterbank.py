"""Kaldi's filterbank, against two reference implementations."""

import kaldi_native_fbank as knf
import librosa
import numpy as np
import pytest
import soundfile
import torch
from jobs import speak

from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.filterbank import Filterbank


def noisy_speech(samples=None):
    rng = np.random.default_rng(0)
    clean = speak(["do", "fa", "re"], rng)[:samples]
    return clean + rng.normal(0, 0.02, len(clean)).astype(np.float32)


def kaldi_filterbank(samples, bands):
    options = knf.FbankOptions()
    options.frame_opts.dither = 0
    options.frame_opts.snip_edges = False
    options.mel_opts.num_bins = bands
    options.mel_opts.high_freq = 7600
    computer = knf.OnlineFbank(options)
    computer.accept_waveform(16000, samples)
    computer.input_finished()
    return np.stack([computer.get_frame(i) for i in range(computer.num_frames_ready)])


@pytest.mark.parametrize("bands", [40, 80])
@pytest.mark.parametrize("length", [None, 100, 1279, 1280])
def test_equals_kaldi_native_fbank(bands, length):
    samples = noisy_speech(length)
    np.testing.assert_allclose(
        Filterbank(bands=bands)(samples), kaldi_filterbank(samples, bands), atol=5e-3
    )


@pytest.mark.corpora
def test_equals_kaldi_native_fbank_on_real_speech(shared):
    samples, _ = audio.read(shared / "reference/golden/audio/clip_16000.wav", 10)
    np.testing.assert_allclose(Filterbank()(samples), kaldi_filterbank(samples, 80), atol=5e-3)


@pytest.mark.slow
def test_agrees_with_librosa():
    """librosa's triangles are straight in hertz and Kaldi's in mels, and it removes no DC."""
    samples = noisy_speech()
    power = librosa.feature.melspectrogram(
        y=np.pad(samples, (176, 512)),  # centres frame i on sample 160 i + 80, as Kaldi does
        sr=16000,
        n_fft=512,
        hop_length=160,
        win_length=400,
        window=np.hanning(400) ** 0.85,
        center=False,
        n_mels=40,
        fmin=20,
        fmax=7600,
        htk=True,
        norm=None,
    )
    ours = Filterbank(bands=40, preemphasis=0)(samples)
    np.testing.assert_allclose(ours[2:-2, 2:], np.log(power.T[2 : len(ours) - 2, 2:]), atol=0.1)


@pytest.mark.parametrize("amplitude", [0, 1])
def test_silence_and_a_full_scale_sine_are_finite_under_fp16(amplitude):
    samples = amplitude * np.sin(np.arange(8000, dtype=np.float32))
    with torch.autocast("cpu", torch.float16):
        features = Filterbank()(samples)
    assert np.isfinite(features.astype(np.float16)).all()
    assert np.array_equal(features, Filterbank()(samples))


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 48000, 2, "PCM_24"),
        ("a.wav", 22050, 1, "FLOAT"),
        ("a.wav", 8000, 1, "PCM_U8"),
        ("a.flac", 44100, 2, "PCM_16"),
        ("a.mp3", 32000, 1, None),
        ("a.ogg", 16000, 1, None),
    ],
)
def test_any_format_gives_the_clean_files_features(tmp_path, name, rate, channels, subtype):
    clean = noisy_speech()
    stored = np.stack([audio.resample(clean, 16000, rate)] * channels, axis=1)
    soundfile.write(tmp_path / name, stored, rate, subtype)
    cache = FeatureCache(10**6, tmp_path / "cache")
    actual = cache.features([Source(tmp_path / name)], Filterbank()).get(0)
    expected = Filterbank()(clean)
    loud = expected > 3  # the tones, which every codec and rate here keeps
    loud[:, 55:] = False
    assert actual.shape == expected.shape
    assert np.abs(actual - expected)[loud].mean() < 0.15
