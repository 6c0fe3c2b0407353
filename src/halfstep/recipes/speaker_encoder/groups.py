"""GE2E's examples and loss. An example is a group: some crops of one speaker.

The loss compares all groups of a step with each other, so each micro-batch carries them all.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.order import NONE, Integers
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.features.augment import random_masks
from halfstep.engine.loss import Loss
from halfstep.models.ge2e import SpeakerEncoder
from halfstep.runtime.cuda.transfer import send

_MAX_GAIN_NATS = 0.5
_TIME_MASKS = 2
_CROP_TO_MASK_RATIO = 6


@dataclass(frozen=True)
class Group:
    """One training example."""

    id: str
    speaker: int
    mels: Floats
    """``(crops, frames, bands)``"""


@dataclass(frozen=True)
class Batch:
    """A micro-batch, with all groups of its step.

    Saved bad batches name this class, its module and its fields.
    """

    mels: Tensor
    """``(own groups, crops, frames, bands)``"""
    places: list[int]
    """The positions of its own groups among all of the step's."""
    everyone: Floats
    """``(all groups, crops, frames, bands)``. It is an array, not a tensor, so that it stays on the
    host until it is needed, and does not count towards the micro-batch's size."""
    speakers: list[int]
    """Of all groups."""
    ids: list[str]
    """Of its own groups."""


def collate(groups: Sequence[Group], places: list[int]) -> Batch:
    """Make the micro-batch of the groups at ``places``, from all groups of a step."""
    all_mels = np.stack([group.mels for group in groups])
    return Batch(
        mels=torch.from_numpy(all_mels[places]),
        places=places,
        everyone=all_mels,
        speakers=[group.speaker for group in groups],
        ids=[groups[place].id for place in places],
    )


def split_in_half(batch: Batch) -> list[Batch]:
    """Split a micro-batch in two, or give nothing if it has one group only."""
    middle = len(batch.places) // 2
    if middle == 0:
        return []
    return [
        replace(batch, mels=batch.mels[half], places=batch.places[half], ids=batch.ids[half])
        for half in (slice(middle), slice(middle, None))
    ]


class Inputs(NamedTuple):
    """What the loss reads of a ``Batch``."""

    mels: Tensor
    """``(own groups, crops, frames, bands)``"""
    others: tuple[Tensor, ...]
    """The other groups' mels, no more in one tensor than the micro-batch has of its own."""
    speakers: Tensor
    """Of its own groups, and then of the others."""
    crops: Tensor | int
    """The number of its own."""


def _inputs(batch: Batch) -> Inputs:
    """Put the micro-batch's own groups first. All but their mels is left on the host."""
    own_groups = len(batch.places)
    other_places = sorted(set(range(len(batch.everyone))) - set(batch.places))
    others = torch.from_numpy(batch.everyone[other_places])
    return Inputs(
        mels=batch.mels,
        others=others.split(own_groups) if other_places else (),
        speakers=torch.tensor([batch.speakers[place] for place in (*batch.places, *other_places)]),
        crops=own_groups * batch.mels.shape[1],
    )


def fixed_shapes(model: SpeakerEncoder, batch: Batch) -> Inputs:
    """Turn a batch into tensors for a CUDA graph.

    Nothing is padded: all groups have one size, so the steps of a run differ by a group or two.
    """
    inputs = _inputs(batch)
    return inputs._replace(crops=torch.tensor(inputs.crops))


