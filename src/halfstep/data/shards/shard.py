"""One version of a shard as a seekable file, wherever it is."""

import gzip
import io
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from halfstep.data.audio.source import BadShard
from halfstep.data.shards import buffers
from halfstep.data.shards.buffers import Write
from halfstep.runtime.system import remote

BLOCK_BYTES = 8 << 20

_LEAST_FETCHED_BYTES = 1 << 16
"""A Parquet file's small columns lie side by side, and come in one request."""


@dataclass(frozen=True)
class Shard:
    """A file at an absolute path or a URL, as it was when it had this stamp."""

    location: str
    stamp: str

    @classmethod
    def at(cls, location: str) -> Self:
        """Look at a file as it is now, or raise ``BadShard``."""
        try:
            return cls(location, remote.stamp_of(location))
        except OSError as error:
            raise BadShard(remote.cause_of(error)) from None

    @property
    def size(self) -> int:
        """Its length in bytes."""
        return remote.size_in(self.stamp)

    @property
    def is_remote(self) -> bool:
        """Whether it is read through fsspec."""
        return remote.is_url(self.location)

    def open(self, sparsely: bool = False) -> BinaryIO:
        """Open it, or raise ``BadShard``.

        A remote one is fetched in blocks that the host's processes share. ``sparsely`` fetches
        only what is read instead, and keeps none of it.
        """
        if self.is_remote:
            return _RemoteFile(self, sparsely)  # type: ignore[return-value]
        self.require_unchanged()
        try:
            return Path(self.location).open("rb")
        except OSError as error:
            raise BadShard(remote.cause_of(error)) from None

    def open_locally(self) -> BinaryIO:
        """Open it as a file that has a name on this machine, with the same suffix."""
        if not self.is_remote:
            return self.open()

        def download(write: Write) -> None:
            with self.open(sparsely=True) as file:
                while block := file.read(BLOCK_BYTES):
                    write(block)

        suffix = suffix_of(self.location) or ".file"
        return buffers.DATA.open((self, "whole"), download, suffix)

    def open_inflated(self) -> BinaryIO:
        """Open what a gzip file holds, as far as it is sound. It cannot be read from its middle."""

        def inflate(write: Write) -> None:
            try:
                with self.open() as file, gzip.open(file) as inflated:
                    while block := inflated.read1(1 << 20):
                        write(block)
            except (EOFError, zlib.error):
                pass  # the tar's reader says where it ends
            except gzip.BadGzipFile as error:
                if str(error).startswith("CRC check failed"):
                    raise BadShard("it is damaged, and its checksum does not say where") from None

        return buffers.DATA.open((self, "inflated"), inflate, ".tar")

    def require_unchanged(self) -> None:
        """Raise ``BadShard`` unless the offsets that were listed still hold."""
        is_pinned = self.location.startswith(remote.HUB)  # to a commit
        if not is_pinned and self.at(self.location) != self:
            raise BadShard("it has changed since it was listed; --accept-changes lists it again")


def suffix_of(location: str) -> str:
    """Give a name's last suffix in lower case, with the one before ``.gz``. A query is ignored."""
    name = location.partition("?")[0] if remote.is_url(location) else location
    suffixes = Path(name.lower()).suffixes
    return "".join(suffixes[-2:] if suffixes[-1:] == [".gz"] else suffixes[-1:])


class _RemoteFile(io.RawIOBase):
    """A shard on a server. Its reads raise ``BadShard`` or ``Unreachable``."""

    def __init__(self, shard: Shard, sparsely: bool) -> None:
        self._shard = shard
        self._sparsely = sparsely
        self._position = 0
        self._is_checked = False
        self._latest_start = 0
        self._latest = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._shard.size)[whence] + offset, 0)
        return self._position

    def readinto(self, target: Any) -> int:
        start = self._position
        end = min(start + len(target), self._shard.size)
        while self._position < end:
            data = self._read_some(self._position, end)
            filled = self._position - start
            target[filled : filled + len(data)] = data
            self._position += len(data)
        return self._position - start

    def _read_some(self, start: int, end: int) -> bytes:
        if 0 <= start - self._latest_start < len(self._latest):
            return self._latest[start - self._latest_start : end - self._latest_start]
        number, offset = divmod(start, BLOCK_BYTES)
        key = (self._shard, BLOCK_BYTES, number)
        block = buffers.DATA.find(key)
        if block is None and self._sparsely:
            self._latest = self._fetch(start, max(end, start + _LEAST_FETCHED_BYTES))
            self._latest_start = start
            return self._latest[: end - start]
        if block is None:
            first = number * BLOCK_BYTES
            block = buffers.DATA.open(
                key, lambda write: write(self._fetch(first, first + BLOCK_BYTES, number))
            )
        with block:
            block.seek(offset)
            data = block.read(min(end - start, BLOCK_BYTES - offset))
        if not data:
            raise BadShard(f"its block in the cache, {block.name}, is damaged")
        return data

    def _fetch(self, start: int, end: int, own_block: int | None = None) -> bytes:
        shard = self._shard
        end = min(end, shard.size)
        if not self._is_checked:
            shard.require_unchanged()
            self._is_checked = True
        try:
            data = remote.read(shard.location, start, end)
        except OSError as error:
            raise BadShard(remote.cause_of(error)) from None
        if len(data) == shard.size:  # as a server sends that knows no ranges
            self._keep_blocks(data, own_block)
            return data[start:end]
        if len(data) != end - start:
            raise BadShard(f"its server sent {len(data):,} bytes instead of {end - start:,}")
        return data

    def _keep_blocks(self, whole: bytes, own_block: int | None) -> None:
        for number, start in enumerate(range(0, len(whole), BLOCK_BYTES)):
            if number != own_block:
                key = (self._shard, BLOCK_BYTES, number)
                buffers.DATA.put(key, whole[start : start + BLOCK_BYTES])
