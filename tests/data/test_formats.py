"""Containers that libsndfile lacks, half-written files, and streams."""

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
    stereo = np.stack([audio.resample(SAMPLES, 16000, rate)] * 2)
    if path.suffix not in (".m4a", ".webm"):
        formats = {".sph": ("NIST", None), ".opus": ("OGG", "OPUS")}
        form, subtype = formats.get(path.suffix, (None, None))
        soundfile.write(path, stereo.T, rate, subtype, format=form)
        return path
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("aac" if path.suffix == ".m4a" else "libopus", rate)
        frame = av.AudioFrame.from_ndarray(stereo, "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


SUFFIXES = [".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm", ".aiff", ".sph"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_c1_each_format_gives_the_clean_samples_whole_in_part_and_streamed(tmp_path, suffix):
    path = encode(tmp_path / f"a{suffix}").rename(tmp_path / "misnamed.wav")
    whole, part = (audio.resample(*audio.read(s, 99), 16000) for s in (path, Source(path, 2, 3)))
    streamed = np.concatenate(list(audio.stream(path, 16000, 99)))
    assert abs(len(whole) - len(SAMPLES)) < 400 and len(part) == 16000
    np.testing.assert_allclose(streamed, whole, atol=1e-4)
    assert np.std(whole[: len(SAMPLES) - 400] - SAMPLES[:-400]) < 0.15 * np.std(SAMPLES)
    errors = [np.std(part - SAMPLES[32000 + lag :][:16000]) for lag in range(-16, 17)]
    assert min(errors) < 0.2 * np.std(SAMPLES)  # WebM's times are whole milliseconds


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_c2_a_half_written_file_is_named_in_each_format(tmp_path, suffix):
    path = encode(tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[: int(0.7 * path.stat().st_size)])
    with pytest.raises(audio.BadAudio, match="cut short"):
        audio.read(path, 99)


def test_c2_a_header_that_declares_too_little_is_named_but_trailing_tags_are_fine(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", SAMPLES, 16000)
    content = path.read_bytes()
    path.write_bytes(content + b"LIST" + (9000).to_bytes(4, "little") + b"x" * 9000)
    assert len(audio.read(path, 99)[0]) == len(SAMPLES)
    path.write_bytes(content[:40] + (8000).to_bytes(4, "little") + content[44:])
    with pytest.raises(audio.BadAudio, match="declares only"):
        audio.read(path, 99)


def test_one_channel_can_be_chosen(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.tile([0.25, 0.5], (800, 1)), 8000)
    assert audio.read(Source(path, channel=1), 9)[0][0] == 0.5
    with pytest.raises(audio.BadAudio, match="channel 3 is asked for"):
        audio.read(Source(path, channel=2), 9)


def test_an_hour_is_cut_at_its_pauses_in_bounded_memory(tmp_path):
    with soundfile.SoundFile(tmp_path / "hour.wav", "w", 8000, 1) as file:
        for _ in range(3600 * 8000 // len(SAMPLES) + 1):
            file.write(SAMPLES)
        length = file.frames
    tracemalloc.start()
    at = 0
    for start, window in pauses.windows(
        audio.stream(tmp_path / "hour.wav", 16000, 4000), 16000, 30
    ):
        assert round(start * 16000) == at and len(window) <= 30 * 16000
        assert np.abs(window[:80]).max() < 0.03
        at += len(window)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert at == 2 * length and peak < 40e6
