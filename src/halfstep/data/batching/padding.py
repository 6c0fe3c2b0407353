"""Sequences of different lengths as one tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def stacked(
    rows: Sequence[Any], dtype: torch.dtype | None = None, fill: float = 0, least: int = 1
) -> Tensor:
    """``(len(rows), longest, ...)``, at least ``least`` long, with ``fill`` after each row."""
    first = np.asarray(rows[0])
    kind = first.dtype if dtype is None else torch.empty(0, dtype=dtype).numpy().dtype
    out = np.full((len(rows), max(least, *map(len, rows)), *first.shape[1:]), fill, kind)
    for number, row in enumerate(rows):
        out[number, : len(row)] = row
    return torch.from_numpy(out)
