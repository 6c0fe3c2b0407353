"""A lexicon and an n-gram model as one graph, with which sherpa-onnx turns phones into words.

It is what Kaldi calls HLG, in OpenFst's binary format. An arc reads one frame, and its input label
is the frame's class plus 1. Label 0 reads nothing. Costs are negative natural logarithms.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from halfstep.data.text import arpa
from halfstep.decoding.beam import Alphabet, Weights
from halfstep.decoding.kneser_ney import END, START, UNKNOWN
from halfstep.decoding.language import NATS

_MAGIC = 2125659606
_FILE_VERSION = 2
_EXPANDED_AND_MUTABLE = 3
_EPSILON = 0
_UNFINISHED_WORD_COST = 30.0
"""sherpa-onnx writes nothing at all unless some path may end, so any may, at this cost."""
_UNSEEN_LOG10 = -100.0
_MOST_NGRAMS = 300_000
"""Higher orders are left out beyond this, since each n-gram takes about ten states."""

History = tuple[str, ...]
Pronunciations = Mapping[str, Sequence[Sequence[int]]]
"""Each word's sequences of classes."""


@dataclass
class NGrams:
    """A back-off language model, in base-10 logarithms."""

    successors: dict[History, dict[str, float]]
    back_offs: dict[History, float]
    order: int
    is_whole: bool
    """Whether no order was left out."""

    @classmethod
    def read(cls, path: Path, lower: Callable[[str], str]) -> Self:
        """Read an ARPA file, with its words in lower case."""
        ngrams = cls(defaultdict(dict), {}, order=1, is_whole=True)
        header, *entries = arpa.tidied(path)
        counts = [int(line.split("=")[1]) for line in header.splitlines() if "=" in line]
        while ngrams.order < len(counts) and sum(counts[: ngrams.order + 1]) <= _MOST_NGRAMS:
            ngrams.order += 1
        ngrams.is_whole = ngrams.order == len(counts)
        for entry in entries:
            if entry.startswith("\n") or not entry:  # a section's title
                continue
            score, text, *back_off = entry.rstrip("\n").split("\t")
            words = tuple(lower(word) for word in text.split(" "))
            if len(words) > ngrams.order:
                break
            ngrams.successors[words[:-1]][words[-1]] = float(score)
            if back_off:
                ngrams.back_offs[words] = float(back_off[0])
        return ngrams

    def shortened(self, history: History) -> tuple[History, float]:
        """Give the longest end of a history that has successors, and the back-off to there."""
        history = history[max(len(history) - self.order + 1, 0) :]
        score = 0.0
        while history not in self.successors:
            score += self.back_offs.get(history, 0.0)
            history = history[1:]
        return history, score


class State(NamedTuple):
    """Where a path is, between two frames."""

    history: History
    """The language model's, once the current word has been said."""
    last: int
    """The class of the frame before."""
    remaining: tuple[int, ...] = ()
    """The phones of the current word that are still to come."""


class Arc(NamedTuple):
    """A step of a path. ``word`` is its output label."""

    label: int
    target: State
    word: int = 0
    cost: float = 0.0


class DecodingGraph:
    """CTC's topology, the pronunciations and the language model, with the search's weights."""

    def __init__(
        self, ngrams: NGrams, pronunciations: Pronunciations, alphabet: Alphabet, weights: Weights
    ) -> None:
        self.words = list(pronunciations)
        """Output label ``i + 1`` is ``words[i]``."""
        self.start = State(ngrams.shortened((START,))[0], alphabet.blank)
        self._labels = {word: label for label, word in enumerate(self.words, 1)}
        self._ngrams = ngrams
        self._pronunciations = pronunciations
        self._alphabet = alphabet
        self._weights = weights
        unigrams = ngrams.successors[()]
        unknown = unigrams.get(UNKNOWN, _UNSEEN_LOG10)
        unigrams.update({word: unknown for word in self.words if word not in unigrams})

    def write(self, path: Path) -> None:
        """Write every state that can be reached."""
        states = [self.start]
        numbers = {self.start: 0}
        body = bytearray()
        arc_count = 0
        for state in states:  # which grows meanwhile
            arcs = list(self.arcs(state))
            arc_count += len(arcs)
            body += struct.pack("<fq", self.final_cost(state), len(arcs))
            for arc in arcs:
                if arc.target not in numbers:
                    numbers[arc.target] = len(states)
                    states.append(arc.target)
                body += struct.pack("<iifi", arc.label, arc.word, arc.cost, numbers[arc.target])
        path.write_bytes(_header(len(states), arc_count) + body)

    def arcs(self, state: State) -> Iterator[Arc]:
        """Stay in the class, pause, or go on to the next phone."""
        blank = self._alphabet.blank
        pauses = {blank} if state.remaining else {blank, self._alphabet.gap or blank}
        for kind in sorted({state.last, *pauses}):
            yield Arc(kind + 1, state._replace(last=kind))
        if not state.remaining:
            yield from self._word_arcs(state)
        elif state.remaining[0] != state.last:  # the same phone again needs a blank first
            phone = state.remaining[0]
            yield Arc(phone + 1, State(state.history, phone, state.remaining[1:]))

    def _word_arcs(self, state: State) -> Iterator[Arc]:
        """Begin each word that the history has seen, or back off to a shorter history."""
        for word, score in self._ngrams.successors[state.history].items():
            history, back_off = self._ngrams.shortened((*state.history, word))
            cost = self._cost(score + back_off) - self._weights.word_bonus
            for first, *rest in self._pronunciations.get(word, ()):
                if first != state.last:
                    target = State(history, first, tuple(rest))
                    yield Arc(first + 1, target, self._labels[word], cost)
        if state.history:
            history, back_off = self._ngrams.shortened(state.history[1:])
            cost = self._cost(self._ngrams.back_offs.get(state.history, 0.0) + back_off)
            yield Arc(_EPSILON, state._replace(history=history), cost=cost)

    def final_cost(self, state: State) -> float:
        """Give the cost of ending in a state."""
        if state.remaining:
            return _UNFINISHED_WORD_COST
        score = self._ngrams.successors[state.history].get(END)
        return math.inf if score is None else self._cost(score)

    def _cost(self, log10: float) -> float:
        return -self._weights.lm * NATS * log10


def _header(state_count: int, arc_count: int) -> bytes:
    """Describe a vector FST with tropical weights, no symbol tables, and state 0 as its start."""
    header = struct.pack("<i", _MAGIC)
    for name in (b"vector", b"standard"):
        header += struct.pack("<i", len(name)) + name
    header += struct.pack("<iiQ", _FILE_VERSION, 0, _EXPANDED_AND_MUTABLE)
    return header + struct.pack("<qqq", 0, state_count, arc_count)