def loss(model: SpeakerEncoder, batch: Batch | Inputs) -> Loss:
    """Compute the whole step's loss, with the gradient through this micro-batch's own groups.

    The other groups are embedded again without a gradient. So the micro-batches' gradients add up
    to the whole batch's, and no process waits for another.
    """
    inputs = batch if isinstance(batch, Inputs) else _inputs(batch)

    def embed(mels: Tensor) -> Tensor:
        """Turn ``(groups, crops, frames, bands)`` into ``(groups, crops, embedding)``."""
        crops = send(mels, batch.mels.device).flatten(0, 1)
        embeddings = model(crops, fixed_shapes=isinstance(batch, Inputs))
        return torch.unflatten(embeddings, 0, mels.shape[:2])

    with torch.no_grad():
        other_embeddings = [embed(mels) for mels in inputs.others]
    share = len(inputs.mels) / len(inputs.speakers)
    total = model.loss(torch.cat([embed(inputs.mels), *other_embeddings]), inputs.speakers, share)
    # This has the gradient of the total, but only its share of the value, so that values add up.
    own_total = total + (share - 1) * total.detach()
    return Loss(own_total, inputs.crops)


class Groups:
    """A data set of groups, which are drawn anew each time.

    A speaker at another speed counts as another speaker.
    """

    examples_name = "groups of crops"

    def __init__(self, voices: Recordings, crops: int, frames: int, augments: bool) -> None:
        """Make groups of ``crops`` crops, each of ``frames`` frames."""
        self._voices = voices
        self._crops = crops
        self._frames = frames
        self._augments = augments
        self._speed_count = len(voices.features.speeds)

        rows_by_name: dict[str, list[int]] = defaultdict(list)
        for row in voices.rows:
            rows_by_name[voices.utterances[row].speaker or ""].append(row)
        self._names = sorted(rows_by_name)
        self._speaker_rows = [rows_by_name[name] for name in self._names]
        self._group_speakers = np.repeat(np.arange(len(self._names)), self._groups_per_speaker())

    def _groups_per_speaker(self) -> list[int]:
        """Share an epoch among the speakers, by the square root of the audio that each has.

        So one who talks for hours does not dominate.
        """
        frame_counts = [sum(map(self._voices.frames, rows)) for rows in self._speaker_rows]
        group_frames = self._crops * self._frames
        amounts = np.array([frames / group_frames for frames in frame_counts])
        counts = np.sqrt(amounts) * amounts.sum() / np.sqrt(amounts).sum()
        return [math.ceil(count) for count in counts]

    @property
    def identity(self) -> str:
        """A fingerprint of the utterances and their speakers, whose change stops a resume."""
        labels = ascii([self._names, self._speaker_rows])
        return self._voices.identity + hashlib.sha256(labels.encode()).hexdigest()

    def origins(self) -> tuple[Recordings, Integers]:
        """Give the recordings, of which no group has one of its own."""
        return self._voices, np.full(len(self), NONE, np.int32)

    def __len__(self) -> int:
        return len(self._group_speakers) * self._speed_count

    def __getitem__(self, index: int) -> Group:
        group_index, speed = divmod(index, self._speed_count)
        speaker = int(self._group_speakers[group_index])
        # A speaker with too few utterances has some of them twice.
        rows = np.resize(np.random.permutation(self._speaker_rows[speaker]), self._crops)
        mels = np.stack([self._random_crop(row, speed) for row in rows.tolist()])
        if self._augments:
            self._augment(mels)
        return Group(
            id=self._names[speaker], speaker=speaker * self._speed_count + speed, mels=mels
        )

    def _random_crop(self, row: int, speed: int) -> Floats:
        """Cut ``(frames, bands)`` out of a clip, which is repeated if it is too short."""
        last_start = max(self._voices.frames(row, speed) - self._frames, 0)
        start = np.random.randint(last_start + 1)
        mels = self._voices.features.get(row, speed, slice(start, start + self._frames))
        if len(mels) == self._frames:
            return mels
        return np.resize(mels, (self._frames, mels.shape[1]))

    def _augment(self, mels: Floats) -> None:
        """Give each crop a random gain and time masks, in place."""
        gains = np.random.uniform(-_MAX_GAIN_NATS, _MAX_GAIN_NATS, (self._crops, 1, 1))
        mels += gains.astype(np.float32)
        longest_mask = self._frames // _CROP_TO_MASK_RATIO
        for crop in mels:
            for start, end in random_masks(_TIME_MASKS, longest_mask, self._frames):
                crop[start:end] = crop.mean(axis=0)
