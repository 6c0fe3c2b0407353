"""Reading audio as mono float samples."""

import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soxr

from halfstep.data.audio import commands, decoders, headers, levels, members
from halfstep.data.audio.decoders import Decoder
from halfstep.data.audio.levels import Mixer, Repair
from halfstep.data.audio.source import (
    CUTTING_ADVICE,
    SLACK_SECONDS,
    BadAudio,
    Floats,
    Source,
    cut_short,
)
from halfstep.runtime.errors import first_line
from halfstep.runtime.system.console import warn

VIDEO_EXTENSIONS = (".mkv", ".mov", ".avi", ".flv", ".wmv", ".mpg", ".m4v")
"""MP4 and WebM are not among them, since they often hold only audio."""
EXTENSIONS = (
    *(".wav", ".flac", ".ogg", ".opus", ".mp3", ".sph", ".nist", ".aiff", ".aif", ".au"),
    *(".m4a", ".webm", ".mp4", ".aac", ".oga", ".aifc", ".caf", ".mka", ".wma", ".amr", ".3gp"),
    *(".m4b", ".mp2", ".ac3", ".spx", ".wv", ".ape", ".w64", ".shn"),
    *VIDEO_EXTENSIONS,
)
MAX_FILE_BYTES = 32 << 30

_CLIP_BLOCK_FRAMES = 1 << 16  # a segment needs little of a long recording
_STREAM_BLOCK_FRAMES = 1 << 19
_SAMPLE_RATES = range(1000, 768_001)
_SEGMENT_OVERSHOOT_SECONDS = 0.5
"""How far a segment may reach past its recording's end. It is Kaldi's own allowance."""


@dataclass(frozen=True)
class Clip:
    """The decoded audio of a source."""

    samples: Floats
    """Mono: ``(samples,)``, of which 1 is full scale."""
    sample_rate: int
    repairs: Repair
    by_libsndfile: bool


def load(source: Source, max_seconds: float) -> Clip:
    """Decode a source without a word, or raise ``BadAudio``."""
    with _decoder(source) as decoder:
        blocks = list(_blocks(decoder, source, max_seconds, _CLIP_BLOCK_FRAMES))
    mixer = Mixer()
    samples = mixer.to_mono(np.concatenate(blocks))
    return Clip(samples, decoder.sample_rate, mixer.repairs, decoder.is_libsndfile)


def read(source: Source | Path, max_seconds: float) -> tuple[Floats, int]:
    """Return mono ``(samples,)`` and their rate, and say what was repaired. See ``load``."""
    if not isinstance(source, Source):
        source = Source(source)
    clip = load(source, max_seconds)
    for repair in clip.repairs:
        levels.say_repaired(repair, [source])
    return clip.samples, clip.sample_rate


def stream(source: Source | Path, rate: int, max_seconds: float) -> Iterator[Floats]:
    """Yield mono samples at ``rate``, a block at a time, so that length costs no memory.

    At the end it says what was repaired, and whether all of the recording was silent.
    """
    if not isinstance(source, Source):
        source = Source(source)
    mixer = Mixer()
    with _decoder(source) as decoder:
        blocks = map(mixer.to_mono, _blocks(decoder, source, max_seconds, _STREAM_BLOCK_FRAMES))
        yield from _resample_blocks(blocks, decoder.sample_rate, rate)
    for repair in mixer.repairs:
        levels.say_repaired(repair, [source])
    if levels.is_silent(mixer.amplitude):
        warn(f"{source}: {levels.silence(mixer.amplitude)}.")


def declared_seconds(path: Path) -> float | None:
    """Give a file's length if its header has it, or raise ``BadAudio``."""
    with _decoder(Source(path)) as decoder:
        return decoder.frames / decoder.sample_rate if decoder.frames else None


def reaches(path: Path, seconds: float) -> bool:
    """Tell whether the file can be read, and is about that long or longer."""
    start = max(seconds - SLACK_SECONDS, 0)
    try:
        load(Source(path, start, end=start + 0.01), max_seconds=1)
    except BadAudio:
        return False
    return True


def resample(samples: Floats, rate: float, new_rate: float) -> Floats:
    """Change the sample rate of ``(samples,)``. If it is the same, they are not copied."""
    if rate == new_rate:
        return samples
    resampled: Floats = soxr.resample(samples, rate, new_rate)
    return resampled


