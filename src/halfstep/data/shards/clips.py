"""Opening one clip that is in a shard, or on a server."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from halfstep.data.audio.members import Member, member_at
from halfstep.data.audio.source import BadAudio, BadShard
from halfstep.data.shards import buffers, tars
from halfstep.data.shards.shard import Shard
from halfstep.runtime.system import extras, remote

_is_keeping: ContextVar[bool] = ContextVar("keeping", default=False)


@contextmanager
def keeping() -> Iterator[None]:
    """Keep a copy of the clips that are read in the block, so that the next start needs no shard.

    It is for measurements on the longest and the shortest clips, which may lie anywhere.
    """
    token = _is_keeping.set(True)
    try:
        yield
    finally:
        _is_keeping.reset(token)


def require_pyarrow() -> None:
    """Say how to install what reads Parquet and Arrow, if it is missing."""
    extras.require("pyarrow", "A Parquet or Arrow file", "pyarrow")


def open_clip(path: Path) -> BinaryIO:
    """Open a member of a shard or a remote file, or raise ``BadAudio``."""
    member = member_at(path)
    if member is None:
        try:
            return Shard.at(remote.url_of(path)).open_locally()
        except BadShard as cause:
            raise BadAudio(str(cause)) from None
    try:
        if _is_keeping.get():
            return buffers.KEPT.open(member, lambda write: write(_read(member)), ".clip")
        return io.BytesIO(_read(member))
    except BadShard as cause:
        raise BadShard(f"the shard is at fault: {cause}") from None


def _read(member: Member) -> bytes:
    shard = Shard(member.shard, member.stamp)
    if member.kind == "named":
        return tars.read(shard, *tars.place_of(shard, member.name))
    first, second, *column = member.place.split(",", 2)
    if member.kind == "bytes":
        return tars.read(shard, offset=int(first), size=int(second))

    require_pyarrow()
    from halfstep.data.shards import audio_columns, tables

    audio = audio_columns.AudioColumn.parse(column[0])
    return tables.read(shard, audio, part=int(first), row=int(second))
