"""Going through all files below a folder, in an order that no file system decides."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

NOT_DATA = ("__MACOSX", "lost+found")
"""Folders that an archive or a disk has of its own."""


def files_below(folder: Path, on_error: Callable[[OSError], None] | None = None) -> Iterator[Path]:
    """Yield the files that are not hidden, through links but never in a circle.

    ``on_error`` is called for each folder that cannot be read.
    """
    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=on_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", *NOT_DATA)))
        for name in sorted(names):
            if not name.startswith("."):
                yield Path(parent, name)
