"""Audio as a stream of blocks: by libsndfile, or by FFmpeg for the formats that it lacks."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

from halfstep.data.audio.source import BadAudio
from halfstep.runtime.errors import first_line

Floats = NDArray[np.float32]

_BLOCK_FRAMES = 1 << 19
_SEGMENT_BLOCK_FRAMES = 1 << 15  # a segment needs little of a long recording
_SEEK_MARGIN_SECONDS = 0.5  # a codec takes a moment to settle
_UNKNOWN_FRAMES = 1 << 60  # libsndfile reports at least this many for a stream
_SEEKABLE_FORMATS = ("mov", "matroska")

# FFmpeg is told the format, so that a playlist named like audio cannot send it to other files.
_FFMPEG_FORMATS = {
    "mov": rb"....(ftyp|moov|mdat|wide)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "asf": rb"\x30\x26\xb2\x75",
    "amr": rb"#!AMR",
    "nistsphere": rb"NIST_1A.*embedded-shorten",
}


@dataclass(frozen=True)
class Decoder:
    """An open audio file. A frame is one sample of every channel."""

    sample_rate: int
    frames: int | None
    """The length by the header, if that can be relied on."""
    blocks: Callable[[int], Iterator[Floats]]
    """Yields ``(frames, channels)`` blocks from a given frame on."""


def open_decoder(file: BinaryIO) -> AbstractContextManager[Decoder]:
    """Open ``file`` with the library that its first bytes call for."""
    head = file.read(1024)
    file.seek(0)
    for format_name, mark in _FFMPEG_FORMATS.items():
        if re.match(mark, head, re.DOTALL):
            return _ffmpeg(file, format_name)
    return _libsndfile(file)


def _damaged(cause: str) -> BadAudio:
    return BadAudio(f"the file is cut short, damaged or not audio ({cause})")


@contextmanager
def _libsndfile(file: BinaryIO) -> Iterator[Decoder]:
    def blocks(first: int) -> Iterator[Floats]:
        if first >= sound.frames:
            return
        if first:
            sound.seek(first)
        size = _SEGMENT_BLOCK_FRAMES if first else _BLOCK_FRAMES
        while len(block := sound.read(size, dtype="float32", always_2d=True)):
            yield block

    try:
        # By name, which is faster than through Python's file and lets other threads run.
        with soundfile.SoundFile(getattr(file, "name", file)) as sound:
            # A stream's header has no length, and an MP3's is an estimate.
            has_length = sound.frames < _UNKNOWN_FRAMES and sound.format != "MP3"
            yield Decoder(sound.samplerate, sound.frames if has_length else None, blocks)
    except soundfile.LibsndfileError as error:
        raise _damaged(error.error_string.removeprefix("Error : ").rstrip(". ")) from None


@contextmanager
def _ffmpeg(file: BinaryIO, format_name: str) -> Iterator[Decoder]:
    import av

    def blocks(first: int) -> Iterator[Floats]:
        origin = float((stream.start_time or 0) * stream.time_base)
        seek_seconds = first / sample_rate - _SEEK_MARGIN_SECONDS
        position = None  # after a seek, only the first decoded frame tells it
        if seek_seconds > 0 and format_name in _SEEKABLE_FORMATS:
            container.seek(int((origin + seek_seconds) / stream.time_base), stream=stream)
        else:
            position = 0
        converter = av.AudioResampler(format="fltp", rate=sample_rate)
        for frame in container.decode(stream):
            if position is None:
                position = round((frame.time - origin) * sample_rate)
            for converted in converter.resample(frame):
                skipped = max(first - position, 0)
                yield np.asarray(converted.to_ndarray().T[skipped:], np.float32)
                position += converted.samples

    try:
        container: Any = av.open(file, "r", format=format_name, metadata_errors="replace")
        with container:
            if not container.streams.audio:
                raise BadAudio("the file has no audio track")
            stream = container.streams.audio[0]
            if not stream.codec_context or not stream.rate:
                raise _damaged("its codec is unknown")
            sample_rate = stream.rate
            seconds = None
            if format_name == "mov" and stream.duration:
                seconds = float(stream.duration * stream.time_base)
            elif format_name == "matroska" and len(container.streams) == 1 and container.duration:
                seconds = container.duration / av.time_base
            frames = round(seconds * sample_rate) if seconds else None
            yield Decoder(sample_rate, frames, blocks)
    except av.FFmpegError as error:
        raise _damaged(error.strerror or first_line(error)) from None
