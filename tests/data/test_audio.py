"""Decoding audio: every container, half-written files, channels and streams."""

import tracemalloc

import av
import numpy as np
import pytest
import soundfile
from jobs import speak

from halfstep.data import audio
from halfstep.data.audio import pauses
from halfstep.data.audio.source import Source

SAMPLES = speak(["do", "so", "re", "mi", "fa"] * 3, np.random.default_rng(0))


def encode(path, rate=48000):
    """Save the samples in stereo, in the format that the suffix names."""
    stereo = np.stack([audio.resample(SAMPLES, 16000, rate)] * 2)
    if path.suffix not in (".m4a", ".webm"):
        formats = {".sph": ("NIST", None), ".opus": ("OGG", "OPUS")}
        form, subtype = formats.get(path.suffix, (None, None))
        soundfile.write(path, stereo.T, rate, subtype, format=form)
        return path
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("aac" if path.suffix == ".m4a" else "libopus", rate)
        frame = av.AudioFrame.from_ndarray(stereo, "fltp", "stereo")
        frame.sample_rate = rate
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


SUFFIXES = [".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm", ".aiff", ".sph"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_format_gives_the_clean_samples_whole_in_part_and_streamed(tmp_path, suffix):
    path = encode(tmp_path / f"a{suffix}").rename(tmp_path / "misnamed.wav")
    whole = audio.resample(*audio.read(path, 99), 16000)
    part = audio.resample(*audio.read(Source(path, start=2, end=3), 99), 16000)
    streamed = np.concatenate(list(audio.stream(path, 16000, 99)))
    assert abs(len(whole) - len(SAMPLES)) < 400
    assert len(part) == 16000
    np.testing.assert_allclose(streamed, whole, atol=1e-4)
    assert np.std(whole[: len(SAMPLES) - 400] - SAMPLES[:-400]) < 0.15 * np.std(SAMPLES)
    assert np.std(part - SAMPLES[32000:48000]) < 0.2 * np.std(SAMPLES)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_half_written_file_is_named_in_each_format(tmp_path, suffix):
    path = encode(tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[: int(0.7 * path.stat().st_size)])
    with pytest.raises(audio.BadAudio, match="cut short"):
        audio.read(path, 99)


def test_a_header_that_declares_too_little_is_named_but_trailing_tags_are_fine(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, SAMPLES, 16000)
    content = path.read_bytes()
    path.write_bytes(content + b"LIST" + (9000).to_bytes(4, "little") + b"x" * 9000)
    assert len(audio.read(path, 99)[0]) == len(SAMPLES)
    path.write_bytes(content[:40] + (8000).to_bytes(4, "little") + content[44:])
    with pytest.raises(audio.BadAudio, match="declares only"):
        audio.read(path, 99)


def test_one_channel_can_be_chosen(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, np.tile([0.25, 0.5], (800, 1)), 8000)
    assert audio.read(Source(path, channel=1), 9)[0][0] == 0.5
    with pytest.raises(audio.BadAudio, match="channel 3 is asked for"):
        audio.read(Source(path, channel=2), 9)


def read_both_ways(path, channels):
    soundfile.write(path, np.stack(channels, axis=1), 16000, "FLOAT")
    whole, _ = audio.read(path, 99)
    np.testing.assert_array_equal(np.concatenate(list(audio.stream(path, 16000, 99))), whole)
    return whole


@pytest.mark.parametrize("gains", [(1, -1), (-0.7, 1), (1, -0.5, -0.5), (0, 1, -0.9, 0)])
def test_of_channels_that_cancel_the_loudest_is_taken(tmp_path, capsys, gains):
    hiss = np.random.default_rng(0).normal(0, 2e-3, (len(gains), len(SAMPLES)))
    mono = read_both_ways(tmp_path / "a.wav", np.outer(gains, SAMPLES) + hiss)
    assert np.std(np.abs(mono) - np.abs(SAMPLES)) < 3e-3
    assert capsys.readouterr().err.count("channels cancel") == 2


@pytest.mark.parametrize("other", [SAMPLES, SAMPLES[::-1], 0 * SAMPLES, -0.2 * SAMPLES])
def test_other_channels_are_averaged_without_a_word(tmp_path, capsys, other):
    mono = read_both_ways(tmp_path / "a.wav", [SAMPLES, other])
    np.testing.assert_array_equal(mono, (SAMPLES + other) / 2)
    assert not capsys.readouterr().err


def test_floats_on_the_scale_of_integers_are_turned_down_and_larger_ones_named(tmp_path, capsys):
    mono = read_both_ways(tmp_path / "a.wav", [SAMPLES * 32768])
    np.testing.assert_allclose(mono, SAMPLES / np.abs(SAMPLES).max(), atol=1e-6)
    assert "beyond full scale" in capsys.readouterr().err
    with pytest.raises(audio.BadAudio, match=r"samples reach .e\+(29|30)"):
        read_both_ways(tmp_path / "a.wav", [SAMPLES * 1e30])


@pytest.mark.parametrize("samples", [0 * SAMPLES, SAMPLES / 1e4, 0 * SAMPLES + 0.01])
def test_silence_is_noticed(tmp_path, capsys, samples):
    mono = read_both_ways(tmp_path / "a.wav", [samples])
    assert "a.wav: it is silent" in capsys.readouterr().err
    with pytest.raises(audio.BadAudio, match="silent"):
        audio.require_sound(mono)
    audio.require_sound(SAMPLES / 1e3)


def test_an_hour_is_cut_at_its_pauses_in_bounded_memory(tmp_path):
    with soundfile.SoundFile(tmp_path / "hour.wav", "w", 8000, 1) as file:
        for _ in range(3600 * 8000 // len(SAMPLES) + 1):
            file.write(SAMPLES)
        length = file.frames
    tracemalloc.start()
    position = 0
    blocks = audio.stream(tmp_path / "hour.wav", rate=16000, max_seconds=4000)
    for start, window in pauses.windows(blocks, rate=16000, max_seconds=30):
        assert round(start * 16000) == position
        assert len(window) <= 30 * 16000
        assert np.abs(window[:80]).max() < 0.03
        position += len(window)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert position == 2 * length
    assert peak < 40e6


def damage(path, how):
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
def test_a_bad_file_gives_its_cause(tmp_path, name, how, cause):
    soundfile.write(tmp_path / name, SAMPLES, 16000)
    damage(tmp_path / name, how)
    with pytest.raises(audio.BadAudio, match=cause):
        audio.read(tmp_path / name, 10)


def test_a_wav_from_a_pipe_reads_whole_and_a_long_one_is_refused(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, SAMPLES, 16000)
    content = path.read_bytes()
    path.write_bytes(content[:40] + b"\xff" * 4 + content[44:])
    assert len(audio.read(path, 10)[0]) == len(SAMPLES)
    with pytest.raises(audio.BadAudio, match=r"limit of 0\.5 s"):
        audio.read(path, 0.5)
