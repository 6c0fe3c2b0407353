"""Reading audio as mono float samples."""

import functools
import io
import stat
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
import soxr

from halfstep.data.audio import decoders, headers
from halfstep.data.audio.decoders import Decoder, Floats
from halfstep.data.audio.source import BadAudio, Source, cut_short
from halfstep.runtime.errors import first_line

EXTENSIONS = (
    *(".wav", ".flac", ".ogg", ".opus", ".mp3", ".sph", ".nist", ".aiff", ".aif", ".au"),
    *(".m4a", ".webm", ".mp4", ".aac", ".oga", ".aifc", ".caf", ".mka", ".wma", ".amr", ".3gp"),
)
MAX_FILE_BYTES = 32 << 30
MAX_COMMAND_BYTES = 2 << 30

_COMMAND_LOCKS = [threading.Lock() for _ in range(64)]
_RATES = range(1000, 768_001)
_SLACK_SECONDS = 0.15
"""Codecs pad, and manifests round."""


def read(source: Source | Path, max_seconds: float) -> tuple[Floats, int]:
    """The samples in [-1, 1], and their rate."""
    source = source if isinstance(source, Source) else Source(source)
    with _decoder(source) as decoder:
        return np.concatenate(list(_blocks(decoder, source, max_seconds))), decoder.rate


def stream(path: Path, rate: int, max_seconds: float) -> Iterator[Floats]:
    """The samples at ``rate``, a block at a time, so that length costs no memory."""
    with _decoder(source := Source(path)) as decoder:
        blocks = _blocks(decoder, source, max_seconds)
        if decoder.rate == rate:
            yield from blocks
            return
        resampler = soxr.ResampleStream(decoder.rate, rate, 1)
        yield from (resampler.resample_chunk(np.ascontiguousarray(block)) for block in blocks)
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def reaches(path: Path, seconds: float) -> bool:
    """Whether the file can be read, and is about that long or longer."""
    try:
        read(Source(path, start := max(seconds - _SLACK_SECONDS, 0), start + 0.01), 1)
    except BadAudio:
        return False
    return True


def resample(samples: Floats, rate: float, new_rate: float) -> Floats:
    resampled: Floats = samples if rate == new_rate else soxr.resample(samples, rate, new_rate)
    return resampled


@contextmanager
def _decoder(source: Source) -> Iterator[Decoder]:
    try:
        with _open(source) as file:
            if not source.command:
                headers.check(file, source.path.stat().st_size)
                file.seek(0)
            with decoders.opened(file) as decoder:
                if decoder.rate not in _RATES:
                    raise BadAudio(f"its header gives a sample rate of {decoder.rate} Hz")
                yield decoder
    except FileNotFoundError:
        raise BadAudio("the file does not exist") from None
    except OSError as error:
        raise BadAudio(f"the file cannot be read ({error.strerror})") from None
    except (ValueError, TypeError) as error:
        raise BadAudio(f"the file cannot be read ({first_line(error)})") from None


def _open(source: Source) -> BinaryIO:
    if source.command:
        with _COMMAND_LOCKS[hash(source.command) % len(_COMMAND_LOCKS)]:  # segments share one run
            return io.BytesIO(_output(source.command, source.path))
    status = source.path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
        raise BadAudio(f"it is {kind}, not an audio file")
    if not status.st_size:
        raise BadAudio("the file is empty")
    if status.st_size > MAX_FILE_BYTES:
        raise BadAudio(f"the file is over the limit of {MAX_FILE_BYTES >> 30} GiB; split it")
    return source.path.open("rb")


@functools.lru_cache(maxsize=2)  # a recording's segments come one after another
def _output(command: str, folder: Path) -> bytes:
    with tempfile.TemporaryFile() as messages:
        pipes = subprocess.DEVNULL, subprocess.PIPE, messages
        with subprocess.Popen(command, -1, None, *pipes, shell=True, cwd=folder) as process:
            assert process.stdout is not None
            output = b"".join(_at_most(process.stdout, MAX_COMMAND_BYTES))
        messages.seek(0)
        said = messages.read(4096).decode(errors="replace").strip().splitlines()
    if len(output) > MAX_COMMAND_BYTES:
        raise BadAudio(f"the command writes over the limit of {MAX_COMMAND_BYTES >> 30} GiB")
    if process.returncode or not output:
        cause = said[-1] if said else f"status {process.returncode}, {len(output)} bytes written"
        raise BadAudio(f"the command failed ({cause})")
    return output


def _at_most(pipe: IO[bytes], limit: int) -> Iterator[bytes]:
    while limit >= 0 and (part := pipe.read(1 << 20)):
        limit -= len(part)
        yield part


def _blocks(decoder: Decoder, source: Source, max_seconds: float) -> Iterator[Floats]:
    """The source's part of the file, checked against every length that is declared for it."""
    rate, slack = decoder.rate, _SLACK_SECONDS * decoder.rate
    first, last = round(source.start * rate), source.end and round(source.end * rate)
    _require_within((last or decoder.frames or 0) - first, max_seconds, rate)

    at = first
    for block in decoder.blocks(first):
        block = _mono(block[: last and last - at], source.channel)
        at += len(block)
        _require_within(at - first, max_seconds, rate)
        if not np.isfinite(block).all():
            raise BadAudio("the file holds NaN or infinite samples")
        yield block
        if at == last:
            return
    if first and at == first:
        raise BadAudio("the recording ends before that")
    if decoder.frames and at < decoder.frames - slack:
        raise cut_short(at / decoder.frames)
    if not at:
        raise BadAudio("the file holds no samples")
    if last and at < last - 0.5 * rate:  # Kaldi's own allowance
        raise BadAudio(f"the recording ends before that, at {at / rate:.2f} s")
    declared = source.declared_seconds
    if declared is not None and abs(at / rate - declared) > max(0.05 * declared, _SLACK_SECONDS):
        raise BadAudio(f"its manifest says {declared:g} s, but the file holds {at / rate:.2f} s")


def _require_within(frames: int, max_seconds: float, rate: int) -> None:
    if frames > max_seconds * rate:
        raise BadAudio(f"it lasts over the limit of {max_seconds:g} s; cut it into shorter clips")


def _mono(block: Floats, channel: int | None) -> Floats:
    if channel is not None and channel >= block.shape[1]:
        raise BadAudio(f"channel {channel + 1} is asked for, but the file has {block.shape[1]}")
    if channel is not None or block.shape[1] == 1:
        return block[:, channel or 0]
    mean: Floats = block.mean(axis=1)
    return mean
