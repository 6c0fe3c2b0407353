"""What LF-MMI sums over: each transcript's numerator graph, and the denominator's phone bigram."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.data.batching.padding import pad_and_stack
from halfstep.data.batching.shaped_plan import Integers
from halfstep.data.text.lexicon import SILENCE, Lexicon, Pronunciation
from halfstep.decoding.ctc import frames_needed
from halfstep.ops.mmi import Graphs

Pronunciations = Sequence[Sequence[Pronunciation]]
"""The pronunciations of each word of a transcript, as classes."""

_BOUNDARY = 0
"""The node at which a graph starts and ends, and the class that marks this in the bigram."""
_BOUNDARY_WORD = ""
_PREDECESSORS = 0
_SUCCESSORS = 1
_SMOOTHING_COUNT = 0.25
"""What is added to each pair's count, so that no pair of phones is impossible."""


class _Graph:
    """The ways to say one transcript. A silence may stand before and after every word."""

    def __init__(self, pronunciations: Pronunciations) -> None:
        self.phones = [_BOUNDARY]
        """The class of each node."""
        self.sources: list[int] = []
        """The node that each arc leaves."""
        self.targets: list[int] = []
        """The node that each arc reaches."""

        ends = [_BOUNDARY]  # the nodes that the next word can follow
        for alternatives in pronunciations:
            silence = self._add_chain((SILENCE,), after=ends)
            ends = [self._add_chain(phones, after=[*ends, silence]) for phones in alternatives]
        silence = self._add_chain((SILENCE,), after=ends)
        self._add_arcs([*ends, silence], _BOUNDARY)

    def _add_chain(self, phones: Pronunciation, after: list[int]) -> int:
        """Add a node for each phone, in a chain that follows any of ``after``. Give the last."""
        first = len(self.phones)
        last = first + len(phones) - 1
        self.phones += phones
        self._add_arcs(after, first)
        self.sources += range(first, last)
        self.targets += range(first + 1, last + 1)
        return last

    def _add_arcs(self, sources: list[int], target: int) -> None:
        self.sources += sources
        self.targets += [target] * len(sources)


def numerators(transcripts: Sequence[Pronunciations]) -> Graphs:
    """Build the graphs of a batch's transcripts, as padded tensors."""
    graphs = [_Graph(pronunciations) for pronunciations in transcripts]
    phones = pad_and_stack([graph.phones for graph in graphs], torch.long)
    batch, nodes = phones.shape
    rows = np.repeat(np.arange(batch), [len(graph.sources) for graph in graphs])
    sources = np.concatenate([graph.sources for graph in graphs])
    targets = np.concatenate([graph.targets for graph in graphs])

    # Each arc is listed at both of its ends, in that node's next free slot for the direction.
    target_slots = _earlier_occurrences(rows * nodes + targets)
    source_slots = _earlier_occurrences(rows * nodes + sources)
    slots = max(target_slots.max(), source_slots.max()) + 1
    neighbours = np.full((batch, 2, slots, nodes), -1, np.int64)
    neighbours[rows, _PREDECESSORS, target_slots, targets] = sources
    neighbours[rows, _SUCCESSORS, source_slots, sources] = targets
    return Graphs(phones, torch.from_numpy(neighbours))


def _earlier_occurrences(values: Integers) -> Integers:
    """Count how often each value has come before.

    >>> _earlier_occurrences(np.array([7, 3, 7, 7, 3])).tolist()
    [0, 0, 1, 2, 1]
    """
    order = np.argsort(values, kind="stable")
    in_order = values[order]
    counts = np.empty_like(values)
    counts[order] = np.arange(len(values)) - np.searchsorted(in_order, in_order)
    return counts


class _Path(NamedTuple):
    """A pronunciation of a transcript's first words. Paths sort by the frames that they need."""

    frames: int
    phones: Pronunciation

    def followed_by(self, word: Pronunciation) -> "_Path":
        """Add a word's phones."""
        frames = self.frames + frames_needed(word)
        if self.phones and self.phones[-1] == word[0]:
            frames += 1  # CTC needs a blank between two equal phones
        return _Path(frames, self.phones + word)


def shortest_pronunciation(pronunciations: Pronunciations) -> list[int]:
    """Give the phones of the transcript's pronunciation that needs the fewest frames."""
    paths = [_Path(frames=0, phones=())]
    for alternatives in pronunciations:
        longer = [path.followed_by(word) for path in paths for word in alternatives]
        # Only a path's last phone matters for what follows, so the best for each is enough.
        best_by_last_phone: dict[int, _Path] = {}
        for path in sorted(longer):
            best_by_last_phone.setdefault(path.phones[-1], path)
        paths = list(best_by_last_phone.values())
    return list(min(paths).phones)


def bigram(texts: Iterable[str], lexicon: Lexicon) -> Tensor:
    """Estimate the phone bigram of the texts, as ``(classes, classes)`` log-probabilities.

    Row 0 is for the start and column 0 for the end. The counts are those expected if a word's
    pronunciations are equally likely, and a silence between words is as likely as none.
    """
    word_pairs: Counter[tuple[str, str]] = Counter()
    for text in texts:
        word_pairs.update(itertools.pairwise([_BOUNDARY_WORD, *text.split(), _BOUNDARY_WORD]))
    word_counts: Counter[str] = Counter()
    for (word, _), count in word_pairs.items():
        word_counts[word] += count
    pronunciations = {word: _pronunciations_of(word, lexicon) for word in word_counts}

    counts = [[_SMOOTHING_COUNT] * lexicon.classes for _ in range(lexicon.classes)]
    # Within words.
    for word, count in word_counts.items():
        for phones in pronunciations[word]:
            for phone, next_phone in itertools.pairwise(phones):
                counts[phone][next_phone] += count / len(pronunciations[word])
    # Between words: half of the time directly, and half through a silence.
    for (word, next_word), count in word_pairs.items():
        share = count / len(pronunciations[word]) / len(pronunciations[next_word]) / 2
        for before, after in itertools.product(pronunciations[word], pronunciations[next_word]):
            counts[before[-1]][after[0]] += share
            counts[before[-1]][SILENCE] += share
            counts[SILENCE][after[0]] += share

    table = torch.tensor(counts)
    return (table / table.sum(1, keepdim=True)).log()


def _pronunciations_of(word: str, lexicon: Lexicon) -> list[Pronunciation]:
    if word == _BOUNDARY_WORD:
        return [(_BOUNDARY,)]
    return lexicon.pronounce(word)[0]
