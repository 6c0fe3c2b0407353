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

UNKNOWN, START, END = "<unk>", "<s>", "</s>"
MAX_ORDER = 6
"""The most that KenLM is usually built for."""

_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
_LINES_AT_ONCE = 1 << 16

Integers = NDArray[np.int64]


@dataclass
class _Order:
    context: Integers
    """For each n-gram, the number of its first n - 1 words."""
    suffix: Integers
    """That of its last n - 1."""
    place: Integers
    """Where in the text it ends, one of the times that it occurs."""
    counts: Integers


def arpa(sentences: Iterable[Sequence[str]], order: int) -> Iterator[str]:
    """The model's ARPA file, in parts. KenLM needs two orders, so a unigram gets an empty one."""
    words, text = _numbered(sentences)
    orders = _counted(text, len(words), order)
    sizes = [len(level.counts) for level in orders] + [0] * (order == 1)
    yield "\\data\\\n" + "".join(f"ngram {n}={size}\n" for n, size in enumerate(sizes, 1))

    uniform = np.full(1, 1 / (len(words) - 1))
    chances, _ = _interpolated(orders[0], uniform, 1)
    spelled = np.array(words, dtype=object)
    for n, level in enumerate(orders, 1):
        logs, backoffs = np.log10(chances), None
        if n == 1:
            logs[1] = -99  # nothing is followed by the start
        if n < order:
            chances, left_over = _interpolated(orders[n], chances, len(logs))
            backoffs = np.log10(left_over)
        yield f"\n\\{n}-grams:\n"
        for start in range(0, len(logs), _LINES_AT_ONCE):
            part = slice(start, start + _LINES_AT_ONCE)
            columns = [spelled[text[level.place[part] - back]] for back in range(n)[::-1] if n > 1]
            grams = map(" ".join, zip(*(columns or [spelled[part]]), strict=True))
            fields = [logs[part].tolist(), grams]
            fields += [] if backoffs is None else [backoffs[part].tolist()]
            form = "%.7g\t%s\n" if backoffs is None else "%.7g\t%s\t%.7g\n"
            yield "".join(form % line for line in zip(*fields, strict=True))
    yield "\n\\2-grams:\n" * (order == 1) + "\n\\end\\\n"


def _numbered(sentences: Iterable[Sequence[str]]) -> tuple[list[str], NDArray[np.int32]]:
    numbers, text = {UNKNOWN: 0, START: 1, END: 2}, array("i")
    for sentence in sentences:
        text.extend([1, *(numbers.setdefault(word, len(numbers)) for word in sentence), 2])
    return list(numbers), np.frombuffer(text, np.int32)


def _counted(text: NDArray[np.int32], vocabulary: int, order: int) -> list[_Order]:
    """The top order has plain counts. A lower one counts the different words seen before each
    n-gram, unless that starts a sentence."""
    none = np.zeros(vocabulary, np.int64)
    orders = [_Order(none, none, none, np.bincount(text, minlength=vocabulary))]
    ending_at, places = text.astype(np.int64), np.arange(len(text))
    for _ in range(1, order):
        places = places[text[places] != 2] + 1  # those where a longer n-gram ends
        keys = ending_at[places - 1] * vocabulary + text[places]
        keys, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
        place = np.empty_like(keys)
        place[numbers] = places
        orders.append(_Order(keys // vocabulary, ending_at[place], place, counts))
        ending_at[places] = numbers
    for lower, higher in itertools.pairwise(orders):
        preceded = np.bincount(higher.suffix, minlength=len(lower.counts))
        lower.counts = np.where(preceded > 0, preceded, lower.counts)
    orders[0].counts[1] = 0
    return orders


def _discounts(counts: Integers) -> NDArray[np.float64]:
    """For the counts 0, 1, 2 and more. A small text may give none that make sense."""
    seen = np.bincount(counts.clip(max=5), minlength=6)[1:5]
    if seen[:3].all():
        k = np.arange(1, 4)
        found = k - (k + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:3]
        if (found > 0).all():
            return np.array([0, *found])
    return np.array([0, *_FALLBACK_DISCOUNTS])


def _interpolated(
    level: _Order, lower: NDArray[np.float64], contexts: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each n-gram's probability, and the share that each context leaves to the lower order."""
    taken = _discounts(level.counts)[level.counts.clip(max=3)]
    totals = np.bincount(level.context, level.counts, contexts)
    freed = np.bincount(level.context, taken, contexts)
    left_over = np.divide(freed, totals, out=np.ones(contexts), where=totals > 0)
    own = (level.counts - taken) / totals[level.context]
    return own + left_over[level.context] * lower[level.suffix], left_over
