"""Interpolated modified Kneser-Ney (Chen and Goodman, 1998), as KenLM's ``lmplz`` estimates it.

Each n-gram is a number: its rank among the pairs of an (n-1)-gram's number and a word's. So an
order costs one sort of the text, and no dictionary of tuples is ever built.
"""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

UNKNOWN = "<unk>"
START = "<s>"
END = "</s>"
MAX_ORDER = 6
"""The most that KenLM is usually built for."""

_UNKNOWN_ID = 0
_START_ID = 1
_END_ID = 2
_NEVER = -99  # ARPA's logarithm of zero
_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
_LINES_AT_ONCE = 1 << 16

Integers = NDArray[np.int64]
Doubles = NDArray[np.float64]


@dataclass
class _Ngrams:
    """The different n-grams of one order. Each array has an entry for each of them."""

    context: Integers
    """The number of its first n - 1 words."""
    suffix: Integers
    """The number of its last n - 1 words."""
    position: Integers
    """Where in the text it ends, one of the times that it occurs."""
    counts: Integers


def arpa(sentences: Iterable[Sequence[str]], order: int) -> Iterator[str]:
    """Estimate a model of sentences of words, and yield its ARPA file in parts."""
    vocabulary, text = _encode(sentences)
    levels = _count(text, len(vocabulary), order)
    needs_empty_bigrams = order == 1  # KenLM needs two orders
    sizes = [len(ngrams.counts) for ngrams in levels]
    if needs_empty_bigrams:
        sizes.append(0)
    yield "\\data\\\n" + "".join(f"ngram {n}={size}\n" for n, size in enumerate(sizes, 1))

    words = np.array(vocabulary, dtype=object)
    uniform = np.full(1, 1 / (len(vocabulary) - 1))  # over all but the start
    probabilities, _ = _interpolate(levels[0], uniform)
    for n, ngrams in enumerate(levels, 1):
        logs = np.log10(probabilities)
        if n == 1:
            logs[_START_ID] = _NEVER  # nothing is followed by the start
        backoffs = None
        if n < order:
            # An n-gram's back-off weight is what it leaves over as a context of the next order.
            probabilities, left_over = _interpolate(levels[n], probabilities)
            backoffs = np.log10(left_over)
        yield f"\n\\{n}-grams:\n"
        for start in range(0, len(logs), _LINES_AT_ONCE):
            rows = slice(start, start + _LINES_AT_ONCE)
            spelled = words[rows] if n == 1 else _spell(ngrams.position[rows], n, text, words)
            yield _format(spelled, logs[rows], None if backoffs is None else backoffs[rows])
    if needs_empty_bigrams:
        yield "\n\\2-grams:\n"
    yield "\n\\end\\\n"


def _spell(
    positions: Integers, n: int, text: NDArray[np.int32], words: NDArray[np.object_]
) -> Iterator[str]:
    """Yield the n-grams that end at ``positions`` of the text."""
    columns = [words[text[positions - back]] for back in reversed(range(n))]
    return map(" ".join, zip(*columns, strict=True))


def _format(ngrams: Iterable[str], logs: Doubles, backoffs: Doubles | None) -> str:
    columns = [logs.tolist(), ngrams]
    template = "%.7g\t%s\n"
    if backoffs is not None:
        columns.append(backoffs.tolist())
        template = "%.7g\t%s\t%.7g\n"
    return "".join(template % fields for fields in zip(*columns, strict=True))


def _encode(sentences: Iterable[Sequence[str]]) -> tuple[list[str], NDArray[np.int32]]:
    """Return the vocabulary, and the whole text as indices into it, with sentence marks."""
    ids = {UNKNOWN: _UNKNOWN_ID, START: _START_ID, END: _END_ID}
    text = array("i")
    for sentence in sentences:
        text.append(_START_ID)
        text.extend([ids.setdefault(word, len(ids)) for word in sentence])
        text.append(_END_ID)
    return list(ids), np.frombuffer(text, np.int32)


def _count(text: NDArray[np.int32], vocabulary_size: int, order: int) -> list[_Ngrams]:
    """Count the n-grams of each order.

    The top order has plain counts. A lower one counts the different words seen before each
    n-gram, unless that starts a sentence.
    """
    zeros = np.zeros(vocabulary_size, np.int64)
    word_counts = np.bincount(text, minlength=vocabulary_size)
    levels = [_Ngrams(context=zeros, suffix=zeros, position=zeros, counts=word_counts)]
    ending_at = text.astype(np.int64)  # the number of the latest order's n-gram at each position
    positions = np.arange(len(text))
    for _ in range(1, order):
        positions = positions[text[positions] != _END_ID] + 1  # those where a longer n-gram ends
        keys = ending_at[positions - 1] * vocabulary_size + text[positions]
        keys, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
        position = np.empty_like(keys)
        position[numbers] = positions
        context = keys // vocabulary_size
        levels.append(
            _Ngrams(context, suffix=ending_at[position], position=position, counts=counts)
        )
        ending_at[positions] = numbers

    for lower, higher in itertools.pairwise(levels):
        predecessors = np.bincount(higher.suffix, minlength=len(lower.counts))
        lower.counts = np.where(predecessors > 0, predecessors, lower.counts)
    levels[0].counts[_START_ID] = 0
    return levels


def _discounts(counts: Integers) -> Doubles:
    """Estimate the discounts of the counts 0, 1, 2 and more. A small text may give no sane ones."""
    seen = np.bincount(counts.clip(max=5), minlength=6)[1:5]  # how many occur 1, 2, 3 and 4 times
    if seen[:3].all():
        k = np.arange(1, 4)
        discounts = k - (k + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:3]
        if (discounts > 0).all():
            return np.array([0, *discounts])
    return np.array([0, *_FALLBACK_DISCOUNTS])


def _interpolate(ngrams: _Ngrams, lower: Doubles) -> tuple[Doubles, Doubles]:
    """Return each n-gram's probability, and the share that each context leaves over.

    ``lower`` holds the probabilities of the order below, whose n-grams are the contexts.
    """
    contexts = len(lower)
    discounts = _discounts(ngrams.counts)[ngrams.counts.clip(max=3)]
    totals = np.bincount(ngrams.context, weights=ngrams.counts, minlength=contexts)
    freed = np.bincount(ngrams.context, weights=discounts, minlength=contexts)
    left_over = np.divide(freed, totals, out=np.ones(contexts), where=totals > 0)
    discounted = (ngrams.counts - discounts) / totals[ngrams.context]
    return discounted + left_over[ngrams.context] * lower[ngrams.suffix], left_over
