"""CTC's alignment rules."""

import itertools
from collections.abc import Iterable, Sequence

from halfstep.decoding.words import Word, from_pieces


def words(path: Iterable[int], spellings: Sequence[str], frame_seconds: float) -> list[Word]:
    """What a path of per-frame classes says. The blank's spelling is empty."""
    pieces, at = [], 0
    for label, run in itertools.groupby(path):
        start, at = at, at + len(list(run))
        pieces.append(Word(spellings[label], start * frame_seconds, at * frame_seconds))
    return from_pieces(pieces)


def frames_needed(labels: Sequence[object]) -> int:
    """A frame for each label, and one for the blank between each two equal neighbours."""
    return len(labels) + sum(a == b for a, b in itertools.pairwise(labels))
