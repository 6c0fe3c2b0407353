"""A speaker encoder's features: levelled, without silence, as logarithms of mel powers."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from halfstep.data.audio import Floats
from halfstep.data.features import mel

LEVEL_DBFS = -30
FFT_SAMPLES = 400
HOP_SAMPLES = 160
POWER_FLOOR = 1e-12

# Voice activity is decided for windows of 30 ms, and then smoothed as SV2TTS does.
VAD_WINDOW_SAMPLES = 480
VOTING_WINDOWS = 8
DILATION_WINDOWS = 7
# The threshold lies a little above the noise floor, but between two distances from the peak.
FLOOR_AND_PEAK_PERCENTILES = (5, 98)
ABOVE_FLOOR_DB = 6
MAX_BELOW_PEAK_DB = 40
MIN_BELOW_PEAK_DB = 20


def without_silence(samples: Floats) -> Floats:
    """Remove the long pauses from ``(samples,)``, which are told by their energy."""
    window_count = len(samples) // VAD_WINDOW_SAMPLES
    if window_count < VOTING_WINDOWS:
        return samples
    windows = samples[: window_count * VAD_WINDOW_SAMPLES].reshape(-1, VAD_WINDOW_SAMPLES)
    levels = 10 * np.log10(windows.var(axis=1) + POWER_FLOOR)
    floor, peak = np.percentile(levels, FLOOR_AND_PEAK_PERCENTILES)
    threshold = np.clip(floor + ABOVE_FLOOR_DB, peak - MAX_BELOW_PEAK_DB, peak - MIN_BELOW_PEAK_DB)

    half = VOTING_WINDOWS // 2
    votes = np.convolve(levels >= threshold, np.ones(VOTING_WINDOWS))[half : half + window_count]
    is_speech = votes > half
    is_kept = np.convolve(is_speech, np.ones(DILATION_WINDOWS), "same") > 0
    return windows[is_kept].ravel() if is_kept.any() else samples


@dataclass(frozen=True)
class VoiceFeatures:
    """Extracts log mel powers from the speech in a clip, turned up if it is quiet."""

    sample_rate: ClassVar[int] = 16000
    bands: ClassVar[int] = 40
    frames_per_second: ClassVar[float] = 100
    stored_as: ClassVar[type] = np.float16

    @property
    def filters(self) -> Floats:
        """The ``(bins, bands)`` mel filters."""
        return mel.filters(self.sample_rate, FFT_SAMPLES, self.bands, low_hz=0.0, high_hz=8000.0)

    def __call__(self, samples: Floats) -> Floats:
        """Turn ``(samples,)`` into ``(frames, bands)``."""
        rms = np.sqrt(np.square(samples).sum() / max(len(samples), 1))
        gain = max(10 ** (LEVEL_DBFS / 20) / (rms + 1e-9), 1)
        return self.of_speech(without_silence(samples * np.float32(gain)))

    def of_speech(self, samples: Floats) -> Floats:
        """Turn ``(samples,)`` into ``(frames, bands)`` as they are, without trimming or gain."""
        powers = mel.spectrogram(
            samples, self.filters, window=FFT_SAMPLES, hop=HOP_SAMPLES, power=2
        )
        logs: Floats = np.log(np.maximum(powers, POWER_FLOOR))
        return logs
