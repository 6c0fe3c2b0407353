"""Augmenting features. It draws from NumPy's global generator, which the loader seeds."""

from dataclasses import dataclass

import numpy as np

from halfstep.data.audio import Floats

SPEEDS = (1.0, 0.9, 1.1)


@dataclass(frozen=True)
class SpecAugment:
    """Park et al.'s masks, on mean-normalised features. Longer clips get more time masks."""

    band_masks: int = 2
    band_share: float = 0.17
    """The widest band mask, as a share of the bands."""
    time_masks_per_100_frames: float = 1.0
    time_frames: int = 10
    """The longest time mask."""

    def __call__(self, features: Floats) -> Floats:
        """Masks ``(frames, bands)`` in place."""
        frames, bands = features.shape
        for start, end in _spans(self.band_masks, int(self.band_share * bands), bands):
            features[:, start:end] = 0
        count = int(frames / 100 * self.time_masks_per_100_frames + np.random.random())
        for start, end in _spans(count, min(self.time_frames, frames // 5), frames):
            features[start:end] = 0
        return features


def _spans(count: int, widest: int, length: int) -> list[tuple[int, int]]:
    draws = np.random.random((count, 2)).tolist()
    widths = [int(draw * (widest + 1)) for draw, _ in draws]
    starts = [int(draw * (length - w + 1)) for (_, draw), w in zip(draws, widths, strict=True)]
    return [(start, start + width) for start, width in zip(starts, widths, strict=True)]
