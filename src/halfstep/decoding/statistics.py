"""How far an error rate can be trusted: the bootstrap of Bisani and Ney (2004), and a paired test.

The draws are seeded, so the same errors always give the same interval.
"""

import numpy as np
from numpy.typing import ArrayLike

_BOOTSTRAP_DRAWS = 2000
_PERMUTATION_DRAWS = 10_000


def interval(errors: ArrayLike, words: ArrayLike) -> list[float]:
    """Return the 95% interval of a WER in percent, from each utterance's errors and words.

    ``errors`` may be ``(runs, utterances)``, and the runs are then drawn too. For a paired
    comparison, give the differences.
    """
    error_table = np.atleast_2d(np.asarray(errors, float))
    word_counts = np.asarray(words)
    run_count, utterance_count = error_table.shape
    generator = np.random.default_rng(0)
    error_rates = np.empty(_BOOTSTRAP_DRAWS)
    for draw in range(_BOOTSTRAP_DRAWS):
        runs = generator.integers(run_count, size=run_count)
        utterances = generator.integers(utterance_count, size=utterance_count)
        drawn_errors = error_table[runs].mean(0)[utterances].sum()
        error_rates[draw] = drawn_errors / max(word_counts[utterances].sum(), 1)
    return [100 * float(bound) for bound in np.quantile(error_rates, [0.025, 0.975])]


def paired_p(differences: ArrayLike) -> float:
    """Return the p-value of two models' differences in errors, one for each utterance.

    It is the chance of so large a gap if the models were alike, by a permutation test in which
    each utterance's pair of results is swapped at random.
    """
    gaps = np.asarray(differences)
    gaps = gaps[gaps != 0]
    observed = abs(gaps.sum())
    generator = np.random.default_rng(0)
    as_large = 0
    for _ in range(_PERMUTATION_DRAWS):
        signs = generator.choice((-1, 1), len(gaps))
        if abs(signs @ gaps) >= observed:
            as_large += 1
    return (1 + as_large) / (1 + _PERMUTATION_DRAWS)
