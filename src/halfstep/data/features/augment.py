"""Augmenting features. It draws from NumPy's global generator, which the loader seeds."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import Floats

SPEEDS = (1.0, 0.9, 1.1)


@dataclass(frozen=True)
class Augment:
    """SpecAugment's masks (Park et al., 2019), after changes that mimic another speaker."""

    band_masks: int = 2
    band_share: float = 0.17
    """The widest band mask, as a share of the bands."""
    time_masks_per_100_frames: float = 1.0
    time_frames: int = 10
    """The longest time mask."""
    stretch: float = 0.15
    """The largest change of tempo. Unlike speed perturbation, it leaves the pitch alone."""
    warp: float = 0.04
    """The furthest that formants move, as a share of the bands."""
    tilt: float = 0.2
    """The spread of a smooth random gain over the bands, as of another microphone."""

    def draw(self, shape: tuple[int, ...], min_frames: int = 1) -> "Changes":
        """All that is random. It is cheap, so a GPU can be left the rest."""
        frames, bands = shape
        tempo, *shifts = np.random.uniform(-1, 1, 3).tolist()
        new = max(round(frames * (1 + self.stretch * tempo)), min_frames)
        times = np.arange(new) * ((frames - 1) / max(new - 1, 1))
        moved = np.arange(bands) + _hats(bands, 4)[:, 1:3] @ shifts * (self.warp * bands)
        gains = (_hats(bands, 5) @ np.random.normal(0, self.tilt, 5)).astype(np.float32)
        band_masks = spans(self.band_masks, int(self.band_share * bands), bands)
        count = int(new / 100 * self.time_masks_per_100_frames + np.random.random())
        time_masks = spans(count, min(self.time_frames, new // 5), new)
        return Changes(times, moved, gains, time_masks, band_masks)


@dataclass(frozen=True)
class Changes:
    """One clip's augmentation."""

    times: NDArray[np.float64]
    """Where in the clip each new frame lies. ``bands`` is the same across."""
    bands: NDArray[np.float64]
    gains: Floats
    time_masks: list[tuple[int, int]]
    band_masks: list[tuple[int, int]]

    def apply(self, features: Floats) -> Floats:
        features = _rows_at(_rows_at(features, self.times).T, self.bands).T
        features += self.gains
        for start, end in self.band_masks:
            features[:, start:end] = 0
        for start, end in self.time_masks:
            features[start:end] = 0
        return features


@functools.cache
def _hats(length: int, knots: int) -> NDArray[np.float64]:
    """``(length, knots)`` weights that draw straight lines through values at even knots."""
    distances = np.linspace(0, knots - 1, length)[:, None] - np.arange(knots)
    return np.asarray(np.maximum(1 - np.abs(distances), 0))


def _rows_at(values: Floats, places: NDArray[np.floating]) -> Floats:
    """Rows at fractional indices, by linear interpolation."""
    below = places.astype(np.intp)
    rows, step = values.take(below, 0, mode="clip"), values.take(below + 1, 0, mode="clip")
    step -= rows
    step *= (places - below).astype(np.float32)[:, None]
    rows += step
    return rows


def spans(count: int, widest: int, length: int) -> list[tuple[int, int]]:
    """Random starts and ends."""
    found = []
    for size, place in np.random.random((count, 2)).tolist():
        width = int(size * (widest + 1))
        start = int(place * (length - width + 1))
        found.append((start, start + width))
    return found
