"""Durable writes, folder locks and the cache folder."""

import errno
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, BinaryIO, ClassVar

from halfstep.runtime.errors import UsageError

RENAME_PATIENCE_SECONDS = 3.0


def cache_dir() -> Path:
    """``HALFSTEP_CACHE``, or ``halfstep`` in the user's cache folder."""
    if chosen := os.environ.get("HALFSTEP_CACHE"):
        return Path(chosen)
    if chosen := os.environ.get("XDG_CACHE_HOME"):
        caches = Path(chosen)
    elif sys.platform == "win32":
        caches = Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    elif sys.platform == "darwin":
        caches = Path.home() / "Library" / "Caches"
    else:
        caches = Path.home() / ".cache"
    return caches / "halfstep"


def sync(path: Path) -> None:
    """Push a file's bytes, or a folder's entries, to the disk."""
    is_folder = path.is_dir()
    if is_folder and sys.platform == "win32":
        return  # it cannot open one
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # whose fsync leaves the bytes in the drive's own cache
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # as network shares answer
            raise
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> Path:
    """Move a file over ``target``, or a folder to it.

    Windows refuses while a virus scanner, an indexer or a browser has one of the files open, which
    is seldom for long. Its drives do the same when they are mounted on Linux.
    """
    deadline = time.monotonic() + RENAME_PATIENCE_SECONDS
    while True:
        try:
            return source.replace(target)
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def write_atomically(path: Path, content: bytes) -> None:
    """After a kill at any moment, ``path`` holds either its old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        sync(partial)
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(path: Path, flag: str = "--out", is_folder: bool = False) -> None:
    """Refuse an output before the work that it would hold. This leaves nothing on the disk."""
    try:
        if path.is_dir() and not is_folder:
            raise UsageError(f"{path} is a folder. Give {flag} the name of a file.")
        nearest = next(filter(Path.exists, path.absolute().parents), path)
        if not nearest.is_dir():
            raise UsageError(f"Cannot write {path}: {nearest} is a file. Give another {flag}.")
        (probe := nearest / f".{uuid.uuid4().hex}.partial").touch()
        probe.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give another {flag}.") from None


def require_new_file(path: Path, flag: str = "--out") -> None:
    require_writable(path, flag)
    if path.exists():
        raise UsageError(f"{path} exists already. Remove it, or give another {flag}.")


def outputs_in(folder: Path, inputs: Sequence[str], suffix: str) -> dict[str, Path]:
    """A new file for each input, named after it."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Give --out a folder, to get a file for each input.")
    targets = {name: folder / (Path(name).stem + suffix) for name in inputs}
    ignores_case, owners = sys.platform in ("win32", "darwin"), dict[str, str]()
    for name, target in targets.items():
        owner = owners.setdefault(target.name.lower() if ignores_case else target.name, name)
        if owner != name:
            raise UsageError(f"{owner} and {name} would both give {target}. Rename one.")
        require_new_file(target)
    return targets


def write_output(path: Path, content: bytes, flag: str = "--out") -> None:
    """Write a file that the user asked for."""
    try:
        write_atomically(path, content)
    except OSError as error:
        may_be_open = isinstance(error, PermissionError) and path.is_file()
        remedy = "Close what has it open, or give" if may_be_open else "Give"
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. {remedy} another {flag}."
        ) from None


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A place to write to, which becomes ``out`` whole or not at all."""
    partial = (whole := out.resolve()).with_name(f".{whole.name}.new")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        yield partial
        for path in partial.iterdir():
            sync(path)
        if whole.exists():
            whole.rmdir()
        rename(partial, whole)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def json_bytes(value: Any) -> bytes:
    """UTF-8, with paths as every system reads them: the hub's ``org/model`` is one too."""

    def as_text(part: object) -> str:
        return part.as_posix() if isinstance(part, PurePath) else str(part)

    text = json.dumps(value, indent=1, ensure_ascii=False, default=as_text) + "\n"
    return text.encode(errors="backslashreplace")  # JSON's escape, for a stray byte in a file name


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in one of halfstep's own files."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Restore it from a copy.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{path} does not hold a JSON object. Restore it from a copy.")
    return value


def require_format(path: Path, found: object, newest: int) -> None:
    """Refuse a file that a later release wrote."""
    if not isinstance(found, int) or found > newest:
        raise UsageError(
            f"{path} is in format {found}, and this halfstep reads up to format {newest}. "
            "Upgrade halfstep to open it."
        )


class FolderLock:
    """Keeps other processes out of a folder. The system drops it when the process dies.

    It is a POSIX record lock, not ``flock``, which forked loader workers would inherit and keep
    for some seconds after a kill. Within one process it is shared, so that a notebook can make a
    new ``Stepper`` on the folder of an old one.
    """

    _held: ClassVar[dict[Path, tuple[BinaryIO, set["FolderLock"]]]] = {}

    def __init__(self, folder: Path, patience_seconds: float = 2.0) -> None:
        self._path = folder.resolve() / ".lock"
        if self._path not in self._held:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                file = self._path.open("ab")
            except OSError as error:
                raise UsageError(
                    f"Cannot write to {folder}: {error.strerror}. Choose another folder."
                ) from None
            deadline = time.monotonic() + patience_seconds  # a killed holder takes a moment to die
            while not _try_lock(file):
                if time.monotonic() > deadline:
                    file.close()
                    raise UsageError(
                        f"{folder} is in use by another run. Stop that one, or use another folder."
                    )
                time.sleep(0.1)
            self._held[self._path] = (file, set())
        self._held[self._path][1].add(self)

    def release(self) -> None:
        if self._path in self._held:
            file, holders = self._held[self._path]
            holders.discard(self)
            if not holders:
                del self._held[self._path]
                file.close()


def _try_lock(file: BinaryIO) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        # Some cluster file systems have no locks, and must still be usable. Windows says so in
        # just one way, and Wine gives no error number for a lock that is held.
        return sys.platform != "win32" or error.errno == errno.EINVAL
    return True
