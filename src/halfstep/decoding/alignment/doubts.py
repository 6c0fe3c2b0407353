"""What the search lets through: passages that match by chance, and single wrong words.

One wrong word costs less than a mismatch does, and shows only against what the model's mistakes
usually cost with this speaker.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from halfstep.decoding.alignment.segments import AlignedWord

_WRONG_TEXT_UNIT_COST = 2.8
_CHANCE_UNITS = 10
_BLOCK_WORDS = 10
_CONTEXT_WORDS = 20
"""On each side. Speakers and rooms change within a recording."""
_MIN_COST = 7.0
_MIN_UNIT_COST = 3.5
_USUAL_COST_FACTOR = 5.0
_USUAL_PERCENTILE = 83


def is_convincing(passage: Sequence[AlignedWord]) -> bool:
    """Tell a passage from a chance likeness. The shorter it is, the better it must be heard."""
    units = sum(word.units for word in passage)
    cost = sum(word.cost + word.cost_after for word in passage)
    return cost / units <= _WRONG_TEXT_UNIT_COST * units / (units + _CHANCE_UNITS)


def without_doubtful_words(
    passages: Sequence[Sequence[AlignedWord]],
) -> Iterator[list[AlignedWord]]:
    """Split passages at the words that are not heard, or that have unwritten speech beside them."""
    words = [word for passage in passages for word in passage]
    limits = (_MIN_COST + _USUAL_COST_FACTOR * cost for cost in _usual_costs(words))
    for passage in passages:
        run: list[AlignedWord] = []
        cost_before = 0.0
        for word, limit in zip(passage, limits, strict=False):
            is_misheard = word.cost > max(limit, _MIN_UNIT_COST * word.units)
            is_beside_other_speech = max(cost_before, word.cost_after) > limit
            cost_before = word.cost_after
            if not is_misheard and not is_beside_other_speech:
                run.append(word)
            elif run:
                yield run
                run = []
        if run:
            yield run


def _usual_costs(words: Sequence[AlignedWord]) -> list[float]:
    """Give, for each word, the cost that most words around it stay below."""
    costs = [word.cost + word.cost_after for word in words]
    usual = []
    for first in range(0, len(words), _BLOCK_WORDS):
        end = min(first + _BLOCK_WORDS, len(words))
        context = costs[max(first - _CONTEXT_WORDS, 0) : end + _CONTEXT_WORDS]
        usual += [float(np.percentile(context, _USUAL_PERCENTILE))] * (end - first)
    return usual
