"""Made-up sounds without speech, and made-up rooms. They draw from NumPy's global generator."""

import numpy as np
from numpy.typing import NDArray

from halfstep.data.audio import Floats
from halfstep.data.features.waveform import coloured

_Times = NDArray[np.float64]

_LEVELS_DB = (-75.0, -8.0)
_BACKGROUND_DB = (-55.0, -20.0)
_MOST_PARTS = 3
_REVERBERATION_SECONDS = 0.25
_EQUALISER_BANDS = 8
_EQUALISER_DB = 5.0


def non_speech(length: int, sample_rate: int) -> Floats:
    """Make ``(length,)`` of up to three stretches, each of silence or of one or two sounds."""
    samples = np.zeros(length, np.float32)
    edges = np.sort(np.random.randint(length, size=np.random.randint(_MOST_PARTS)))
    for part in np.split(samples, edges):
        times = np.arange(len(part)) / sample_rate
        sound_count = np.random.choice(3, p=(0.2, 0.6, 0.2))
        for _ in range(sound_count if len(part) > 1 else 0):
            kinds = (_noise, _noise, _noise, _swelling_noise, _hum, _notes, _knocks)
            sound = kinds[np.random.randint(len(kinds))](times)
            level = 10 ** (np.random.uniform(*_LEVELS_DB) / 20)
            part += sound * level / (sound.std() + 1e-6)
    return samples.clip(-1, 1)


def as_recorded(samples: Floats) -> Floats:
    """Give synthetic speech a random level, and the faint noise of a microphone."""
    noise = _noise(np.zeros(len(samples)))
    noise *= samples.std() / noise.std() * 10 ** (np.random.uniform(*_BACKGROUND_DB) / 20)
    return np.asarray((samples + noise) * 10 ** (np.random.uniform(-18, 0) / 20), np.float32)


def in_a_room(samples: Floats, sample_rate: int) -> Floats:
    """Give speech the echo of a random room, and the colour of a random microphone."""
    times = np.arange(int(_REVERBERATION_SECONDS * sample_rate)) / sample_rate
    response = np.random.normal(size=len(times)) * np.exp(-times / np.random.uniform(0.01, 0.06))
    response *= 10 ** (np.random.uniform(-30, -5) / 20) / np.linalg.norm(response)
    response[0] = 1
    size = 1 << (len(samples) + len(response)).bit_length()
    spectrum = np.fft.rfft(samples, size) * np.fft.rfft(response.astype(np.float32), size)

    decibels = np.random.normal(0, _EQUALISER_DB, _EQUALISER_BANDS)
    places = np.sqrt(np.linspace(0, 1, len(spectrum))) * (_EQUALISER_BANDS - 1)
    spectrum *= 10 ** (np.interp(places, np.arange(_EQUALISER_BANDS), decibels) / 20)
    heard = np.fft.irfft(spectrum)[: len(samples)]
    peak = np.abs(samples).max()
    return np.asarray(heard * (peak / (np.abs(heard).max() + 1e-9)), np.float32)


def _noise(times: _Times) -> Floats:
    """White, brown or anything between."""
    white = np.random.normal(size=1 << len(times).bit_length())
    return coloured(white, slope=max(np.random.uniform(-0.3, 1.2), 0))[: len(times)]


def _swelling_noise(times: _Times) -> Floats:
    swell = 1 + np.random.random() * np.sin(2 * np.pi * np.random.uniform(0.1, 3) * times)
    return np.asarray(_noise(times) * swell, np.float32)


def _hum(times: _Times) -> Floats:
    """The mains, a motor or a whistle."""
    hertz = np.random.choice([50, 60, np.random.uniform(70, 1500)])
    return _harmonics(2 * np.pi * hertz * times)


def _notes(times: _Times) -> Floats:
    """Beeps or a tune."""
    beats, within_beat = np.divmod(times * np.random.uniform(0.5, 6), 1)
    hertz = 220 * 2 ** (np.random.randint(-6, 30, int(beats[-1]) + 1) / 12)
    tones = _harmonics(2 * np.pi * hertz[beats.astype(int)] * times)
    return np.asarray(tones * np.exp(-np.random.uniform(0, 8) * within_beat), np.float32)


def _knocks(times: _Times) -> Floats:
    """Clicks, steps or typing, at uneven times."""
    count = 1 + int(times[-1] * np.random.uniform(0.3, 6))
    onsets = np.sort(np.append(np.random.uniform(0, times[-1], count), 0))
    since = times - onsets[np.searchsorted(onsets, times, side="right") - 1]
    return np.asarray(_noise(times) * np.exp(-since / np.random.uniform(0.002, 0.08)), np.float32)


def _harmonics(phases: _Times) -> Floats:
    numbers = range(1, np.random.randint(2, 7))
    waves = [np.sin(number * phases) * np.random.uniform(0.3, 1) / number for number in numbers]
    return np.asarray(np.sum(waves, axis=0), np.float32)
