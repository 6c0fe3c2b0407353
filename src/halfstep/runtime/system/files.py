"""Files that halfstep writes: the cache folder, durable writes, users' outputs, and JSON."""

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
from typing import Any

from halfstep.runtime.errors import UsageError

RENAME_PATIENCE_SECONDS = 3.0
_RENAME_RETRY_SECONDS = 0.05


def cache_dir() -> Path:
    """Return ``HALFSTEP_CACHE``, or else the folder ``halfstep`` among the user's caches."""
    chosen = os.environ.get("HALFSTEP_CACHE")
    return Path(chosen) if chosen else _user_cache_dir() / "halfstep"


def _user_cache_dir() -> Path:
    chosen = os.environ.get("XDG_CACHE_HOME")
    if chosen:
        return Path(chosen)
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches"
    return Path.home() / ".cache"


def is_missing(path: Path) -> bool:
    """Tell whether nothing is at a user's path. Any other obstacle raises an ``OSError``.

    From Python 3.14 on, ``Path.exists`` is also false for a path that may not be opened.
    """
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return True
    return False


# Writes that survive a kill or a power cut


def sync(path: Path) -> None:
    """Push a file's bytes, or a folder's entries, to the disk."""
    is_windows = (
        sys.platform == "win32"
    )  # which opens no folder, and flushes no file opened to read
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # whose fsync leaves the bytes in the drive's own cache
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # a network share without fsync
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
        time.sleep(_RENAME_RETRY_SECONDS)


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that a kill at any moment leaves its old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        sync(partial)
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


# Outputs that the user named. Errors point to the ``flag`` that named them.


def require_writable(path: Path, flag: str = "--out", is_folder: bool = False) -> None:
    """Refuse an output that cannot be written, before the work starts. This leaves no file."""
    try:
        if path.is_dir() and not is_folder:
            raise UsageError(f"{path} is a folder. Give {flag} the name of a file.")
        existing_parents = (parent for parent in path.absolute().parents if parent.exists())
        nearest = next(existing_parents, path)
        if not nearest.is_dir():
            raise UsageError(f"Cannot write {path}: {nearest} is a file. Give another {flag}.")
        probe = nearest / f".{uuid.uuid4().hex}.partial"
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give another {flag}.") from None


def require_new_file(path: Path, flag: str = "--out") -> None:
    """Refuse an output file that cannot be written or that exists already."""
    require_writable(path, flag)
    if path.exists():
        raise UsageError(f"{path} exists already. Remove it, or give another {flag}.")


def output_paths(folder: Path, inputs: Sequence[str], suffix: str) -> dict[str, Path]:
    """Choose a new file in ``folder`` for each input, named after it. Refuse names that clash."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Give --out a folder, to get a file for each input.")
    targets = {name: folder / (Path(name).stem + suffix) for name in inputs}
    ignores_case = sys.platform in ("win32", "darwin")
    input_by_file_name: dict[str, str] = {}
    for name, target in targets.items():
        file_name = target.name.lower() if ignores_case else target.name
        if file_name in input_by_file_name:
            other = input_by_file_name[file_name]
            raise UsageError(f"{other} and {name} would both give {target}. Rename one.")
        input_by_file_name[file_name] = name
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
    """Yield the path for a temporary folder, which becomes ``out`` if the block succeeds.

    The caller makes the folder. ``out`` must be missing or empty.
    """
    from halfstep.runtime.system.folder_lock import FolderLock  # which is slow to import

    target = out.resolve()
    workspace = target.with_name(f".{target.name}.new")
    partial = workspace / ".partial"
    lock = FolderLock(workspace, shown_as=out)
    try:
        shutil.rmtree(partial, ignore_errors=True)  # a killed command's
        yield partial
        for path in (*partial.rglob("*"), partial):
            sync(path)
        if target.exists():
            target.rmdir()
        rename(partial, target)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror or error}.") from None
    finally:
        lock.release()
        shutil.rmtree(workspace, ignore_errors=True)


# halfstep's own JSON files


def json_bytes(value: Any) -> bytes:
    """Encode a value as indented JSON in UTF-8.

    Paths get forward slashes, which every system reads, and which the hub's ``org/model`` needs.
    """

    def as_text(part: object) -> str:
        return part.as_posix() if isinstance(part, PurePath) else str(part)

    text = json.dumps(value, indent=1, ensure_ascii=False, default=as_text) + "\n"
    return text.encode(errors="backslashreplace")  # JSON's escape, for a stray byte in a file name


def read_json(path: Path) -> dict[str, Any]:
    """Read the JSON object in one of halfstep's own files."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Restore it from a copy.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{path} does not hold a JSON object. Restore it from a copy.")
    return value


def require_format(path: Path, file_format: object, newest: int) -> None:
    """Refuse a file whose format number is above ``newest``: a later release wrote it."""
    if not isinstance(file_format, int) or file_format > newest:
        raise UsageError(
            f"{path} is in format {file_format}, and this halfstep reads up to format {newest}. "
            "Upgrade halfstep to open it."
        )
