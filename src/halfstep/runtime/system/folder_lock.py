"""The lock that keeps a second run out of a run folder."""

import errno
from pathlib import Path

import filelock

from halfstep.runtime.errors import UsageError

LOCK_FILE = ".lock"

_LINUX_ENOTSUPP = 524  # the kernel's own code, which network file systems let through
_ERRORS_WITHOUT_LOCKS = {
    errno.ENOSYS,
    errno.ENOLCK,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EINVAL,
    _LINUX_ENOTSUPP,
}
"""How a file system answers if it has no locks, as some on clusters have not."""

_holders: set["FolderLock"] = set()
"""Keeps each lock until its ``release``, since ``filelock`` lets go of one that is collected."""


class FolderLock:
    """Keeps other processes out of a folder, which it creates, until ``release`` is called.

    The system drops the lock when the process dies, even if forked loader workers live on, because
    ``filelock`` closes a child's copy of it. Within one process it is shared, so that a notebook
    can make a new ``Stepper`` on the folder of an old one. On a file system without locks, the
    folder is used unlocked.
    """

    def __init__(
        self, folder: Path, patience_seconds: float = 2.0, shown_as: Path | None = None
    ) -> None:
        """Wait ``patience_seconds`` for another holder, as a killed one takes a moment to die.

        Errors name ``shown_as``, if the folder is a temporary one for that.
        """
        name = shown_as or folder
        self._lock = filelock.FileLock(
            folder.resolve() / LOCK_FILE,
            # One lock for the whole process, which counts its holders.
            is_singleton=True,
            thread_local=False,
            # The file stays, on Windows too: it marks a run that has not logged anything yet.
            preserve_lock_file=True,
            # A lock that is only a marker file would outlast a kill, and block a restart.
            fallback_to_soft=False,
        )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=patience_seconds)
        except filelock.Timeout:
            raise UsageError(
                f"{name} is in use by another run. Stop that one, or use another folder."
            ) from None
        except OSError as error:
            # Some of those numbers also answer a bad name, but then there is no lock file.
            if error.errno in _ERRORS_WITHOUT_LOCKS and (folder / LOCK_FILE).exists():
                return
            raise UsageError(
                f"Cannot write to {name}: {error.strerror}. Choose another folder."
            ) from None
        _holders.add(self)

    @property
    def is_held(self) -> bool:
        """False once it is released, and on a file system without locks."""
        return self in _holders

    def release(self) -> None:
        """Give up this hold. The folder is free once all of the process's holds are given up."""
        if self in _holders:
            _holders.remove(self)
            self._lock.release()
