"""Any format decodes to FFmpeg's samples, and a segment to the same part of them."""

import subprocess
import sys

import numpy as np
import pytest
import soundfile
from jobs import speak

from halfstep.data import audio
from halfstep.data.audio.source import Source

av = pytest.importorskip("av")

from halfstep.data.audio import ffmpeg, seeking  # noqa: E402

SPEECH = speak(["do", "so", "re", "mi", "fa"] * 7, np.random.default_rng(0))
RATES = (8000, 16000, 22050, 44100)
OPUS_RATES = (8000, 16000, 48000)
EXACT_AAC = {"aac_pns": "0", "aac_coder": "fast"}  # without noise that the decoder draws itself
FAST = {"compression_level": "0"}
VARIABLE_RATE = {"flags": "+qscale", "global_quality": "700", "compression_level": "9"}
SILK = {"application": "voip", "b": "10000", "frame_duration": "60", **FAST}

# The container, its options, the codec, its options, and the sample rates.
FORMATS = {
    "mp3": ("mp3", {}, "libmp3lame", VARIABLE_RATE, RATES),
    "mp3 without Xing": ("mp3", {"write_xing": "0"}, "libmp3lame", VARIABLE_RATE, RATES),
    "mp3 in wav": ("wav", {}, "libmp3lame", VARIABLE_RATE, RATES),
    "mp3 in avi": ("avi", {}, "libmp3lame", VARIABLE_RATE, RATES),
    "m4a": ("mp4", {}, "aac", EXACT_AAC, RATES),
    "aac": ("adts", {"write_id3v2": "1"}, "aac", EXACT_AAC, RATES),
    "aac in matroska": ("matroska", {}, "aac", EXACT_AAC, RATES),
    "aac in mpegts": ("mpegts", {}, "aac", EXACT_AAC, RATES),
    "opus": ("ogg", {}, "libopus", FAST, OPUS_RATES),
    "opus for speech": ("ogg", {}, "libopus", SILK, OPUS_RATES),
    "webm": ("webm", {}, "libopus", FAST, OPUS_RATES),
    "live webm": ("webm", {"live": "1"}, "libopus", SILK, OPUS_RATES),
    "alac": ("mp4", {}, "alac", FAST, RATES),
    "flac in matroska": ("matroska", {}, "flac", FAST, RATES),
    "wma": ("asf", {}, "wmav2", {"b": "32000"}, RATES),
    "flac": ("flac", {}, "flac", FAST, RATES),
    "mu-law": ("wav", {}, "pcm_mulaw", {}, RATES),
}


@pytest.fixture(autouse=True)
def seeks_in_short_files(monkeypatch):
    monkeypatch.setattr(ffmpeg, "_NO_SEEK_SECONDS", 0)


