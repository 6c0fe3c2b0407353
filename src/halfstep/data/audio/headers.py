"""Finding half-written files. libsndfile reads what is there, though the text is then too long."""

import os
import re
import struct
from typing import BinaryIO

from halfstep.data.audio.source import BadAudio, cut_short

_PLACEHOLDER = 0x7F000000
"""Programs that write to a pipe put a size of at least this in the header."""
_LONGEST_OGG_PAGE = 65307
_OGG_PAGE_HEADER_BYTES = 27
_SPHERE_HEADER_BYTES = 1024
_ID3_HEADER_BYTES = 10
_METADATA_START = re.compile(rb"\0?([A-Za-z_][\w ]{3}|ID3|TAG)")
_XING_FRAME = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(?P<size>....)", re.DOTALL)


def check(file: BinaryIO, size: int) -> None:
    """Raise ``BadAudio`` if the header of a file of ``size`` bytes disagrees with its content."""
    head = file.read(4096)
    if head[:4] == b"RIFF" and head[8:12] == b"WAVE":
        _check_chunks(file, size, chunk_format="<4sI", audio_chunk=b"data")
    elif head[:4] == b"FORM" and head[8:11] == b"AIF":
        _check_chunks(file, size, chunk_format=">4sI", audio_chunk=b"SSND")
    elif head[:7] == b"NIST_1A":
        _check_sphere(head, size)
    elif head[:4] == b"OggS":
        _check_ogg(file, size)
    elif head[:3] == b"ID3" or head[:1] == b"\xff":
        _check_mp3(file, head, size)


def id3_tag_bytes(head: bytes) -> int:
    """Give the size of the ID3 tag that a file starts with, or 0."""
    if head[:3] != b"ID3":
        return 0
    digits = reversed(head[6:_ID3_HEADER_BYTES])  # of the tag's size, 7 bits each
    return _ID3_HEADER_BYTES + sum(digit << (7 * place) for place, digit in enumerate(digits))


def _require_complete(present: int, declared: int) -> None:
    if present < 0.99 * declared:
        raise cut_short(present / declared)


def _check_chunks(file: BinaryIO, size: int, chunk_format: str, audio_chunk: bytes) -> None:
    """Check the audio chunk of a WAV or AIFF file, which may declare too much or too little."""
    file.seek(12)
    while len(chunk_header := file.read(8)) == 8:
        name, declared = struct.unpack(chunk_format, chunk_header)
        present = size - file.tell()
        file.seek(declared + declared % 2, os.SEEK_CUR)  # chunks are padded to an even size
        if name != audio_chunk:
            continue
        if 0 < declared < _PLACEHOLDER:
            _require_complete(present, declared)
            following = file.read(64)
            is_metadata = _METADATA_START.match(following) or not any(following)
            if present > 1.01 * declared + 512 and not is_metadata:
                raise BadAudio(f"its header declares only {declared / present:.0%} of its audio")
        return


def _check_sphere(head: bytes, size: int) -> None:
    header = head[:_SPHERE_HEADER_BYTES]
    if b"embedded" in header:  # compressed
        return
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -i (\d{1,18})", header)}
    frame_bytes = fields.get(b"sample_n_bytes", 1) * fields.get(b"channel_count", 1)
    _require_complete(size - _SPHERE_HEADER_BYTES, fields.get(b"sample_count", 0) * frame_bytes)


def _check_ogg(file: BinaryIO, size: int) -> None:
    file.seek(max(size - _LONGEST_OGG_PAGE, 0))
    tail = file.read()
    last_page = tail[max(tail.rfind(b"OggS\0"), 0) :]
    if not _is_whole_ogg_page(last_page):
        raise BadAudio("the file is cut short: its last page is incomplete")


def _is_whole_ogg_page(page: bytes) -> bool:
    if len(page) < _OGG_PAGE_HEADER_BYTES:
        return False
    # The header ends in the number of segments, and a byte for the size of each follows it.
    table_end = _OGG_PAGE_HEADER_BYTES + page[_OGG_PAGE_HEADER_BYTES - 1]
    return len(page) >= table_end + sum(page[_OGG_PAGE_HEADER_BYTES:table_end])


def _check_mp3(file: BinaryIO, head: bytes, size: int) -> None:
    """Check an MP3 by its Xing or Info frame. Nothing else says how long it should be."""
    tag_bytes = id3_tag_bytes(head)
    file.seek(tag_bytes)
    xing = _XING_FRAME.search(file.read(60))
    if xing:
        _require_complete(size - tag_bytes, int.from_bytes(xing["size"]))
