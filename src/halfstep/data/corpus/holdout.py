"""Holding out a development set from a corpus that has none."""

import hashlib
import heapq
import itertools
from collections import Counter
from collections.abc import Sequence

from halfstep.data.corpus.columns import values_of, where
from halfstep.data.corpus.records import Utterance

_ONE_IN = 20
_MAX_HELD_OUT = 1000
_MIN_SPEAKERS = 20
"""With fewer, holding out whole speakers would cost too much of the training set's variety."""


def hold_out(utterances: Sequence[Utterance]) -> tuple[Sequence[Utterance], list[Utterance]]:
    """Split utterances into a training and a development set.

    5% are held out, at most 1,000, and by speaker if there are many. The choice rests on hashes,
    not on the seed or the order, so all runs on a corpus share it.
    """
    target = min(len(utterances) // _ONE_IN, _MAX_HELD_OUT)
    if len(utterances) > 1:
        target = max(target, 1)

    speaker_of_row = values_of(utterances, "speaker")
    speakers = _speakers_to_hold_out(speaker_of_row, target)
    if speakers:
        is_held_out = [speaker in speakers for speaker in speaker_of_row]
    else:
        is_held_out = choose_by_hash(utterances, target)
    train = where(utterances, [not is_held for is_held in is_held_out])
    return train, list(where(utterances, is_held_out))


def choose_by_hash(utterances: Sequence[Utterance], count: int) -> list[bool]:
    """Tell of each utterance whether it is among the ``count`` whose ids have the least hashes."""
    hashes = map(_hash, values_of(utterances, "id"))
    is_chosen = [False] * len(utterances)
    for _, row in heapq.nsmallest(count, zip(hashes, itertools.count())):
        is_chosen[row] = True
    return is_chosen


def _speakers_to_hold_out(speaker_of_row: Sequence[str | None], target: int) -> set[str]:
    """Choose speakers with 0.5 to 1.5 times ``target`` utterances in all, or else none."""
    sizes = Counter(filter(None, speaker_of_row))
    if len(sizes) < _MIN_SPEAKERS:
        return set()
    speakers = set()
    total = 0
    for speaker in sorted(sizes, key=_hash):
        if total < target and total + sizes[speaker] <= 1.5 * target:
            speakers.add(speaker)
            total += sizes[speaker]
    return speakers if total >= target / 2 else set()


def _hash(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()
