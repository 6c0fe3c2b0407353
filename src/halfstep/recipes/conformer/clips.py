"""Utterances as the Conformer takes them: normalised features and labels, checked and batched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.batching.shaped_plan import DrawnLengths, Integers
from halfstep.data.corpus.records import Utterance
from halfstep.data.features.augment import Augment, Changes
from halfstep.data.features.batch_augment import BatchChanges
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.filterbank import Filterbank
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.ctc import frames_needed
from halfstep.models.subsampling import MIN_FRAMES, subsampled_length
from halfstep.recipes.common.recognition import ClipSet

SUBSAMPLING = 4
"""The number of feature frames in each of the model's output frames."""
UNPERTURBED = (1.0,)
"""The speeds of a data set without speed perturbation."""

_SUBSAMPLING_EDGE_FRAMES = 3  # its convolutions have no padding
_ORIGINAL_SPEED = 0  # an index into the speeds
DYNAMIC_RANGE = 18.0  # nats of power, or 78 dB
TYPICAL_DEVIATION = 3.0


@dataclass(frozen=True)
class Clip:
    """One utterance."""

    id: str
    features: Floats
    """``(frames, bands)``"""
    labels: Sequence[int]
    seconds: float
    changes: Changes | None = None
    """Augmentation that is yet to be applied to the features."""

    @property
    def frames(self) -> int:
        """The number of frames after augmentation."""
        return _augmented_length(self.features, self.changes)


@dataclass(frozen=True)
class Batch:
    """Padded clips. Lengths are Python lists, since the model and CTC need them on the host."""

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
        """The features with any pending augmentation applied, which ``lengths`` describes."""
        return self.changes.apply(self.features) if self.changes else self.features

    @property
    def label_count(self) -> int:
        """The number of real labels."""
        return sum(self.label_lengths)


def collate(clips: Sequence[Clip]) -> Batch:
    """Pad clips into a batch, with at least as many frames as the subsampling needs."""
    changes = [(clip.changes, len(clip.features)) for clip in clips if clip.changes]
    return Batch(
        features=pad_and_stack([clip.features for clip in clips], min_length=MIN_FRAMES),
        lengths=[max(clip.frames, MIN_FRAMES) for clip in clips],
        labels=pad_and_stack([clip.labels for clip in clips], torch.long),
        label_lengths=[len(clip.labels) for clip in clips],
        ids=[clip.id for clip in clips],
        seconds=[clip.seconds for clip in clips],
        changes=BatchChanges.of(changes, MIN_FRAMES) if changes else None,
    )


def unlabelled_clip(samples: Floats, filterbank: Filterbank) -> Clip:
    """Make a clip of audio that is to be transcribed."""
    features = filterbank(samples).astype(np.float16)  # as the cache stores them
    return Clip(id="", features=_normalise(features.astype(np.float32)), labels=[], seconds=0)


class Clips(ClipSet):
    """The Conformer's data set. Call ``label`` before taking clips from it."""

    def __init__(
        self,
        utterances: Sequence[Utterance],
        normaliser: Normaliser,
        cache: FeatureCache,
        filterbank: Filterbank,
        speeds: Sequence[float] = UNPERTURBED,
    ) -> None:
        features = cache.features([utterance.audio for utterance in utterances], filterbank, speeds)
        texts = [normaliser.for_row(utterance.language)(utterance.text) for utterance in utterances]
        super().__init__(utterances, features, texts)
        self.augment: Augment | None = None
        self.augments_on_device = False
        """Leave the arithmetic to ``Batch.augmented``, which the loss function must then read."""
        self._labels: dict[int, list[int]] = {}
        self._frames_needed: dict[int, int] = {}

    def label(self, encode: Callable[[str], list[int]]) -> None:
        """Turn each normalised text into labels."""
        self._labels = {row: encode(self.texts[row]) for row in self.rows}
        self._frames_needed = {row: frames_needed(labels) for row, labels in self._labels.items()}

    def unalignable(self) -> dict[int, str]:
        """Find the rows whose audio is too short for CTC to align their labels, with the causes."""
        causes = {}
        for row in self.rows:
            if not self._can_align(row, _ORIGINAL_SPEED):
                causes[row] = (
                    f"its text needs {self._frames_needed[row]} frames, but "
                    f"{self.seconds_of(row):.2f} s of audio give "
                    f"{self._output_frames(row, _ORIGINAL_SPEED)}"
                )
        return causes

    def draw_lengths(self, rng: np.random.Generator) -> DrawnLengths:
        """Draw each clip's speed and its frames after the change of tempo, for an epoch's plan."""
        rows = np.array(self.rows)
        needed = np.array([self._frames_needed[row] for row in self.rows])
        min_frames = SUBSAMPLING * needed + _SUBSAMPLING_EDGE_FRAMES
        speeds = rng.integers(len(self.features.speeds), size=len(rows))
        speeds[self.features.frames[rows, speeds] < min_frames] = _ORIGINAL_SPEED
        frames = self.features.frames[rows, speeds].astype(np.int64)
        if self.augment:
            stretched = frames * (1 + self.augment.stretch * rng.uniform(-1, 1, len(rows)))
            frames = np.maximum(np.rint(stretched).astype(np.int64), min_frames)
        return DrawnLengths(
            frames=(frames - _SUBSAMPLING_EDGE_FRAMES) // SUBSAMPLING,
            frames_per_second=self.features.settings.frames_per_second / SUBSAMPLING,
            choices=np.stack([speeds, frames], axis=1),
        )

    def __getitem__(self, index: int) -> Clip:
        return self.example(index, None)

    def example(self, index: int, choice: Integers | None) -> Clip:
        """Make a clip, with the speed and the frames that ``draw_lengths`` chose, if it did."""
        row = self.rows[index]
        speed, new_frames = (self._draw_speed(row), None) if choice is None else choice.tolist()
        features = _normalise(self.features.get(row, speed))
        changes = None
        if self.augment:
            min_frames = SUBSAMPLING * self._frames_needed[row] + _SUBSAMPLING_EDGE_FRAMES
            changes = self.augment.draw(features.shape, min_frames, new_frames)
            if not self.augments_on_device:
                features = changes.apply(features)
                changes = None
        return Clip(
            id=self.utterances[row].id,
            features=features,
            labels=self._labels[row],
            seconds=_augmented_length(features, changes) / self.features.settings.frames_per_second,
            changes=changes,
        )

    def _draw_speed(self, row: int) -> int:
        """Pick one of the cached speeds, unless it leaves too few frames for the labels."""
        speed_count = len(self.features.speeds)
        if speed_count == 1:
            return _ORIGINAL_SPEED
        speed = np.random.randint(speed_count)
        return speed if self._can_align(row, speed) else _ORIGINAL_SPEED

    def _output_frames(self, row: int, speed: int) -> int:
        return subsampled_length(self.frames(row, speed))

    def _can_align(self, row: int, speed: int) -> bool:
        return self._output_frames(row, speed) >= self._frames_needed[row]


def _augmented_length(features: Floats, changes: Changes | None) -> int:
    return len(changes.times) if changes else len(features)


def _normalise(features: Floats) -> Floats:
    """Remove the level and the channel from ``(frames, bands)`` features: each band's mean.

    The floor keeps digital silence, which no microphone gives, from dominating that mean.
    """
    if len(features):
        features = np.maximum(features, features.max() - DYNAMIC_RANGE)
        features -= features.mean(axis=0)
    return features * np.float32(1 / TYPICAL_DEVIATION)
