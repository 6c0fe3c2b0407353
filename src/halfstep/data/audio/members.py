"""Paths that lead into a shard.

``/data/a.tar/::bytes,10240-9f86d081,1536,3244/x.wav`` is the clip ``x.wav`` of ``/data/a.tar``. The
part between says how to find it, and in which version of the shard. So whatever tells recordings
apart by their paths, as the feature cache does, needs to know nothing of shards.
"""

import re
from pathlib import Path
from typing import Literal, NamedTuple, cast

from halfstep.runtime.system import remote

Kind = Literal["bytes", "named", "parquet", "arrow"]
"""A tar's member at a known offset, one that is looked up by its name, or a table's row."""

MARK = "/::"

_ADDRESS = re.compile(r"(bytes|named|parquet|arrow),(\d+-\w+),([^/]*)/(.+)", re.DOTALL)


class Member(NamedTuple):
    """A clip in a shard."""

    shard: str
    """An absolute path, or a URL."""
    kind: Kind
    stamp: str
    """The shard's, when it was listed."""
    place: str
    """What a reader of its kind needs to find it, separated by commas."""
    name: str

    @property
    def path(self) -> str:
        """The path that stands for it."""
        return f"{self.shard}{MARK}{self.kind},{self.stamp},{self.place}/{self.name}"

    def __str__(self) -> str:
        return f"{self.name} in {self.shard}"


def member_at(path: Path | str) -> Member | None:
    """Give the clip that a path stands for, if it leads into a shard."""
    shard, _, rest = (path.as_posix() if isinstance(path, Path) else path).partition(MARK)
    address = _ADDRESS.fullmatch(rest)
    if address is None:
        return None
    kind, stamp, place, name = address.groups()
    return Member(remote.url_of(shard), cast(Kind, kind), stamp, place, name)


def is_elsewhere(path: str) -> bool:
    """Tell whether audio is in a shard or on a server, and so is no file on this machine."""
    return ":" in path and (MARK in path or remote.is_url(path))


def shown(path: Path) -> str:
    """Name a file, a URL or a clip in a shard, for a message."""
    return str(member_at(path) or remote.url_of(path))
