"""Features on disk, memory-mapped, keyed by audio file and settings, within a budget.

The cache is a folder of shards (see ``shards``). What does not fit the budget is indexed by length
only, and computed again, to the same bits, whenever it is read.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio.levels import Repair, say_repaired
from halfstep.data.audio.source import Source
from halfstep.data.features import keys as cache_keys
from halfstep.data.features import scanning, shards
from halfstep.data.features.extraction import Extractor, is_read_plainly
from halfstep.data.features.features import Features as Features
from halfstep.data.features.folder import NO_ROOM, CacheFolder, Filler, default_folder
from halfstep.data.features.keys import Keys


class FeatureCache:
    """One run's view of the cache folder. It never evicts a shard that it has handed out."""

    def __init__(self, budget_bytes: int, folder: Path | None = None) -> None:
        self.folder = CacheFolder(folder or default_folder(), budget_bytes)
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
        features, _ = self.features_and_keys(sources, settings, speeds, lengths_only)
        return features

    def features_and_keys(
        self,
        sources: Sequence[Source],
        settings: Extractor,
        speeds: Sequence[float],
        lengths_only: bool = False,
    ) -> tuple[Features, Keys]:
        """Do as ``features``, and also give the keys under which they are stored."""
        keys = cache_keys.of_all(sources, speeds, cache_keys.commands_run())
        features = Features.unknown(sources, settings, speeds)
        self._look_up(features, keys)

        # A file may be listed more than once. Its first row stands for the others.
        _, firsts, places = np.unique(keys[:, 0], return_index=True, return_inverse=True)
        first_of_file = firsts[places]
        room = NO_ROOM if lengths_only else self.folder.room
        files = _files_to_decode(features, np.sort(firsts), room)
        if files:
            filler = Filler(self.folder, settings, room)
            self._fill(features, keys, scanning.Scan(features, files, filler))
        _copy_from_firsts(features, first_of_file)
        if not lengths_only:
            self.folder.evict(wanted_bytes=0)
        self._announce_repairs(features)
        return features, keys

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

    def _look_up(self, features: Features, keys: Keys) -> None:
        """Enter into ``features`` what the existing shards know, for each key's first place."""
        wanted, first_places = np.unique(keys, return_index=True)
        if not len(wanted):
            return
        for shard in shards.find(self.folder.path, cache_keys.prefix_of(features.settings)):
            index = shards.read_index(shard, features.settings.bands)
            index_keys = index["key"].view(keys.dtype)
            nearest = np.minimum(np.searchsorted(wanted, index_keys), len(wanted) - 1)
            rows = np.flatnonzero(wanted[nearest] == index_keys)
            files, speeds = np.divmod(first_places[nearest[rows]], len(features.speeds))

            is_right = _check_first_release(shard, index, rows, files, features.sources)
            for file, repairs in zip(files.tolist(), index["repairs"][rows].tolist(), strict=True):
                if repairs > 0:
                    features.repairs[file] = Repair(repairs)
            is_needed = is_right & (features.offsets[files, speeds] < 0)
            if is_needed.any():
                found = index[rows[is_needed]]
                places = (files[is_needed], speeds[is_needed])
                features.frames[places] = found["frames"]
                features.offsets[places] = found["offset"]
                features.shard_numbers[places] = len(features.shards)
                features.shards.append(shard)
                self.folder.keep(shard)

    def _fill(self, features: Features, keys: Keys, scan: scanning.Scan) -> None:
        """Enter into ``features`` what a scan decodes, and store as much as has room."""
        with scan:
            for file, extracted in scan.results():
                if isinstance(extracted, str):
                    features.problems[file] = extracted
                    continue
                if extracted.repairs:
                    features.repairs[file] = extracted.repairs
                shard, features.offsets[file] = scan.filler.add(keys[file], extracted)
                if features.shards[-1:] != [shard]:
                    features.shards.append(shard)
                features.frames[file] = [len(version) for version in extracted.versions]
                features.shard_numbers[file] = len(features.shards) - 1


def _files_to_decode(features: Features, files: NDArray[np.intp], room: int) -> list[int]:
    """List the unknown ``files``, and then those known by length only that fit in ``room``."""
    frames = features.frames[files]
    bytes_per_frame = features.settings.bands * shards.BYTES_PER_VALUE
    bytes_per_file = np.maximum(frames, 0).sum(axis=1) * bytes_per_frame
    is_unknown = (frames < 0).any(axis=1)
    is_unstored = (features.offsets[files] < 0).any(axis=1) & ~is_unknown
    fitting = files[is_unstored][np.cumsum(bytes_per_file[is_unstored]) <= room]
    return [*files[is_unknown].tolist(), *fitting.tolist()]


def _copy_from_firsts(features: Features, first_of_file: NDArray[np.intp]) -> None:
    """Give each row that repeats a file what is known of that file's first row."""
    repeats = np.flatnonzero(first_of_file != np.arange(len(first_of_file)))
    firsts = first_of_file[repeats]
    for array in (features.frames, features.offsets, features.shard_numbers):
        array[repeats] = array[firsts]
    for repeat, first in zip(repeats.tolist(), firsts.tolist(), strict=True):
        if first in features.problems:
            features.problems[repeat] = features.problems[first]
        if first in features.repairs:
            features.repairs[repeat] = features.repairs[first]


def _check_first_release(
    shard: Path,
    index: shards.Index,
    rows: NDArray[np.intp],
    files: NDArray[np.intp],
    sources: Sequence[Source],
) -> NDArray[np.bool_]:
    """Tell of some rows of a shard's index whether they come from rightly decoded audio.

    An unchecked row's audio is read once more to tell, and the index then records the result.
    """
    is_unchecked = index["repairs"][rows] == shards.UNCHECKED
    if not is_unchecked.any():
        return np.ones(len(rows), bool)
    suspects = np.unique(files[is_unchecked])
    verdicts = scanning.in_threads(is_read_plainly, [sources[file] for file in suspects.tolist()])
    is_right: NDArray[np.bool_] = ~is_unchecked | np.isin(files, suspects[verdicts])
    index["repairs"][rows[is_unchecked & is_right]] = Repair.NONE.value
    shards.write_index(shard, np.delete(index, rows[~is_right]))
    return is_right
