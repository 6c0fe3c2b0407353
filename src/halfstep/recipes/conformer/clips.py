"""Utterances as the Conformer takes them: normalised features and labels, checked and batched."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import stacked
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.corpus.utterance import Utterance
from halfstep.data.features.augment import Augment, Changes
from halfstep.data.features.batch_augment import BatchChanges
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.filterbank import Filterbank
from halfstep.data.text.units import Case, Units, normalise
from halfstep.decoding.ctc import frames_needed
from halfstep.models.subsampling import MIN_FRAMES, subsampled_length

_DYNAMIC_RANGE = 18.0  # nats of power, or 78 dB
_SPREAD = 3.0


@dataclass(frozen=True)
class Clip:
    id: str
    features: Floats
    labels: Sequence[int]
    seconds: float
    changes: Changes | None = None
    """Augmentation that is yet to be applied to the features."""

    @property
    def frames(self) -> int:
        return len(self.changes.times if self.changes else self.features)


@dataclass(frozen=True)
class Batch:
    """Lengths are Python lists, since the model and CTC need them on the host."""

    features: Tensor
    """``(batch, frames, bands)``"""
    lengths: list[int]
    labels: Tensor
    """``(batch, units)``"""
    label_lengths: list[int]
    ids: list[str]
    seconds: list[float]
    changes: BatchChanges | None = None

    @property
    def augmented(self) -> Tensor:
        """The features that ``lengths`` describes."""
        return self.changes.apply(self.features) if self.changes else self.features


def collate(clips: Sequence[Clip]) -> Batch:
    changes = [(clip.changes, len(clip.features)) for clip in clips if clip.changes]
    return Batch(
        stacked([clip.features for clip in clips], least=MIN_FRAMES),
        [max(clip.frames, MIN_FRAMES) for clip in clips],
        stacked([clip.labels for clip in clips], torch.long),
        [len(clip.labels) for clip in clips],
        [clip.id for clip in clips],
        [clip.seconds for clip in clips],
        BatchChanges.of(changes, MIN_FRAMES) if changes else None,
    )


def normalised(features: Floats) -> Floats:
    """Without the level and the channel: each band's mean over the utterance is removed.

    The floor keeps digital silence, which no microphone gives, from dominating that mean.
    """
    if len(features):
        features = np.maximum(features, features.max() - _DYNAMIC_RANGE)
        features -= features.mean(axis=0)
    return features * np.float32(1 / _SPREAD)


class Clips(Recordings):
    def __init__(
        self,
        utterances: Sequence[Utterance],
        case: Case,
        cache: FeatureCache,
        filterbank: Filterbank,
        speeds: Sequence[float] = (1.0,),
    ) -> None:
        features = cache.features([u.audio for u in utterances], filterbank, speeds)
        super().__init__(utterances, features, [normalise(u.text, case) for u in utterances])
        self.labels: dict[int, list[int]] = {}
        self.augment: Augment | None = None
        self.augments_on_device = False
        """Leave the arithmetic to ``Batch.augmented``, which the loss function must then read."""
        self._needed: dict[int, int] = {}

    def label(self, units: Units) -> dict[int, str]:
        """Encode the texts, and say which of them CTC cannot align with their audio, and why."""
        self.labels = {row: units.encode(self.texts[row]) for row in self.rows}
        self._needed = {row: frames_needed(labels) for row, labels in self.labels.items()}
        causes = {}
        for row in self.rows:
            if missing := units.missing(self.texts[row]):
                causes[row] = f"the model has no unit for {', '.join(map(repr, sorted(missing)))}"
            elif not self._aligns(row, 0):
                causes[row] = (
                    f"its text needs {self._needed[row]} frames, but "
                    f"{self.seconds_of(row):.2f} s of audio give {self._frames(row, 0)}"
                )
        return causes

    def _frames(self, row: int, speed: int) -> int:
        return subsampled_length(self.frames(row, speed))

    def _aligns(self, row: int, speed: int) -> bool:
        return self._frames(row, speed) >= self._needed[row]

    def __getitem__(self, index: int) -> Clip:
        row, speeds = self.rows[index], len(self.features.speeds)
        speed = np.random.randint(speeds) if speeds > 1 else 0
        if speed and not self._aligns(row, speed):
            speed = 0
        features = normalised(self.features.get(row, speed))
        least = 4 * self._needed[row] + 3
        changes = self.augment.draw(features.shape, least) if self.augment else None
        if changes and not self.augments_on_device:
            features, changes = changes.apply(features), None
        frames = len(changes.times if changes else features)
        seconds = frames / self.features.settings.frames_per_second
        return Clip(self.utterances[row].id, features, self.labels[row], seconds, changes)
