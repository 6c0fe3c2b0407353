"""Finding where a text surely is in a recording: long runs of units that the model heard too."""

import bisect
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_MAX_RUN = 64
_DISTINCT_SHARE = 0.9
_CANDIDATES = 8
"""A run that the text repeats is tried at so many places, around where an even pace puts it."""
_NEIGHBOUR_UNITS = 150
_NEIGHBOUR_DRIFT = 0.2
_NEIGHBOUR_SLACK = 2


class Anchors(NamedTuple):
    """Pairs of places that agree, both in rising order."""

    words: Integers
    """Indices into ``word_starts``."""
    heard: Integers
    """Indices into ``heard``."""


def find(written: Integers, word_starts: Integers, heard: Integers) -> Anchors:
    """Match words of a text with the model's own transcript, in O(n log n).

    Args:
        written: The classes of the whole text.
        word_starts: Where each word starts in ``written``.
        heard: The classes that greedy decoding gives.
    """
    run = _run_length(written, word_starts)
    words = np.flatnonzero(word_starts + run <= len(written))
    text_hashes = _hashes(written, run)[word_starts[words]]
    heard_hashes = _hashes(heard, run)
    candidates = _candidates(text_hashes, word_starts[words] / max(len(written), 1), heard_hashes)
    chain = _longest_chain(candidates)
    words = words[candidates.words[chain]]
    places = candidates.heard[chain]
    is_sure = _has_neighbours(word_starts[words], places)
    return Anchors(words[is_sure], places[is_sure])


def _hashes(units: Integers, run: int) -> NDArray[np.uint64]:
    """Hash each run of consecutive units."""
    count = max(len(units) - run + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for offset in range(run):
        hashes = (hashes + units[offset : offset + count].astype(np.uint64)) * _HASH_FACTOR
    return hashes


def _run_length(written: Integers, word_starts: Integers) -> int:
    """Choose the shortest run that tells places in this text apart about as well as any does."""
    alphabet = max(len(np.unique(written)), 2)
    shortest = max(math.ceil(math.log(len(written) + 1, alphabet)) + 1, 2)
    starts = word_starts[word_starts + _MAX_RUN <= len(written)]
    hashes = np.zeros(len(starts), np.uint64)
    distinct = [0]
    for offset in range(_MAX_RUN):
        hashes = (hashes + written[starts + offset].astype(np.uint64)) * _HASH_FACTOR
        distinct.append(len(np.unique(hashes)))
    for run in range(shortest, _MAX_RUN // 2):
        if distinct[run] >= _DISTINCT_SHARE * distinct[2 * run]:
            return run
    return _MAX_RUN // 2


def _candidates(
    text_hashes: NDArray[np.uint64], shares: NDArray[np.float64], heard_hashes: NDArray[np.uint64]
) -> Anchors:
    """Pair each word with places where its run was heard, those of one word from last to first.

    ``shares`` says how far into the text each word is.
    """
    count = len(heard_hashes)
    order = np.argsort(heard_hashes, kind="stable")
    sorted_hashes = heard_hashes[order]
    first = np.searchsorted(sorted_hashes, text_hashes, "left")
    end = np.searchsorted(sorted_hashes, text_hashes, "right")

    # One rising key for a run and its place finds the nearest place of every word at once.
    keys = np.searchsorted(sorted_hashes, sorted_hashes, "left") * count + order
    nearest = np.searchsorted(keys, first * count + (shares * count).astype(np.int64))
    first = np.maximum(first, np.minimum(nearest - _CANDIDATES // 2, end - _CANDIDATES))
    end = np.minimum(end, first + _CANDIDATES)

    ranks = end[:, None] - 1 - np.arange(_CANDIDATES)
    words, columns = np.nonzero(ranks >= first[:, None])
    return Anchors(words, order[ranks[words, columns]])


def _longest_chain(candidates: Anchors) -> Integers:
    """Give the indices of the most candidates that rise in both text and audio (patience sort)."""
    last_places: list[int] = []
    last_indices: list[int] = []
    previous = np.full(len(candidates.heard), -1)
    for index, place in enumerate(candidates.heard.tolist()):
        length = bisect.bisect_left(last_places, place)
        if length:
            previous[index] = last_indices[length - 1]
        last_places[length : length + 1] = [place]
        last_indices[length : length + 1] = [index]

    chain = last_indices[-1:]
    while chain and previous[chain[-1]] >= 0:
        chain.append(previous[chain[-1]])
    return np.array(chain[::-1], np.int64)


def _has_neighbours(written: Integers, heard: Integers) -> NDArray[np.bool_]:
    """Tell which anchors lie between two others, with as much heard as written up to each.

    That rules out chance, and the edges of a passage, where the same words may stand twice.
    """
    steps = np.diff(written)
    drifts = np.abs(np.diff(heard) - steps)
    agrees = (steps <= _NEIGHBOUR_UNITS) & (drifts <= _NEIGHBOUR_DRIFT * steps + _NEIGHBOUR_SLACK)
    is_sure = np.zeros(len(written), np.bool_)
    is_sure[1:-1] = agrees[:-1] & agrees[1:]
    return is_sure