def _resample_blocks(blocks: Iterator[Floats], rate: int, new_rate: int) -> Iterator[Floats]:
    if rate == new_rate:
        yield from blocks
        return
    resampler = soxr.ResampleStream(rate, new_rate, num_channels=1)
    for block in blocks:
        yield resampler.resample_chunk(np.ascontiguousarray(block))
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


@contextmanager
def _decoder(source: Source) -> Iterator[Decoder]:
    """Open a source, and turn every failure, the caller's reads included, into ``BadAudio``."""
    try:
        with _open(source) as file:
            if not source.command:
                size = file.seek(0, io.SEEK_END)
                file.seek(0)
                headers.check(file, size)
                file.seek(0)
            with decoders.open_decoder(file) as decoder:
                if decoder.sample_rate not in _SAMPLE_RATES:
                    raise BadAudio(f"its header gives a sample rate of {decoder.sample_rate} Hz")
                yield decoder
    except FileNotFoundError:
        raise BadAudio("the file does not exist") from None
    except OSError as error:
        raise BadAudio(f"the file cannot be read ({error.strerror})") from None
    except (ValueError, TypeError) as error:
        raise BadAudio(f"the file cannot be read ({first_line(error)})") from None


def _open(source: Source) -> BinaryIO:
    if source.command:
        return io.BytesIO(commands.output_of(source.command, source.path))
    if members.is_elsewhere(source.path.as_posix()):
        from halfstep.data.shards import clips  # which imports this module

        return clips.open_clip(source.path)
    status = source.path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
        raise BadAudio(f"it is {kind}, not an audio file")
    if not status.st_size:
        raise BadAudio("the file is empty")
    if status.st_size > MAX_FILE_BYTES:
        raise BadAudio(f"the file is over the limit of {MAX_FILE_BYTES >> 30} GiB; split it")
    return source.path.open("rb")


def _blocks(
    decoder: Decoder, source: Source, max_seconds: float, block_frames: int
) -> Iterator[Floats]:
    """Yield the source's part of the file, and its channel, as ``(frames, channels)`` blocks."""
    sample_rate = decoder.sample_rate
    first = round(source.start * sample_rate)
    end = None if source.end is None else round(source.end * sample_rate)
    expected_end = end or decoder.frames or 0
    _require_within(expected_end - first, max_seconds, sample_rate)

    position = first
    for block in decoder.blocks(first, block_frames):
        if end is not None:
            block = block[: end - position]
        position += len(block)
        _require_within(position - first, max_seconds, sample_rate)
        yield _pick_channel(block, source.channel)
        if position == end:
            return
    if first and position == first:
        raise BadAudio("the recording ends before that")
    _check_file_length(position, decoder, source, end)


def _check_file_length(frames: int, decoder: Decoder, source: Source, end: int | None) -> None:
    """Check a file that ended after ``frames`` against every length that is declared for it."""
    sample_rate = decoder.sample_rate
    seconds = frames / sample_rate
    if decoder.frames and frames < decoder.frames - SLACK_SECONDS * sample_rate:
        raise cut_short(frames / decoder.frames)
    if not frames:
        raise BadAudio("the file holds no samples")
    if end and frames < end - _SEGMENT_OVERSHOOT_SECONDS * sample_rate:
        raise BadAudio(f"the recording ends before that, at {seconds:.2f} s")
    declared = source.declared_seconds
    if declared is not None and abs(seconds - declared) > max(0.05 * declared, SLACK_SECONDS):
        raise BadAudio(f"its manifest says {declared:g} s, but the file holds {seconds:.2f} s")


def _require_within(frames: int, max_seconds: float, sample_rate: int) -> None:
    if frames > max_seconds * sample_rate:
        raise BadAudio(f"it lasts over the limit of {max_seconds:g} s; {CUTTING_ADVICE}")


def _pick_channel(block: Floats, channel: int | None) -> Floats:
    if channel is None:
        return block
    if channel >= block.shape[1]:
        raise BadAudio(f"channel {channel + 1} is asked for, but the file has {block.shape[1]}")
    return block[:, [channel]]
