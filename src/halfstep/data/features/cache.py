"""Features on disk, memory-mapped, keyed by audio file and settings, within a budget.

The cache is a folder of shards. Each is a file of 16-bit frames and an index that is renamed into
place last, so that runs can share the folder and a kill leaves nothing half-valid. What does not
fit the budget is indexed by length only, and computed again, to the same bits, whenever it is read.
"""

import hashlib
import io
import mmap
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import say, track
from halfstep.runtime.system.files import cache_dir, write_atomically

MAX_UTTERANCE_SECONDS = 300.0

_VERSION = 2
_SHARD_BYTES = 1 << 30
_ORPHAN_SECONDS = 24 * 3600
_INDEX = np.dtype([("key", "V16"), ("frames", "i8"), ("offset", "i8")])

Halves = NDArray[Any]


class Extractor(Protocol):
    """From samples to ``(frames, bands)``. Its ``repr`` keys the cache."""

    @property
    def sample_rate(self) -> int: ...
    @property
    def bands(self) -> int: ...
    @property
    def frames_per_second(self) -> float: ...
    @property
    def stored_as(self) -> type: ...
    def __call__(self, samples: audio.Floats) -> audio.Floats: ...


def _compute(source: Source, settings: Extractor, speeds: Sequence[float]) -> list[Halves]:
    """Speeding up is resampling from a rate that is declared higher than it is."""
    if source.path.suffix == ".npy" and not source.command:
        if not hasattr(settings, "load"):
            raise audio.BadAudio(
                "it is a mel file, which only the recipes tacotron2 and tacotron take"
            )
        return [settings.load(source.path).astype(settings.stored_as)] * len(speeds)
    samples, rate = audio.read(source, MAX_UTTERANCE_SECONDS)
    versions = (audio.resample(samples, rate * speed, settings.sample_rate) for speed in speeds)
    return [settings(version).astype(settings.stored_as) for version in versions]


@dataclass
class Features:
    """The features of some files at some speeds. The arrays are ``(files, speeds)``."""

    sources: Sequence[Source]
    settings: Extractor
    speeds: Sequence[float]
    frames: NDArray[np.int64]
    offsets: NDArray[np.int64]
    """Bytes into the shard, or -1 for what is not stored."""
    shard_numbers: NDArray[np.int64]
    shards: list[Path] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)
    """Why each unusable file is so, by its position."""
    _maps: dict[int, mmap.mmap | None] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}

    def get(self, file: int, speed: int = 0, frames: slice = slice(None)) -> audio.Floats:
        """``(frames, bands)`` of the ``file``-th file at the ``speed``-th speed."""
        shape = (int(self.frames[file, speed]), self.settings.bands)
        offset = int(self.offsets[file, speed])
        if offset >= 0 and (shard := self._map(int(self.shard_numbers[file, speed]))):
            stored: Halves = np.frombuffer(
                shard, self.settings.stored_as, shape[0] * shape[1], offset
            )
            return stored.reshape(shape)[frames].astype(np.float32)
        try:
            [found] = _compute(self.sources[file], self.settings, [self.speeds[speed]])
        except audio.BadAudio as cause:
            raise UsageError(
                f"{self.sources[file]} changed during the run: {cause}. Restore it and run again."
            ) from None
        return found[frames].astype(np.float32)

    def _map(self, number: int) -> mmap.mmap | None:
        if number not in self._maps:
            self._maps[number] = None  # stays so if another run has evicted the shard
            with suppress(OSError, ValueError), self.shards[number].open("rb") as file:
                self._maps[number] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self._maps[number]


