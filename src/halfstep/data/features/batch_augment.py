"""Augmenting a padded batch on whichever device it is, with the draws that the loader made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.audio import Floats
from halfstep.data.batching.padding import stacked
from halfstep.data.features.augment import Changes


@dataclass(frozen=True)
class BatchChanges:
    """The twin of ``Changes``.

    ``times`` and ``bands`` are ``(batch, places, 4)``: the two places to read, the second's
    weight, and 0 for a mask or for padding.
    """

    times: Tensor
    bands: Tensor
    gains: Tensor

    @classmethod
    def of(cls, clips: Sequence[tuple[Changes, int]], least: int = 1) -> Self:
        """From each clip's changes and its frames before them. It is at least ``least`` long."""
        times = [_readings(c.times, frames, c.time_masks) for c, frames in clips]
        bands = [_readings(c.bands, len(c.bands), c.band_masks) for c, _ in clips]
        return cls(
            stacked(times, least=least), stacked(bands), stacked([c.gains for c, _ in clips])
        )

    def apply(self, features: Tensor) -> Tensor:
        """``(batch, frames, bands)``"""
        times, bands = self.times[:, :, None], self.bands[:, None]
        for dim, readings in ((1, times), (2, bands)):
            shape = [*features.shape[:dim], -1, *features.shape[dim + 1 :]]
            places = readings[..., :2].long().unbind(3)
            below, above = (features.gather(dim, place.expand(shape)) for place in places)
            features = torch.lerp(below, above, readings[..., 2])
        return (features + self.gains[:, None]) * (times[..., 3] * bands[..., 3])


def _readings(places: NDArray[np.float64], length: int, masks: list[tuple[int, int]]) -> Floats:
    below, kept = places.astype(np.intp), np.ones(len(places))
    for start, end in masks:
        kept[start:end] = 0
    pair = np.clip([below, below + 1], 0, length - 1)
    return np.stack([*pair, places - below, kept], 1, dtype=np.float32)
