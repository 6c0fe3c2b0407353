"""Listing a tar's members, and reading one in place. Nothing is extracted, or unpickled."""

import functools
import io
import posixpath
import re
import struct
import tarfile
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from halfstep.data.audio.reading import EXTENSIONS
from halfstep.data.audio.source import BadAudio, BadShard
from halfstep.data.shards import buffers
from halfstep.data.shards.shard import Shard, suffix_of
from halfstep.runtime.errors import first_line

SUFFIXES = (".tar", ".tar.gz", ".tgz")
ANY_AUDIO = ".audio"
"""In a name that is looked up, it stands for whichever extension the clip has."""

_TEXT_EXTENSIONS = (
    *("txt", "text", "json", "lab", "cls", "id", "transcript", "transcription", "sentence"),
    *("wrd", "speaker", "spk", "language", "lang", "duration"),
)
_MAX_TEXT_BYTES = 1 << 20
_MAX_CLIP_BYTES = 2 << 30
_MAX_PADDING_BYTES = 2 * tarfile.RECORDSIZE
_HEAD_BYTES = 512
_NEMO_SEGMENT = re.compile(r"-sub\d+$")


class Item(NamedTuple):
    """A file in a tar."""

    name: str
    offset: int
    size: int
    text: str | None
    """A small text file's bytes, as Latin-1."""
    seconds: float | None
    """A WAV or FLAC file's length, by its header."""


class Contents(NamedTuple):
    """What can be read of a tar."""

    items: list[Item]
    damage: str | None
    """Why that is not all."""


def contents_of(shard: Shard) -> Contents:
    """List a tar, once for each version of it, or raise ``BadShard``."""
    items, damage = buffers.LISTS.remembered((shard, "tar"), lambda: _list(shard))
    return Contents([Item(*item) for item in items], damage)


def read(shard: Shard, offset: int, size: int) -> bytes:
    """Give the bytes of a member."""
    if size > _MAX_CLIP_BYTES:
        raise BadAudio(f"it is over the limit of {_MAX_CLIP_BYTES >> 30} GiB for a clip in a shard")
    with _open(shard) as file:
        file.seek(offset)
        return file.read(size)


def place_of(shard: Shard, name: str) -> tuple[int, int]:
    """Give the offset and size of the clip that a manifest names, or raise ``BadAudio``."""
    places, damage = _places(shard)
    for spelling in spellings(name):
        if spelling in places:
            return places[spelling]
    if damage:
        raise BadShard(damage)
    raise BadAudio("the shard does not hold it")


def spellings(name: str) -> list[str]:
    """Give the names that a clip may have in a tar.

    NeMo flattens paths, and numbers the further segments of a file in its manifest only.
    """
    stem, extension = posixpath.splitext(name)
    flat = re.sub(r"[/.]", "_", stem)
    stems = [stem, flat, f"_{flat}", stem.replace("/", "_"), "_" + stem.replace("/", "_")]
    stems += [_NEMO_SEGMENT.sub("", each) for each in stems]
    return [_plain(each + ending) for ending in (extension, ANY_AUDIO) for each in stems]


def is_audio(name: str) -> bool:
    """Tell whether a member is named as audio is."""
    return name.lower().endswith(EXTENSIONS)


@functools.lru_cache(maxsize=64)
def _places(shard: Shard) -> tuple[dict[str, tuple[int, int]], str | None]:
    contents = contents_of(shard)
    places = {}
    for item in contents.items:
        places[item.name] = (item.offset, item.size)
        # Lhotse's extension for clips that keep their own format
        if is_audio(item.name) or item.name.endswith(".original"):
            places[posixpath.splitext(item.name)[0] + ANY_AUDIO] = places[item.name]
    return places, contents.damage


def _plain(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _open(shard: Shard) -> BinaryIO:
    is_compressed = suffix_of(shard.location) in (".tar.gz", ".tgz")
    return shard.open_inflated() if is_compressed else shard.open()


def _list(shard: Shard) -> Contents:
    """Go through the headers. After a damaged one, the next that is sound is searched for."""
    items: dict[str, Item] = {}
    repeated = set()
    damaged_at = []
    end = 0
    with _open(shard) as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        cause = ""
        try:
            with tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as tar:
                for header in tar:
                    if header.size < 0 or header.offset_data + header.size > size:
                        break
                    if header.offset > end and not _is_padding(file, end, header.offset):
                        damaged_at.append(end)
                    end = tar.offset
                    name = _plain(header.name)
                    if header.islnk() and _plain(header.linkname) in items:
                        items[name] = items[_plain(header.linkname)]._replace(name=name)
                    elif header.isreg() and not header.issparse():
                        if name in items:
                            repeated.add(name)
                        items[name] = _item(file, name, header.offset_data, header.size)
        except (tarfile.TarError, ValueError, OverflowError) as error:
            cause = f" ({first_line(error)})"
        if end >= size or not _is_padding(file, end, size):
            damaged_at.append(end)

    damage = None
    if damaged_at and not items:
        damage = f"it is empty, damaged or not a tar{cause}"
    elif damaged_at:
        damage = f"it is cut short or damaged at byte {damaged_at[0]:,}, so some clips are lost"
    elif repeated:
        damage = f"its members that share a name, such as {min(repeated)}, cannot be told apart"
    return Contents([item for item in items.values() if item.name not in repeated], damage)


def _is_padding(file: BinaryIO, start: int, end: int) -> bool:
    """Tell whether there are only the zeros that end a tar. Tars may have been concatenated."""
    file.seek(start)
    return end - start <= _MAX_PADDING_BYTES and not any(file.read(end - start))


def _item(file: BinaryIO, name: str, offset: int, size: int) -> Item:
    text = None
    seconds = None
    file.seek(offset)
    if name.lower().rpartition(".")[2] in _TEXT_EXTENSIONS and size <= _MAX_TEXT_BYTES:
        text = file.read(size).decode("latin-1")
    elif is_audio(name):
        with suppress(struct.error, ZeroDivisionError):
            seconds = _seconds_by_header(file.read(min(size, _HEAD_BYTES)), size)
    return Item(name, offset, size, text, seconds)


def _seconds_by_header(head: bytes, size: int) -> float | None:
    if head[:4] == b"fLaC":
        # 20 bits of sample rate, 8 of channels and depth, and 36 of samples
        [fields] = struct.unpack_from(">Q", head, 18)
        return (fields & (1 << 36) - 1) / (fields >> 44) or None
    format_at = head.find(b"fmt ")
    data_at = head.find(b"data", format_at)
    if head[:4] != b"RIFF" or min(format_at, data_at) < 0:
        return None
    [bytes_per_second] = struct.unpack_from("<I", head, format_at + 16)
    [declared] = struct.unpack_from("<I", head, data_at + 4)
    return min(declared, size - data_at - 8) / bytes_per_second or None
