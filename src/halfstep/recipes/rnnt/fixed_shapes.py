"""A transducer's batch in fixed shapes. Unlike CTC, it pays for each padded label at each frame."""

import math
from dataclasses import replace

import numpy as np
from torch import nn

from halfstep.recipes.conformer import fixed_shapes as conformer
from halfstep.recipes.conformer.clips import Batch, Clips
from halfstep.recipes.conformer.recogniser import ConformerRecogniser
from halfstep.runtime.cuda.shapes import fixed_count

_SAMPLED_CLIPS = 1000
_DENSE_QUANTILE = 0.99
_MOST_SPEED_UP = 1.3
"""By speed perturbation and a change of tempo together."""
_SPARE_LABELS = 8


def usual_labels_per_frame(clips: Clips, recogniser: ConformerRecogniser) -> float:
    """Find a rate that nearly all batches stay under, from an even sample of the clips."""
    rates = []
    for row in clips.row_array[:: len(clips) // _SAMPLED_CLIPS + 1].tolist():
        labels = recogniser.units.encode(clips.texts[row])
        frames = max(clips.seconds_of(row) / recogniser.backbone.frame_seconds, 1)
        rates.append(max(len(labels) - _SPARE_LABELS, 0) / frames)
    return _MOST_SPEED_UP * float(np.quantile(rates, _DENSE_QUANTILE))


def fixed_shapes(model: nn.Module, batch: Batch, labels_per_frame: float) -> conformer.PaddedBatch:
    """Pad a batch as the Conformer does, but its labels only to what is usual for its length."""
    padded = conformer.fixed_shapes(model, batch)
    usual = math.ceil(labels_per_frame * padded.lengths.time) + _SPARE_LABELS
    units = fixed_count(batch.labels.shape[1], usual)
    return replace(padded, labels=padded.labels[:, :units].contiguous())
