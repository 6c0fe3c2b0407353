"""Choosing the language model's weight and the word bonus on a development set.

A small set's word errors are a coarse staircase with wide ties. So the aim is their expected
number, over each utterance's n-best list, with a slight pull towards the defaults.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from halfstep.decoding.beam import Hypothesis, Weights
from halfstep.decoding.scoring import word_errors
from halfstep.decoding.words import text_of

_LM_WEIGHTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1.0, 1.2, 1.4, 1.7, 2.0, 2.5)
_WORD_BONUSES = tuple(half / 2 for half in range(-6, 13))
_RESCORE_SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)
_ROUNDS = 3
_PULL_ERRORS = 0.5
"""What it costs to move the weight by 1, or the bonus by ``_BONUS_UNIT``."""
_BONUS_UNIT = 3


class _Candidate(NamedTuple):
    """A hypothesis with its word errors against the reference."""

    hypothesis: Hypothesis
    errors: int


def tune(
    references: Sequence[str],
    decode: Callable[[Weights], Sequence[Sequence[Hypothesis]]],
    as_scored: Callable[[str], str],
) -> Weights:
    """Decode, take the weights that rank the n-best lists best, and decode again with those.

    ``decode`` returns an n-best list for each reference. ``as_scored`` normalises a hypothesis.
    """
    weights = Weights()
    tried: set[Weights] = set()
    # Each utterance's candidates from all rounds, by their text.
    pools: list[dict[str, _Candidate]] = [{} for _ in references]
    while weights not in tried and len(tried) < _ROUNDS:
        tried.add(weights)
        for pool, reference, nbest in zip(pools, references, decode(weights), strict=True):
            for hypothesis in nbest:
                text = text_of(hypothesis.words)
                if text not in pool:
                    pool[text] = _Candidate(hypothesis, word_errors(reference, as_scored(text)))
        weights = _best_weights([list(pool.values()) for pool in pools if pool])
    return weights


def _best_weights(nbest_lists: Sequence[Sequence[_Candidate]]) -> Weights:
    """Search the grid for the fewest expected errors. The lists are joined into flat arrays."""
    defaults = Weights()
    if not nbest_lists:
        return defaults
    rows = [
        (hypothesis.acoustic, hypothesis.lm, hypothesis.rescored, len(hypothesis.words), errors)
        for hypothesis, errors in itertools.chain.from_iterable(nbest_lists)
    ]
    acoustic, lm, rescored, word_counts, errors = np.array(rows).T
    sizes = [len(nbest) for nbest in nbest_lists]
    starts = np.cumsum([0, *sizes[:-1]])

    def cost(weights: Weights) -> float:
        language = lm + weights.rescore_share * (rescored - lm)
        totals = acoustic + weights.lm * language + weights.word_bonus * word_counts
        # A softmax within each list.
        odds = np.exp(totals - np.maximum.reduceat(totals, starts).repeat(sizes))
        expected_errors = np.add.reduceat(odds * errors, starts) / np.add.reduceat(odds, starts)
        lm_move = weights.lm - defaults.lm
        bonus_move = (weights.word_bonus - defaults.word_bonus) / _BONUS_UNIT
        return float(expected_errors.sum() + _PULL_ERRORS * (lm_move**2 + bonus_move**2))

    has_rescorer = (rescored != lm).any()
    shares = _RESCORE_SHARES if has_rescorer else _RESCORE_SHARES[:1]
    grid = itertools.product(_LM_WEIGHTS, _WORD_BONUSES, shares)
    return min(itertools.starmap(Weights, grid), key=cost)
