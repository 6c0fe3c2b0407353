"""CTC's alignment rules."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from halfstep.decoding.words import Word, from_tokens


def words(
    log_probs: NDArray[np.float32], spellings: Sequence[str], frame_seconds: float
) -> list[Word]:
    """Decode ``(frames, classes)`` greedily into timed words. The blank's spelling is empty."""
    timed = tokens(log_probs, frame_seconds)
    return from_tokens(replace(token, text=spellings[label]) for label, token in timed)


def tokens(log_probs: NDArray[np.float32], frame_seconds: float) -> Iterator[tuple[int, Word]]:
    """Give each run of the likeliest path: its class, and its times in a ``Word`` without text."""
    path = log_probs.argmax(-1).tolist()
    peaks = peak_probabilities(log_probs, path)
    start = 0
    for label, run in itertools.groupby(path):
        end = start + len(list(run))
        yield label, Word("", start * frame_seconds, end * frame_seconds, confidence=peaks[start])
        start = end


def peak_probabilities(log_probs: NDArray[np.float32], path: Sequence[int]) -> list[float]:
    """Give for each frame of a path the highest probability that its class has while it lasts.

    A token's other frames are uncertain only about where it begins and ends.
    """
    classes = np.asarray(path, np.intp)
    probabilities = np.exp(log_probs[np.arange(len(path)), classes])
    starts = np.flatnonzero(np.diff(classes, prepend=-1))
    peaks = np.maximum.reduceat(probabilities, starts)
    return list(np.repeat(peaks, np.diff(starts, append=len(path))).tolist())


def frames_needed(labels: Sequence[object]) -> int:
    """Count a frame for each label, and one for the blank between two equal neighbours."""
    repeats = sum(1 for left, right in itertools.pairwise(labels) if left == right)
    return len(labels) + repeats
