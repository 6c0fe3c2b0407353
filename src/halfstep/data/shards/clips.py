"""Opening one clip that is in a shard, or on a server."""

import io
from pathlib import Path
from typing import BinaryIO

from halfstep.data.audio.members import Member, member_at
from halfstep.data.audio.source import BadAudio, BadShard
from halfstep.data.shards import buffers, kept_clips, tars
from halfstep.data.shards.shard import Shard
from halfstep.runtime.system import extras, remote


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
        if kept_clips.is_keeping():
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
