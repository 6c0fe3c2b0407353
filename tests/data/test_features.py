"""Audio, the filterbank against two references, and the cache."""

import os
import pickle

import kaldi_native_fbank as knf
import librosa
import numpy as np
import pytest
import soundfile
import torch
from jobs import speak

from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.features.augment import Augment
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.filterbank import Filterbank

WORDS = ["do", "fa", "re"]


def noisy_speech(samples=None):
    rng = np.random.default_rng(0)
    clean = speak(WORDS, rng)[:samples]
    return clean + rng.normal(0, 0.02, len(clean)).astype(np.float32)


def kaldi(samples, bands):
    options = knf.FbankOptions()
    options.frame_opts.dither, options.frame_opts.snip_edges = 0, False
    options.mel_opts.num_bins, options.mel_opts.high_freq = bands, 7600
    computer = knf.OnlineFbank(options)
    computer.accept_waveform(16000, samples)
    computer.input_finished()
    return np.stack([computer.get_frame(i) for i in range(computer.num_frames_ready)])


@pytest.mark.parametrize("bands", [40, 80])
@pytest.mark.parametrize("length", [None, 100, 1279, 1280])
def test_equals_kaldi_native_fbank(bands, length):
    samples = noisy_speech(length)
    np.testing.assert_allclose(Filterbank(bands=bands)(samples), kaldi(samples, bands), atol=5e-3)


@pytest.mark.corpora
def test_equals_kaldi_native_fbank_on_real_speech(shared):
    samples, _ = audio.read(shared / "reference/golden/audio/clip_16000.wav", 10)
    np.testing.assert_allclose(Filterbank()(samples), kaldi(samples, 80), atol=5e-3)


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
def test_a5_silence_and_a_full_scale_sine_are_finite_under_fp16(amplitude):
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
def test_c1_any_format_gives_the_clean_files_features(tmp_path, name, rate, channels, subtype):
    clean = noisy_speech()
    stored = np.stack([audio.resample(clean, 16000, rate)] * channels, axis=1)
    soundfile.write(tmp_path / name, stored, rate, subtype)
    found = (
        FeatureCache(10**6, tmp_path / "cache")
        .features([Source(tmp_path / name)], Filterbank())
        .get(0)
    )
    wanted = Filterbank()(clean)
    loud = wanted > 3  # the tones, which every codec and rate here keeps
    loud[:, 55:] = False
    assert found.shape == wanted.shape and np.abs(found - wanted)[loud].mean() < 0.15


def spoil(path, how):
    content = path.read_bytes()
    path.unlink()
    if how == "nan":
        soundfile.write(path, np.full(999, np.nan), 16000, "FLOAT")
    elif how != "missing":
        path.write_bytes({"empty": b"", "half": content[: len(content) // 2], "text": b"hi"}[how])


@pytest.mark.parametrize(
    ("name", "how", "cause"),
    [
        ("a.wav", "missing", "does not exist"),
        ("a.wav", "empty", "empty"),
        ("a.wav", "half", "cut short: it holds 50%"),
        ("a.flac", "half", "cut short"),
        ("a.wav", "text", "not audio"),
        ("a.wav", "nan", "NaN"),
    ],
)
def test_c2_a_bad_file_gives_its_cause(tmp_path, name, how, cause):
    soundfile.write(tmp_path / name, noisy_speech(), 16000)
    spoil(tmp_path / name, how)
    with pytest.raises(audio.BadAudio, match=cause):
        audio.read(tmp_path / name, 10)


def test_a_streamed_wav_reads_whole_and_a_long_one_is_refused(tmp_path):
    path, samples = tmp_path / "a.wav", noisy_speech()
    soundfile.write(path, samples, 16000)
    content = path.read_bytes()
    path.write_bytes(content[:40] + b"\xff" * 4 + content[44:])
    assert len(audio.read(path, 10)[0]) == len(samples)
    with pytest.raises(audio.BadAudio, match=r"limit of 0\.5 s"):
        audio.read(path, 0.5)


@pytest.fixture
def clips(tmp_path):
    paths, rng = [tmp_path / f"{number}.wav" for number in range(6)], np.random.default_rng(0)
    for path in paths:
        soundfile.write(path, speak(WORDS, rng), 16000)
    return paths


@pytest.fixture
def reads(monkeypatch):
    seen, read = [], audio.read
    monkeypatch.setattr(
        audio, "read", lambda source, most: seen.append(source.path) or read(source, most)
    )
    return seen


def cached(clips, budget=10**7, bands=80, speeds=(1.0, 1.1)):
    cache = FeatureCache(budget, clips[0].parent / "cache")
    features = pickle.loads(
        pickle.dumps(cache.features(list(map(Source, clips)), Filterbank(bands=bands), speeds))
    )
    return [features.get(i, s) for i in range(len(clips)) for s in range(len(speeds))]


def disk_use(clips):
    return sum(path.stat().st_size for path in (clips[0].parent / "cache").iterdir())


def test_the_cache_is_keyed_by_audio_and_settings(clips, reads):
    first = cached(clips)
    assert len(first[1]) == pytest.approx(len(first[0]) / 1.1, abs=1)
    reads.clear()
    assert all(map(np.array_equal, cached(clips), first)) and not reads

    before = clips[2].stat()
    soundfile.write(clips[2], soundfile.read(clips[2])[0][::-1], 16000)
    os.utime(clips[2], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not np.array_equal(cached(clips)[4], first[4]) and reads == [clips[2]]
    assert cached(clips, bands=40)[0].shape[1] == 40


def test_the_budget_holds_and_changes_no_bit(clips):
    limited = cached(clips, budget=100_000)
    assert 50_000 < disk_use(clips) <= 100_000
    assert all(map(np.array_equal, limited, cached(clips))) and disk_use(clips) > 200_000
    cached(clips, budget=150_000, bands=40)
    assert disk_use(clips) <= 150_000


@pytest.mark.parametrize("suffix", ["f16", "npy"])
def test_a_damaged_cache_is_rebuilt(clips, suffix):
    wanted = cached(clips)
    [file] = (clips[0].parent / "cache").glob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:200])
    assert all(map(np.array_equal, cached(clips), wanted))


def test_an_unwritable_cache_is_announced_and_done_without(clips, capsys):
    (clips[0].parent / "cache").write_text("a file")
    assert len(cached(clips)) == 12 and "HALFSTEP_CACHE" in capsys.readouterr().err


def test_spec_augment_masks_whole_bands_and_frames():
    np.random.seed(0)
    augment = Augment(stretch=0, tilt=0)
    masked = (
        np.stack([augment.draw((300, 80)).apply(np.ones((300, 80), "f")) for _ in range(50)]) == 0
    )
    bands, frames = masked.all(axis=1), masked.all(axis=2)
    assert np.array_equal(masked, bands[:, None] | frames[:, :, None])
    assert 0.1 < bands.mean() < 0.2 and 0.03 < frames.mean() < 0.07


def test_stretching_and_warping_keep_the_order_of_things():
    np.random.seed(0)
    augment = Augment(band_masks=0, time_masks_per_100_frames=0, tilt=0)
    ramp = np.add.outer(np.arange(100), np.arange(40)).astype(np.float32)
    results = [augment.draw(ramp.shape, min_frames=95).apply(ramp) for _ in range(30)]
    assert min(map(len, results)) == 95 and 105 < max(map(len, results)) <= 115
    for result in results:
        assert (result[0, 0], result[-1, -1]) == pytest.approx((0, 138))
        assert (np.diff(result, axis=0) > 0).all() and (np.diff(result, axis=1) > 0).all()
