"""Scores of synthesized speech and of speaker embeddings."""

import numpy as np
from numpy.typing import NDArray


def warped_distance(first: NDArray[np.floating], second: NDArray[np.floating]) -> float:
    """Return the mean absolute difference of two ``(frames, bands)``, by dynamic time warping."""
    best = np.full(len(second) + 1, np.inf)  # the cost of reaching each frame of ``second``
    best[0] = 0
    for frame in first:
        cost = np.abs(second - frame).mean(axis=1, dtype=np.float64)
        # A diagonal move pays twice, so that every path has the same weight in all.
        from_previous_row = np.minimum(best[:-1] + 2 * cost, best[1:] + cost)
        # Moves along the row need no loop: take the cheapest place to have entered it.
        along_row = np.cumsum(cost)
        best = np.append(np.inf, along_row + np.minimum.accumulate(from_previous_row - along_row))
    return float(best[-1] / (len(first) + len(second)))


def equal_error_rate(scores: NDArray[np.floating], is_same: NDArray[np.bool_]) -> float:
    """Return the percentage at which misses and false accepts meet, for ``(pairs,)`` of trials."""
    order = np.argsort(scores, kind="stable")
    thresholds = np.append(np.diff(scores[order]) > 0, True)  # none can part equal scores
    same_below = np.cumsum(is_same[order])[thresholds]
    different_below = np.cumsum(~is_same[order])[thresholds]
    misses = np.append(0, same_below / is_same.sum())
    false_accepts = np.append(1, 1 - different_below / (~is_same).sum())
    return float(100 * np.interp(0, misses - false_accepts, misses))
