"""Utterances as the Conformer takes them: normalised features and labels, checked and batched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.batching.shaped_plan import DrawnLengths, Integers
from halfstep.data.batching.unusable import Unusable
from halfstep.data.corpus.index.features import features_of
from halfstep.data.corpus.records import Utterance
from halfstep.data.features.augment import Augment, Changes
from halfstep.data.features.batch_augment import BatchChanges
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.filterbank import Filterbank
from halfstep.data.text.normaliser import Normaliser
from halfstep.decoding.ctc import frames_needed
from halfstep.models.subsampling import MIN_FRAMES, subsampled_length
from halfstep.recipes.common import normalising
from halfstep.recipes.common.recognition import ClipSet

SUBSAMPLING = 4
"""The number of feature frames in each of the model's output frames."""
UNPERTURBED = (1.0,)
"""The speeds of a data set without speed perturbation."""

_SUBSAMPLING_EDGE_FRAMES = 3  # its convolutions have no padding
_ORIGINAL_SPEED = 0  # an index into the speeds
DYNAMIC_RANGE = 18.0  # nats of power, or 78 dB
TYPICAL_DEVIATION = 3.0

CountT = TypeVar("CountT", int, NDArray[np.int32])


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
        features = features_of(utterances, cache, filterbank, speeds)
        super().__init__(utterances, features, normalising.normalised_texts(utterances, normaliser))
        self.augment: Augment | None = None
        self.augments_on_device = False
        """Leave the arithmetic to ``Batch.augmented``, which the loss function must then read."""
        self._encode: Callable[[str], list[int]] | None = None
        self._encoding: object = None

    def label(self, encode: Callable[[str], list[int]], encoding: object = None) -> None:
        """Say how a normalised text becomes labels. ``encoding`` is all that this depends on."""
        self._encode = encode
        self._encoding = encoding
        vars(self).pop("_frames_needed", None)

    def _labels(self, row: int) -> list[int]:
        assert self._encode is not None
        return self._encode(self.texts[row])

    @cached_property
    def _frames_needed(self) -> NDArray[np.int32]:
        """The output frames that each row's labels need. Under trust, ``example`` sees to that."""
        if self.trusts_durations:
            return np.broadcast_to(np.int32(1), len(self.utterances))

        def compute() -> NDArray[np.int32]:
            needed = np.zeros(len(self.utterances), np.int32)
            needed[self.row_array] = [frames_needed(self._labels(row)) for row in self.rows]
            return needed

        if self._encoding is None:
            return compute()
        return self.remembered("frames-needed", self._encoding, compute)

    def leave_out_unalignable(self) -> None:
        """Leave out the rows whose audio is too short for CTC to align their labels."""
        if self.trusts_durations:
            return
        rows = self.row_array
        frames = self.features.frames[rows, _ORIGINAL_SPEED]
        too_short = rows[frames < _min_frames(self._frames_needed[rows])].tolist()
        causes = {
            row: self._shortage(self._frames_needed[row], self.frames(row)) for row in too_short
        }
        self.leave_out({row: cause for row, cause in causes.items() if self._frames_needed[row]})

    def _shortage(self, needed: int, frames: int) -> str:
        seconds = frames / self.features.settings.frames_per_second
        given = subsampled_length(frames)
        return f"its text needs {needed} frames, but {seconds:.2f} s of audio give {given}"

    def draw_lengths(self, rng: np.random.Generator) -> DrawnLengths:
        """Draw each clip's speed and its frames after the change of tempo, for an epoch's plan."""
        rows = self.row_array
        min_frames = _min_frames(self._frames_needed[rows])
        speeds = rng.integers(len(self.features.speeds), size=len(rows))
        speeds[self.features.frames[rows, speeds] < min_frames] = _ORIGINAL_SPEED
        frames = self.features.frames[rows, speeds]
        choices = np.empty((len(rows), 2), np.int32)
        choices[:, 0] = speeds
        del speeds  # each loader's worker draws these too, for what may be millions of clips
        if self.augment:
            stretched = rng.uniform(-1, 1, len(rows))
            stretched *= self.augment.stretch
            stretched += 1
            stretched *= frames
            frames = np.maximum(np.rint(stretched, out=stretched).astype(np.int32), min_frames)
        choices[:, 1] = frames
        return DrawnLengths(
            frames=(frames - _SUBSAMPLING_EDGE_FRAMES) // SUBSAMPLING,
            frames_per_second=self.features.settings.frames_per_second / SUBSAMPLING,
            choices=choices,
        )

    def example(self, index: int, choice: Integers | None) -> Clip:
        """Make a clip, with the speed and the frames that ``draw_lengths`` chose, if it did."""
        row = self.rows[index]
        labels = self._labels(row)
        needed = frames_needed(labels)
        speed, new_frames = (
            (self._draw_speed(row, needed), None) if choice is None else choice.tolist()
        )
        features = _normalise(self._features_to_align(row, speed, needed))
        changes = None
        if self.augment:
            min_frames = _min_frames(needed)
            new_frames = new_frames and max(new_frames, min_frames)
            changes = self.augment.draw(features.shape, min_frames, new_frames)
            if not self.augments_on_device:
                features = changes.apply(features)
                changes = None
        return Clip(
            id=self.utterances[row].id,
            features=features,
            labels=labels,
            seconds=_augmented_length(features, changes) / self.features.settings.frames_per_second,
            changes=changes,
        )

    def _draw_speed(self, row: int, needed: int) -> int:
        """Pick one of the cached speeds, unless it leaves too few frames for the labels."""
        speed_count = len(self.features.speeds)
        if speed_count == 1:
            return _ORIGINAL_SPEED
        speed = np.random.randint(speed_count)
        return speed if subsampled_length(self.frames(row, speed)) >= needed else _ORIGINAL_SPEED

    def _features_to_align(self, row: int, speed: int, needed: int) -> Floats:
        """Give a row's features. Those of an index were not known to be long enough until now."""
        features = self.features.get(row, speed)
        if not self.checks_on_read:
            return features
        # The original speed decides, so that a clip is left out in all epochs or in none.
        spread = max(self.features.speeds) / min(self.features.speeds)
        if speed != _ORIGINAL_SPEED and len(features) < spread * _min_frames(needed):
            original = self._features_to_align(row, _ORIGINAL_SPEED, needed)
            return features if len(features) >= _min_frames(needed) else original
        if len(features) < _min_frames(needed):
            raise Unusable(self.utterances[row].id, self._shortage(needed, len(features)))
        return features


def _min_frames(output_frames: CountT) -> CountT:
    """Give the fewest feature frames that make so many output frames."""
    return SUBSAMPLING * output_frames + _SUBSAMPLING_EDGE_FRAMES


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
