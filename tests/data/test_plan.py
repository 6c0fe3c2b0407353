"""Planning epochs, cutting steps and loading them."""

import random

import numpy as np
import pytest
import torch

from halfstep import Examples, UsageError
from halfstep.data.batching.loader import load_steps
from halfstep.data.batching.plan import EpochPlan, MicroBatcher


@pytest.mark.parametrize("seed", range(20))
def test_each_example_once_in_steps_that_are_never_empty_and_cuts_that_fit(seed):
    rng = np.random.default_rng(seed)
    seconds = rng.lognormal(1, rng.uniform(0, 2), rng.integers(1, 200))
    plan = EpochPlan(seconds, rng.uniform(0.5, 100), seed, 0)
    steps = [plan[index] for index in range(len(plan))]
    assert sorted(np.concatenate(steps)) == list(range(len(seconds))) and all(map(len, steps))
    cut = MicroBatcher(rng.uniform(1, 50), rng.integers(1, 4))
    for step in steps:
        parts = cut(step, seconds)
        assert sorted(np.concatenate(parts)) == sorted(step)
        assert all(len(p) == 1 or len(p) * seconds[p].max() <= cut.max_duration for p in parts)


def test_steps_are_even_have_little_padding_and_change_by_epoch():
    seconds = np.random.default_rng(0).uniform(1, 15, 5000)
    plan, next_epoch = (EpochPlan(seconds, 200, 0, epoch) for epoch in (0, 1))
    steps = [seconds[plan[index]] for index in range(len(plan))]
    assert all(185 < step.sum() < 215 for step in steps)
    assert seconds.sum() / sum(step.max() * len(step) for step in steps) > 0.88
    assert set(plan[0]) != set(next_epoch[0])
    assert np.array_equal(plan[0], EpochPlan(seconds, 200, 0, 0)[0])


def test_every_device_gets_an_even_share():
    assert list(map(len, MicroBatcher(1000, 3)(np.arange(12), np.ones(12)))) == [4, 4, 4]
    assert list(map(len, MicroBatcher(9)(np.arange(10), np.ones(10)))) == [5, 5]


class Noise:
    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


def test_augmentation_depends_on_epoch_and_example_alone():
    examples, state = Examples(Noise(), [1.0] * 4), torch.get_rng_state()
    whole = [(epoch, [np.arange(4)], slice(None)) for epoch in (0, 1)]
    [first], [second] = load_steps(examples, whole, 7, 0, False)
    [parts] = load_steps(
        examples, [(0, [np.array([3, 2]), np.array([1, 0])], slice(None))], 7, 2, False
    )
    assert torch.equal(torch.cat(parts).flip(0), first)
    assert len(torch.cat([first, second])[:, 1:].unique()) == 24
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("seconds", [[], [1.0, 0.0], [1.0, float("nan")], [1.0]])
def test_bad_lengths_are_refused(seconds):
    with pytest.raises(UsageError):
        Examples(["a", "b"], seconds)
