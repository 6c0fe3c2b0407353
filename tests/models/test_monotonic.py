"""Monotonic alignment search, against brute force, and its Triton kernel in the interpreter."""

import itertools
import math

import pytest
import torch
from support import needs_triton

from halfstep.ops.monotonic import best_durations
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda import kernels

SIZES = [(9, 4), (9, 1), (5, 5), (1, 1), (8, 7), (0, 0), (7, 3), (9, 6)]
FRAMES = [frames for frames, _ in SIZES]
SYMBOLS = [symbols for _, symbols in SIZES]


def by_brute_force(scores, frames, symbols):
    """Try every way to cut the frames into one run for each symbol. The earliest cuts win a tie."""
    if not symbols:
        return []
    best_sum = -math.inf
    for cuts in itertools.combinations(range(1, frames), symbols - 1):
        runs = list(itertools.pairwise([0, *cuts, frames]))
        total = sum(sum(scores[frame][n] for frame in range(*run)) for n, run in enumerate(runs))
        if total > best_sum:
            best_sum = total
            durations = [end - start for start, end in runs]
    return durations


def scores_with_poisoned_padding(seed, has_ties):
    scores = torch.randn(len(SIZES), 10, 8, generator=torch.Generator().manual_seed(seed))
    if has_ties:
        scores = scores.round()
    for row, (frames, symbols) in enumerate(SIZES):
        scores[row, frames:] = math.nan
        scores[row, :, symbols:] = math.nan
    return scores


@pytest.mark.parametrize("has_ties", [False, True])
def test_the_search_finds_what_brute_force_does(has_ties):
    for seed in range(20):
        scores = scores_with_poisoned_padding(seed, has_ties)
        found = best_durations(scores, FRAMES, SYMBOLS).tolist()
        for row, (frames, symbols) in enumerate(SIZES):
            expected = by_brute_force(scores[row].tolist(), frames, symbols)
            assert found[row] == expected + [0] * (8 - symbols)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_scores_that_are_not_finite_still_give_a_whole_path(value):
    durations = best_durations(torch.full((len(SIZES), 10, 8), value), FRAMES, SYMBOLS)
    assert durations.sum(1).tolist() == FRAMES
    assert (durations > 0).sum(1).tolist() == SYMBOLS


@needs_triton
@pytest.mark.parametrize("has_ties", [False, True])
def test_the_kernel_agrees_across_its_blocks(monkeypatch, has_ties):
    monkeypatch.setattr("halfstep.ops.monotonic_kernels._SYMBOLS", 2)
    scores = scores_with_poisoned_padding(0, has_ties)
    frames = torch.tensor([*FRAMES[:-1], 3])  # which are too few for the last row's symbols
    symbols = torch.tensor(SYMBOLS)
    with fast_paths.enabled(frozenset({kernels.TRITON.name})):
        by_kernel = best_durations(scores, frames, symbols)
    assert torch.equal(by_kernel, best_durations(scores, frames, symbols))
    assert by_kernel[-1].tolist() == [0, 0, 0, 1, 1, 1, 0, 0]
