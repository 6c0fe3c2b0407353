"""Times for the words of a model that gives none."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from halfstep.data.audio.activity import FRAMES_PER_SECOND, Mask
from halfstep.decoding.words import Word


def spread_over(words: Sequence[Word], is_speech: Mask) -> list[Word]:
    """Share a phrase's frames of speech among its words, by their numbers of characters."""
    frames = np.flatnonzero(is_speech) if is_speech.any() else np.arange(max(len(is_speech), 1))
    ends = np.cumsum([0, *(len(word.text) for word in words)])
    edges = ends * len(frames) // max(ends[-1], 1)
    timed = []
    for word, first, after in zip(words, edges, edges[1:], strict=False):
        start = frames[first] / FRAMES_PER_SECOND
        end = (frames[max(after - 1, first)] + 1) / FRAMES_PER_SECOND
        timed.append(replace(word, start=float(start), end=float(end)))
    return timed
