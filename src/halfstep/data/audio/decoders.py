"""Audio as a stream of blocks: by libsndfile, or by FFmpeg for the formats that it lacks."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

from halfstep.data.audio.source import BadAudio
from halfstep.runtime.errors import first_line

Floats = NDArray[np.float32]

_BLOCK_FRAMES = 1 << 19
_SEEK_MARGIN_SECONDS = 0.5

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
    rate: int
    frames: int | None
    """By the header, if that can be relied on."""
    blocks: Callable[[int], Iterator[Floats]]
    """``(frames, channels)`` blocks from a given frame on."""


@contextmanager
def opened(file: BinaryIO) -> Iterator[Decoder]:
    head = file.read(1024)
    file.seek(0)
    found = (name for name, mark in _FFMPEG_FORMATS.items() if re.match(mark, head, re.S))
    with _ffmpeg(file, name) if (name := next(found, None)) else _libsndfile(file) as decoder:
        yield decoder


def _damaged(cause: str) -> BadAudio:
    return BadAudio(f"the file is cut short, damaged or not audio ({cause})")


@contextmanager
def _libsndfile(file: BinaryIO) -> Iterator[Decoder]:
    def blocks(first: int) -> Iterator[Floats]:
        if first >= sound.frames:
            return
        if first:
            sound.seek(first)
        size = 1 << 15 if first else _BLOCK_FRAMES  # a segment needs little of a long recording
        while len(block := sound.read(size, dtype="float32", always_2d=True)):
            yield block

    try:
        # By name, which is faster than through Python's file and lets other threads run.
        with soundfile.SoundFile(getattr(file, "name", file)) as sound:
            # A stream's header has no length, and an MP3's is an estimate.
            known = sound.frames < 1 << 60 and sound.format != "MP3"
            yield Decoder(sound.samplerate, sound.frames if known else None, blocks)
    except soundfile.LibsndfileError as error:
        raise _damaged(error.error_string.removeprefix("Error : ").rstrip(". ")) from None


@contextmanager
def _ffmpeg(file: BinaryIO, name: str) -> Iterator[Decoder]:
    import av

    def blocks(first: int) -> Iterator[Floats]:
        origin = float((stream.start_time or 0) * stream.time_base)
        early = first / rate - _SEEK_MARGIN_SECONDS  # a codec takes a moment to settle
        at = 0
        if seeks := early > 0 and name in ("mov", "matroska"):
            container.seek(int((origin + early) / stream.time_base), stream=stream)
        converter = av.AudioResampler(format="fltp", rate=rate)
        for frame in container.decode(stream):
            if seeks:
                at, seeks = round((frame.time - origin) * rate), False
            for converted in converter.resample(frame):
                yield np.asarray(converted.to_ndarray().T[max(first - at, 0) :], np.float32)
                at += converted.samples

    try:
        container: Any = av.open(file, "r", format=name, metadata_errors="replace")
        with container:
            if not container.streams.audio:
                raise BadAudio("the file has no audio track")
            stream = container.streams.audio[0]
            if not (rate := stream.codec_context and stream.rate):
                raise _damaged("its codec is unknown")
            seconds = None
            if name == "mov" and stream.duration:
                seconds = float(stream.duration * stream.time_base)
            elif name == "matroska" and len(container.streams) == 1 and container.duration:
                seconds = container.duration / av.time_base
            yield Decoder(rate, round(seconds * rate) if seconds else None, blocks)
    except av.FFmpegError as error:
        raise _damaged(error.strerror or first_line(error)) from None
