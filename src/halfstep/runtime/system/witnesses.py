"""Noting which files a result was made from, to tell later whether it still holds."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

Kind = Literal["content", "status", "presence"]
"""What must stay the same: a file's bytes, its size and times, or only that it is there."""

Witnesses = dict[str, dict[str, str]]
"""By kind and then by path, what was seen."""

_LEAST_HASHED_BYTES = 1 << 16
"""A corpus may have a transcript file for each clip, which would take long to read again."""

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


def first_changed(seen: Witnesses) -> str | None:
    """Give a path that is no longer as it was seen, if there is one."""
    for kind, by_path in seen.items():
        for path, earlier in by_path.items():
            if _LOOKS[kind](path) != earlier:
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


_LOOKS: dict[str, Callable[[str], str]] = {
    "content": _content,
    "status": _status,
    "presence": _presence,
}
