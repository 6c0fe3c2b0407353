"""A Tacotron's batch in fixed shapes, with its lengths as tensors, for a CUDA graph."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfstep.models.tacotron.synthesizer import Synthesizer
from halfstep.recipes.tacotron.clips import Batch
from halfstep.runtime.cuda import shapes
from halfstep.runtime.cuda.fixed_shapes import pad_to

_SYMBOLS_PER_FRAME = 0.25
_EXTRA_SYMBOLS = 8
"""With these two, the texts of nearly all batches fit: a fast 20 symbols a second, at 80 frames."""
_SYMBOL_MULTIPLE = 16


@dataclass(frozen=True)
class FixedInputs:
    """The tensors of a ``Batch``, padded. The rows that were added have lengths of 0."""

    text: Tensor
    text_lengths: Tensor
    mels: Tensor
    lengths: Tensor
    speakers: Tensor | None
    r: int
    """The model's reduction factor. The pass depends on it, so each value needs its own graphs."""


def fix_shapes(model: Synthesizer, batch: Batch) -> FixedInputs:
    """Pad a batch to few shapes. The symbols follow from the frames, or there would be many."""
    rows = shapes.fixed_rows(len(batch.lengths))
    frames = shapes.fixed_length(max(batch.lengths))
    usual_symbols = math.ceil(_SYMBOLS_PER_FRAME * frames) + _EXTRA_SYMBOLS
    usual_symbols = shapes.round_up(usual_symbols, _SYMBOL_MULTIPLE)
    symbols = shapes.fixed_count(max(batch.text_lengths), usual_symbols)
    return FixedInputs(
        text=pad_to(batch.text, rows, symbols),
        text_lengths=_padded_lengths(batch.text_lengths, rows),
        mels=pad_to(batch.mels, rows, frames, value=model.silence),
        lengths=_padded_lengths(batch.lengths, rows),
        speakers=None if batch.speakers is None else pad_to(batch.speakers, rows),
        r=model.r,
    )


def _padded_lengths(lengths: list[int], rows: int) -> Tensor:
    padded = np.zeros(rows, np.int64)
    padded[: len(lengths)] = lengths
    return torch.from_numpy(padded)
