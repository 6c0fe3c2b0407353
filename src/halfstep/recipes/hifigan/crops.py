"""HiFi-GAN's examples: some frames of log-mels, with the samples around them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from halfstep.data.audio import Floats
from halfstep.data.corpus.records import Utterance
from halfstep.engine.options import RunOptions
from halfstep.recipes.common.vocoder_clips import VocoderClips
from halfstep.recipes.hifigan.description import Description


class Crop(NamedTuple):
    """One training example. Its fields are a row of the ``Batch``'s."""

    id: str
    mels: Floats
    signal: Floats


@dataclass(frozen=True)
class Batch:
    """Crops of one length. Saved bad batches name this class, its module and its fields."""

    mels: Tensor
    """``(batch, bands, frames)`` natural logarithms."""
    signal: Tensor
    """``(batch, frames * hop + window)``: the samples to generate, and half a window each side."""
    ids: list[str]


class FixedCrops(NamedTuple):
    """A ``Batch`` as a CUDA graph takes it."""

    mels: Tensor
    signal: Tensor


def collate(crops: Sequence[Crop]) -> Batch:
    """Make a batch."""
    return Batch(
        mels=torch.from_numpy(np.stack([crop.mels for crop in crops])),
        signal=torch.from_numpy(np.stack([crop.signal for crop in crops])),
        ids=[crop.id for crop in crops],
    )


def fixed_shapes(model: nn.Module, batch: Batch) -> FixedCrops:
    """Take a batch's tensors as they are: the steps of a run differ only by a row or two."""
    return FixedCrops(batch.mels, batch.signal)


class Clips(VocoderClips[Crop]):
    """Utterances that a HiFi-GAN's crops are cut from."""

    def __init__(
        self, utterances: Sequence[Utterance], description: Description, options: RunOptions
    ) -> None:
        super().__init__(utterances, description.mels, options)
        self.description = description
        self._silence = description.to_logs(self.settings(np.zeros(1, np.float32))).item(0)

    def crop(self, row: int, first_frame: int, frames: int) -> Crop:
        """Cut out some frames. Beyond the clip's ends is silence."""
        mels = self.description.to_logs(self.mels_between(row, first_frame, first_frame + frames))
        mels = np.pad(mels, ((0, frames - len(mels)), (0, 0)), constant_values=self._silence)
        hop = self.settings.hop
        window = self.settings.window
        start = first_frame * hop - self.description.delay - window // 2
        signal = self.samples_between(row, start, start + frames * hop + window)
        return Crop(self.utterances[row].id, np.ascontiguousarray(mels.T), signal)
