"""What LF-MMI sums over: each transcript's numerator graph, and the denominator's phone bigram."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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
        self.arcs: list[tuple[int, int]] = []
        """Each arc's source and target node."""

        ends = [_BOUNDARY]  # the nodes that the next word can follow
        for alternatives in pronunciations:
            silence = self._add_chain((SILENCE,), after=ends)
            ends = [self._add_chain(phones, after=[*ends, silence]) for phones in alternatives]
        silence = self._add_chain((SILENCE,), after=ends)
        self.arcs += [(node, _BOUNDARY) for node in (*ends, silence)]

    def _add_chain(self, phones: Pronunciation, after: list[int]) -> int:
        """Add a node for each phone, in a chain that follows any of ``after``. Give the last."""
        for phone in phones:
            node = len(self.phones)
            self.phones.append(phone)
            self.arcs += [(source, node) for source in after]
            after = [node]
        return after[0]


def numerators(transcripts: Sequence[Pronunciations]) -> Graphs:
    """Build the graphs of a batch's transcripts, as padded tensors."""
    graphs = [_Graph(pronunciations) for pronunciations in transcripts]
    max_nodes = max(len(graph.phones) for graph in graphs)
    phones = np.zeros((len(graphs), max_nodes), np.int64)

    # Each arc is listed at both of its ends, in that node's next free slot for the direction.
    positions = []
    neighbour_nodes = []
    for row, graph in enumerate(graphs):
        phones[row, : len(graph.phones)] = graph.phones
        predecessor_counts = [0] * len(graph.phones)
        successor_counts = [0] * len(graph.phones)
        for source, target in graph.arcs:
            positions.append((row, _PREDECESSORS, predecessor_counts[target], target))
            neighbour_nodes.append(source)
            predecessor_counts[target] += 1
            positions.append((row, _SUCCESSORS, successor_counts[source], source))
            neighbour_nodes.append(target)
            successor_counts[source] += 1

    rows, directions, slots, nodes = np.array(positions).T
    neighbours = np.full((len(graphs), 2, slots.max() + 1, max_nodes), -1, np.int64)
    neighbours[rows, directions, slots, nodes] = neighbour_nodes
    return Graphs(torch.from_numpy(phones), torch.from_numpy(neighbours))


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
