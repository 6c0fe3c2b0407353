"""Scores of synthesized speech and of speaker embeddings."""

import numpy as np
from numpy.typing import NDArray


def warped_distance(first: NDArray[np.floating], second: NDArray[np.floating]) -> float:
    """The mean absolute difference of two ``(frames, bands)``, along their best alignment."""
    best = np.full(len(second) + 1, np.inf)
    best[0] = 0
    for frame in first:
        cost = np.abs(second - frame).mean(axis=1, dtype=np.float64)
        # A diagonal move pays twice, so that every path has the same weight in all.
        entered, along = np.minimum(best[:-1] + 2 * cost, best[1:] + cost), np.cumsum(cost)
        best = np.append(np.inf, along + np.minimum.accumulate(entered - along))
    return float(best[-1] / (len(first) + len(second)))


def equal_error_rate(scores: NDArray[np.floating], is_same: NDArray[np.bool_]) -> float:
    """In percent: where the shares of missed and of falsely accepted pairs meet."""
    order = np.argsort(scores, kind="stable")
    ends = np.append(np.diff(scores[order]) > 0, True)  # a threshold cannot part equal scores
    missed = np.append(0, np.cumsum(is_same[order])[ends] / is_same.sum())
    accepted = np.append(1, 1 - np.cumsum(~is_same[order])[ends] / (~is_same).sum())
    return float(100 * np.interp(0, missed - accepted, missed))
