"""Epochs that read shards in sequence, and that mix corpora by weight."""

from collections import Counter

import numpy as np
import pytest

from halfstep import Examples
from halfstep.data.batching.order import NONE, Order
from halfstep.data.batching.shaped_plan import DrawnLengths, ShapedExamples

SECONDS = np.random.default_rng(0).uniform(1, 15, 20_000)


class Drawing:
    def draw_lengths(self, rng):
        frames = (SECONDS * 25 * rng.uniform(0.9, 1.1, len(SECONDS))).astype(int)
        return DrawnLengths(frames, 25, frames)


def examples_in(order):
    examples = Examples(Drawing(), SECONDS)
    examples.order = order
    return examples


def steps_of(examples, epoch):
    plan = examples.plan(100, seed=3, epoch=epoch)
    return [plan[index] for index in range(len(plan))]


@pytest.mark.parametrize("convert", [lambda examples: examples, ShapedExamples.of])
def test_shards_are_read_a_few_at_a_time_and_steps_are_still_shuffled_and_bucketed(convert):
    shards = np.arange(len(SECONDS)) // 200
    examples = convert(examples_in(Order(shards=shards)))
    steps = steps_of(examples, epoch=0)
    assert len(steps) == round(SECONDS.sum() / 100)
    assert sorted(np.concatenate(steps)) == list(range(len(SECONDS)))

    step_of = np.empty(len(SECONDS))
    for number, step in enumerate(steps):
        step_of[step] = number
    by_shard = step_of.reshape(100, 200)
    assert np.ptp(by_shard, axis=1).max() < len(steps) / 4
    assert (by_shard[:, :20].mean(axis=1) < by_shard[:, -20:].mean(axis=1)).all()
    assert np.mean([len(set(shards[step])) for step in steps]) > 6
    assert sum(SECONDS[step].max() * len(step) for step in steps) < 1.2 * SECONDS.sum()

    assert set(shards[steps[0]]) != set(shards[steps_of(examples, epoch=1)[0]])
    np.testing.assert_array_equal(examples.plan(100, 3, 0)[900], steps[900])


@pytest.mark.parametrize("shards", [None, np.arange(len(SECONDS)) // 200 - 5])
def test_a_mix_keeps_its_shares_and_repeats_nothing_before_a_corpus_is_through(shards):
    corpora = np.repeat([NONE, 0, 1], [1000, 18_000, 1000])
    shards = None if shards is None else np.maximum(shards, NONE)
    examples = examples_in(Order(corpora=corpora, shares=(0.25, 0.75), shards=shards))
    seen = Counter()
    for epoch in range(5):
        steps = steps_of(examples, epoch)
        for some in (steps, steps[: len(steps) // 4]):
            taken = np.concatenate(some)
            _, first, second = np.bincount(corpora[taken] + 1, SECONDS[taken])
            assert first / (first + second) == pytest.approx(0.25, abs=0.02)
        seen.update(np.concatenate(steps).tolist())
        counts = np.array([seen[index] for index in range(len(SECONDS))])
        assert set(counts[corpora == NONE]) == {epoch + 1}
        assert np.ptp(counts[corpora == 0]) <= 1
        assert np.ptp(counts[corpora == 1]) <= 1
    assert examples.augmentation_epoch(0, step=1) != examples.augmentation_epoch(0, step=2)
