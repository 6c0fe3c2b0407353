"""The feature cache's folder: its budget, and filling it."""

import time
import uuid
from contextlib import suppress
from pathlib import Path

from halfstep.data.features import keys as cache_keys
from halfstep.data.features import shards
from halfstep.data.features.extraction import Extracted, Extractor
from halfstep.data.features.keys import KEY_BYTES, Keys
from halfstep.runtime.system.files import cache_dir, write_atomically

NO_ROOM = -1

_BUDGET_FILE = ".budget"
_SHARD_BYTES = 1 << 30
_SHARD_ROWS = 1 << 16
_PUBLISH_SECONDS = 1.0
"""About so much of a scan is lost to a kill."""
_PUBLISH_COST_RATIO = 20
"""On a slow disk, the scan works this many times as long as it has just waited for a sync."""


class CacheFolder:
    """A folder of shards, and those of them that this process needs."""

    def __init__(self, path: Path, budget_bytes: int) -> None:
        self.path = path
        self.budget_bytes = budget_bytes
        self._in_use: set[Path] = set()

    @property
    def room(self) -> int:
        """The bytes of the budget that the shards in use leave."""
        return self.budget_bytes - sum(map(shards.size_of, self._in_use))

    def keep(self, shard: Path) -> None:
        """Never evict a shard, and make it the last that another process evicts."""
        self._in_use.add(shard)
        shards.mark_used(shard)

    def evict(self, wanted_bytes: int) -> None:
        """Delete shards that are not in use, until ``wanted_bytes`` more fit the budget."""
        shards.evict(
            self.path, self._in_use, budget_bytes=self.budget_bytes, wanted_bytes=wanted_bytes
        )


def default_folder() -> Path:
    """Give the folder of the feature cache."""
    return cache_dir() / "features"


def remember_budget(folder: Path, budget_bytes: int) -> None:
    """Note a budget that the user chose, for the commands that are given none."""
    with suppress(OSError):
        write_atomically(folder / _BUDGET_FILE, str(budget_bytes).encode())


def usual_budget(folder: Path, default_bytes: int) -> int:
    """Give the budget of a command that was given none. It never shrinks a larger cache."""
    with suppress(OSError, ValueError):
        return max(int((folder / _BUDGET_FILE).read_bytes()), default_bytes)
    stored_bytes = sum(map(shards.size_of, folder.glob("*.f16")))
    if stored_bytes <= default_bytes + _SHARD_BYTES:
        return default_bytes
    # An earlier halfstep filled it under a larger budget, and left no note.
    remember_budget(folder, stored_bytes + default_bytes)
    return stored_bytes + default_bytes


class Filler:
    """Writes decoded clips into new shards: their frames while there is room, and their lengths."""

    def __init__(self, folder: CacheFolder, settings: Extractor, room: int) -> None:
        self.folder = folder
        self.is_full = room <= 0
        """Whether a clip has found no room."""
        self._prefix = cache_keys.prefix_of(settings)
        self._room = room
        self._writer: shards.ShardWriter | None = None
        self._publish_time = time.monotonic() + _PUBLISH_SECONDS

    def add(self, keys: Keys, extracted: Extracted) -> tuple[Path, list[int]]:
        """Add a clip under its key for each speed. Give its shard, and its offsets there."""
        writer = self._current_writer()
        size = sum(version.nbytes + shards.INDEX_ROW.itemsize for version in extracted.versions)
        fits = extracted.has_frames and size <= self._room
        if fits:
            self._room -= size
        else:
            self.is_full = True
        offsets = [
            writer.add(key.ljust(KEY_BYTES, b"\0"), version, extracted.repairs.value, store=fits)
            for key, version in zip(keys.tolist(), extracted.versions, strict=True)
        ]
        if writer.failed:
            self._room = 0
        self._publish_if_due(writer)
        return writer.path, offsets

    def close(self) -> None:
        """Finish the shard that is being written."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _current_writer(self) -> shards.ShardWriter:
        writer = self._writer
        if writer is not None and (writer.size > _SHARD_BYTES or len(writer) >= _SHARD_ROWS):
            self.close()
            if self._room != NO_ROOM:
                self.folder.evict(wanted_bytes=min(self._room, _SHARD_BYTES))
        if self._writer is None:
            path = self.folder.path / f"{self._prefix}-{uuid.uuid4().hex}.f16"
            self._writer = shards.ShardWriter(path)
            self.folder.keep(path)
        return self._writer

    def _publish_if_due(self, writer: shards.ShardWriter) -> None:
        start = time.monotonic()
        if start >= self._publish_time:
            writer.publish()
            end = time.monotonic()
            self._publish_time = end + max(_PUBLISH_SECONDS, _PUBLISH_COST_RATIO * (end - start))
