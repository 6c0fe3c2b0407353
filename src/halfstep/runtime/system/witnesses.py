"""Noting which files a result was made from, to tell later whether it still holds."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

from halfstep.runtime.system import remote

Kind = Literal["content", "status", "presence", "shard", "names", "commit"]
"""What must stay the same: a file's bytes, its size and times, or only that it is there.

For shards, here or on a server: one's stamp, the names in their folder, or the hub's commit.
"""

LISTED_DEPTH = 5
"""How many levels of folders are searched for shards."""

Witnesses = dict[str, dict[str, str]]
"""By kind and then by path, what was seen."""

_LEAST_HASHED_BYTES = 1 << 16
"""A corpus may have a transcript file for each clip, which would take long to read again."""

_REQUESTS_AT_ONCE = 16

_is_going_on: ContextVar[bool] = ContextVar("going on", default=False)
_recording: ContextVar[Witnesses | None] = ContextVar("witnesses", default=None)


@contextmanager
def recording() -> Iterator[Witnesses]:
    """Collect all that is noted inside the block."""
    seen: Witnesses = {}
    token = _recording.set(seen)
    try:
        yield seen
    finally:
        _recording.reset(token)


def note(path: Path | str, kind: Kind = "status") -> None:
    """Note a file or a folder as it is now. Call it before reading, so that a later edit shows."""
    seen = _recording.get()
    if seen is not None and str(path) not in seen.setdefault(kind, {}):
        seen[kind][str(path)] = _LOOKS[kind](str(path))


def saw(path: str, kind: Kind, found: str) -> None:
    """Do as ``note``, with what a look has just found."""
    seen = _recording.get()
    if seen is not None:
        seen.setdefault(kind, {}).setdefault(path, found)


@contextmanager
def going_on(is_resumed: bool) -> Iterator[None]:
    """For a resumed run: ask no server, and do not count shards that have gone as a change.

    The run then keeps its order, and a shard is checked when its turn comes.
    """
    token = _is_going_on.set(is_resumed)
    try:
        yield
    finally:
        _is_going_on.reset(token)


def first_changed(seen: Witnesses) -> str | None:
    """Give a path that is no longer as it was seen, if there is one."""
    for kind, by_path in seen.items():
        is_lenient = _is_going_on.get() and kind in ("shard", "names", "commit")
        paths = [path for path in by_path if not (is_lenient and remote.is_url(path))]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            found = pool.map(_shard, paths) if kind == "shard" else map(_LOOKS[kind], paths)
            for path, now in zip(paths, found, strict=True):
                earlier = by_path[path]
                has_only_lost = is_lenient and set(now.splitlines()) <= set(earlier.splitlines())
                if now != earlier and not has_only_lost:
                    return path
    return None


def _status(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return ""
    if stat.S_ISDIR(status.st_mode):
        return str(status.st_mtime_ns)
    # An edit can put back the time of modification, but not that of the last change.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _content(path: str) -> str:
    try:
        if Path(path).stat().st_size < _LEAST_HASHED_BYTES:
            return _status(path)
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError):
        return ""


def _presence(path: str) -> str:
    return "there" if os.path.exists(path) else ""  # noqa: PTH110


def _shard(location: str) -> str:
    try:
        return remote.stamp_of(location)
    except (OSError, ValueError):
        return ""


def _names(folder: str) -> str:
    try:
        if remote.is_url(folder):
            return "\n".join(remote.names_below(folder, LISTED_DEPTH))
        return "\n".join(sorted(path.name for path in Path(folder).glob("[!.]*")))
    except (OSError, ValueError):
        return ""


def _commit(url: str) -> str:
    name, _, revision = url.removeprefix(remote.HUB).partition("@")
    try:
        commit, _ = remote.hub_listing(name, revision)
    except OSError:
        return ""
    return commit


_LOOKS: dict[str, Callable[[str], str]] = {
    "content": _content,
    "status": _status,
    "presence": _presence,
    "shard": _shard,
    "names": _names,
    "commit": _commit,
}
