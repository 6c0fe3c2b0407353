"""The files of the feature cache.

A shard is a ``.f16`` file of 16-bit frames, with a ``.npy`` index beside it. The index is renamed
into place last, so that runs can share the folder and a kill leaves nothing half-valid.
"""

import io
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfstep.data.features.extraction import StoredFrames
from halfstep.runtime.system.console import warn
from halfstep.runtime.system.files import write_atomically

BYTES_PER_VALUE = 2
NOT_STORED = -1
"""The offset of features of which only the length is indexed."""
UNCHECKED = -1
"""The repairs of features from halfstep's first release, which decoded some audio wrongly."""
INDEX_ROW = np.dtype([("key", "V16"), ("frames", "i8"), ("offset", "i8"), ("repairs", "i1")])
Index = NDArray[np.void]
"""Rows of ``INDEX_ROW``."""

_ORPHAN_SECONDS = 24 * 3600


class IndexRow(NamedTuple):
    """The fields of ``INDEX_ROW``."""

    key: bytes
    frames: int
    offset: int
    repairs: int
    """The value of the audio's ``Repair``, or ``UNCHECKED``."""


class ShardWriter:
    """Appends features to a new shard, and writes its index when asked to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self.failed = False
        self._rows: list[IndexRow] = []
        self._file: BinaryIO | None = None

    def add(self, key: bytes, frames: StoredFrames, repairs: int, store: bool) -> int:
        """Index the features, and write them if ``store``. Return their offset in bytes."""
        offset = NOT_STORED
        if store and not self.failed:
            try:
                offset = self._write(frames)
            except OSError as error:
                self.failed = True
                warn(
                    f"Cannot write to the feature cache in {self.path.parent} ({error.strerror}); "
                    "features will be computed as they are needed. HALFSTEP_CACHE moves the cache."
                )
        self._rows.append(IndexRow(key, len(frames), offset, repairs))
        return offset

    def __len__(self) -> int:
        return len(self._rows)

    def publish(self) -> None:
        """Sync the frames to disk, and then publish the index, so that a kill loses neither."""
        with suppress(OSError):
            if self._file:
                os.fsync(self._file.fileno())
            write_index(self.path, self._rows)

    def close(self) -> None:
        """Publish the index for the last time."""
        self.publish()
        with suppress(OSError):
            if self._file:
                self._file.close()

    def _write(self, frames: StoredFrames) -> int:
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("wb")
        self._file.write(frames.tobytes())
        self._file.flush()
        offset = self.size
        self.size += frames.nbytes
        return offset


def find(folder: Path, prefix: str) -> list[Path]:
    """List the shards that have an index and whose names start with ``prefix``."""
    return [index.with_suffix(".f16") for index in sorted(folder.glob(f"{prefix}-*.npy"))]


def read_index(shard: Path, bands: int) -> Index:
    """Read a shard's index. A damaged one is empty, and rows past the shard's end are unstored."""
    try:
        stored = np.load(_index_of(shard), allow_pickle=False)
        index = np.empty(len(stored), INDEX_ROW)
        for name in ("key", "frames", "offset"):
            index[name] = stored[name]
        index["repairs"] = stored["repairs"] if "repairs" in stored.dtype.names else UNCHECKED
    except (OSError, ValueError, TypeError, IndexError, EOFError):
        return np.empty(0, INDEX_ROW)
    ends = index["offset"] + index["frames"] * bands * BYTES_PER_VALUE
    index["offset"][ends > size_of(shard)] = NOT_STORED
    return index


def write_index(shard: Path, rows: Sequence[IndexRow] | Index) -> None:
    """Publish a shard's index, or replace it. A cache that cannot be written is done without."""
    index = io.BytesIO()
    np.save(index, np.array(rows, INDEX_ROW))
    with suppress(OSError):
        write_atomically(_index_of(shard), index.getvalue())


def mark_used(shard: Path) -> None:
    """Make ``shard`` the last to be evicted."""
    with suppress(OSError):
        os.utime(_index_of(shard))


def evict(folder: Path, in_use: set[Path], budget_bytes: int, wanted_bytes: int) -> None:
    """Delete the least recently used shards, until ``wanted_bytes`` more fit the budget."""
    with suppress(OSError):
        shards = {path.with_suffix(".f16") for path in folder.glob("[!.]*")}
        used_bytes = sum(map(_size_with_index, shards))
        for shard in sorted(shards - in_use, key=_last_use):
            if _index_of(shard).exists():
                should_go = used_bytes + wanted_bytes > budget_bytes
            else:  # being written by another run, or left by a killed one
                is_orphan = time.time() - _last_use(shard) > _ORPHAN_SECONDS
                should_go = is_orphan or used_bytes > budget_bytes
            if should_go:
                size = _size_with_index(shard)
                with suppress(PermissionError):  # Windows keeps what another run has mapped
                    shard.unlink(missing_ok=True)
                    _index_of(shard).unlink(missing_ok=True)
                    used_bytes -= size


def size_of(path: Path) -> int:
    """Return a file's size in bytes, or 0 if it is gone."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _index_of(shard: Path) -> Path:
    return shard.with_suffix(".npy")


def _size_with_index(shard: Path) -> int:
    return size_of(shard) + size_of(_index_of(shard))


def _last_use(shard: Path) -> float:
    index = _index_of(shard)
    return (index if index.exists() else shard).stat().st_mtime
