"""Whether a corpus has all the frequencies that a voice can speak."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from halfstep.data import audio
from halfstep.data.audio import Floats
from halfstep.data.corpus.records import Utterance
from halfstep.runtime.system.console import say, warn

_CLIPS = 8
_MAX_READ_SECONDS = 300
_WINDOW = 512
_TOP_BINS = slice(238, 246)
"""Near 95% of the highest frequency. Above that, resampling takes its toll on any audio."""
_EMPTY_DB = -70
"""Against the strongest frequency. Speech has -25 to -50 there, and a lower rate's under -80."""


def say_if_unlike_the_voice(utterances: Sequence[Utterance], sample_rate: int) -> None:
    """Look at a few clips, and warn if they lack the top of the voice's range.

    The spectrum decides. Opus always decodes at 48 kHz, and other files may have been upsampled.
    """
    rates = set()
    powers = np.zeros(_WINDOW // 2 + 1)
    for utterance in utterances[:: len(utterances) // _CLIPS + 1]:
        with suppress(audio.BadAudio):
            samples, rate = audio.read(utterance.audio, _MAX_READ_SECONDS)
            rates.add(rate)
            powers += _power_spectrum(audio.resample(samples, rate, sample_rate))
    if powers[_TOP_BINS].mean() < powers.max() * 10 ** (_EMPTY_DB / 10):
        warn(
            f"The voice speaks at {sample_rate:,} Hz, and the recordings lack its highest "
            "frequencies, as those of a lower sample rate do. It will learn to sound as dull."
        )
    elif rates - {sample_rate}:
        say(f"The corpus is resampled to the voice's {sample_rate:,} Hz.")


def _power_spectrum(samples: Floats) -> Floats:
    """Sum the power spectra of a clip's windows."""
    windows = samples[: len(samples) // _WINDOW * _WINDOW].reshape(-1, _WINDOW)
    powers: Floats = np.square(np.abs(np.fft.rfft(windows * np.hanning(_WINDOW)))).sum(axis=0)
    return powers
