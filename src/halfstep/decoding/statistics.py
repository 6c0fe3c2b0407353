"""How far an error rate can be trusted: the bootstrap of Bisani and Ney (2004), and a paired test.

The draws are seeded, so the same errors always give the same interval.
"""

import numpy as np
from numpy.typing import ArrayLike

_DRAWS = 2000


def interval(errors: ArrayLike, words: ArrayLike) -> list[float]:
    """The 95% interval of an error rate in percent, from each utterance's errors and words.

    ``errors`` may be ``(runs, utterances)``, and the runs are then drawn too. For a paired
    comparison, give the differences.
    """
    table, lengths = np.atleast_2d(np.asarray(errors, float)), np.asarray(words)
    generator, rates = np.random.default_rng(0), np.empty(_DRAWS)
    for draw in range(_DRAWS):
        runs, utterances = (generator.integers(size, size=size) for size in table.shape)
        rates[draw] = table[runs].mean(0)[utterances].sum() / max(lengths[utterances].sum(), 1)
    return [100 * float(bound) for bound in np.quantile(rates, [0.025, 0.975])]


def paired_p(differences: ArrayLike) -> float:
    """The chance of so large a gap in errors if two models were alike: a permutation test, in
    which each utterance's pair of results is swapped at random."""
    gaps = np.asarray(differences)
    gaps, generator = gaps[gaps != 0], np.random.default_rng(0)
    draws = 5 * _DRAWS
    sums = (generator.choice((-1, 1), len(gaps)) @ gaps for _ in range(draws))
    return (1 + sum(int(abs(total) >= abs(gaps.sum())) for total in sums)) / (1 + draws)
