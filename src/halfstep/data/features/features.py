"""The features of a set of clips, wherever they are stored."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halfstep.data import audio
from halfstep.data.audio.acoustics import Acoustics
from halfstep.data.audio.levels import Repair
from halfstep.data.audio.source import Source
from halfstep.data.features import waveform
from halfstep.data.features.extraction import Extractor, StoredFrames, extract, samples_at
from halfstep.runtime.errors import UsageError


@dataclass
class Features:
    """The features of some files at some speeds. The arrays are ``(files, speeds)``."""

    sources: Sequence[Source]
    settings: Extractor
    speeds: Sequence[float]
    frames: NDArray[np.signedinteger[Any]]
    """The number of frames, or -1 for what has not been decoded."""
    offsets: NDArray[np.signedinteger[Any]]
    """Bytes into the shard, or -1 for what is not stored."""
    shard_numbers: NDArray[np.signedinteger[Any]]
    """Indices into ``shards``."""
    shards: list[Path] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)
    """Why each unusable file is so, by its position."""
    repairs: dict[int, Repair] = field(default_factory=dict)
    """What the audio of some files needed, by their position."""
    acoustics: Acoustics | None = None
    """For training: the noise and the rooms that ``get`` draws for each clip that it gives."""
    _maps: dict[int, mmap.mmap | None] = field(default_factory=dict)

    @classmethod
    def unknown(
        cls, sources: Sequence[Source], settings: Extractor, speeds: Sequence[float]
    ) -> Self:
        """Make the features of sources of which nothing is known yet."""
        frames, offsets, shard_numbers = np.full((3, len(sources), len(speeds)), -1)
        return cls(sources, settings, speeds, frames, offsets, shard_numbers)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_maps": {}}  # a loader's worker maps the shards for itself

    def get(self, file: int, speed: int = 0, frames: slice = slice(None)) -> audio.Floats:
        """Return ``(frames, bands)`` of the ``file``-th file at the ``speed``-th speed."""
        stored = self._read_stored(file, speed)
        if stored is None:
            stored = self._compute_again(file, speed)
        if self.acoustics:
            stored = self._disturbed(file, speed, stored, self.acoustics)
        return stored[frames].astype(np.float32)

    def _disturbed(
        self, file: int, speed: int, clean: StoredFrames, acoustics: Acoustics
    ) -> StoredFrames:
        """Compute a clip's features from its disturbed audio, if it is drawn for that."""
        disturbance = acoustics.draw()
        if not any(disturbance):
            return clean
        if isinstance(self.settings, waveform.Waveform):
            samples = waveform.samples_of(clean.astype(np.float32))
        else:
            try:
                samples = samples_at(self.sources[file], self.settings, self.speeds[speed])
            except audio.BadAudio as cause:
                raise self._changed_error(file, cause) from None
        samples = acoustics.apply(samples, self.settings.sample_rate, disturbance)
        disturbed: StoredFrames = self.settings(samples).astype(self.settings.stored_as)
        if len(disturbed) != len(clean):
            raise self._changed_error(file, "it has another length")
        return disturbed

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
            raise self._changed_error(file, cause) from None

    def _changed_error(self, file: int, cause: object) -> UsageError:
        return UsageError(
            f"{self.sources[file]} changed during the run: {cause}. Restore it and run again."
        )

    def _map(self, number: int) -> mmap.mmap | None:
        if number not in self._maps:
            self._maps[number] = None  # stays so if another run has evicted the shard
            with suppress(OSError, ValueError), self.shards[number].open("rb") as file:
                self._maps[number] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self._maps[number]
