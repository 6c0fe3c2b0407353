"""A speaker encoder's features: levelled, without silence, as logarithms of mel powers."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from halfstep.data.audio import Floats
from halfstep.data.features import mel

_LEVEL_DBFS = -30
_TRIM_WINDOW = 480
_BELOW_PEAK_DB, _ABOVE_FLOOR_DB, _ALWAYS_WITHIN_DB = 40, 6, 20


def without_silence(samples: Floats) -> Floats:
    """SV2TTS's smoothing of decisions on 30 ms windows, which here are made by their energy."""
    windows = samples[: len(samples) // _TRIM_WINDOW * _TRIM_WINDOW].reshape(-1, _TRIM_WINDOW)
    if len(windows) < 8:
        return samples
    levels = 10 * np.log10(windows.var(axis=1) + 1e-12)
    floor, peak = np.percentile(levels, [5, 98])
    threshold = np.clip(floor + _ABOVE_FLOOR_DB, peak - _BELOW_PEAK_DB, peak - _ALWAYS_WITHIN_DB)
    is_speech = np.convolve(levels >= threshold, np.ones(8))[4:-3] > 4
    is_kept = np.convolve(is_speech, np.ones(7), "same") > 0
    return windows[is_kept].ravel() if is_kept.any() else samples


@dataclass(frozen=True)
class VoiceFeatures:
    sample_rate: ClassVar[int] = 16000
    bands: ClassVar[int] = 40
    frames_per_second: ClassVar[float] = 100
    stored_as: ClassVar[type] = np.float16

    def __call__(self, samples: Floats) -> Floats:
        level = np.sqrt(np.square(samples).sum() / max(len(samples), 1))
        gain = max(10 ** (_LEVEL_DBFS / 20) / (level + 1e-9), 1)
        return self.of_speech(without_silence(samples * np.float32(gain)))

    def of_speech(self, samples: Floats) -> Floats:
        bank = mel.filters(self.sample_rate, 400, self.bands, 0.0, 8000.0)
        logs: Floats = np.log(np.maximum(mel.spectrogram(samples, bank, 400, 160, 2), 1e-12))
        return logs
