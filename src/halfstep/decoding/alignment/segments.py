"""Cutting aligned words into segments: in pauses, and where possible at the ends of sentences."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from halfstep.data.text import written
from halfstep.data.text.written import Break, WrittenWord
from halfstep.decoding.alignment.outcome import Segment
from halfstep.decoding.words import Word

_MARGIN_SECONDS = 0.2
"""The most of a pause that a segment keeps on each side."""

_MIN_SECONDS = 1.0
_GOOD_PAUSE_SECONDS = 0.3
_LONG_PAUSE_SECONDS = 0.5
_MIN_EDGE_PAUSE_SECONDS = 0.1
_MAX_EDGE_UNIT_COST = 2.2

# A cut whose cost is below zero is made even if the segment could be longer.
_CUT_BY_BREAK = {Break.NONE: 3.0, Break.CLAUSE: 1.5, Break.SENTENCE: -3.0, Break.CUE: -100.0}
_CUT_WITHOUT_PAUSE = 6.0
_CUT_IN_LONG_PAUSE_PER_SECOND = -8.0
_CUT_PER_UNIT_COST = 5.0
_TOO_SHORT = 4.0


@dataclass(frozen=True, slots=True)
class AlignedWord:
    """A word of the text, where it is said."""

    index: int
    """Its place in the text."""
    written: WrittenWord
    break_before: Break
    start: float
    end: float
    pause_before: float
    pause_after: float
    units: int
    cost: float
    """In nats, by which the model prefers what it heard in the word's frames."""
    cost_after: float
    """The same for what it heard up to the next word."""


def cut(passage: Sequence[AlignedWord], max_seconds: float) -> list[Sequence[AlignedWord]]:
    """Split consecutive words into those of segments. Those at an unclear edge are left out."""
    words = _trimmed(passage)
    best = [0.0]
    previous_cuts = [0]
    for end in range(1, len(words) + 1):
        options: list[tuple[float, int]] = []
        for first in range(end - 1, -1, -1):
            seconds = _end_of(words[end - 1]) - _start_of(words[first])
            if seconds > max_seconds and options:
                break
            length_cost = _TOO_SHORT if seconds < _MIN_SECONDS else (seconds / max_seconds) ** 2
            options.append((best[first] + length_cost, first))
        cost, first = min(options)
        best.append(cost + _cut_cost(words[end - 1 : end + 1]))
        previous_cuts.append(first)

    cuts = [len(words)]
    while cuts[-1]:
        cuts.append(previous_cuts[cuts[-1]])
    return [words[first:end] for first, end in itertools.pairwise(reversed(cuts))]


def segment_of(words: Sequence[AlignedWord], recording_seconds: float) -> Segment:
    """Make a segment. Its confidence is a unit's mean likelihood, against the model's own text."""
    cost = sum(word.cost for word in words) + sum(word.cost_after for word in words[:-1])
    return Segment(
        start=max(_start_of(words[0]), 0.0),
        end=min(_end_of(words[-1]), recording_seconds),
        text=written.text_of(word.written for word in words),
        confidence=math.exp(-max(cost, 0) / sum(word.units for word in words)),
        words=tuple(Word(word.written.bare, word.start, word.end) for word in words),
        line=words[0].written.line,
    )


def _start_of(word: AlignedWord) -> float:
    return word.start - min(_MARGIN_SECONDS, word.pause_before / 2)


def _end_of(word: AlignedWord) -> float:
    return word.end + min(_MARGIN_SECONDS, word.pause_after / 2)


def _cut_cost(neighbours: Sequence[AlignedWord]) -> float:
    """Give the cost of a cut after the first of two words, or after a passage's last one."""
    word = neighbours[0]
    pause = word.pause_after
    cost = _CUT_BY_BREAK[word.written.break_after]
    cost += _CUT_WITHOUT_PAUSE * max(1 - pause / _GOOD_PAUSE_SECONDS, 0)
    if word.written.break_after < Break.SENTENCE:
        # A word that the model does not hear may have been put on the wrong side of the pause.
        cost += _CUT_PER_UNIT_COST * max(each.cost / each.units for each in neighbours)
    return cost + _CUT_IN_LONG_PAUSE_PER_SECOND * max(pause - _LONG_PAUSE_SECONDS, 0)


def _trimmed(passage: Sequence[AlignedWord]) -> Sequence[AlignedWord]:
    """Drop words from both ends up to a clear edge, since the speech beyond is not in the text."""
    firsts = []
    ends = []
    for index, word in enumerate(passage):
        follows_cue = index > 0 and word.break_before == Break.CUE
        if follows_cue or _is_clear_edge(word, word.break_before, word.pause_before):
            firsts.append(index)
        precedes_cue = index < len(passage) - 1 and word.written.break_after == Break.CUE
        if precedes_cue or _is_clear_edge(word, word.written.break_after, word.pause_after):
            ends.append(index + 1)
    return passage[firsts[0] : ends[-1]] if firsts and ends else []


def _is_clear_edge(word: AlignedWord, text_break: Break, pause: float) -> bool:
    """Tell whether an edge has a pause, and inside a sentence also a word that is heard well."""
    if text_break >= Break.SENTENCE:
        return pause >= _MIN_EDGE_PAUSE_SECONDS
    needed = _GOOD_PAUSE_SECONDS if text_break == Break.NONE else _MIN_EDGE_PAUSE_SECONDS
    return pause >= needed and word.cost <= _MAX_EDGE_UNIT_COST * word.units
