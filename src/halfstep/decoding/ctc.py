"""CTC's alignment rules."""

import itertools
from collections.abc import Iterable, Sequence

from halfstep.decoding.words import Word, from_tokens


def words(path: Iterable[int], spellings: Sequence[str], frame_seconds: float) -> list[Word]:
    """Return the timed words of a path of per-frame classes. The blank's spelling is empty."""
    tokens = []
    start = 0
    for label, run in itertools.groupby(path):
        end = start + len(list(run))
        tokens.append(Word(spellings[label], start=start * frame_seconds, end=end * frame_seconds))
        start = end
    return from_tokens(tokens)


def frames_needed(labels: Sequence[object]) -> int:
    """Count a frame for each label, and one for the blank between two equal neighbours."""
    repeats = sum(1 for left, right in itertools.pairwise(labels) if left == right)
    return len(labels) + repeats
