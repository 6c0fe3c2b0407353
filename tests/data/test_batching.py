"""Planning epochs, splitting steps into micro-batches, and loading them."""

import gc
import os
import random

import numpy as np
import pytest
import torch

from halfstep import Examples, UsageError
from halfstep.data.batching.loader import load_steps
from halfstep.data.batching.plan import EpochPlan, MicroBatcher
from halfstep.runtime.system import garbage


@pytest.mark.parametrize("seed", range(20))
def test_each_example_comes_once_in_steps_that_are_not_empty_and_micro_batches_that_fit(seed):
    rng = np.random.default_rng(seed)
    seconds = rng.lognormal(1, rng.uniform(0, 2), rng.integers(1, 200))
    plan = EpochPlan(seconds, rng.uniform(0.5, 100), seed, 0)
    steps = [plan[index] for index in range(len(plan))]
    assert sorted(np.concatenate(steps)) == list(range(len(seconds)))
    assert all(map(len, steps))
    batcher = MicroBatcher(rng.uniform(1, 50), rng.integers(1, 4))
    for step in steps:
        micro_batches = batcher(step, seconds)
        assert sorted(np.concatenate(micro_batches)) == sorted(step)
        for indices in micro_batches:
            padded_seconds = len(indices) * seconds[indices].max()
            assert len(indices) == 1 or padded_seconds <= batcher.max_duration


def test_steps_are_even_have_little_padding_and_change_by_epoch():
    seconds = np.random.default_rng(0).uniform(1, 15, 5000)
    plan = EpochPlan(seconds, 200, seed=0, epoch=0)
    next_epoch = EpochPlan(seconds, 200, seed=0, epoch=1)
    steps = [seconds[plan[index]] for index in range(len(plan))]
    assert all(185 < step.sum() < 215 for step in steps)
    assert seconds.sum() / sum(step.max() * len(step) for step in steps) > 0.88
    assert set(plan[0]) != set(next_epoch[0])
    assert np.array_equal(plan[0], EpochPlan(seconds, 200, seed=0, epoch=0)[0])


def test_every_device_gets_an_even_share():
    assert list(map(len, MicroBatcher(1000, 3)(np.arange(12), np.ones(12)))) == [4, 4, 4]
    assert list(map(len, MicroBatcher(9)(np.arange(10), np.ones(10)))) == [5, 5]


class Noise:
    """A data set that draws from all three global generators."""

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


def test_augmentation_depends_on_epoch_and_example_alone():
    examples = Examples(Noise(), [1.0] * 4)
    state = torch.get_rng_state()
    two_epochs = [(epoch, [np.arange(4)], slice(None)) for epoch in (0, 1)]
    steps = load_steps(examples, two_epochs, seed=7, workers=0, pin_memory=False)
    [first], [second] = (step.micro_batches for step in steps)
    backwards = [(0, [np.array([3, 2]), np.array([1, 0])], slice(None))]
    [step] = load_steps(examples, backwards, seed=7, workers=2, pin_memory=False)
    assert torch.equal(torch.cat(step.micro_batches).flip(0), first)
    assert len(torch.cat([first, second])[:, 1:].unique()) == 24
    assert torch.equal(torch.get_rng_state(), state)


class Cycle:
    """Garbage that notes which process collects it."""

    def __init__(self, folder):
        self.folder = folder
        self.itself = self

    def __del__(self):
        (self.folder / str(os.getpid())).touch()


class Collecting:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.tensor(gc.collect())


def test_a_worker_does_not_collect_the_garbage_that_it_inherits(tmp_path):
    examples = Examples(Collecting(), [1.0])
    orders = [(0, [np.arange(1)], slice(None))]
    with garbage.uncollected():
        Cycle(tmp_path)
        list(load_steps(examples, orders, seed=0, workers=1, pin_memory=False))
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]


@pytest.mark.parametrize("seconds", [[], [1.0, 0.0], [1.0, float("nan")], [1.0]])
def test_bad_lengths_are_refused(seconds):
    with pytest.raises(UsageError):
        Examples(["a", "b"], seconds)
