"""The files of an index. Each is written once, whole, and checked before it is used.

A file holds arrays, then a JSON footer that describes them, then the footer's length and a CRC-32
of all before it.
"""

import functools
import hashlib
import io
import json
import mmap
import struct
import sys
import unicodedata
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self

import filelock
import numpy as np
from numpy.typing import NDArray

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import console, files, hardware, witnesses
from halfstep.runtime.system.console import Notice
from halfstep.runtime.version import VERSION

_ALIGNMENT = 64
_FOOTER_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_BLOCK_BYTES = 1 << 20
_PACKAGES_THAT_DECIDE = ("data", "recipes")


@dataclass(frozen=True)
class Content:
    """What is to be kept in an entry."""

    fields: Mapping[str, Any] = field(default_factory=dict)
    """Anything that JSON holds."""
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What happened while an entry's content was worked out."""

    seen: witnesses.Witnesses
    """The files that it rests on."""
    notices: list[Notice]
    """What was printed, which is printed again whenever the entry is used."""


@contextmanager
def watching() -> Iterator[Provenance]:
    """Collect the provenance of what is worked out inside the block."""
    notices: list[Notice] = []
    with witnesses.recording() as seen, console.listening(notices.append):
        yield Provenance(seen=seen, notices=notices)


class Entry:
    """One file of an index. It goes to a loader's worker by its name.

    Attributes:
        fields: As in ``Content``.
        arrays: Read-only views of the file.
        digest: A hash of the fields and the arrays.
    """

    def __init__(self, data: mmap.mmap | bytes, path: Path | None, footer: dict[str, Any]) -> None:
        self._data = data
        self._path = path
        self.fields: dict[str, Any] = footer["fields"]
        self.digest: str = footer["digest"]
        self.arrays: dict[str, NDArray[Any]] = {
            name: np.frombuffer(data, dtype, int(np.prod(shape)), offset).reshape(shape)
            for name, (dtype, shape, offset) in footer["arrays"].items()
        }

    @classmethod
    def of_bytes(cls, data: bytes) -> Self:
        """Make an entry that is in no file."""
        return cls(data, None, _footer_of(data))

    @classmethod
    def reopened(cls, path: Path, digest: str) -> Self:
        """Map a file that another process has checked."""
        with suppress(OSError, ValueError, struct.error), path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            entry = cls(data, path, _footer_of(data))
            if entry.digest == digest:
                return entry
        raise UsageError(f"The corpus's index, {path}, was replaced during the run. Run it again.")

    def __reduce__(self) -> tuple[Any, ...]:
        if self._path is None:
            return Entry.of_bytes, (self._data,)
        return Entry.reopened, (self._path, self.digest)


def fetch(path: Path, compute: Callable[[], Content]) -> Entry:
    """Give the entry at ``path``. If there is no sound one, one process computes it for all."""
    entry = load(path)
    if entry is None:
        with locked(path):
            entry = load(path)
            if entry is None:
                with watching() as provenance:
                    content = compute()
                entry = save(path, content, provenance)
                del content
                hardware.return_freed_memory()
    return entry


def load(path: Path) -> Entry | None:
    """Open an entry and repeat its notices, unless it is missing, damaged or stale."""
    try:
        with path.open("rb") as file:
            if not _is_intact(file, path.stat().st_size):
                return None
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        footer = _footer_of(data)
        if footer["code"] != _code_version() or witnesses.first_changed(footer["seen"]):
            return None
        entry = Entry(data, path, footer)
    except (OSError, ValueError, KeyError, TypeError, struct.error):
        return None
    for kind, message, details in footer["notices"]:
        console.warn(message, kind, **details)
    return entry


def save(path: Path, content: Content, provenance: Provenance) -> Entry:
    """Write an entry. If the cache cannot be written, it is kept in memory."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            digest = _write(file, content, provenance)
        files.rename(partial, path)  # unsynced, since the checksum tells of a power cut
        with suppress(UsageError):  # without locks, another process may have replaced it by now
            return Entry.reopened(path, digest)
    except OSError as error:
        _say_unwritable(path.parent.parent, error.strerror)
    finally:
        with suppress(OSError):
            partial.unlink()
    in_memory = io.BytesIO()
    _write(in_memory, content, provenance)
    return Entry.of_bytes(in_memory.getvalue())


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes from computing an entry meanwhile. Without locks, each does it."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(path.with_suffix(".lock"), fallback_to_soft=False)
            stack.enter_context(lock)
        yield


@functools.cache
def _say_unwritable(folder: Path, cause: str) -> None:
    console.warn(
        f"Cannot write the corpus's index to {folder} ({cause}), so each start and each process "
        "will make its own. HALFSTEP_CACHE moves the cache."
    )


def _write(file: BinaryIO, content: Content, provenance: Provenance) -> str:
    """Write a whole entry, and return its digest."""
    digest = hashlib.sha256(json.dumps(content.fields).encode())
    checksum = 0

    def put(data: bytes | memoryview) -> None:
        nonlocal checksum
        checksum = zlib.crc32(data, checksum)
        file.write(data)

    places = {}
    for name, array in content.arrays.items():
        put(bytes(-file.tell() % _ALIGNMENT))
        places[name] = (array.dtype.str, array.shape, file.tell())
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest.update(name.encode())
        digest.update(data)
        put(data)
    footer = {
        "code": _code_version(),
        "digest": digest.hexdigest(),
        "arrays": places,
        "fields": content.fields,
        "seen": provenance.seen,
        "notices": provenance.notices,
    }
    encoded = json.dumps(footer, default=str).encode()
    put(encoded + _FOOTER_LENGTH.pack(len(encoded)))
    file.write(_CHECKSUM.pack(checksum))
    return digest.hexdigest()


def _is_intact(file: BinaryIO, size: int) -> bool:
    """Check a file by reading it, which leaves none of it in this process's memory."""
    checksum = 0
    for start in range(0, size - _CHECKSUM.size, _BLOCK_BYTES):
        block = file.read(min(_BLOCK_BYTES, size - _CHECKSUM.size - start))
        checksum = zlib.crc32(block, checksum)
    return file.read() == _CHECKSUM.pack(checksum)


def _footer_of(data: mmap.mmap | bytes) -> dict[str, Any]:
    end = len(data) - _CHECKSUM.size - _FOOTER_LENGTH.size
    [length] = _FOOTER_LENGTH.unpack_from(data, end)
    footer: dict[str, Any] = json.loads(data[end - length : end])
    return footer


@functools.cache
def _code_version() -> str:
    """Name the code that reads corpora. The release's number would not tell two commits apart."""
    root = Path(__file__).parents[3]
    digest = hashlib.sha256()
    for package in _PACKAGES_THAT_DECIDE:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{VERSION} {digest.hexdigest()[:16]} {unicodedata.unidata_version} {sys.byteorder}"
