"""Holding out a development set from a corpus that has none."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from halfstep.data.corpus.records import Utterance

_ONE_IN = 20
_MAX_HELD_OUT = 1000
_MIN_SPEAKERS = 20
"""With fewer, holding out whole speakers would cost too much of the training set's variety."""


def hold_out(utterances: Sequence[Utterance]) -> tuple[list[Utterance], list[Utterance]]:
    """Split utterances into a training and a development set.

    5% are held out, at most 1,000, and by speaker if there are many. The choice rests on hashes,
    not on the seed or the order, so all runs on a corpus share it.
    """
    target = min(len(utterances) // _ONE_IN, _MAX_HELD_OUT)
    if len(utterances) > 1:
        target = max(target, 1)

    speakers = _speakers_to_hold_out(utterances, target)
    if speakers:
        held_out = {row for row, u in enumerate(utterances) if u.speaker in speakers}
    else:
        rows = sorted(range(len(utterances)), key=lambda row: _hash(utterances[row].id))
        held_out = set(rows[:target])
    train = [u for row, u in enumerate(utterances) if row not in held_out]
    dev = [u for row, u in enumerate(utterances) if row in held_out]
    return train, dev


def _speakers_to_hold_out(utterances: Sequence[Utterance], target: int) -> set[str]:
    """Choose speakers with 0.5 to 1.5 times ``target`` utterances in all, or else none."""
    sizes = Counter(u.speaker for u in utterances if u.speaker)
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
