"""The base of the data sets whose model takes waveforms, or computes its features from them."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from halfstep.data.audio.source import CUTTING_ADVICE
from halfstep.data.batching.shaped_plan import Integers
from halfstep.data.features import waveform
from halfstep.recipes.common.recognition import ClipSet


class DrawnSpeeds(NamedTuple):
    """Each clip's speed perturbation in one epoch."""

    indices: Integers
    """Into ``SPEEDS``."""
    samples: Integers
    """The most samples that the clip then has."""


class WaveformClips(ClipSet):
    """A data set whose cached features are waveforms, so that ``frames`` counts samples."""

    augments = False

    @cached_property
    def min_samples(self) -> Integers | int:
        """The fewest samples that a change of speed may leave of each clip."""
        return 0

    def draw_speeds(self, rng: np.random.Generator, max_samples: float) -> DrawnSpeeds:
        """Draw each clip's speed. Without augmentation, all keep their lengths."""
        samples = self.features.frames[self.row_array, 0].astype(np.int64)
        if not self.augments:
            return DrawnSpeeds(np.zeros_like(samples), samples)
        return DrawnSpeeds(*waveform.draw_speeds(rng, samples, self.min_samples, max_samples))

    def rows_over(self, max_seconds: float, model_name: str) -> dict[int, str]:
        """Give the rows that last longer than the model takes, each with that as its cause."""
        cause = f"it lasts over {model_name}'s limit of {max_seconds:g} s; {CUTTING_ADVICE}"
        is_long = np.asarray(self.seconds) > max_seconds
        return dict.fromkeys(self.row_array[is_long].tolist(), cause)
