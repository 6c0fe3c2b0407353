"""Decoding a file's audio track with FFmpeg's libraries. Importing this imports PyAV."""

import functools
import hashlib
import io
import itertools
import threading
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np

from halfstep.data.audio import seeking
from halfstep.data.audio.source import SLACK_SECONDS, BadAudio, Floats, cut_short, damaged
from halfstep.runtime.errors import first_line
from halfstep.runtime.system import files
from halfstep.runtime.version import VERSION

# No other format is opened, so that a playlist named like audio cannot lead to other files.
_FORMATS = (
    *("mp3", "aac", "ogg", "ac3", "eac3", "amr", "flac", "wv", "ape", "tta", "shn"),
    *("wav", "w64", "aiff", "au", "caf", "nistsphere", "voc", "ircam"),
    *("mov", "matroska", "asf", "avi", "flv", "mpeg", "mpegts"),
)
_TOLERATE_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
"""Without this, PyAV 18 refuses a tag that is not UTF-8. PyAV 19 has no such argument."""
_NO_SEEK_SECONDS = 60
"""A segment that starts within this is decoded from the file's start, and needs no index."""
_MAX_LOST_PACKETS = 3
_MAX_LOST_SHARE = 0.02
_LOCKS = [threading.Lock() for _ in range(64)]


@contextmanager
def open_track(file: Path | BinaryIO) -> Iterator["Track"]:
    """Open a file's audio, and turn FFmpeg's errors, later ones too, into ``BadAudio``."""
    try:
        with av.open(
            f"file:{file}" if isinstance(file, Path) else file,  # a name may look like a protocol
            "r",
            container_options={"format_whitelist": ",".join(_FORMATS)},
            **_TOLERATE_ANY_TAGS,
        ) as container:
            yield Track(container, file)
    except av.FFmpegError as error:
        raise damaged(error.strerror or first_line(error)) from None


class Track:
    """The audio track that the ffmpeg program would take. It can be read once."""

    def __init__(self, container: Any, file: Path | BinaryIO) -> None:
        if not container.streams.audio:
            raise BadAudio("the file has no audio track")
        streams = [stream for stream in container.streams.audio if stream.codec_context]
        codecs = [stream.codec_context for stream in streams]
        if not any(codec.sample_rate and codec.channels for codec in codecs):
            raise damaged("its codec is unknown")
        self._file = file
        self.stream = max(streams, key=_preference)
        self._layout = self.stream.codec_context.layout
        self._end_timestamp = 0
        self.sample_rate: int = self.stream.codec_context.sample_rate

    def blocks(self, first: int, size: int) -> Iterator[Floats]:
        """Yield ``(frames, channels)`` blocks of about ``size`` frames, from frame ``first`` on."""
        index = None
        if first > _NO_SEEK_SECONDS * self.sample_rate and isinstance(self._file, Path):
            index = _index_of(self._file)
        if index is None:
            yield from self._blocks_from_start(first, size)
            return

        start = index.seek(self.stream, first)
        if start is not None:
            yield from self._blocks(start, first, size)
            return
        with open_track(self._file) as rewound:
            yield from rewound._blocks_from_start(first, size)

    def _blocks_from_start(self, first: int, size: int) -> Iterator[Floats]:
        packets = self.stream.container.demux(self.stream)
        return self._blocks(seeking.Start(packets), first, size)

    def _blocks(self, start: seeking.Start, first: int, size: int) -> Iterator[Floats]:
        position = start.frame
        for block in self._as_floats(self._decode(start.packets), size):
            end = len(block) if start.total is None else max(start.total - position, 0)
            wanted = block[max(first - position, 0) : end]
            position += len(block)
            if len(wanted):
                yield wanted
        self._require_complete()

    def _decode(self, packets: Iterable[Any]) -> Iterator[Any]:
        """Yield the decoded audio of each packet, as an ``AudioFrame``."""
        lost = 0
        for count, packet in enumerate(packets):
            if not packet.size:  # which marks the end
                _require_few_lost(lost, count)
            elif packet.pts is not None:
                self._end_timestamp = packet.pts + (packet.duration or 0)
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                # MP3s that were cut, joined or tagged have junk between their frames.
                if not seeking.is_mpeg_audio(self.stream):
                    raise
                lost += 1

    def _as_floats(self, pieces: Iterable[Any], size: int) -> Iterator[Floats]:
        """Join ``AudioFrame``s into blocks, in the track's first rate and channels."""
        channels = self._layout.nb_channels
        for (_, piece_channels, _), alike in itertools.groupby(pieces, _sample_format):
            converter = av.AudioResampler(
                format="flt",
                layout=None if piece_channels == channels else self._layout,
                rate=self.sample_rate,
            )
            for joined in itertools.chain(_joined(alike, size), [None]):
                for converted in converter.resample(joined):
                    samples: Any = converted.to_ndarray()
                    yield samples.reshape(-1, channels)

    def _require_complete(self) -> None:
        """Compare timestamps, not samples, with the declared length: recorders leave gaps."""
        stream = self.stream
        container = stream.container
        formats = container.format.name.split(",")
        if "mov" in formats and stream.duration:
            declared = float(((stream.start_time or 0) + stream.duration) * stream.time_base)
        elif "matroska" in formats and len(container.streams) == 1 and container.duration:
            declared = container.duration / av.time_base
        else:
            return
        present = float(self._end_timestamp * stream.time_base)
        if present < declared - SLACK_SECONDS:
            raise cut_short(present / declared)


def _preference(stream: Any) -> tuple[bool, int]:
    return av.stream.Disposition.default in stream.disposition, stream.codec_context.channels


def _sample_format(piece: Any) -> tuple[str, int, int]:
    return piece.format.name, piece.layout.nb_channels, piece.sample_rate


def _joined(pieces: Iterable[Any], size: int) -> Iterator[Any]:
    """Join ``AudioFrame``s until they have ``size`` frames, which is faster than NumPy's way."""
    fifo = av.AudioFifo()
    for piece in pieces:
        piece.pts = None  # or the FIFO would refuse a gap
        fifo.write(piece)
        if fifo.samples >= size:
            yield fifo.read()
    if fifo.samples:
        yield fifo.read()


def _require_few_lost(lost: int, packets: int) -> None:
    if lost > _MAX_LOST_PACKETS + _MAX_LOST_SHARE * packets:
        raise damaged(f"{lost} of its {packets} frames cannot be decoded")


def _index_of(path: Path) -> seeking.Index | None:
    """Give a file's index, which is made once and kept in the cache folder."""
    status = path.stat()
    stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    # Threads that read segments of the same recording wait for one scan, and share it.
    with _LOCKS[hash(stamp) % len(_LOCKS)]:
        return _scan(path, stamp)


@functools.lru_cache(maxsize=256)  # an index takes 60 kB for an hour
def _scan(path: Path, stamp: tuple[int, ...]) -> seeking.Index | None:
    """Load or make an index. It is kept in a file, since a loader reads segments in any order."""
    key = ascii((str(path.absolute()), stamp, VERSION, av.__version__))
    kept = files.cache_dir() / "seeking" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"
    with (
        suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
        np.load(kept) as arrays,
    ):
        return seeking.Index(arrays["addresses"], arrays["frames"], int(arrays["total"]))

    with open_track(path) as track:
        index = seeking.scan(track.stream)
    if index is not None:
        content = io.BytesIO()
        np.savez(content, addresses=index.addresses, frames=index.frames, total=index.total)
        with suppress(OSError):
            files.write_atomically(kept, content.getvalue())
    return index