class FeatureCache:
    def __init__(self, budget_bytes: int, folder: Path | None = None) -> None:
        self._budget, self._folder = budget_bytes, folder or cache_dir() / "features"
        self._in_use: set[Path] = set()

    def features(
        self,
        sources: Sequence[Source],
        settings: Extractor,
        speeds: Sequence[float] = (1.0,),
        lengths_only: bool = False,
    ) -> Features:
        """Decode, in parallel, every file that the cache does not know, and note the bad ones."""
        shape = (len(sources), len(speeds))
        frames, offsets, shard_numbers = np.full((3, *shape), -1)
        found = Features(sources, settings, speeds, frames, offsets, shard_numbers)
        prefix = hashlib.sha256(f"{_VERSION} {settings}".encode()).hexdigest()[:12]
        keys = [_keys(source, speeds) for source in sources]
        self._look_up(found, prefix, keys)

        per_file = np.maximum(found.frames, 0).sum(axis=1) * settings.bands * 2
        unknown = (found.frames < 0).any(axis=1)
        unstored = np.flatnonzero((found.offsets < 0).any(axis=1) & ~unknown)
        room = -1 if lengths_only else self._budget - sum(map(_size, self._in_use))
        now_fitting = unstored[np.cumsum(per_file[unstored]) <= room]
        if todo := [*np.flatnonzero(unknown).tolist(), *now_fitting.tolist()]:
            self._fill(found, prefix, keys, todo, room)
        if not lengths_only:
            self._evict(0)
        return found

    def _look_up(self, found: Features, prefix: str, keys: list[list[bytes]]) -> None:
        places: dict[bytes, list[tuple[int, int]]] = {}
        for file, row in enumerate(keys):
            for speed, key in enumerate(row):
                places.setdefault(key, []).append((file, speed))
        for index_path in sorted(self._folder.glob(f"{prefix}-*.npy")):
            shard = index_path.with_suffix(".f16")
            try:
                index = np.load(index_path, allow_pickle=False).astype(_INDEX)
            except (OSError, ValueError, TypeError, EOFError):
                continue
            ends = index["offset"] + index["frames"] * found.settings.bands * 2
            index["offset"][ends > _size(shard)] = -1
            for key, frames, offset in index.tolist():
                for place in places.get(key, ()):
                    if found.offsets[place] < 0:
                        found.frames[place], found.offsets[place] = frames, offset
                        found.shard_numbers[place] = len(found.shards)
            if (found.shard_numbers == len(found.shards)).any():
                found.shards.append(shard)
                self._in_use.add(shard)
                with suppress(OSError):
                    index_path.touch()

    def _fill(
        self, found: Features, prefix: str, keys: list[list[bytes]], todo: list[int], room: int
    ) -> None:
        writer: _ShardWriter | None = None
        for file, result in track(_decode_all(found, todo), len(todo), "Reading audio"):
            if isinstance(result, str):
                found.problems[file] = result
                continue
            if writer is None or writer.size > _SHARD_BYTES:
                if writer:
                    writer.close()
                    self._evict(min(room, _SHARD_BYTES))
                writer = _ShardWriter(self._folder / f"{prefix}-{uuid.uuid4().hex}.f16")
                found.shards.append(writer.path)
                self._in_use.add(writer.path)
            size = sum(version.nbytes for version in result) + len(result) * _INDEX.itemsize
            store = size <= room
            room -= size * store
            for speed, (key, version) in enumerate(zip(keys[file], result, strict=True)):
                found.frames[file, speed] = len(version)
                found.offsets[file, speed] = writer.add(key, version, store)
                found.shard_numbers[file, speed] = len(found.shards) - 1
            room *= not writer.failed
        if writer:
            writer.close()

    def _evict(self, wanted_bytes: int) -> None:
        """Delete the least recently used shards that this run does not read."""
        with suppress(OSError):
            shards = {path.with_suffix(".f16") for path in self._folder.glob("[!.]*")}
            used = sum(_size(shard) + _size(shard.with_suffix(".npy")) for shard in shards)
            for shard in sorted(shards - self._in_use, key=_last_use):
                index = shard.with_suffix(".npy")
                if index.exists():
                    stale = used + wanted_bytes > self._budget
                else:  # being written by another run, or left by a killed one
                    stale = time.time() - _last_use(shard) > _ORPHAN_SECONDS or used > self._budget
                if stale:
                    size = _size(shard) + _size(index)
                    with suppress(PermissionError):  # Windows keeps what another run has mapped
                        shard.unlink(missing_ok=True)
                        index.unlink(missing_ok=True)
                        used -= size


class _ShardWriter:
    def __init__(self, path: Path) -> None:
        self.path, self.size, self.failed = path, 0, False
        self._rows: list[tuple[bytes, int, int]] = []
        self._file: BinaryIO | None = None

    def add(self, key: bytes, frames: Halves, store: bool) -> int:
        offset = -1
        if store and not self.failed:
            try:
                if self._file is None:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    self._file = self.path.open("wb")
                self._file.write(frames.tobytes())
                self._file.flush()
                offset, self.size = self.size, self.size + frames.nbytes
            except OSError as error:
                self.failed = True
                say(
                    f"Cannot write to the feature cache in {self.path.parent} ({error.strerror}); "
                    "features will be computed as they are needed. HALFSTEP_CACHE moves the cache."
                )
        self._rows.append((key, len(frames), offset))
        return offset

    def close(self) -> None:
        with suppress(OSError):
            if self._file:
                with self._file:
                    os.fsync(self._file.fileno())
            index = io.BytesIO()
            np.save(index, np.array(self._rows, _INDEX))
            write_atomically(self.path.with_suffix(".npy"), index.getvalue())


def _decode_all(found: Features, todo: list[int]) -> Iterator[tuple[int, list[Halves] | str]]:
    def decode(file: int) -> tuple[int, list[Halves] | str]:
        try:
            return file, _compute(found.sources[file], found.settings, found.speeds)
        except audio.BadAudio as cause:
            return file, str(cause)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for start in range(0, len(todo), 128):  # in rounds, which bounds the results in memory
            yield from pool.map(decode, todo[start : start + 128])


def _keys(source: Source, speeds: Sequence[float]) -> list[bytes]:
    identity = b""
    with suppress(OSError, ValueError):  # decoding will name the cause
        status = source.path.stat()
        stamp = f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        whole = replace(source, path=source.path.absolute())
        # What a command writes may change at any time, so it is run again for each run.
        identity = uuid.uuid4().bytes if source.command else ascii((whole, stamp)).encode()
    return [hashlib.blake2b(identity + b" %f" % speed, digest_size=16).digest() for speed in speeds]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _last_use(shard: Path) -> float:
    index = shard.with_suffix(".npy")
    return (index if index.exists() else shard).stat().st_mtime
