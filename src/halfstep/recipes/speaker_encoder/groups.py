"""GE2E's examples: some crops of one speaker. The loss compares all such groups of a step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.corpus.recordings import Recordings
from halfstep.data.features.augment import spans
from halfstep.engine.loss import Loss
from halfstep.models.ge2e import SpeakerEncoder
from halfstep.runtime.cuda.transfer import send

_GAIN_NATS = 0.5


@dataclass(frozen=True)
class Group:
    id: str
    speaker: int
    mels: Floats
    """``(crops, frames, bands)``"""


@dataclass(frozen=True)
class Batch:
    """A part of a step, which sees all of it.

    The other groups are an array, not a tensor, so they stay on the host until they are needed,
    and do not count towards the part's size.
    """

    mels: Tensor
    """``(own groups, crops, frames, bands)``"""
    places: list[int]
    everyone: Floats
    speakers: list[int]
    ids: list[str]


def collate(groups: Sequence[Group], places: list[int]) -> Batch:
    everyone, speakers = np.stack([g.mels for g in groups]), [g.speaker for g in groups]
    own = torch.from_numpy(everyone[places])
    return Batch(own, places, everyone, speakers, [groups[at].id for at in places])


def halves(batch: Batch) -> list[Batch]:
    middle = len(batch.places) // 2
    parts = (slice(middle), slice(middle, None)) if middle else ()
    return [
        replace(batch, mels=batch.mels[p], places=batch.places[p], ids=batch.ids[p]) for p in parts
    ]


def loss(model: SpeakerEncoder, batch: Batch) -> Loss:
    """The whole step's loss, with the gradient that flows through this part's groups.

    The other groups are embedded again without one, no more at once than the part has. So the
    parts' gradients add up to the whole batch's, and no process waits for another.
    """
    own, device = len(batch.places), batch.mels.device

    def embedded(mels: Tensor) -> Tensor:
        embeddings: Tensor = model(mels.flatten(0, 1)).unflatten(0, mels.shape[:2])
        return embeddings

    others = sorted(set(range(len(batch.everyone))) - set(batch.places))
    with torch.no_grad():
        chunks = (batch.everyone[others[at : at + own]] for at in range(0, len(others), own))
        rest = [embedded(send(torch.from_numpy(chunk), device)) for chunk in chunks]
    speakers, share = (
        [batch.speakers[at] for at in (*batch.places, *others)],
        own / len(batch.everyone),
    )
    total = model.loss(torch.cat([embedded(batch.mels), *rest]), speakers, share)
    return Loss(total + (share - 1) * total.detach(), own * batch.mels.shape[1])


class Groups:
    """A speaker at another speed counts as another speaker."""

    def __init__(self, voices: Recordings, crops: int, frames: int, augments: bool) -> None:
        self.voices, self.crops, self.frames, self.augments = voices, crops, frames, augments
        by_name = defaultdict[str, list[int]](list)
        for row in voices.rows:
            by_name[voices.utterances[row].speaker or ""].append(row)
        self.names, self.rows = sorted(by_name), [by_name[name] for name in sorted(by_name)]
        # By the square root of a speaker's audio, so that one who talks for hours does not rule.
        amounts = np.array([sum(map(voices.frames, rows)) / (crops * frames) for rows in self.rows])
        counts = np.sqrt(amounts) * amounts.sum() / np.sqrt(amounts).sum()
        self.owners = np.repeat(np.arange(len(counts)), [math.ceil(count) for count in counts])
        self.speeds = len(voices.features.speeds)

    def __len__(self) -> int:
        return len(self.owners) * self.speeds

    def __getitem__(self, index: int) -> Group:
        at, speed = divmod(index, self.speeds)
        owner = int(self.owners[at])
        rows = np.resize(np.random.permutation(self.rows[owner]), self.crops)
        mels = np.stack([self._crop(row, speed) for row in rows.tolist()])
        if self.augments:
            mels += np.random.uniform(-_GAIN_NATS, _GAIN_NATS, (self.crops, 1, 1)).astype(
                np.float32
            )
            for crop in mels:
                for start, end in spans(2, self.frames // 6, self.frames):
                    crop[start:end] = crop.mean(axis=0)
        return Group(self.names[owner], owner * self.speeds + speed, mels)

    def _crop(self, row: int, speed: int) -> Floats:
        """A clip that is too short is repeated."""
        start = np.random.randint(max(self.voices.frames(row, speed) - self.frames, 0) + 1)
        mels = self.voices.features.get(row, speed, slice(start, start + self.frames))
        return mels if len(mels) == self.frames else np.resize(mels, (self.frames, mels.shape[1]))
