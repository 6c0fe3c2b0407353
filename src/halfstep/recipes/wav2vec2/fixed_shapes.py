"""A batch of wav2vec2's in fixed shapes, so that its whole pass can be one CUDA graph."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfstep.data.features import batch_waveform
from halfstep.models.wav2vec2.model import Layout, PackedCtcModel
from halfstep.recipes.wav2vec2.clips import Batch
from halfstep.runtime.cuda.fixed_shapes import FixedBatch, pad_to
from halfstep.runtime.cuda.shapes import round_up


@dataclass(frozen=True, kw_only=True)
class PaddedBatch:
    """What the loss function reads of a ``Batch``, with tensors in place of its lists."""

    waves: Tensor
    lengths: Layout
    masks: dict[str, Tensor]
    labels: Tensor
    label_lengths: Tensor
    """``(rows,)``, with 0 for a filler row."""
    perturbations: Tensor | None
    samples: int
    """The length of the waveforms after the perturbations."""

    @property
    def label_count(self) -> Tensor:
        """The number of real labels."""
        return self.label_lengths.sum()


def fixed_shapes(model: PackedCtcModel, batch: Batch) -> FixedBatch:
    """Pad a batch, and draw its layerdrop. All its sizes follow from those of its packing."""
    layout, unused = model.fixed_layout(batch.lengths)
    rows = layout.packing.batch
    time = layout.packing.time
    samples = model.padded_samples(layout)

    source_samples = samples
    perturbations = None
    if batch.perturbations is not None:
        source_samples = batch_waveform.source_length(samples)
        perturbations = pad_to(batch.perturbations, rows)
    masks = {}
    if batch.masks:
        masks["time"] = pad_to(batch.masks["time"], rows, time)
        masks["channels"] = pad_to(batch.masks["channels"], rows)
    label_lengths = np.zeros(rows, np.int64)
    label_lengths[: len(batch.label_lengths)] = batch.label_lengths
    padded = PaddedBatch(
        waves=pad_to(batch.waves, rows, source_samples),
        lengths=layout,
        masks=masks,
        labels=pad_to(batch.labels, rows, round_up(max(batch.label_lengths), time)),
        label_lengths=torch.from_numpy(label_lengths),
        perturbations=perturbations,
        samples=samples,
    )
    return FixedBatch(padded, unused)
