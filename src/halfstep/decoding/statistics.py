"""How far an error rate can be trusted: the bootstrap of Bisani and Ney (2004), and a paired test.

The draws are seeded, so the same errors always give the same interval.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

_BOOTSTRAP_DRAWS = 2000
_PERMUTATION_DRAWS = 10_000


def interval(errors: ArrayLike, words: ArrayLike) -> list[float]:
    """Return the 95% interval of a WER in percent, from each utterance's errors and words.

    ``errors`` may be ``(runs, utterances)``. The interval is then of the runs' mean, and covers
    their spread too. For a paired comparison, give the differences.
    """
    error_table = np.atleast_2d(np.asarray(errors, float))
    word_counts = np.asarray(words)
    generator = np.random.default_rng(0)

    error_rates = _draw_utterances(error_table.mean(axis=0), word_counts, generator)
    if len(error_table) > 1:
        rate_of_each_run = error_table.sum(axis=1) / max(word_counts.sum(), 1)
        error_rates += _draw_errors_of_the_mean(rate_of_each_run, generator)
    return [100 * float(bound) for bound in np.quantile(error_rates, [0.025, 0.975])]


def _draw_utterances(
    errors: NDArray[np.float64], word_counts: NDArray[np.int64], generator: np.random.Generator
) -> NDArray[np.float64]:
    """Return the error rates of test sets that are drawn from this one, with replacement."""
    error_rates = np.empty(_BOOTSTRAP_DRAWS)
    for draw in range(_BOOTSTRAP_DRAWS):
        utterances = generator.integers(len(errors), size=len(errors))
        error_rates[draw] = errors[utterances].sum() / max(word_counts[utterances].sum(), 1)
    return error_rates


def _draw_errors_of_the_mean(
    values: NDArray[np.float64], generator: np.random.Generator
) -> NDArray[np.float64]:
    """Draw how far the mean of a few values lies from the true one, by Student's t distribution.

    A bootstrap of so few would be too narrow, since its means never leave the values' own range.
    """
    standard_error = float(values.std(ddof=1)) / math.sqrt(len(values))
    return standard_error * generator.standard_t(len(values) - 1, size=_BOOTSTRAP_DRAWS)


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
