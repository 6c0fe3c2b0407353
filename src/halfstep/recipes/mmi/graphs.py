"""From transcripts to what LF-MMI sums over: each one's graph, and the bigram of them all."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from halfstep.data.text.lexicon import SILENCE, Lexicon, Way
from halfstep.decoding.ctc import frames_needed
from halfstep.ops.mmi import Graphs

Said = Sequence[Sequence[Way]]
"""The pronunciations of each word of a transcript."""

_UNSEEN = 0.25
"""What is added to each pair's count, so that no pair of phones is impossible."""


def _graph(said: Said) -> tuple[list[int], list[tuple[int, int]]]:
    """The nodes' phones, and the arcs. A silence may stand before and after every word."""
    phones, arcs, ends = [0], list[tuple[int, int]](), [0]

    def add(way: Way, before: list[int]) -> int:
        for phone in way:
            arcs.extend((node, len(phones)) for node in before)
            before = [len(phones)]
            phones.append(phone)
        return before[0]

    for ways in said:
        ends.append(add((SILENCE,), ends))
        ends = [add(way, ends) for way in ways]
    ends.append(add((SILENCE,), ends))
    return phones, arcs + [(node, 0) for node in ends]


def numerators(transcripts: Sequence[Said]) -> Graphs:
    graphs = [_graph(said) for said in transcripts]
    phones = np.zeros((len(graphs), max(len(own) for own, _ in graphs)), np.int64)
    places, others = [], []
    for row, (own, arcs) in enumerate(graphs):
        phones[row, : len(own)] = own
        taken = [0] * len(own), [0] * len(own)
        for source, target in arcs:
            for direction, node, other in ((0, target, source), (1, source, target)):
                places.append((row, direction, taken[direction][node], node))
                others.append(other)
                taken[direction][node] += 1
    index = np.array(places).T
    neighbours = np.full((len(graphs), 2, index[2].max() + 1, phones.shape[1]), -1, np.int64)
    neighbours[tuple(index)] = others
    return Graphs(torch.from_numpy(phones), torch.from_numpy(neighbours))


def quickest(said: Said) -> list[int]:
    """The phones of the way through a transcript that needs the fewest frames."""
    best: dict[int, tuple[int, Way]] = {0: (0, ())}  # by the last phone
    for ways in said:
        longer = [
            (frames + frames_needed(way) + (way[0] == last), phones + way)
            for last, (frames, phones) in best.items()
            for way in ways
        ]
        best = {found[1][-1]: found for found in sorted(longer, reverse=True)}
    return list(min(best.values())[1])


def bigram(texts: Iterable[str], lexicon: Lexicon) -> Tensor:
    """``(classes, classes)`` log-probabilities, with row 0 for the start and column 0 for the end.

    The counts are those expected if pronunciations are equally likely, and a silence is as likely
    as none.
    """
    pairs = Counter(pair for text in texts for pair in itertools.pairwise(["", *text.split(), ""]))
    words = Counter[str]()
    for (word, _), count in pairs.items():
        words[word] += count
    ways = {word: lexicon.said(word)[0] if word else [(0,)] for word in words}
    counts = [[_UNSEEN] * lexicon.classes for _ in range(lexicon.classes)]
    for word, count in words.items():
        for way in ways[word]:
            for a, b in itertools.pairwise(way):
                counts[a][b] += count / len(ways[word])
    for (first, second), count in pairs.items():
        share = count / len(ways[first]) / len(ways[second]) / 2
        for before, after in itertools.product(ways[first], ways[second]):
            for a, b in ((before[-1], after[0]), (before[-1], SILENCE), (SILENCE, after[0])):
                counts[a][b] += share
    table = torch.tensor(counts)
    return (table / table.sum(1, keepdim=True)).log()
