"""Finding half-written files. libsndfile reads what is there, though the text is then too long."""

import re
import struct
from typing import BinaryIO

from halfstep.data.audio.source import BadAudio, cut_short

_PLACEHOLDER = 0x7F000000
"""Programs that write to a pipe put a size of at least this in the header."""
_LONGEST_OGG_PAGE = 65307


def check(file: BinaryIO, size: int) -> None:
    """Raise if the header of a file of ``size`` bytes disagrees with what follows it."""
    head = file.read(4096)
    if head[:4] == b"RIFF" and head[8:12] == b"WAVE":
        _check_chunks(file, size, "<4sI", b"data")
    elif head[:4] == b"FORM" and head[8:11] == b"AIF":
        _check_chunks(file, size, ">4sI", b"SSND")
    elif head[:7] == b"NIST_1A":
        _check_sphere(head, size)
    elif head[:4] == b"OggS":
        _check_ogg(file, size)
    elif head[:3] == b"ID3" or head[:1] == b"\xff":
        _check_mp3(file, head, size)


def _require(present: int, declared: int) -> None:
    if present < 0.99 * declared:
        raise cut_short(present / declared)


def _check_chunks(file: BinaryIO, size: int, layout: str, wanted: bytes) -> None:
    file.seek(12)
    while len(chunk := file.read(8)) == 8:
        name, declared = struct.unpack(layout, chunk)
        present = size - file.tell()
        file.seek(declared + declared % 2, 1)
        if name == wanted and 0 < declared < _PLACEHOLDER:
            _require(present, declared)
            after = file.read(64)
            is_metadata = re.match(rb"\0?([A-Za-z_][\w ]{3}|ID3|TAG)", after) or not any(after)
            if present > 1.01 * declared + 512 and not is_metadata:
                raise BadAudio(f"its header declares only {declared / present:.0%} of its audio")
        if name == wanted:
            return


def _check_sphere(head: bytes, size: int) -> None:
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -i (\d{1,18})", head[:1024])}
    if b"embedded" not in head[:1024]:  # compressed
        width = fields.get(b"sample_n_bytes", 1) * fields.get(b"channel_count", 1)
        _require(size - 1024, fields.get(b"sample_count", 0) * width)


def _check_ogg(file: BinaryIO, size: int) -> None:
    file.seek(max(size - _LONGEST_OGG_PAGE, 0))
    tail = file.read()
    page = tail[max(tail.rfind(b"OggS\0"), 0) :]
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise BadAudio("the file is cut short: its last page is incomplete")


def _check_mp3(file: BinaryIO, head: bytes, size: int) -> None:
    """Only a Xing or Info frame says how long an MP3 should be."""
    tag = 0
    if head[:3] == b"ID3":
        tag = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
    file.seek(tag)
    if found := re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", file.read(60), re.S):
        _require(size - tag, int.from_bytes(found[1]))
