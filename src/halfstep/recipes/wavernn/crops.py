"""WaveRNN's examples: a few frames of mels, with the labels of their samples."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.audio.source import Source
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.utterance import Utterance
from halfstep.data.features import waveform
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.mel_settings import MelSettings
from halfstep.models.wavernn import outputs
from halfstep.models.wavernn.model import MARGIN, WaveRnnConfig
from halfstep.recipes.wavernn.vocoder import Description

_MOST_CROPS = 2_000_000


@dataclass(frozen=True)
class Target:
    """The samples that the mels were taken of, for the cache."""

    mels: MelSettings
    bands: ClassVar[int] = 1
    stored_as: ClassVar[type] = np.int16

    @property
    def sample_rate(self) -> int:
        return self.mels.sample_rate

    @property
    def frames_per_second(self) -> float:
        return self.mels.sample_rate

    def __call__(self, samples: Floats) -> Floats:
        return waveform.Waveform()(np.clip(self.mels.prepared(samples), -1, 1))


@dataclass(frozen=True)
class Crop:
    id: str
    mels: Floats
    samples: Floats
    seconds: float


@dataclass(frozen=True)
class Batch:
    mels: Tensor
    """``(batch, frames + 4, bands)``"""
    labels: Tensor
    """``(batch, frames * hop + 1)``"""
    ids: list[str]


def collate(crops: Sequence[Crop], shape: WaveRnnConfig) -> Batch:
    samples = torch.from_numpy(np.stack([crop.samples for crop in crops]))
    labels = outputs.quantised(samples.double(), shape.label_bits, shape.is_companded)
    return Batch(
        torch.from_numpy(np.stack([crop.mels for crop in crops])), labels, [c.id for c in crops]
    )


class Clips(Recordings):
    """Its features are the mels: of the audio, or from the files in ``mel_files``, by audio."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        cache: FeatureCache,
        described: Description,
        mel_files: dict[tuple[str, Source], Path],
    ) -> None:
        sources, self.described = [u.audio for u in utterances], described
        self.waves = cache.features(sources, Target(described.mels))
        given = (mel_files.get((u.id, u.audio)) for u in utterances)
        mels = [Source(file) if file else audio for file, audio in zip(given, sources, strict=True)]
        features = cache.features(mels, described.mels)
        features = dataclasses.replace(features, problems=features.problems | self.waves.problems)
        super().__init__(utterances, features, None)
        wanted = 1 + self.waves.frames[:, 0] // described.mels.hop
        self.leave_out(
            {
                row: f"its mel has {self.frames(row)} frames, but its audio gives {wanted[row]}"
                for row in self.rows
                if abs(self.frames(row) - wanted[row]) > 1
            }
        )

    def crop(self, row: int, first: int, frames: int) -> Crop:
        """Beyond a clip's ends are zeros, as they are in generation."""
        hop, known = self.described.mels.hop, self.described
        start = max(first - MARGIN, 0)
        mels = known.to_model(self.features.get(row, 0, slice(start, first + frames + MARGIN)))
        before = start - (first - MARGIN)
        mels = np.pad(mels, ((before, frames + 2 * MARGIN - before - len(mels)), (0, 0)))
        samples = waveform.samples_of(
            self.waves.get(row, 0, slice(first * hop, (first + frames) * hop + 1))
        )
        samples = np.pad(samples, (0, frames * hop + 1 - len(samples)))
        return Crop(self.utterances[row].id, mels, samples, frames / known.mels.frames_per_second)


class Crops:
    """As many for each clip as cover it once, or fewer in a large corpus.

    Unless ``fixed``, each is from a random place.
    """

    def __init__(self, clips: Clips, frames: int, fixed: bool = False) -> None:
        self.clips, self.frames, self.fixed = clips, frames, fixed
        self._apart = max(frames, sum(map(clips.frames, clips.rows)) // _MOST_CROPS)
        self._ends = np.cumsum([0, *(max(clips.frames(r) // self._apart, 1) for r in clips.rows)])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> Crop:
        at = int(np.searchsorted(self._ends, index, "right")) - 1
        row, first = self.clips.rows[at], int(index - self._ends[at]) * self._apart
        if not self.fixed:
            first = np.random.randint(max(self.clips.frames(row) - self.frames, 1))
        return self.clips.crop(row, first, self.frames)
