"""A clip and a batch, as every kind of model has them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import pad_and_stack
from halfstep.runtime.cuda.fixed_shapes import pad_to
from halfstep.runtime.cuda.shapes import fixed_length, fixed_rows

_MASKED_SHARE_OF_TIME = 0.05
_TIME_MASK_SECONDS = 0.2
_BAND_MASKS = 2
_WIDEST_BAND_MASK = 0.15


@dataclass(frozen=True)
class Clip:
    """One utterance."""

    id: str
    samples: Floats
    labels: Sequence[int]
    """All the tokens that the loss scores. There are none if only its words are wanted."""
    seconds: float
    language: str | None = None
    """As the user or the list spells it."""
    mask_seed: int | None = None
    """With augmentation, the seed of its SpecAugment masks."""


@dataclass(frozen=True)
class Batch:
    """Padded clips."""

    inputs: dict[str, Tensor]
    """Keyword arguments of the model's ``forward``, each ``(rows, ...)``."""
    labels: Tensor
    """``(rows, tokens)``, padded with zeros."""
    label_lengths: Tensor
    """``(rows,)``"""
    sample_counts: Tensor
    """``(rows,)``"""
    ids: list[str]
    seconds: list[float]

    @classmethod
    def of(cls, clips: Sequence[Clip], inputs: Mapping[str, Tensor]) -> Self:
        """Put the clips' labels beside the model's inputs for them."""
        return cls(
            inputs=dict(inputs),
            labels=pad_and_stack([clip.labels for clip in clips], torch.long),
            label_lengths=torch.tensor([len(clip.labels) for clip in clips]),
            sample_counts=torch.tensor([len(clip.samples) for clip in clips]),
            ids=[clip.id for clip in clips],
            seconds=[clip.seconds for clip in clips],
        )

    def labels_padded_with(self, value: int) -> Tensor:
        """Give the labels with another value in their padding."""
        places = torch.arange(self.labels.shape[1], device=self.labels.device)
        return self.labels.masked_fill(places >= self.label_lengths[:, None], value)

    def fixed_frames(self, sample_rate: int, frame_samples: int) -> int:
        """Give the frames that a CUDA graph has for the longest clip."""
        return fixed_length(round(max(self.seconds) * sample_rate) // frame_samples + 1)

    def padded_to(self, input_frames: int, tokens: int) -> "Batch":
        """Pad the batch to these sizes, and with filler rows, for a CUDA graph."""
        rows = fixed_rows(len(self.ids))
        return Batch(
            inputs={name: pad_to(each, rows, input_frames) for name, each in self.inputs.items()},
            labels=pad_to(self.labels, rows, tokens),
            label_lengths=pad_to(self.label_lengths, rows),
            sample_counts=pad_to(self.sample_counts, rows),
            ids=[],
            seconds=[],
        )


@dataclass(frozen=True)
class SeparateClips:
    """A batch of one for each clip, for a model whose output changes with padding."""

    batches: list[Batch]
    ids: list[str]
    seconds: list[float]

    @classmethod
    def of(cls, clips: Sequence[Clip], collate: Callable[[Sequence[Clip]], Batch]) -> Self:
        """Collate each clip by itself."""
        return cls(
            batches=[collate([clip]) for clip in clips],
            ids=[clip.id for clip in clips],
            seconds=[clip.seconds for clip in clips],
        )


def stacked(rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join inputs of one row each, and pad the end of each of their axes with zeros."""
    inputs = {}
    for name in rows[0]:
        tensors = [row[name] for row in rows]
        sizes = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
        largest = list(sizes)
        inputs[name] = torch.cat([pad_to(tensor, *largest) for tensor in tensors])
    return inputs


def with_masks(features: Tensor, clip: Clip) -> Tensor:
    """Apply SpecAugment to a clip's ``(frames, bands)``, or mask spans of its ``(samples,)``."""
    if clip.mask_seed is None:
        return features
    rng = np.random.default_rng(clip.mask_seed)
    masked = features.clone()
    fill = features.mean()
    frames = len(features)
    span = round(_TIME_MASK_SECONDS * frames / clip.seconds)
    if 0 < 2 * span < frames:
        count = int(_MASKED_SHARE_OF_TIME * frames / span + rng.random())
        for start in rng.integers(frames - span, size=count):
            masked[start : start + span] = fill
    if features.ndim == 2:
        bands = features.shape[1]
        for width in rng.integers(int(_WIDEST_BAND_MASK * bands) + 1, size=_BAND_MASKS):
            start = rng.integers(bands - width + 1)
            masked[:, start : start + width] = fill
    return masked
