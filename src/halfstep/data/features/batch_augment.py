"""Augmenting a padded batch on whichever device it is, with the draws that the loader made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.features.augment import Changes
from halfstep.runtime.cuda.fixed_shapes import pad_to

# A reading says how to make one output frame or band. Its four columns are:
_SOURCES = slice(0, 2)  # the two neighbouring input indices
_WEIGHT = 2  # the weight of the second
_KEPT = 3  # 1, or 0 for a mask or for padding


@dataclass(frozen=True)
class BatchChanges:
    """The ``Changes`` of a batch as tensors. ``Changes.apply`` is its reference implementation."""

    times: Tensor
    """``(batch, new frames, 4)`` readings."""
    bands: Tensor
    """``(batch, bands, 4)`` readings."""
    gains: Tensor
    """``(batch, bands)``."""

    @classmethod
    def of(cls, clips: Sequence[tuple[Changes, int]], min_length: int = 1) -> Self:
        """Collate each clip's changes, given with its number of frames before them.

        The result is padded to at least ``min_length`` frames.
        """
        times = []
        bands = []
        gains = []
        for changes, frames in clips:
            times.append(_readings(changes.times, frames, changes.time_masks))
            bands.append(_readings(changes.bands, len(changes.bands), changes.band_masks))
            gains.append(changes.gains)
        return cls(
            times=pad_and_stack(times, min_length=min_length),
            bands=pad_and_stack(bands),
            gains=pad_and_stack(gains),
        )

    def padded(self, rows: int, frames: int) -> "BatchChanges":
        """Give the changes for so many rows and new frames. What is added comes out as zeros."""
        return BatchChanges(
            times=pad_to(self.times, rows, frames),
            bands=pad_to(self.bands, rows),
            gains=pad_to(self.gains, rows),
        )

    def apply(self, features: Tensor) -> Tensor:
        """Turn ``(batch, frames, bands)`` into ``(batch, new frames, bands)``."""
        times = self.times[:, :, None]
        bands = self.bands[:, None]
        features = _interpolate(features, times, dim=1)
        features = _interpolate(features, bands, dim=2)
        return (features + self.gains[:, None]) * (times[..., _KEPT] * bands[..., _KEPT])


def _interpolate(features: Tensor, readings: Tensor, dim: int) -> Tensor:
    shape = list(features.shape)
    shape[dim] = -1
    below, above = readings[..., _SOURCES].long().unbind(3)
    return torch.lerp(
        features.gather(dim, below.expand(shape)),
        features.gather(dim, above.expand(shape)),
        readings[..., _WEIGHT],
    )


def _readings(positions: NDArray[np.float64], length: int, masks: list[tuple[int, int]]) -> Floats:
    """Return ``(len(positions), 4)`` readings from an axis of ``length``."""
    below = positions.astype(np.intp)
    kept = np.ones(len(positions))
    for start, end in masks:
        kept[start:end] = 0
    sources = np.clip([below, below + 1], 0, length - 1)
    return np.stack([*sources, positions - below, kept], axis=1, dtype=np.float32)
