"""Utterances as the Conformer takes them: normalised features and labels, checked and batched."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.augment import Augment
from halfstep.data.cache import FeatureCache, Features
from halfstep.data.corpus import Problem, Utterance
from halfstep.data.features import Filterbank
from halfstep.data.units import Case, Units, normalise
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


def collate(clips: Sequence[Clip]) -> Batch:
    lengths = [max(len(clip.features), MIN_FRAMES) for clip in clips]
    counts = [len(clip.labels) for clip in clips]
    features = np.zeros((len(clips), max(lengths), clips[0].features.shape[1]), np.float32)
    labels = np.zeros((len(clips), max(*counts, 1)), np.int64)
    for row, clip in enumerate(clips):
        features[row, : len(clip.features)] = clip.features
        labels[row, : len(clip.labels)] = clip.labels
    ids, seconds = [clip.id for clip in clips], [clip.seconds for clip in clips]
    return Batch(
        torch.from_numpy(features), lengths, torch.from_numpy(labels), counts, ids, seconds
    )


def normalised(features: Floats) -> Floats:
    """Without the level and the channel: each band's mean over the utterance is removed.

    The floor keeps digital silence, which no microphone gives, from dominating that mean.
    """
    if len(features):
        features = np.maximum(features, features.max() - _DYNAMIC_RANGE)
        features -= features.mean(axis=0)
    return features * np.float32(1 / _SPREAD)


@dataclass
class Clips:
    """A data set. ``rows`` are the utterances that are in use, and all else is indexed by those."""

    utterances: Sequence[Utterance]
    texts: list[str]
    features: Features
    rows: list[int]
    problems: list[Problem]
    labels: dict[int, list[int]] = field(default_factory=dict)
    augment: Augment | None = None
    _needed: dict[int, int] = field(default_factory=dict)

    @classmethod
    def read(
        cls,
        utterances: Sequence[Utterance],
        case: Case,
        cache: FeatureCache,
        filterbank: Filterbank,
        speeds: Sequence[float] = (1.0,),
    ) -> "Clips":
        features = cache.features([u.path for u in utterances], filterbank, speeds)
        texts = [normalise(u.text, case) for u in utterances]
        clips = cls(utterances, texts, features, list(range(len(utterances))), [])
        causes = {row: f"{utterances[row].path}: {why}" for row, why in features.problems.items()}
        empty = {row: "its transcript is empty" for row, text in enumerate(texts) if not text}
        clips.leave_out(empty | causes)
        return clips

    def leave_out(self, causes: dict[int, str]) -> None:
        self.rows = [row for row in self.rows if row not in causes]
        self.problems += [Problem(self.utterances[row].id, causes[row]) for row in sorted(causes)]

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
                    f"{self._seconds(row, 0):.2f} s of audio give {self._frames(row, 0)}"
                )
        return causes

    def _frames(self, row: int, speed: int) -> int:
        return subsampled_length(int(self.features.frames[row, speed]))

    def _aligns(self, row: int, speed: int) -> bool:
        return self._frames(row, speed) >= self._needed[row]

    def _seconds(self, row: int, speed: int) -> float:
        return float(self.features.frames[row, speed] / self.features.settings.frames_per_second)

    @property
    def seconds(self) -> list[float]:
        return [self._seconds(row, 0) for row in self.rows]

    @property
    def identity(self) -> str:
        listed = "\n".join(f"{self.utterances[row].id}\t{self.texts[row]}" for row in self.rows)
        return hashlib.sha256(listed.encode(errors="replace")).hexdigest()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Clip:
        row, speeds = self.rows[index], len(self.features.speeds)
        speed = np.random.randint(speeds) if speeds > 1 else 0
        if speed and not self._aligns(row, speed):
            speed = 0
        features = normalised(self.features.get(row, speed))
        if self.augment:
            features = self.augment(features, min_frames=4 * self._needed[row] + 3)
        seconds = len(features) / self.features.settings.frames_per_second
        return Clip(self.utterances[row].id, features, self.labels[row], seconds)
