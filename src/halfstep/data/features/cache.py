"""Features on disk, memory-mapped, keyed by audio file and settings, within a budget.

The cache is a folder of shards (see ``shards``). What does not fit the budget is indexed by length
only, and computed again, to the same bits, whenever it is read.
"""

import hashlib
import mmap
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from halfstep.data import audio
from halfstep.data.audio.levels import Repair, say_repaired
from halfstep.data.audio.source import Source
from halfstep.data.features import shards
from halfstep.data.features.extraction import (
    Extracted,
    Extractor,
    StoredFrames,
    extract,
    is_read_plainly,
)
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import track
from halfstep.runtime.system.files import cache_dir

_VERSION = 2
_SHARD_BYTES = 1 << 30
_MAX_THREADS = 16
_FILES_PER_ROUND = 128
_NO_ROOM = -1

_Keys = list[list[bytes]]
"""The cache key of each file at each speed."""
_Places = dict[bytes, list[tuple[int, int]]]
"""The files and speeds that have each key. A file may be listed more than once."""
T = TypeVar("T")


@dataclass
class Features:
    """The features of some files at some speeds. The arrays are ``(files, speeds)``."""

    sources: Sequence[Source]
    settings: Extractor
    speeds: Sequence[float]
    frames: NDArray[np.int64]
    """The number of frames, or -1 for what has not been decoded."""
    offsets: NDArray[np.int64]
    """Bytes into the shard, or -1 for what is not stored."""
    shard_numbers: NDArray[np.int64]
    """Indices into ``shards``."""
    shards: list[Path] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)
    """Why each unusable file is so, by its position."""
    repairs: dict[int, Repair] = field(default_factory=dict)
    """What the audio of some files needed, by their position."""
    _maps: dict[int, mmap.mmap | None] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_maps": {}}  # a loader's worker maps the shards for itself

    def get(self, file: int, speed: int = 0, frames: slice = slice(None)) -> audio.Floats:
        """Return ``(frames, bands)`` of the ``file``-th file at the ``speed``-th speed."""
        stored = self._read_stored(file, speed)
        if stored is None:
            stored = self._compute_again(file, speed)
        return stored[frames].astype(np.float32)

    def _read_stored(self, file: int, speed: int) -> StoredFrames | None:
        offset = int(self.offsets[file, speed])
        if offset < 0:
            return None
        shard = self._map(int(self.shard_numbers[file, speed]))
        if not shard:
            return None
        frames = int(self.frames[file, speed])
        bands = self.settings.bands
        values: StoredFrames = np.frombuffer(
            shard, self.settings.stored_as, count=frames * bands, offset=offset
        )
        return values.reshape(frames, bands)

    def _compute_again(self, file: int, speed: int) -> StoredFrames:
        try:
            return extract(self.sources[file], self.settings, [self.speeds[speed]]).versions[0]
        except audio.BadAudio as cause:
            raise UsageError(
                f"{self.sources[file]} changed during the run: {cause}. Restore it and run again."
            ) from None

    def _map(self, number: int) -> mmap.mmap | None:
        if number not in self._maps:
            self._maps[number] = None  # stays so if another run has evicted the shard
            with suppress(OSError, ValueError), self.shards[number].open("rb") as file:
                self._maps[number] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self._maps[number]


