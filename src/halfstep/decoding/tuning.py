"""Choosing the language model's weight and the word bonus on a development set.

A small set's word errors are a coarse staircase with wide ties. So the aim is their expected
number, over each utterance's n-best list, with a slight pull towards the defaults.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from halfstep.decoding.beam import Hypothesis, Weights
from halfstep.decoding.scoring import word_errors
from halfstep.decoding.words import text_of

_LM_WEIGHTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1.0, 1.2, 1.4, 1.7, 2.0, 2.5)
_WORD_BONUSES = tuple(half / 2 for half in range(-6, 13))
_RESCORE_SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)
_ROUNDS = 3
_PULL_ERRORS = 0.5
"""What it costs to move the weight by 1, or the bonus by 3."""


def tune(
    references: Sequence[str],
    decode: Callable[[Weights], Sequence[Sequence[Hypothesis]]],
    as_scored: Callable[[str], str],
) -> Weights:
    """Decode, take the weights that rank the lists best, and decode again with those."""
    weights, tried = Weights(), set[Weights]()
    pools: list[dict[str, tuple[Hypothesis, int]]] = [{} for _ in references]
    while weights not in tried and len(tried) < _ROUNDS:
        tried.add(weights)
        for pool, reference, found in zip(pools, references, decode(weights), strict=True):
            for hypothesis in found:
                if (text := text_of(hypothesis.words)) not in pool:
                    pool[text] = hypothesis, word_errors(reference, as_scored(text))
        weights = _best([list(pool.values()) for pool in pools if pool])
    return weights


def _best(lists: Sequence[Sequence[tuple[Hypothesis, int]]]) -> Weights:
    rows = [(h.acoustic, h.lm, h.rescored, len(h.words), e) for some in lists for h, e in some]
    if not rows:
        return Weights()
    acoustic, lm, rescored, length, errors = np.array(rows).T
    sizes, usual = [len(some) for some in lists], Weights()
    starts = np.cumsum([0, *sizes[:-1]])

    def cost(weights: Weights) -> float:
        language = lm + weights.rescore_share * (rescored - lm)
        totals = acoustic + weights.lm * language + weights.word_bonus * length
        chances = np.exp(totals - np.maximum.reduceat(totals, starts).repeat(sizes))
        expected = np.add.reduceat(chances * errors, starts) / np.add.reduceat(chances, starts)
        moved = (weights.lm - usual.lm) ** 2 + ((weights.word_bonus - usual.word_bonus) / 3) ** 2
        return float(expected.sum() + _PULL_ERRORS * moved)

    shares = _RESCORE_SHARES if (rescored != lm).any() else _RESCORE_SHARES[:1]
    grid = itertools.product(_LM_WEIGHTS, _WORD_BONUSES, shares)
    return min(itertools.starmap(Weights, grid), key=cost)
