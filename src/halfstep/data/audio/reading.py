"""Reading audio as mono float samples."""

import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soxr

from halfstep.data.audio import commands, decoders, headers
from halfstep.data.audio.decoders import Decoder, Floats
from halfstep.data.audio.source import BadAudio, Source, cut_short
from halfstep.runtime.errors import first_line

EXTENSIONS = (
    *(".wav", ".flac", ".ogg", ".opus", ".mp3", ".sph", ".nist", ".aiff", ".aif", ".au"),
    *(".m4a", ".webm", ".mp4", ".aac", ".oga", ".aifc", ".caf", ".mka", ".wma", ".amr", ".3gp"),
)
MAX_FILE_BYTES = 32 << 30

_SAMPLE_RATES = range(1000, 768_001)
_SLACK_SECONDS = 0.15
"""How far a length may be from the declared one. Codecs pad, and manifests round."""
_SEGMENT_OVERSHOOT_SECONDS = 0.5
"""How far a segment may reach past its recording's end. It is Kaldi's own allowance."""


def read(source: Source | Path, max_seconds: float) -> tuple[Floats, int]:
    """Return ``(samples,)`` in [-1, 1] and their sample rate, or raise ``BadAudio``."""
    if not isinstance(source, Source):
        source = Source(source)
    with _decoder(source) as decoder:
        blocks = list(_blocks(decoder, source, max_seconds))
        return np.concatenate(blocks), decoder.sample_rate


def stream(path: Path, rate: int, max_seconds: float) -> Iterator[Floats]:
    """Yield the samples at ``rate``, a block at a time, so that length costs no memory."""
    source = Source(path)
    with _decoder(source) as decoder:
        blocks = _blocks(decoder, source, max_seconds)
        if decoder.sample_rate == rate:
            yield from blocks
            return
        resampler = soxr.ResampleStream(decoder.sample_rate, rate, num_channels=1)
        for block in blocks:
            yield resampler.resample_chunk(np.ascontiguousarray(block))
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def reaches(path: Path, seconds: float) -> bool:
    """Tell whether the file can be read, and is about that long or longer."""
    start = max(seconds - _SLACK_SECONDS, 0)
    try:
        read(Source(path, start, end=start + 0.01), max_seconds=1)
    except BadAudio:
        return False
    return True


def resample(samples: Floats, rate: float, new_rate: float) -> Floats:
    """Change the sample rate of ``(samples,)``. If it is the same, they are not copied."""
    if rate == new_rate:
        return samples
    resampled: Floats = soxr.resample(samples, rate, new_rate)
    return resampled


@contextmanager
def _decoder(source: Source) -> Iterator[Decoder]:
    """Open a source, and turn every failure, the caller's reads included, into ``BadAudio``."""
    try:
        with _open(source) as file:
            if not source.command:
                headers.check(file, source.path.stat().st_size)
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
    status = source.path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
        raise BadAudio(f"it is {kind}, not an audio file")
    if not status.st_size:
        raise BadAudio("the file is empty")
    if status.st_size > MAX_FILE_BYTES:
        raise BadAudio(f"the file is over the limit of {MAX_FILE_BYTES >> 30} GiB; split it")
    return source.path.open("rb")


def _blocks(decoder: Decoder, source: Source, max_seconds: float) -> Iterator[Floats]:
    """Yield the source's part of the file as mono blocks."""
    sample_rate = decoder.sample_rate
    first = round(source.start * sample_rate)
    end = None if source.end is None else round(source.end * sample_rate)
    expected_end = end or decoder.frames or 0
    _require_within(expected_end - first, max_seconds, sample_rate)

    position = first
    for block in decoder.blocks(first):
        if end is not None:
            block = block[: end - position]
        block = _mono(block, source.channel)
        position += len(block)
        _require_within(position - first, max_seconds, sample_rate)
        if not np.isfinite(block).all():
            raise BadAudio("the file holds NaN or infinite samples")
        yield block
        if position == end:
            return
    if first and position == first:
        raise BadAudio("the recording ends before that")
    _check_file_length(position, decoder, source, end)


def _check_file_length(frames: int, decoder: Decoder, source: Source, end: int | None) -> None:
    """Check a file that ended after ``frames`` against every length that is declared for it."""
    sample_rate = decoder.sample_rate
    seconds = frames / sample_rate
    if decoder.frames and frames < decoder.frames - _SLACK_SECONDS * sample_rate:
        raise cut_short(frames / decoder.frames)
    if not frames:
        raise BadAudio("the file holds no samples")
    if end and frames < end - _SEGMENT_OVERSHOOT_SECONDS * sample_rate:
        raise BadAudio(f"the recording ends before that, at {seconds:.2f} s")
    declared = source.declared_seconds
    if declared is not None and abs(seconds - declared) > max(0.05 * declared, _SLACK_SECONDS):
        raise BadAudio(f"its manifest says {declared:g} s, but the file holds {seconds:.2f} s")


def _require_within(frames: int, max_seconds: float, sample_rate: int) -> None:
    if frames > max_seconds * sample_rate:
        raise BadAudio(f"it lasts over the limit of {max_seconds:g} s; cut it into shorter clips")


def _mono(block: Floats, channel: int | None) -> Floats:
    if channel is not None and channel >= block.shape[1]:
        raise BadAudio(f"channel {channel + 1} is asked for, but the file has {block.shape[1]}")
    if channel is not None or block.shape[1] == 1:
        return block[:, channel or 0]
    mean: Floats = block.mean(axis=1)
    return mean
