"""A batch of clips, and the same in fixed shapes for a CUDA graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.features.mel_settings import MelSettings
from halfstep.models.vits import Vits
from halfstep.runtime.cuda import shapes
from halfstep.runtime.cuda.fixed_shapes import pad_to

_MARGIN_FRAMES = 2
"""Of silence after the longest clip, so that no clip's last windows depend on its batch."""
_FRAME_MULTIPLE = 64
_SYMBOLS_PER_FRAME = 0.75
"""With a pad after each, that is 23 letters a second at 16,000 Hz, which is very fast speech."""


@dataclass(frozen=True, kw_only=True)
class Clip:
    """One training example."""

    id: str
    symbol_ids: Sequence[int]
    samples: Floats
    """``(frames * hop,)``"""
    frames: int
    first_frame: int
    """Of the slice that the decoder is trained on."""
    speaker: int
    seconds: float


class Numbers(NamedTuple):
    """A ``(batch,)`` tensor for each of a clip's whole numbers."""

    symbols: Tensor
    frames: Tensor
    first_frames: Tensor
    speakers: Tensor


class Inputs(NamedTuple):
    """A batch's tensors."""

    text: Tensor
    """``(batch, symbols)`` ids."""
    samples: Tensor
    """``(batch, frames * hop)``"""
    numbers: Tensor
    """``(batch, 4)``: the ``Numbers`` in one tensor, as each costs a GPU's host some calls."""


@dataclass(frozen=True)
class Batch:
    """Padded clips, as in ``Inputs``. Saved bad batches name this class and its fields."""

    text: Tensor
    samples: Tensor
    numbers: Tensor
    ids: list[str]
    seconds: list[float]


def numbers_of(batch: Batch | Inputs) -> Numbers:
    """Name the columns of a batch's ``numbers``."""
    return Numbers(*batch.numbers.unbind(1))


def collate(clips: Sequence[Clip], mels: MelSettings) -> Batch:
    """Make a batch."""
    length = (max(clip.frames for clip in clips) + _MARGIN_FRAMES) * mels.hop
    numbers = [
        [len(clip.symbol_ids), clip.frames, clip.first_frame, clip.speaker] for clip in clips
    ]
    return Batch(
        text=pad_and_stack([clip.symbol_ids for clip in clips], torch.long),
        samples=pad_and_stack([clip.samples for clip in clips], min_length=length),
        numbers=torch.tensor(numbers),
        ids=[clip.id for clip in clips],
        seconds=[clip.seconds for clip in clips],
    )


def fixed_frames(frames: int) -> int:
    """Give the length that a clip is padded to. There are few, since each costs two graphs."""
    return shapes.bucketed_size(frames + _MARGIN_FRAMES, _FRAME_MULTIPLE)


def fix_shapes(model: Vits, batch: Batch) -> Inputs:
    """Pad a batch to few shapes. Its rows stay, as an epoch's plan gives each length one number."""
    rows = len(batch.ids)
    hop = model.config.hop
    frames = fixed_frames(batch.samples.shape[1] // hop - _MARGIN_FRAMES)
    symbols = shapes.fixed_count(batch.text.shape[1], usual=math.ceil(_SYMBOLS_PER_FRAME * frames))
    return Inputs(
        text=pad_to(batch.text, rows, symbols),
        samples=pad_to(batch.samples, rows, frames * hop),
        numbers=batch.numbers,
    )
