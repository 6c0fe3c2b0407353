"""WaveRNN's examples: a few frames of mels, with the labels of their samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.corpus.records import Utterance
from halfstep.engine.options import RunOptions
from halfstep.models.wavernn import outputs
from halfstep.models.wavernn.model import MARGIN, WaveRnn, WaveRnnConfig
from halfstep.recipes.common.vocoder_clips import VocoderClips
from halfstep.recipes.wavernn.description import Description


@dataclass(frozen=True, kw_only=True)
class Crop:
    """One training example."""

    id: str
    mels: Floats
    """``(frames + 2 * MARGIN, bands)``, on the model's scale."""
    samples: Floats
    """``(frames * hop + 1,)``. The first is only an input, and the last only a target."""


@dataclass(frozen=True)
class Batch:
    """Crops of one length. Saved bad batches name this class, its module and its fields."""

    mels: Tensor
    """``(batch, frames + 2 * MARGIN, bands)``"""
    labels: Tensor
    """``(batch, frames * hop + 1)`` quantised samples."""
    ids: list[str]


class FixedCrops(NamedTuple):
    """A ``Batch`` as a CUDA graph takes it."""

    mels: Tensor
    labels: Tensor
    samples: Tensor
    """The number of samples that are predicted."""


def collate(crops: Sequence[Crop], config: WaveRnnConfig) -> Batch:
    """Make a batch, with the samples quantised as the model's output layer needs."""
    samples = torch.from_numpy(np.stack([crop.samples for crop in crops]))
    return Batch(
        mels=torch.from_numpy(np.stack([crop.mels for crop in crops])),
        labels=outputs.quantise(samples.double(), config.label_bits, config.is_companded),
        ids=[crop.id for crop in crops],
    )


def fixed_shapes(model: WaveRnn, batch: Batch) -> FixedCrops:
    """Take a batch's tensors as they are.

    All crops have one length, so the steps of a run differ by a row or two. That gives few shapes,
    and batch norm sees no padding.
    """
    rows, labels_per_row = batch.labels.shape
    return FixedCrops(batch.mels, batch.labels, torch.tensor(rows * (labels_per_row - 1)))


class Clips(VocoderClips[Crop]):
    """Utterances that a WaveRNN's crops are cut from."""

    def __init__(
        self, utterances: Sequence[Utterance], description: Description, options: RunOptions
    ) -> None:
        super().__init__(utterances, description.mels, options)
        self.description = description

    def crop(self, row: int, first_frame: int, frames: int) -> Crop:
        """Cut out some frames. Beyond the clip's ends are zeros, as they are in generation."""
        start = first_frame - MARGIN
        end = first_frame + frames + MARGIN
        mels = self.description.to_model_scale(self.mels_between(row, start, end))
        zeros_before = max(-start, 0)
        zeros_after = end - start - zeros_before - len(mels)
        mels = np.pad(mels, ((zeros_before, zeros_after), (0, 0)))

        hop = self.settings.hop
        samples = self.samples_between(row, first_frame * hop, (first_frame + frames) * hop + 1)
        return Crop(id=self.utterances[row].id, mels=mels, samples=samples)
