"""Sequences of different lengths as one tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def pad_and_stack(
    rows: Sequence[Any], dtype: torch.dtype | None = None, fill: float = 0, min_length: int = 1
) -> Tensor:
    """Pad ``rows`` with ``fill`` and stack them to ``(len(rows), longest, ...)``.

    The second dimension is at least ``min_length`` long. Without ``dtype``, it is the first row's.
    """
    first = np.asarray(rows[0])
    numpy_dtype = first.dtype if dtype is None else torch.empty(0, dtype=dtype).numpy().dtype
    length = max(min_length, *map(len, rows))
    padded = np.full((len(rows), length, *first.shape[1:]), fill, numpy_dtype)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return torch.from_numpy(padded)
