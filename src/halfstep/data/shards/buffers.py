"""Folders of bounded size in the cache, through which a host's ranks and workers share reads."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files, memory

Write = Callable[[bytes], object]

SEAL = b"halfstep"
"""The last bytes of a file without a suffix. One that a power cut has torn lacks them."""

_VERSION = 2
_CHECKS_PER_BUDGET = 100
"""A process looks for files to evict whenever it has written this fraction of the budget."""
_FRESH_SECONDS = 1
"""A file that was used so lately may be about to be opened by its name."""
_ABANDONED_SECONDS = 3600


class Buffer:
    """Files that one process makes for all, of which the least recently used are deleted.

    A file with a suffix is for programs that open it by name. It is flushed to the disk instead of
    being sealed, which takes longer.
    """

    def __init__(self, name: str, size: str, variable: str | None = None) -> None:
        """The environment's ``variable`` overrides the ``size``."""
        self._name = name
        self._size = size
        self._variable = variable
        self._unchecked_bytes: int | None = None

    def find(self, key: object, suffix: str = "") -> BinaryIO | None:
        """Open the file of a key, if it is there."""
        path = self._path(key, suffix)
        try:
            file = path.open("rb")
        except OSError:
            return None
        if not suffix and not _is_sealed(file):
            file.close()
            return None
        with suppress(OSError):
            os.utime(path)
        return file

    def open(self, key: object, make: Callable[[Write], object], suffix: str = "") -> BinaryIO:
        """Open the file of a key. If there is none, ``make`` is given a function to write it."""
        file = self.find(key, suffix)
        if file is not None:
            return file
        path = self._path(key, suffix)
        lock = path.with_name(f".{path.name}.lock")
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # without a lock, each makes its own
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(lock, fallback_to_soft=False))
            try:
                return self.find(key, suffix) or self._make(path, make)
            finally:
                with suppress(OSError):
                    lock.unlink()

    def put(self, key: object, data: bytes) -> None:
        """Store bytes. It takes no lock, so it may be called while another file is being made."""
        path = self._path(key, "")
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._make(path, lambda write: write(data)).close()

    def remembered(self, key: object, compute: Callable[[], Any]) -> Any:
        """Give what ``compute`` gives, which JSON must keep, and call it only once for a key."""
        for _ in range(2):
            file = self.open(key, lambda write: write(json.dumps(compute()).encode()), ".json")
            with file, suppress(ValueError):
                return json.load(file)
            self._path(key, ".json").unlink(missing_ok=True)
        return compute()

    def _path(self, key: object, suffix: str) -> Path:
        name = hashlib.sha256(ascii((_VERSION, key)).encode()).hexdigest()[:32]
        return files.cache_dir() / "shards" / self._name / (name + suffix)

    def _make(self, path: Path, make: Callable[[Write], object]) -> BinaryIO:
        def guarded(action: Callable[..., Any], *arguments: object) -> Any:
            """A full disk must not pass for a damaged shard."""
            try:
                return action(*arguments)
            except OSError as error:
                raise UsageError(
                    f"Cannot write to {path.parent} ({error.strerror}), through which shards are "
                    "read. Make room, or move it with HALFSTEP_CACHE."
                ) from None

        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
        try:
            with guarded(partial.open, "wb") as file:
                make(lambda data: guarded(file.write, data))
                if not path.suffix:
                    guarded(file.write, SEAL)
                guarded(file.flush)
                if path.suffix:
                    guarded(os.fsync, file.fileno())
                self._make_room(partial, file.tell())
            guarded(files.rename, partial, path)
            opened: BinaryIO = guarded(path.open, "rb")
            return opened
        finally:
            with suppress(OSError):
                partial.unlink()

    def _make_room(self, newest: Path, written_bytes: int) -> None:
        budget = memory.parse_bytes(os.environ.get(self._variable or "") or self._size)
        if self._unchecked_bytes is not None:
            self._unchecked_bytes += written_bytes
            if self._unchecked_bytes < budget / _CHECKS_PER_BUDGET:
                return
        self._unchecked_bytes = 0
        found = []
        for entry in os.scandir(newest.parent):
            with suppress(OSError):
                if entry.name != newest.name and not entry.name.endswith(".lock"):
                    found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        excess = written_bytes + sum(size for _, size, _ in found) - budget
        now = newest.stat().st_mtime
        for used, size, path in sorted(found):
            is_being_written = path.endswith(".partial") and now - used < _ABANDONED_SECONDS
            if excess > 0 and now - used > _FRESH_SECONDS and not is_being_written:
                with suppress(OSError):
                    Path(path).unlink()
                excess -= size


def _is_sealed(file: BinaryIO) -> bool:
    try:
        file.seek(-len(SEAL), os.SEEK_END)
        is_sealed = file.read() == SEAL
        file.seek(0)
    except OSError:
        return False
    return is_sealed


DATA = Buffer("data", "10GB", "HALFSTEP_SHARD_BUFFER")
"""Blocks of remote shards, and Parquet's decoded row groups."""
LISTS = Buffer("lists", "10GB")
"""What each shard holds, so that it is gone through once."""
KEPT = Buffer("kept", "500MB")
"""The few clips that each start of a run reads out of turn."""
