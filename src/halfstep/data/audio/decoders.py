"""Audio as a stream of blocks, with the samples that FFmpeg gives.

libsndfile reads the encodings in which it agrees with FFmpeg, since it is faster and seeks to a
sample. Its MP3s end early or click, and of a chained Ogg file it reads only the first part.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import soundfile

from halfstep.data.audio import headers
from halfstep.data.audio.source import Floats, damaged
from halfstep.runtime.system import extras

_UNKNOWN_FRAMES = 1 << 60  # libsndfile reports at least this many for a stream
_LIBSNDFILE_MARKS = re.compile(rb"RIF[FX]|riff|RF64|fLaC|FORM|NIST|caff|\.snd|dns\.")
_LIBSNDFILE_ENCODINGS = re.compile(r"PCM_.*|FLOAT|DOUBLE|[UA]LAW|(MS|IMA)_ADPCM")


@dataclass(frozen=True)
class Decoder:
    """An open audio file. A frame is one sample of every channel."""

    sample_rate: int
    frames: int | None
    """The length by the header, if that can be relied on."""
    blocks: Callable[[int, int], Iterator[Floats]]
    """Takes a first frame and a block size, and yields ``(frames, channels)`` blocks."""
    is_libsndfile: bool


@contextmanager
def open_decoder(file: BinaryIO) -> Iterator[Decoder]:
    """Open ``file`` with the library that its content calls for."""
    sound = _open_with_libsndfile(file)
    if sound is None:
        extras.require("av", "Audio other than plain WAV, FLAC, AIFF and SPHERE", "av")
        from halfstep.data.audio import ffmpeg

        file.seek(0)
        # By name: PyAV prints a traceback when a damaged header makes a Python file's seek fail.
        with ffmpeg.open_track(Path(file.name) if hasattr(file, "name") else file) as track:
            yield Decoder(track.sample_rate, None, track.blocks, is_libsndfile=False)
        return
    with sound:
        blocks = functools.partial(_libsndfile_blocks, sound)
        yield Decoder(sound.samplerate, sound.frames, blocks, is_libsndfile=True)


def _open_with_libsndfile(file: BinaryIO) -> soundfile.SoundFile | None:
    """Open a file, unless it is one for FFmpeg."""
    # libsndfile is not asked about other files: its MP3 decoder writes to the terminal.
    file.seek(headers.id3_tag_bytes(file.read(16)))
    if not _LIBSNDFILE_MARKS.match(file.read(4)):
        return None
    file.seek(0)
    try:
        # By name, which is faster than through Python's file and lets other threads run.
        sound = soundfile.SoundFile(getattr(file, "name", file))
    except soundfile.LibsndfileError:
        return None
    if _LIBSNDFILE_ENCODINGS.fullmatch(sound.subtype) and sound.frames < _UNKNOWN_FRAMES:
        return sound
    sound.close()
    return None


def _libsndfile_blocks(sound: soundfile.SoundFile, first: int, size: int) -> Iterator[Floats]:
    if first >= sound.frames:
        return
    try:
        if first:
            sound.seek(first)
        while len(block := sound.read(size, dtype="float32", always_2d=True)):
            yield block
    except soundfile.LibsndfileError as error:
        raise damaged(error.error_string.removeprefix("Error : ").rstrip(". ")) from None
