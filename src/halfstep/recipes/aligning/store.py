"""The files that ``align`` keeps in the cache folder, so that it can go on or be run again."""

import hashlib
from contextlib import suppress
from pathlib import Path

from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files
from halfstep.runtime.version import VERSION


def path_for(suffix: str, *key: object) -> Path:
    """Name a file by all that its content depends on. Whoever uses it should touch it."""
    folder = _folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {error.strerror}. Set HALFSTEP_CACHE to another folder."
        ) from None
    digest = hashlib.sha256(ascii((VERSION, key)).encode()).hexdigest()
    return folder / f"{digest[:32]}{suffix}"


def trim(budget_bytes: int) -> None:
    """Remove the files that were used longest ago, until the rest fit the budget."""
    with suppress(OSError):  # another process is trimming too
        statuses = {path: path.stat() for path in _folder().iterdir()}
        used_bytes = 0
        for path in sorted(statuses, key=lambda path: statuses[path].st_mtime, reverse=True):
            size = statuses[path].st_size
            used_bytes += size
            if size and used_bytes > budget_bytes:  # an empty file is a list's receipt
                path.unlink()


def _folder() -> Path:
    return files.cache_dir() / "align"
