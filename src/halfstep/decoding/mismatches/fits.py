"""How well a transcript fits its audio, next to *decoys*: the list's other texts of its length.

An error rate mostly tells how hard the audio is for the model. The decoys suffer from that as much
as the transcript does. A fit is 1 if it is perfect, and about 0 if it is no better than theirs.
"""

import bisect
import random
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

import kaldialign
import numpy as np

from halfstep.decoding.beam import Frames, ctc_likelihoods

SymbolT = TypeVar("SymbolT", bound=Hashable)

_DECOYS = 32
_FEWEST_DECOYS = 8


class Decoys(Generic[SymbolT]):
    """The distinct texts of a list, as characters or as a model's labels."""

    def __init__(self, texts: Iterable[Sequence[SymbolT]]) -> None:
        self._by_length = sorted(dict.fromkeys(tuple(text) for text in texts if text), key=len)

    def like(self, text: Sequence[SymbolT]) -> list[Sequence[SymbolT]]:
        """Give the others that are nearest in length. A short list is made up with anagrams."""
        middle = bisect.bisect_left(self._by_length, len(text), key=len)
        nearby = self._by_length[max(middle - _DECOYS, 0) : middle + _DECOYS + 1]
        others: list[Sequence[SymbolT]] = [other for other in nearby if other != tuple(text)]
        others.sort(key=lambda other: abs(len(other) - len(text)))
        rng = random.Random(0)
        while len(others) < _FEWEST_DECOYS:
            others.append(rng.sample(text, len(text)))
        return others[:_DECOYS]


def distance(first: Sequence[str], second: Sequence[str]) -> float:
    """Give the edits between two texts' characters, as a share of the longer one."""
    if not first or not second:
        return float(bool(first or second))
    edits: int = kaldialign.edit_distance(list(first), list(second))["total"]
    return edits / max(len(first), len(second))


def text_fit(text: str, heard: str, decoys: Iterable[Sequence[str]]) -> float:
    """Give the fit of a transcript to the text that a recogniser wrote."""
    return fit(distance(text, heard), [distance(decoy, heard) for decoy in decoys])


def ctc_fit(
    labels: Sequence[int], log_probs: Frames, blank: int, decoys: Sequence[Sequence[int]]
) -> float:
    """Give the fit of labels to ``(frames, classes)``, which also hold the model's next guesses."""
    best_path = log_probs.argmax(1)
    heard_length = np.count_nonzero(best_path[np.diff(best_path, prepend=-1) != 0] != blank)
    candidates = [list(each) for each in (labels, *decoys)]
    shortfalls = log_probs.max(1).sum() - np.array(ctc_likelihoods(log_probs, candidates, blank))
    lengths = np.array([len(each) for each in candidates])
    own, *others = (shortfalls / np.maximum(lengths + heard_length, 1)).tolist()
    return fit(own, others)


def fit(cost: float, decoy_costs: Sequence[float]) -> float:
    """Give the share of the decoys' median cost that is saved. A text too long costs infinity."""
    finite = [each for each in decoy_costs if np.isfinite(each)]
    chance = float(np.median(finite)) if finite else np.inf
    if not np.isfinite(cost) or chance <= 0:
        return 0.0
    return 1 - cost / chance
