"""CTC's alignment rules. Class 0 is the blank."""

import itertools
from collections.abc import Iterable, Sequence


def collapse(path: Iterable[int]) -> list[int]:
    """The labels that a path of per-frame classes spells."""
    return [label for label, _ in itertools.groupby(path) if label]


def frames_needed(labels: Sequence[int]) -> int:
    """A frame for each label, and one for the blank between each two equal neighbours."""
    return len(labels) + sum(a == b for a, b in itertools.pairwise(labels))
