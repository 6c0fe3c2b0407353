"""Mixing channels to mono, and noticing audio that cancels, is silent or is out of range."""

import enum
import math
from collections.abc import Sequence

import numpy as np

from halfstep.data.audio.source import BadAudio, Floats, Source
from halfstep.runtime.system.console import warn

_SILENT_AMPLITUDE = 1e-4
"""That is -80 dBFS, or three steps of a 16-bit sample."""
_CANCELLED_POWER = 0.25
"""Channels cancel if their sum keeps less than this share of the power of unrelated ones."""
_LOUDEST_PEAK = 16
"""Lossy codecs and mixes overshoot full scale, but not by 24 dB."""
_LARGEST_SCALE = 2.0**32
"""Programs that forget to scale write floats as large as their integers, and no larger."""
_MAX_NAMES_SHOWN = 5


class Repair(enum.Flag):
    """What was done to audio beyond averaging its channels. The feature cache stores the values."""

    NONE = 0
    ONE_CHANNEL = 1
    TURNED_DOWN = 2


_EXPLANATIONS = {
    Repair.ONE_CHANNEL: "The channels cancel each other, so only the loudest is used",
    Repair.TURNED_DOWN: "The samples are far beyond full scale, so they are turned down",
}


class Mixer:
    """Turns a recording into mono, all at once or in consecutive blocks.

    Attributes:
        repairs: What had to be done to any block so far.
        amplitude: The largest of any block that it gave.
    """

    def __init__(self) -> None:
        self.repairs = Repair.NONE
        self.amplitude = 0.0
        self._peak = 0.0

    def to_mono(self, block: Floats) -> Floats:
        """Turn ``(frames, channels)`` into ``(frames,)``, or raise ``BadAudio``."""
        samples = self._mix(self._within_range(block))
        self.amplitude = max(self.amplitude, _amplitude(samples))
        return samples

    def _within_range(self, block: Floats) -> Floats:
        peak = float(np.abs(block).max(initial=0))
        if not math.isfinite(peak):
            raise BadAudio("the file holds NaN or infinite samples")
        if peak > _LARGEST_SCALE:
            raise BadAudio(
                f"the file is damaged: its samples reach {peak:.0e}, and 1 is full scale"
            )
        self._peak = max(self._peak, peak)
        if self._peak <= _LOUDEST_PEAK:
            return block
        self.repairs |= Repair.TURNED_DOWN
        return block / np.float32(self._peak)

    def _mix(self, block: Floats) -> Floats:
        frames, channels = block.shape
        if channels == 1 or not frames:
            return block[:, 0]
        mean: Floats = block.mean(axis=1)
        powers = [channel.var() for channel in block.T]
        power_if_unrelated = sum(powers) / channels**2
        loudest = block[:, np.argmax(powers)]
        if mean.var() >= _CANCELLED_POWER * power_if_unrelated or is_silent(_amplitude(loudest)):
            return mean
        self.repairs |= Repair.ONE_CHANNEL
        return loudest


def is_silent(amplitude: float) -> bool:
    """Tell whether audio of this amplitude is too quiet to hold speech."""
    return amplitude <= _SILENT_AMPLITUDE


def silence(amplitude: float) -> BadAudio:
    """Make the error for silent audio."""
    if not amplitude:
        return BadAudio("it is silent")
    return BadAudio(f"it is silent: its peak is {20 * math.log10(amplitude):.0f} dBFS")


def require_sound(samples: Floats) -> None:
    """Raise ``BadAudio`` if ``(samples,)`` are silent."""
    amplitude = _amplitude(samples)
    if is_silent(amplitude):
        raise silence(amplitude)


def say_repaired(repair: Repair, sources: Sequence[Source]) -> None:
    """Say in one line that these sources needed a repair."""
    names = ", ".join(map(str, sources[:_MAX_NAMES_SHOWN]))
    if len(sources) > _MAX_NAMES_SHOWN:
        names += f" and {len(sources) - _MAX_NAMES_SHOWN} more"
    warn(f"{_EXPLANATIONS[repair]}, in {names}.")


def _amplitude(samples: Floats) -> float:
    """Give half the range of the samples, since a constant offset makes no sound."""
    return float(np.ptp(samples)) / 2 if len(samples) else 0.0