def encode(path, name, rate, layout="mono", gap_seconds=0, has_video=False):
    """Save the speech. Its timestamps jump by the gap after three seconds, as a recorder's may."""
    container_format, container_options, codec, codec_options, _ = FORMATS[name]
    samples = audio.resample(SPEECH, 16000, rate)
    channels = np.stack([samples, 0.5 * samples][: av.AudioLayout(layout).nb_channels])
    with av.open(str(path), "w", container_format, container_options=container_options) as file:
        video = file.add_stream("mpeg4", 1, width=16, height=16) if has_video else None
        stream = file.add_stream(codec, rate, options=codec_options, layout=layout)
        if video:
            for _ in range(len(samples) // rate + 3):
                file.mux(video.encode(av.VideoFrame(16, 16, "yuv420p")))
            file.mux(video.encode(None))
        frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
        frame.sample_rate = rate
        frame.pts = 0
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            if gap_seconds and packet.pts * packet.time_base > 3:
                packet.pts += int(gap_seconds / packet.time_base)
                packet.dts = packet.pts
            file.mux(packet)
    return path


def decode_plainly(path):
    """Give the mean of the channels and the rate, as the ffmpeg program does: skip bad packets."""
    pieces = []
    with av.open(str(path)) as file:
        converter = av.AudioResampler("fltp")
        for packet in file.demux(audio=0):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                continue
            for frame in frames:
                pieces += [piece.to_ndarray() for piece in converter.resample(frame)]
        rate = file.streams.audio[0].codec_context.sample_rate
        return np.concatenate(pieces, axis=1).mean(axis=0), rate


def assert_segments_are_parts(path, whole, rate, rng):
    seconds = len(whole) / rate
    starts = [*rng.uniform(0, seconds - 1, size=3), rng.uniform(seconds - 2, seconds - 1)]
    for start, end in [*((start, start + 0.9) for start in starts), (seconds - 0.05, None)]:
        part, _ = audio.read(Source(path, start, end), 99)
        expected = whole[round(start * rate) : end and round(end * rate)]
        np.testing.assert_allclose(part, expected, atol=2e-3)


def assert_decodes_as_ffmpeg_does(path, rng):
    expected, expected_rate = decode_plainly(path)
    whole, rate = audio.read(path, 99)
    assert rate == expected_rate
    np.testing.assert_allclose(whole, expected, atol=1e-6)
    np.testing.assert_array_equal(np.concatenate(list(audio.stream(path, rate, 99))), whole)
    assert_segments_are_parts(path, whole, rate, rng)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_decodes_to_ffmpegs_samples_whole_and_in_segments(tmp_path, capfd, name):
    rng = np.random.default_rng(list(name.encode()))
    rate = int(rng.choice(FORMATS[name][-1]))
    path = encode(tmp_path / "misnamed.wav", name, rate, str(rng.choice(["mono", "stereo"])))
    assert_decodes_as_ffmpeg_does(path, rng)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(("subtype", "form"), [("VORBIS", "OGG"), ("GSM610", "WAV")])
def test_what_libsndfile_wrote_decodes_to_ffmpegs_samples(tmp_path, subtype, form):
    soundfile.write(tmp_path / "a", SPEECH, 16000, subtype, format=form)
    assert_decodes_as_ffmpeg_does(tmp_path / "a", np.random.default_rng(0))


@pytest.mark.parametrize(
    ("name", "has_video"),
    [("m4a", False), ("m4a", True), ("webm", False), ("aac in matroska", True)],
)
def test_a_gap_in_the_timestamps_shifts_no_segment(tmp_path, name, has_video):
    path = encode(tmp_path / "a", name, 16000, gap_seconds=0.4, has_video=has_video)
    assert_decodes_as_ffmpeg_does(path, np.random.default_rng(0))


@pytest.mark.parametrize("name", ["mp3", "mp3 without Xing", "opus", "aac"])
@pytest.mark.parametrize("second_rate", [16000, 8000])
def test_joined_files_are_read_to_their_end(tmp_path, name, second_rate):
    first = encode(tmp_path / "first", name, 16000).read_bytes()
    second = encode(tmp_path / "second", name, second_rate).read_bytes()
    (tmp_path / "a").write_bytes(first + second)
    whole, rate = audio.read(tmp_path / "a", 99)
    assert len(whole) / rate == pytest.approx(2 * len(SPEECH) / 16000, abs=0.5)
    assert_segments_are_parts(tmp_path / "a", whole, rate, np.random.default_rng(0))


def test_a_webm_with_padding_in_its_middle_is_indexed(tmp_path):
    part = encode(tmp_path / "part", "webm", 16000)
    with av.open(str(tmp_path / "a"), "w", "webm") as joined:
        for repeat in range(2):
            with av.open(str(part)) as file:
                if not repeat:
                    stream = joined.add_stream_from_template(file.streams.audio[0])
                for packet in [packet for packet in file.demux() if packet.size][repeat:]:
                    packet.pts += repeat * (file.duration // 1000)
                    packet.dts = packet.pts
                    packet.stream = stream
                    joined.mux(packet)
    with av.open(str(tmp_path / "a")) as file:
        assert seeking.scan(file.streams.audio[0])
    assert_decodes_as_ffmpeg_does(tmp_path / "a", np.random.default_rng(0))


def test_a_flac_from_a_pipe_has_no_length_and_is_read(tmp_path):
    path = encode(tmp_path / "a.flac", "flac", 16000)
    expected, _ = audio.read(path, 99)
    content = bytearray(path.read_bytes())
    content[22:26] = bytes(4)  # the number of samples
    path.write_bytes(content)
    np.testing.assert_array_equal(audio.read(path, 99)[0], expected)


def test_an_mp3_with_many_holes_is_named(tmp_path):
    path = encode(tmp_path / "a.mp3", "mp3 without Xing", 16000)
    content = bytearray(path.read_bytes())
    for start in range(5000, len(content), 1000):
        content[start : start + 300] = b"x" * 300
    path.write_bytes(content)
    with pytest.raises(audio.BadAudio, match="frames cannot be decoded"):
        audio.read(path, 99)


@pytest.mark.parametrize("name", ["mp3", "aac", "m4a", "opus", "webm", "alac"])
def test_a_late_segment_decodes_little_and_its_file_is_scanned_once(tmp_path, monkeypatch, name):
    path = encode(tmp_path / "a", name, 16000)
    scans = []
    starts = []
    scan = seeking.scan
    blocks = ffmpeg.Track._blocks

    def recording_blocks(track, start, first, size):
        starts.append((first - start.frame) / track.sample_rate)
        return blocks(track, start, first, size)

    monkeypatch.setattr(seeking, "scan", lambda stream: scans.append(stream) or scan(stream))
    monkeypatch.setattr(ffmpeg.Track, "_blocks", recording_blocks)
    for start in (6, 4, 5):
        ffmpeg._scan.cache_clear()  # as in another process
        audio.read(Source(path, start, start + 0.5), 99)
    assert len(scans) == 1
    assert len(starts) == 3
    assert max(starts) < 1.3


@pytest.mark.skipif(sys.platform == "win32", reason="its names have no colons")
def test_a_name_that_looks_like_a_protocol_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = encode(tmp_path / "a.mp3", "mp3", 16000)
    expected, _ = audio.read(path, 99)
    np.testing.assert_array_equal(audio.read(path.rename("concat:10%d.mp3"), 99)[0], expected)


def test_a_commands_output_is_decoded_in_segments_too(tmp_path):
    whole, rate = audio.read(encode(tmp_path / "a", "mp3", 16000), 99)
    program = "import sys; sys.stdout.buffer.write(open('a', 'rb').read())"
    source = Source(tmp_path, start=4, end=5, command=f'"{sys.executable}" -c "{program}"')
    np.testing.assert_array_equal(audio.read(source, 99)[0], whole[4 * rate : 5 * rate])


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "b.mp3", "mp3", 16000)
    (tmp_path / "a.mp3").write_text("ffconcat version 1.0\nfile b.mp3\n")
    with pytest.raises(audio.BadAudio, match="not audio"):
        audio.read(tmp_path / "a.mp3", 99)


def test_a_tag_that_is_not_utf8_does_no_harm(tmp_path):
    clean = encode(tmp_path / "clean.mp3", "mp3 without Xing", 16000).read_bytes()
    frames = clean[clean.index(b"\xff\xf3") :]
    id3v1 = b"TAG" + "Привет".encode("cp1251").ljust(125, b"\0")
    (tmp_path / "tagged.mp3").write_bytes(frames + id3v1)
    samples, _ = audio.read(tmp_path / "tagged.mp3", 99)
    np.testing.assert_array_equal(samples, audio.read(tmp_path / "clean.mp3", 99)[0])


def test_wav_and_flac_need_no_pyav(tmp_path):
    for name in ("a.wav", "a.flac"):
        soundfile.write(tmp_path / name, SPEECH, 16000)
    tag = b"ID3\x04\0\0\0\0\0\x10" + bytes(16)
    (tmp_path / "tagged.flac").write_bytes(tag + (tmp_path / "a.flac").read_bytes())
    program = (
        "import pathlib, sys; from halfstep.data import audio\n"
        "for path in pathlib.Path(sys.argv[1]).iterdir(): audio.read(path, 99)\n"
        "assert 'av' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
