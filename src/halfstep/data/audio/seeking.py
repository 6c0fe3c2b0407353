"""Seeking to an exact sample of a compressed track. Importing this imports PyAV.

Timestamps cannot tell the place: WebM rounds them, recorders leave gaps, and an MP3 has none. So
one pass over a file counts the samples in its packets, and marks a packet in every second.
A frame is one sample of every channel, and a stream is PyAV's.
"""

import itertools
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

_BARE_FORMATS = ("mp3", "aac", "ac3", "eac3", "amr")
"""Packets without a container. FFmpeg would read all that precede a time, but can go to a byte."""
_OPUS_FRAME_SAMPLES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
"""At 48 kHz, for each configuration of RFC 6716, section 3.1."""


class _Irregular(Exception):
    """The track changes on the way, as joined files do, so it must be decoded from its start."""


@dataclass(frozen=True)
class Start:
    """Where decoding goes on."""

    packets: Iterator[Any]
    frame: int = 0
    """The position in the track of the first sample that they decode to."""
    total: int | None = None
    """The track's length in frames, since after a seek FFmpeg may leave the padding on."""


@dataclass(frozen=True)
class Index:
    """Some packets of a track: the ``addresses`` by which they are found, and their ``frames``."""

    addresses: NDArray[np.int64]
    frames: NDArray[np.int64]
    total: int

    def seek(self, stream: Any, frame: int) -> Start | None:
        """Seek in an unread stream to shortly before a frame. Give ``None`` if that went astray."""
        mark = int(np.searchsorted(self.frames, frame, side="right")) - 1
        if mark < 2:
            return Start(stream.container.demux(stream))
        packets = self._packets_from(stream, mark - 1)

        # A decoder takes a moment to settle, so it is first given the second before the mark.
        settling_frames = 0
        for packet in packets:
            if _address(packet) == self.addresses[mark]:
                position = self.frames[mark]
                if stream.codec_context.name == "opus":
                    # It drops its pre-skip again, and may hold some samples back.
                    position = self.frames[mark - 1] + _pre_skip(stream) + settling_frames
                return Start(itertools.chain([packet], packets), int(position), self.total)
            with suppress(av.InvalidDataError):
                settling_frames += sum(piece.samples for piece in packet.decode())
        return None

    def _packets_from(self, stream: Any, mark: int) -> Iterator[Any]:
        """Give the packets from a marked one on, or none if it is not found."""
        container = stream.container
        earlier = int(self.addresses[mark - 1])  # some demuxers land a little late
        with suppress(av.FFmpegError):
            if container.format.name in _BARE_FORMATS:
                container.seek(earlier, unsupported_byte_offset=True)
            else:
                container.seek(earlier, stream=stream)
        address = self.addresses[mark]
        return itertools.dropwhile(
            lambda packet: _address(packet) != address, container.demux(stream)
        )


def scan(stream: Any) -> Index | None:
    """Index an unread stream. Give ``None`` if it can only be decoded from its start."""
    rate = stream.codec_context.sample_rate
    addresses: list[int] = []
    frames: list[int] = []
    position = 0
    try:
        for packet, length in _packet_lengths(stream):
            is_due = not frames or position >= frames[-1] + rate
            is_whole = length > 0 and not packet.has_sidedata("skip_samples")
            if is_due and is_whole and _address(packet) is not None:
                addresses.append(_address(packet))
                frames.append(position)
            position += length
    except _Irregular:
        return None
    if (np.diff(addresses) <= 0).any():
        return None
    return Index(np.array(addresses, np.int64), np.array(frames, np.int64), position)


def is_mpeg_audio(stream: Any) -> bool:
    """Tell whether the codec is MP3 or one of its forerunners."""
    return stream.codec_context.codec.canonical_name in ("mp1", "mp2", "mp3")


def _address(packet: Any) -> Any:
    """Give a packet's byte offset or its timestamp, whichever its format seeks by, or ``None``."""
    return packet.pos if packet.stream.container.format.name in _BARE_FORMATS else packet.pts


def _packet_lengths(stream: Any) -> Iterator[tuple[Any, int]]:
    """Yield each packet with the number of frames that it adds to the track."""
    codec = stream.codec_context
    packets = stream.container.demux(stream)
    whole_packets = (packet for packet in packets if packet.size)
    if codec.name == "opus":
        lengths = ((packet, _opus_length(bytes(packet))) for packet in whole_packets)
        return _trimmed(lengths, codec_delay=_pre_skip(stream))
    if is_mpeg_audio(stream) and codec.frame_size:
        return _trimmed(_mpeg_lengths(whole_packets, codec.frame_size))
    if codec.name == "aac" and codec.frame_size:
        return _trimmed(_aac_lengths(whole_packets, codec.frame_size))
    return _decoded_lengths(packets, codec.sample_rate)


def _pre_skip(stream: Any) -> int:
    """Read from its header how many frames an Opus decoder drops at first."""
    return int.from_bytes((stream.codec_context.extradata or b"")[10:12], "little")


def _opus_length(packet: bytes) -> int:
    """Read a packet's length from its first two bytes."""
    opus_frames = (1, 2, 2, int.from_bytes(packet[1:2]) & 0x3F)[packet[0] & 3]
    return opus_frames * _OPUS_FRAME_SAMPLES[packet[0] >> 3]


def _mpeg_lengths(packets: Iterator[Any], frame_size: int) -> Iterator[tuple[Any, int]]:
    settings = set()
    for packet in packets:
        header = int.from_bytes(bytes(packet).lstrip(b"\0")[:3])
        if header >> 13 != 0x7FF:  # no sync word: the decoder rejects this packet
            yield packet, 0
            continue
        settings.add(header & 0x1E0C)  # the bits of the version, the layer and the sample rate
        if len(settings) > 1:
            raise _Irregular
        yield packet, frame_size


def _aac_lengths(packets: Iterator[Any], frame_size: int) -> Iterator[tuple[Any, int]]:
    rates = set()
    for packet in packets:
        header = int.from_bytes(bytes(packet)[:3])
        if header >> 12 == 0xFFF:  # an ADTS header, which each packet has or none
            rates.add(header & 0x3C)
        if len(rates) > 1:
            raise _Irregular
        yield packet, frame_size


def _trimmed(lengths: Iterator[tuple[Any, int]], codec_delay: int = 0) -> Iterator[tuple[Any, int]]:
    """Take off the encoder's delay and padding. A long delay makes the first length negative.

    The container's word on the delay, if it has one, replaces ``codec_delay``.
    """
    position = 0
    for count, (packet, length) in enumerate(lengths):
        delay = 0 if count else codec_delay
        padding = 0
        if packet.has_sidedata("skip_samples"):
            delay, padding = struct.unpack_from("<II", packet.get_sidedata("skip_samples"))
        if packet.is_discard and position > 0:
            padding = length
        length -= delay + min(padding, length)
        position += length
        yield packet, length


def _decoded_lengths(packets: Iterator[Any], rate: int) -> Iterator[tuple[Any, int]]:
    for packet in packets:
        pieces = packet.decode()
        is_chained = packet.has_sidedata("new_extradata")
        if is_chained or any(piece.sample_rate != rate for piece in pieces):
            raise _Irregular
        yield packet, sum(piece.samples for piece in pieces)