class FeatureCache:
    """One run's view of the cache folder. It never evicts a shard that it has handed out."""

    def __init__(self, budget_bytes: int, folder: Path | None = None) -> None:
        self._budget_bytes = budget_bytes
        self._folder = folder or cache_dir() / "features"
        self._in_use: set[Path] = set()
        self._announced: set[Source] = set()

    def features(
        self,
        sources: Sequence[Source],
        settings: Extractor,
        speeds: Sequence[float] = (1.0,),
        lengths_only: bool = False,
    ) -> Features:
        """Decode, in parallel, every file that the cache does not know, and note the bad ones.

        With ``lengths_only``, no frames are stored and no shard is evicted.
        """
        frames, offsets, shard_numbers = np.full((3, len(sources), len(speeds)), -1)
        features = Features(sources, settings, speeds, frames, offsets, shard_numbers)
        prefix = hashlib.sha256(f"{_VERSION} {settings}".encode()).hexdigest()[:12]
        keys = [_keys(source, speeds) for source in sources]
        self._look_up(features, prefix, keys)

        if lengths_only:
            room = _NO_ROOM
        else:
            room = self._budget_bytes - sum(map(shards.size_of, self._in_use))
        files = _files_to_decode(features, room)
        if files:
            self._fill(features, prefix, keys, files, room)
        if not lengths_only:
            self._evict(wanted_bytes=0)
        self._announce_repairs(features)
        return features

    def _announce_repairs(self, features: Features) -> None:
        """Name the sources whose audio was repaired, unless this run has done so."""
        repaired = {
            features.sources[file]: features.repairs[file]
            for file in sorted(features.repairs)
            if features.sources[file] not in self._announced
        }
        self._announced.update(repaired)
        for repair in Repair:
            sources = [source for source, repairs in repaired.items() if repair in repairs]
            if sources:
                say_repaired(repair, sources)

    def _look_up(self, features: Features, prefix: str, keys: _Keys) -> None:
        """Enter into ``features`` what the existing shards know."""
        places: _Places = {}
        for file, file_keys in enumerate(keys):
            for speed, key in enumerate(file_keys):
                places.setdefault(key, []).append((file, speed))

        for shard in shards.find(self._folder, prefix):
            shard_number = len(features.shards)
            for row in _checked_index(shard, features, places):
                for place in places.get(row.key, ()):
                    if features.offsets[place] < 0:
                        features.frames[place] = row.frames
                        features.offsets[place] = row.offset
                        features.shard_numbers[place] = shard_number
                    if row.repairs:
                        features.repairs[place[0]] = Repair(row.repairs)
            if (features.shard_numbers == shard_number).any():
                self._use(shard, features)
                shards.mark_used(shard)

    def _fill(
        self, features: Features, prefix: str, keys: _Keys, files: list[int], room: int
    ) -> None:
        """Decode ``files`` into new shards, and store as many as fit in ``room`` bytes."""
        writer: shards.ShardWriter | None = None
        for file, extracted in _for_each_file(partial(_decode, features), files):
            if isinstance(extracted, str):
                features.problems[file] = extracted
                continue
            versions, repairs = extracted
            if repairs:
                features.repairs[file] = repairs
            if writer is not None and writer.size > _SHARD_BYTES:
                writer.close()
                writer = None
                self._evict(wanted_bytes=min(room, _SHARD_BYTES))
            if writer is None:
                writer = shards.ShardWriter(self._folder / f"{prefix}-{uuid.uuid4().hex}.f16")
                self._use(writer.path, features)

            size = sum(version.nbytes + shards.INDEX_ROW.itemsize for version in versions)
            fits = size <= room
            if fits:
                room -= size
            for speed, (key, version) in enumerate(zip(keys[file], versions, strict=True)):
                features.frames[file, speed] = len(version)
                features.offsets[file, speed] = writer.add(key, version, repairs.value, store=fits)
                features.shard_numbers[file, speed] = len(features.shards) - 1
            if writer.failed:
                room = 0
        if writer is not None:
            writer.close()

    def _use(self, shard: Path, features: Features) -> None:
        features.shards.append(shard)
        self._in_use.add(shard)

    def _evict(self, wanted_bytes: int) -> None:
        shards.evict(
            self._folder, self._in_use, budget_bytes=self._budget_bytes, wanted_bytes=wanted_bytes
        )


def _files_to_decode(features: Features, room: int) -> list[int]:
    """List the unknown files, and then those known by length only that fit in ``room`` bytes."""
    frames_per_file = np.maximum(features.frames, 0).sum(axis=1)
    bytes_per_file = frames_per_file * features.settings.bands * shards.BYTES_PER_VALUE
    is_unknown = (features.frames < 0).any(axis=1)
    unstored = np.flatnonzero((features.offsets < 0).any(axis=1) & ~is_unknown)
    fitting = unstored[np.cumsum(bytes_per_file[unstored]) <= room]
    return [*np.flatnonzero(is_unknown).tolist(), *fitting.tolist()]


def _checked_index(shard: Path, features: Features, places: _Places) -> list[shards.IndexRow]:
    """Read a shard's index, without the wanted rows that may come from wrongly decoded audio.

    An unchecked row's audio is read once more to tell, and the index then records the result.
    """
    rows = shards.read_index(shard, features.settings.bands)
    file_of_key = {
        row.key: places[row.key][0][0]
        for row in rows
        if row.repairs == shards.UNCHECKED and row.key in places
    }
    if not file_of_key:
        return rows
    files = sorted(set(file_of_key.values()))
    is_right = dict(_for_each_file(lambda file: is_read_plainly(features.sources[file]), files))
    checked = []
    for row in rows:
        if row.key not in file_of_key:
            checked.append(row)
        elif is_right[file_of_key[row.key]]:
            checked.append(row._replace(repairs=Repair.NONE.value))
    shards.write_index(shard, checked)
    return checked


def _decode(features: Features, file: int) -> Extracted | str:
    """Give a file's features at every speed, or the reason why it has none."""
    try:
        return extract(features.sources[file], features.settings, features.speeds)
    except audio.BadAudio as cause:
        return str(cause)


def _for_each_file(read: Callable[[int], T], files: list[int]) -> Iterator[tuple[int, T]]:
    """Yield each file with what ``read`` makes of it, in parallel and under a progress bar."""

    def results() -> Iterator[T]:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            # In rounds, which bounds the results in memory.
            for start in range(0, len(files), _FILES_PER_ROUND):
                yield from pool.map(read, files[start : start + _FILES_PER_ROUND])

    return zip(files, track(results(), len(files), "Reading audio"), strict=True)


def _keys(source: Source, speeds: Sequence[float]) -> list[bytes]:
    identity = _identity(source)
    return [hashlib.blake2b(identity + b" %f" % speed, digest_size=16).digest() for speed in speeds]


def _identity(source: Source) -> bytes:
    """Return bytes that change whenever the source's audio may have changed."""
    try:
        status = source.path.stat()
        absolute = replace(source, path=source.path.absolute())
    except (OSError, ValueError):
        return b""  # decoding will name the cause
    if source.command:
        # What a command writes may change at any time, so it is run again for each run.
        return uuid.uuid4().bytes
    stamp = f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ascii((absolute, stamp)).encode()
