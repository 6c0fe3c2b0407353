"""Decoding many clips: in threads, and on all the ranks that are waiting for rank 0.

Rank 0 deals out the clips in rounds, and stores what comes back. Where other hosts have caches of
their own, one rank for each of those is sent the same to store.
"""

import functools
import itertools
import os
import socket
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.features import keys as cache_keys
from halfstep.data.features.extraction import Extracted, Extractor, extract
from halfstep.data.features.features import Features
from halfstep.data.features.folder import CacheFolder, Filler, default_folder
from halfstep.data.features.progress import with_progress
from halfstep.runtime import distributed

T = TypeVar("T")

_MAX_THREADS = 16
_CLIPS_PER_ROUND = 128
"""It bounds the results in memory."""
_LEAST_CLIPS_PER_RANK = 16

Decoded = Extracted | str
"""A clip's features at every speed, or the reason why it has none."""


def in_threads(read: Callable[[Source], T], sources: Sequence[Source]) -> list[T]:
    """Give what ``read`` makes of each source, on this rank's share of the host's cores."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    threads = max((os.cpu_count() or 1) // local_ranks, 1)
    with ThreadPoolExecutor(min(threads, _MAX_THREADS)) as pool:
        return list(pool.map(read, sources))


class Scan:
    """Decodes some ``files`` of a set of features. It closes the filler at the end of its block."""

    def __init__(self, features: Features, files: Sequence[int], filler: Filler) -> None:
        self.filler = filler
        self._features = features
        self._files = files
        self._world = distributed.current()
        self._ranks = self._world.size if self._world.has_waiting_ranks else 1
        self._copiers: list[int] = []

    def __enter__(self) -> Self:
        if self._ranks > 1:
            self._copiers = _ranks_with_other_caches(self._world, self.filler.folder.path)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.filler.close()
        if self._copiers and error_type is None:
            self._world.with_waiting_ranks(_close_copy)

    def results(self) -> Iterator[tuple[int, Decoded]]:
        """Yield each file with its result, in order, and show the progress."""
        known = len(self._features.sources) - len(self._files)
        decoded = with_progress(self._decode_all(), len(self._files), known, self._ranks)
        return zip(self._files, decoded, strict=True)

    def _decode_all(self) -> Iterator[Decoded]:
        features = self._features
        size = max(_CLIPS_PER_ROUND, _LEAST_CLIPS_PER_RANK * self._ranks)
        for start in range(0, len(self._files), size):
            sources = [features.sources[file] for file in self._files[start : start + size]]
            sends_frames = self._ranks == 1 or not self.filler.is_full
            work = _Round(sources, features.settings, features.speeds, sends_frames)
            if self._ranks == 1:
                yield from in_threads(work.decode, sources)
                continue
            shares = self._world.with_waiting_ranks(work.decode_share)
            dealt = itertools.chain.from_iterable(itertools.zip_longest(*shares))
            results = [result for result in dealt if result is not None]
            if self._copiers:
                budget = self.filler.folder.budget_bytes
                self._world.with_waiting_ranks(partial(work.copy, results, self._copiers, budget))
            yield from results


@dataclass(frozen=True)
class _Round:
    """Some clips that the ranks decode together."""

    sources: Sequence[Source]
    settings: Extractor
    speeds: Sequence[float]
    sends_frames: bool

    def decode(self, source: Source) -> Decoded:
        """Decode one clip."""
        try:
            extracted = extract(source, self.settings, self.speeds)
        except audio.BadAudio as cause:
            return str(cause)
        return extracted if self.sends_frames else extracted.lengths_only()

    def decode_share(self) -> list[Decoded]:
        """Decode this rank's share."""
        world = distributed.current()
        return in_threads(self.decode, self.sources[world.rank :: world.size])

    def copy(self, results: Sequence[Decoded], copiers: Sequence[int], budget_bytes: int) -> None:
        """Store the round's results in this host's cache, if this rank is one of ``copiers``."""
        if distributed.current().rank not in copiers:
            return
        if not _open_copy:
            folder = _own_folder(default_folder(), budget_bytes)
            _open_copy.append(Filler(folder, self.settings, folder.room))
        keys = cache_keys.of_all(self.sources, self.speeds, cache_keys.commands_run())
        for own_keys, result in zip(keys, results, strict=True):
            if not isinstance(result, str):
                _open_copy[0].add(own_keys, result)


_open_copy: list[Filler] = []
"""On a rank that copies, the filler of the scan in progress."""


@functools.cache
def _own_folder(path: Path, budget_bytes: int) -> CacheFolder:
    """Give one folder to all scans, or the validation set would evict the training set."""
    return CacheFolder(path, budget_bytes)


def _close_copy() -> None:
    while _open_copy:
        _open_copy.pop().close()


def _ranks_with_other_caches(world: distributed.World, folder: Path) -> list[int]:
    """Choose one rank for each cache but rank 0's, which is known by a file that is put in it."""
    mark = folder / f".{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        mark.touch()
    except OSError:
        return []
    places = world.with_waiting_ranks(partial(_place_of_other_cache, mark.name))
    with suppress(OSError):
        mark.unlink()
    return [
        rank for rank, place in enumerate(places) if rank and place and place not in places[:rank]
    ]


def _place_of_other_cache(mark: str) -> tuple[str, Path] | None:
    folder = default_folder().absolute()
    return None if (folder / mark).exists() else (socket.gethostname(), folder)
