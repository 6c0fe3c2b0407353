"""Holding out a development set from a corpus that has none."""

import hashlib
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.audio.members import MARK
from halfstep.data.corpus.columns import values_of, where
from halfstep.data.corpus.records import Utterance
from halfstep.runtime.system import remote

_ONE_IN = 20
_MAX_HELD_OUT = 1000
_CANDIDATES_FOR_EACH = 2
_MANY_UTTERANCES = 50_000
_USUAL_SAMPLED_SHARDS = 8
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
        is_candidate = in_few_shards(utterances, least=_CANDIDATES_FOR_EACH * target)
        is_chosen = iter(choose_by_hash(where(utterances, is_candidate), target))
        is_held_out = [candidate and next(is_chosen) for candidate in is_candidate]
    train = where(utterances, [not is_held for is_held in is_held_out])
    return train, list(where(utterances, is_held_out))


def choose_by_hash(utterances: Sequence[Utterance], count: int) -> list[bool]:
    """Tell of each utterance whether it is among the ``count`` whose ids have the least hashes."""
    hashes = map(_hash, values_of(utterances, "id"))
    is_chosen = [False] * len(utterances)
    for _, row in heapq.nsmallest(count, zip(hashes, itertools.count())):
        is_chosen[row] = True
    return is_chosen


def in_few_shards(utterances: Sequence[Utterance], least: int) -> list[bool]:
    """Tell of each utterance whether a sample may take it, of which there are ``least`` or more.

    A sample from all over a remote or large corpus would read much of every shard, so it is taken
    from a few. Of any other corpus, it may take all.
    """
    if not utterances or MARK not in repr(utterances[0].audio):
        return [True] * len(utterances)
    paths = values_of(utterances, "path")
    is_costly = len(paths) >= _MANY_UTTERANCES or any(map(remote.is_url, paths))
    if not is_costly or not all(MARK in path for path in paths):
        return [True] * len(paths)
    sizes = Counter(path.partition(MARK)[0] for path in paths)
    least_shards = min(math.isqrt(len(sizes)), _USUAL_SAMPLED_SHARDS)
    chosen: set[str] = set()
    for shard in sorted(sizes, key=lambda shard: _hash(Path(shard).name)):
        if least <= 0 and len(chosen) >= least_shards:
            break
        chosen.add(shard)
        least -= sizes[shard]
    return [path.partition(MARK)[0] in chosen for path in paths]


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
