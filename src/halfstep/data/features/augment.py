"""Augmenting features. It draws from NumPy's global generator, which the loader seeds."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import Floats

SPEEDS = (1.0, 0.9, 1.1)
"""The factors of speed perturbation, the original first."""

_WARP_KNOTS = 4
_GAIN_KNOTS = 5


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

    def draw(
        self, shape: tuple[int, ...], min_frames: int = 1, new_frames: int | None = None
    ) -> "Changes":
        """Draw all that is random for a clip of ``(frames, bands)``.

        This is cheap, so a GPU can be left to apply the changes. ``new_frames`` sets the tempo.
        """
        frames, bands = shape
        tempo, *shifts = np.random.uniform(-1, 1, 3).tolist()
        if new_frames is None:
            new_frames = max(round(frames * (1 + self.stretch * tempo)), min_frames)
        times = np.arange(new_frames) * ((frames - 1) / max(new_frames - 1, 1))

        inner_knots = _knot_weights(bands, _WARP_KNOTS)[:, 1:3]  # the outermost bands stay put
        warped_bands = np.arange(bands) + (inner_knots @ shifts) * (self.warp * bands)
        knot_gains = np.random.normal(0, self.tilt, _GAIN_KNOTS)
        gains = (_knot_weights(bands, _GAIN_KNOTS) @ knot_gains).astype(np.float32)

        band_masks = random_masks(
            self.band_masks, widest=int(self.band_share * bands), length=bands
        )
        expected_masks = new_frames / 100 * self.time_masks_per_100_frames
        mask_count = int(expected_masks + np.random.random())  # rounded at random
        longest_mask = min(self.time_frames, new_frames // 5)
        time_masks = random_masks(mask_count, widest=longest_mask, length=new_frames)
        return Changes(
            times=times,
            bands=warped_bands,
            gains=gains,
            time_masks=time_masks,
            band_masks=band_masks,
        )


@dataclass(frozen=True)
class Changes:
    """One clip's augmentation."""

    times: NDArray[np.float64]
    """``(new frames,)``: the fractional frame of the clip that each new frame is read from."""
    bands: NDArray[np.float64]
    """``(bands,)``: the fractional band that each new band is read from."""
    gains: Floats
    """``(bands,)``, added to every frame."""
    time_masks: list[tuple[int, int]]
    band_masks: list[tuple[int, int]]

    def apply(self, features: Floats) -> Floats:
        """Turn ``(frames, bands)`` into a new array of ``(new frames, bands)``."""
        features = _rows_at(features, self.times)
        features = _rows_at(features.T, self.bands).T
        features += self.gains
        for start, end in self.band_masks:
            features[:, start:end] = 0
        for start, end in self.time_masks:
            features[start:end] = 0
        return features


@functools.cache
def _knot_weights(length: int, knots: int) -> NDArray[np.float64]:
    """Return ``(length, knots)`` weights that draw straight lines through values at even knots."""
    distances = np.linspace(0, knots - 1, length)[:, None] - np.arange(knots)
    return np.asarray(np.maximum(1 - np.abs(distances), 0))


def _rows_at(values: Floats, positions: NDArray[np.floating]) -> Floats:
    """Read rows at fractional indices, by linear interpolation."""
    below = positions.astype(np.intp)
    rows = values.take(below, axis=0, mode="clip")
    step = values.take(below + 1, axis=0, mode="clip")
    step -= rows
    step *= (positions - below).astype(np.float32)[:, None]
    rows += step
    return rows


def random_masks(count: int, widest: int, length: int) -> list[tuple[int, int]]:
    """Draw the starts and ends of ``count`` masks, each at most ``widest``, within ``length``."""
    masks = []
    for width_draw, start_draw in np.random.random((count, 2)).tolist():
        width = int(width_draw * (widest + 1))
        start = int(start_draw * (length - width + 1))
        masks.append((start, start + width))
    return masks
