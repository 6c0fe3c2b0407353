"""The epoch plan for a GPU: few shapes, little padding, and as many steps as any other plan."""

import numpy as np
import pytest
import torch

from halfstep import Examples, Stepper, UsageError
from halfstep.data.batching.plan import steps_per_epoch
from halfstep.data.batching.shaped_plan import DrawnLengths, ShapedExamples
from halfstep.engine.run.planned_batches import PlannedBatches
from halfstep.ops.packing import Packing
from halfstep.runtime.cuda.shapes import fixed_count, fixed_length, fixed_rows

FRAMES_PER_SECOND = 25


class Stretched:
    """Clips whose speed and tempo change as the Conformer's do. An example is (index, frames)."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __getitem__(self, index):
        return torch.tensor([index, -1])

    def draw_lengths(self, rng):
        count = len(self.seconds)
        factors = rng.uniform(0.85, 1.15, count) / rng.choice([1.0, 0.9, 1.1], count)
        frames = (self.seconds * factors * FRAMES_PER_SECOND).astype(np.int64)
        return DrawnLengths(frames, FRAMES_PER_SECOND, choices=frames)

    def example(self, index, choice):
        return torch.tensor([index, choice])


def shaped(seconds):
    return ShapedExamples.of(Examples(Stretched(seconds), seconds))


def clips_of_1_to_20_s(distribution, hours):
    rng = np.random.default_rng(0)
    most_clips = hours * 1200
    if distribution == "uniform":
        seconds = rng.uniform(1, 20, most_clips)
    else:
        seconds = rng.lognormal(np.log(5.5), 0.6, most_clips)
    seconds = seconds[(seconds >= 1) & (seconds <= 20)]
    return seconds[np.cumsum(seconds) < hours * 3600]


@pytest.mark.parametrize("seed", range(30))
def test_each_example_comes_once_in_as_many_steps_as_on_a_cpu_and_none_is_empty(seed):
    rng = np.random.default_rng(seed)
    seconds = rng.lognormal(1, rng.uniform(0, 2), rng.integers(1, 200))
    batch_seconds = rng.lognormal(2, 2)
    plan = shaped(seconds).plan(batch_seconds, seed, epoch=0)
    steps = [plan[index] for index in range(len(plan))]
    assert len(steps) == steps_per_epoch(seconds, batch_seconds)
    assert sorted(np.concatenate(steps)) == list(range(len(seconds)))
    assert all(map(len, steps))


@pytest.mark.parametrize("distribution", ["uniform", "log-normal"])
@pytest.mark.parametrize(("hours", "batch_seconds"), [(1, 100), (20, 70), (20, 450), (100, 1000)])
def test_a_run_has_few_shapes_and_little_padding(distribution, hours, batch_seconds):
    examples = shaped(clips_of_1_to_20_s(distribution, hours))
    shapes_of_run = set()
    for epoch in range(3):
        plan = examples.plan(batch_seconds, seed=0, epoch=epoch)
        frames = examples._drawn(0, epoch).frames
        steps = [frames[plan[index]] for index in range(len(plan))]
        shapes = [(fixed_rows(len(step)), fixed_length(int(step.max()))) for step in steps]
        padded_sizes = np.prod(shapes, axis=1)
        assert len(set(shapes)) <= 36
        assert frames.sum() / padded_sizes.sum() > 0.9
        assert padded_sizes.max() < 1.25 * batch_seconds * FRAMES_PER_SECOND
        shapes_of_run.update(shapes)
    assert len(shapes_of_run) <= 50


@pytest.mark.parametrize("distribution", ["uniform", "log-normal"])
@pytest.mark.parametrize(("hours", "batch_seconds"), [(1, 100), (20, 450), (100, 1000)])
def test_a_conformers_epoch_has_few_graphs_and_little_padding(distribution, hours, batch_seconds):
    examples = shaped(clips_of_1_to_20_s(distribution, hours))
    plan = examples.plan(batch_seconds, seed=0, epoch=0)
    frames = examples._drawn(0, 0).frames
    packings = [Packing.fixed(frames[plan[index]].tolist()) for index in range(len(plan))]
    assert len({(packing.batch, packing.time, packing.frames) for packing in packings}) <= 40
    assert frames.sum() / sum(packing.frames for packing in packings) >= 0.88


def test_a_plan_and_its_clips_depend_only_on_the_seed_and_the_epoch():
    seconds = clips_of_1_to_20_s("uniform", hours=1)

    def first_step(examples, seed, epoch):
        indices = examples.plan(100, seed, epoch)[0]
        return examples.load([indices], seed, epoch)[0].tolist()

    used = shaped(seconds)
    steps = [first_step(used, seed, epoch) for seed, epoch in [(0, 0), (0, 1), (1, 1)]]
    assert steps[0] != steps[1] != steps[2]
    assert steps[1] == first_step(shaped(seconds), 0, 1) == first_step(used, 0, 1)


def test_rounding_twice_changes_nothing_and_never_shortens():
    for size in range(1, 3000):
        padded = fixed_length(size)
        assert size <= padded < size * 7 / 6 + 1
        assert fixed_length(padded) == padded == fixed_rows(size)
        assert size <= fixed_count(size, usual=7) < max(1.5 * size, 8)


def make_stepper(run_dir):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def loss(model, batch):
        return model(batch.float()).mean()

    return Stepper(model, optimizer, loss, "fp32", run_dir=run_dir, seed=0)


def train(run_dir, dataset, steps):
    """Train up to a step, and give the examples of the steps that were taken."""
    examples = Examples(dataset, np.linspace(1, 9, 30))
    taken = []
    with make_stepper(run_dir) as stepper:
        for micro_batches in stepper.batches(examples, batch_seconds=30, steps=steps):
            stepper.step(*micro_batches)
            taken.append(torch.cat(micro_batches).tolist())
    return taken


@pytest.mark.slow
def test_a_run_keeps_the_kind_of_plan_that_it_began_with(tmp_path, monkeypatch):
    dataset = Stretched(np.linspace(1, 9, 30))
    on_a_cpu = train(tmp_path / "cpu", dataset, steps=2)

    def plan_in_few_shapes(batches):
        batches.run.state.plan["shaped"] = True

    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr(PlannedBatches, "_choose_fixed_shapes", plan_in_few_shapes)
        on_a_cpu += train(tmp_path / "cpu", dataset, steps=7)
        whole = train(tmp_path / "whole", dataset, steps=7)
        moved = train(tmp_path / "moved", dataset, steps=2)
    moved += train(tmp_path / "moved", dataset, steps=7)

    assert {frames for step in on_a_cpu for _, frames in step} == {-1}
    assert all(frames > 0 for step in whole for _, frames in step)
    assert moved == whole
    with pytest.raises(UsageError, match="cannot go on with a list"):
        train(tmp_path / "moved", [torch.zeros(2)] * 30, steps=8)
