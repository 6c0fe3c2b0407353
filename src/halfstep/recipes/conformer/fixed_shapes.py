"""A Conformer's batch in fixed shapes, so that its whole pass can be one CUDA graph."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from halfstep.data.features.batch_augment import BatchChanges
from halfstep.models.subsampling import input_length, subsampled_length
from halfstep.ops.packing import Packing
from halfstep.recipes.conformer.clips import Batch
from halfstep.runtime.cuda.fixed_shapes import pad_to
from halfstep.runtime.cuda.shapes import round_up

_MOST_SHORTENING = 1.5
"""More than augmentation shortens a clip by. Its input then has one size for each output size."""


@dataclass(frozen=True)
class PaddedBatch:
    """What a loss function reads of a ``Batch``, with tensors in place of its lists."""

    features: Tensor
    """``(rows, frames, bands)``"""
    lengths: Packing
    """The subsampled lengths, as the model takes them."""
    labels: Tensor
    """``(rows, units)``"""
    label_lengths: Tensor
    """``(rows,)``, with 0 for a filler row."""
    changes: BatchChanges | None

    @property
    def augmented(self) -> Tensor:
        """The features with any pending augmentation applied."""
        return self.changes.apply(self.features) if self.changes else self.features

    @property
    def label_count(self) -> Tensor:
        """The number of real labels."""
        return self.label_lengths.sum()


def fixed_shapes(model: nn.Module, batch: Batch) -> PaddedBatch:
    """Pad a batch. All its sizes follow from those of its packing."""
    packing = Packing.fixed([subsampled_length(length) for length in batch.lengths])
    rows = packing.batch
    frames = input_length(packing.time)  # up to three later frames are never read
    changes = None
    if batch.changes:
        changes = batch.changes.padded(rows, frames)
        frames = round_up(batch.features.shape[1], round(_MOST_SHORTENING * frames))
    units = round_up(batch.labels.shape[1], packing.time)  # CTC cannot align more than ``time``
    filler_lengths = [0] * (rows - len(batch.label_lengths))
    return PaddedBatch(
        features=pad_to(batch.features, rows, frames),
        lengths=packing,
        labels=pad_to(batch.labels, rows, units),
        label_lengths=torch.tensor(batch.label_lengths + filler_lengths),
        changes=changes,
    )
