"""Where in a recording there is sound, and where that sound is a voice.

Both are told for each frame of 20 ms, as ``(frames,)`` booleans.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from halfstep.data.audio import Floats, loudness, resample

Mask = NDArray[np.bool_]

FRAMES_PER_SECOND = 50

_BAND_EDGES_HZ = (100, 500, 1000, 1500, 2200, 3000, 4000, 6000)
_SMOOTHED_FRAMES = 3
_BACKGROUND_RADIUS_FRAMES = 50
"""A level that holds for twice this long is the background."""
_ABOVE_BACKGROUND = 10**0.8
_BELOW_THE_LOUDEST = 1e-5

_SILERO_RATE = 16000
_SILERO_CHUNK = 512
_SILERO_PEAK = 0.5
_VOICE_PROBABILITY = 0.3
"""Silero's usual one is 0.5, but a lost word is worse than a little noise."""
_MIN_VOICE_FRAMES = 9


def sound(samples: Floats, sample_rate: int) -> Mask:
    """Find the frames that rise above the background in some band. Steady noise and hum do not."""
    hop = sample_rate // FRAMES_PER_SECOND
    frames = -(-len(samples) // hop)
    emphasised = np.diff(samples, prepend=samples[:1])  # which keeps rumble out of the lowest band
    padded = np.pad(emphasised, (hop // 2, 2 * hop), mode="symmetric")
    windows = sliding_window_view(padded, 2 * hop)[::hop][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(2 * hop))) ** 2
    first_bins = [2 * hop * hertz // sample_rate for hertz in _BAND_EDGES_HZ]
    bands = np.add.reduceat(power, first_bins, axis=1)
    bands = _around(bands, _SMOOTHED_FRAMES // 2).mean(-1)

    # A morphological opening, which follows a step in the background without a lag.
    lowest = _around(bands, _BACKGROUND_RADIUS_FRAMES).min(-1)
    background = _around(lowest, _BACKGROUND_RADIUS_FRAMES).max(-1)
    threshold = np.maximum(_ABOVE_BACKGROUND * background, _BELOW_THE_LOUDEST * bands.max())
    is_sound: Mask = (bands > threshold).any(axis=1)
    return is_sound


def voice(samples: Floats, sample_rate: int) -> Mask:
    """Find the frames in which Silero's detector hears speech, not music or other sounds."""
    frames = -(-len(samples) // (sample_rate // FRAMES_PER_SECOND))
    samples = resample(samples, sample_rate, _SILERO_RATE)
    samples = samples * (_SILERO_PEAK / np.abs(samples).max(initial=1e-9))  # it misses faint speech
    samples = np.pad(samples, (0, _SILERO_CHUNK - len(samples) % _SILERO_CHUNK))
    chunks = torch.from_numpy(samples).float().split(_SILERO_CHUNK)

    detector = _silero()
    detector.reset_states()
    probabilities = np.array([float(detector(chunk, _SILERO_RATE)) for chunk in chunks])
    chunk_of_frame = np.arange(frames) * (_SILERO_RATE // FRAMES_PER_SECOND) // _SILERO_CHUNK
    is_voice: Mask = probabilities[chunk_of_frame] > _VOICE_PROBABILITY
    for start, end in runs(is_voice):
        if end - start < min(_MIN_VOICE_FRAMES, frames // 3):  # a clip may be one short word
            is_voice[start:end] = False
    return is_voice


def widened(mask: Mask, frames: int) -> Mask:
    """Extend each run by this many frames at both ends."""
    return np.asarray(_around(mask, frames).any(-1))


def bridged(mask: Mask, frames: int) -> Mask:
    """Fill the gaps between runs that are no longer than this."""
    filled = mask.copy()
    for start, end in runs(~mask):
        if start > 0 and end < len(mask) and end - start <= frames:
            filled[start:end] = True
    return filled


def runs(mask: Mask) -> list[tuple[int, int]]:
    """Give the first frame of each run of true values, and the frame after its last."""
    starts, ends = loudness.runs(mask)
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _around(values: NDArray[Any], radius: int) -> NDArray[Any]:
    """Give each frame's neighbours along a new last axis. The first and last frames repeat."""
    padding = [(radius, radius)] + [(0, 0)] * (values.ndim - 1)
    return sliding_window_view(np.pad(values, padding, mode="edge"), 2 * radius + 1, axis=0)


@functools.cache
def _silero() -> Any:
    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)  # the import sets them to one
    return silero_vad.load_silero_vad(onnx=True)  # PyTorch 2.16 cannot load its TorchScript
