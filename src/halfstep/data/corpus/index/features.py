"""The features of indexed utterances: their lengths are remembered, and checked at each read."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from halfstep.data import audio
from halfstep.data.audio.members import member_at
from halfstep.data.audio.source import BadShard, Source
from halfstep.data.batching.unusable import Unusable
from halfstep.data.corpus.index import durations
from halfstep.data.corpus.index.entries import Content, Entry
from halfstep.data.corpus.index.memory import IndexedUtterances
from halfstep.data.corpus.records import Utterance
from halfstep.data.features import keys as cache_keys
from halfstep.data.features.cache import FeatureCache, Features
from halfstep.data.features.extraction import Extractor, StoredFrames, extract
from halfstep.runtime.system import witnesses

_MOST_WITNESSED_FILES = 20_000
"""Up to this many, a start looks at every audio file. Of more it looks at a sample."""
_SAMPLED_FILES = 1000


def features_of(
    utterances: Sequence[Utterance],
    cache: FeatureCache,
    settings: Extractor,
    speeds: Sequence[float] = (1.0,),
) -> Features:
    """Give the utterances' features as ``cache.features`` does, but by their index if any.

    Their lengths are then only within 5% if their durations are trusted, and ``get`` raises
    ``Unusable`` for a clip that is not as the index has it.
    """
    if not isinstance(utterances, IndexedUtterances):
        return cache.features([utterance.audio for utterance in utterances], settings, speeds)
    if utterances.trusts_durations:
        key: object = (settings, speeds)
        entry = utterances.entry(
            "listed", key, lambda: _listed(utterances, cache, settings, speeds)
        )
    elif any(utterances.columns.get("command", ())):  # which are run again for each start
        return cache.features(_Sources(utterances), settings, speeds)
    else:
        key = (settings, speeds, cache.folder.budget_bytes)
        entry = utterances.entry("scan", key, lambda: _scanned(utterances, cache, settings, speeds))
    shards = [cache.folder.path / name for name in entry.fields.get("shards", ())]
    for shard in shards:
        cache.folder.keep(shard)
    return IndexedFeatures(entry, utterances, settings, speeds, shards)


class IndexedFeatures(Features):
    """Features whose arrays are in an entry of the index."""

    def __init__(
        self,
        entry: Entry,
        utterances: IndexedUtterances,
        settings: Extractor,
        speeds: Sequence[float],
        shards: list[Path],
    ) -> None:
        self.entry = entry
        self._utterances = utterances
        frames = entry.arrays["frames"]
        nowhere = np.broadcast_to(-1, frames.shape)
        super().__init__(
            sources=_Sources(utterances),
            settings=settings,
            speeds=speeds,
            frames=frames,
            offsets=entry.arrays.get("offsets", nowhere),
            shard_numbers=entry.arrays.get("shard numbers", nowhere),
            shards=shards,
            problems=dict(entry.fields["problems"]),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self.entry, self._utterances, self.settings, self.speeds, self.shards)
        return IndexedFeatures, arguments, {"acoustics": self.acoustics}

    def _read_stored(self, file: int, speed: int) -> StoredFrames | None:
        """Give the cached frames, unless the audio file has changed since the scan."""
        if self.offsets[file, speed] < 0:
            return None
        key = cache_keys.of_all([self.sources[file]], self.speeds[:1], run=b"")[0, 0]
        return super()._read_stored(file, speed) if key == self.entry.arrays["keys"][file] else None

    def _compute_again(self, file: int, speed: int) -> StoredFrames:
        utterance = self._utterances[file]
        try:
            [frames] = extract(utterance.audio, self.settings, [self.speeds[speed]]).versions
        except audio.BadAudio as cause:
            member = member_at(utterance.audio.path) if isinstance(cause, BadShard) else None
            shard = member.shard if member else None
            raise Unusable(utterance.id, f"{utterance.audio}: {cause}", shard) from None
        seconds_per_frame = self.speeds[speed] / self.settings.frames_per_second
        seconds = len(frames) * seconds_per_frame
        expected = int(self.frames[file, speed]) * seconds_per_frame
        if not durations.agrees(seconds, expected):
            cause_of_length = f"it should last {expected:.2f} s, but holds {seconds:.2f} s"
            raise Unusable(utterance.id, f"{utterance.audio}: {cause_of_length}")
        return frames


class _Sources(Sequence[Source]):
    """The audio of each utterance."""

    def __init__(self, utterances: Sequence[Utterance]) -> None:
        self._utterances = utterances

    def __len__(self) -> int:
        return len(self._utterances)

    @overload
    def __getitem__(self, row: int) -> Source: ...
    @overload
    def __getitem__(self, row: slice) -> list[Source]: ...
    def __getitem__(self, row: int | slice) -> Source | list[Source]:
        if isinstance(row, slice):
            return [utterance.audio for utterance in self._utterances[row]]
        return self._utterances[row].audio

    def __iter__(self) -> Iterator[Source]:
        return (utterance.audio for utterance in self._utterances)


def _scanned(
    utterances: IndexedUtterances, cache: FeatureCache, settings: Extractor, speeds: Sequence[float]
) -> Content:
    """Scan all the audio, and give what the cache then knows."""
    paths = list(dict.fromkeys(utterances.columns["path"]))
    if len(paths) > _MOST_WITNESSED_FILES:
        paths = paths[:: len(paths) // _SAMPLED_FILES]
    for path in paths:
        witnesses.note(path)
    features, keys = cache.features_and_keys(_Sources(utterances), settings, speeds)
    for row in features.problems:  # so that a file that has been repaired is taken up
        witnesses.note(utterances.columns["path"][row])
    for shard in features.shards:
        witnesses.note(shard)
    return Content(
        fields={
            "problems": sorted(features.problems.items()),
            "shards": [shard.name for shard in features.shards],
        },
        arrays={
            "frames": features.frames.astype(np.int32),
            "offsets": features.offsets,
            "shard numbers": features.shard_numbers.astype(np.int32),
            "keys": keys[:, 0],
        },
    )


def _listed(
    utterances: IndexedUtterances, cache: FeatureCache, settings: Extractor, speeds: Sequence[float]
) -> Content:
    """Work out the frames from the listed durations, and scan only the clips that have none."""
    seconds = durations.listed_seconds(utterances)
    unlisted = np.flatnonzero(np.isnan(seconds)).tolist()
    frames = np.empty((len(seconds), len(speeds)), np.int32)
    for place, speed in enumerate(speeds):
        exact = np.nan_to_num(seconds) * (settings.frames_per_second / speed)
        frames[:, place] = np.maximum(np.rint(exact), 1)

    sources = [utterances[row].audio for row in unlisted]
    scanned = cache.features(sources, settings, speeds, lengths_only=True)
    frames[unlisted] = scanned.frames
    for file in scanned.problems:
        witnesses.note(sources[file].path)
    problems = [(unlisted[file], cause) for file, cause in sorted(scanned.problems.items())]
    return Content(fields={"problems": problems}, arrays={"frames": frames})
