"""``Stepper.over``: exact resumes with users' own loaders, and with their code between epochs."""

import copy
import os
import random
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch
from support import flat_parameters
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from halfstep import Interrupted, Stepper, UsageError

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")

CLIPS = 8  # in four batches


class Crash(Exception):
    """Ends a program without any save."""


def augmented(index):
    return torch.tensor([index / CLIPS, torch.rand(()), np.random.rand(), random.random()])


class Clips(data.Dataset):
    def __init__(self, count=CLIPS):
        self.count = count
        self.read = []
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return augmented(index) + self.rng.random()


def own_indices():
    worker = data.get_worker_info()
    return list(range(worker.id, CLIPS, worker.num_workers) if worker else range(CLIPS))


class Stream(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        order = own_indices()
        self.rng.shuffle(order)
        return map(augmented, order)


class ResumableStream(data.IterableDataset):
    def __init__(self):
        self.done = 0
        self.read = []

    def __iter__(self):
        for index in own_indices()[self.done :]:
            self.done += 1
            self.read.append(index)
            yield augmented(index)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class ShuffledStream(ResumableStream):
    """Its state lacks the order, which it draws from a global generator or from its own."""

    def __init__(self, rng=None):
        super().__init__()
        self.rng = rng

    def __iter__(self):
        order = own_indices()
        (self.rng or random).shuffle(order)
        for index in order[self.done :]:
            self.done += 1
            yield augmented(index)
        self.done = 0


class ShuffledBatches(ShuffledStream):
    def __iter__(self):
        return (row.repeat(2, 1) for row in super().__iter__())


class Buckets:
    """A batch sampler whose order depends on all earlier epochs."""

    def __init__(self):
        self.buckets = [[index, index + 1] for index in range(0, CLIPS, 2)]

    def __iter__(self):
        random.shuffle(self.buckets)
        return iter(self.buckets)


class CutFeatures:
    def __getitem__(self, cuts):
        return torch.stack([augmented(cut.duration) for cut in cuts])


def lhotse_sampler():
    lhotse = pytest.importorskip("lhotse")
    from lhotse.dataset import DynamicBucketingSampler

    cuts = lhotse.CutSet([lhotse.MonoCut(f"cut{n}", 0, 1 + n / 10, 0) for n in range(CLIPS)])
    return DynamicBucketingSampler(
        cuts, max_cuts=2, duration_bins=[1.35], num_buckets=2, shuffle=True
    )


def seeded():
    return torch.Generator().manual_seed(1)


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "shuffled": lambda: DataLoader(Clips(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Clips(), 2, shuffle=True, generator=seeded()),
    "set_epoch": lambda: DataLoader(Clips(), 2, sampler=data.DistributedSampler(Clips(), 1, 0)),
    "batch sampler": lambda: DataLoader(Clips(), batch_sampler=Buckets()),
    "stream": lambda: DataLoader(Stream(), 2),
    "torchdata": lambda: StatefulDataLoader(Clips(), 2, shuffle=True),
    "torchdata stream": lambda: StatefulDataLoader(ResumableStream(), 2),
    "torchdata stream that shuffles": lambda: StatefulDataLoader(ShuffledStream(), 2),
    "with its own generator": lambda: StatefulDataLoader(ShuffledStream(random.Random(0)), 2),
    "torchdata stream without state": lambda: StatefulDataLoader(Stream(), 2),
    "lhotse": lhotse_sampler,
    "lhotse in a loader": lambda: DataLoader(CutFeatures(), None, sampler=lhotse_sampler()),
    "list": lambda: list(torch.randn(4, 2, 4, generator=seeded())),
}
WITH_WORKERS = {
    "shuffled": lambda: DataLoader(Clips(), 2, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Clips(), 2, shuffle=True, generator=seeded(), **PERSISTENT),
    "stream": lambda: DataLoader(Stream(), 2, num_workers=2),
    "persistent stream": lambda: DataLoader(Stream(), 2, **PERSISTENT),
    "torchdata stream": lambda: StatefulDataLoader(ResumableStream(), 2, num_workers=2),
    "shuffling": lambda: StatefulDataLoader(ShuffledStream(), 2, num_workers=2),
    "persistent shuffling": lambda: StatefulDataLoader(ShuffledStream(), 2, **PERSISTENT),
    "persistent torchdata": lambda: StatefulDataLoader(ResumableStream(), 2, **PERSISTENT),
    "lhotse": lambda: DataLoader(CutFeatures(), None, sampler=lhotse_sampler(), num_workers=1),
}


class Program:
    """A user's program. It crashes the ``crash_at``-th time that it comes to ``tick``."""

    def __init__(self, make_loader=LOADERS["shuffled"], crash_at=None, kept=(), **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.loader = make_loader()
        self.ticks_left = crash_at
        self.keep = {}
        if "decay" in kept:
            self.keep["decay"] = lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        if "ema" in kept:
            self.keep["ema"] = swa_utils.AveragedModel(self.model)
            options["after_update"] = lambda: self.keep["ema"].update_parameters(self.model)
        self.stepper = Stepper(
            self.model, self.optimizer, self.loss, "fp32", keep=self.keep, **options
        )

    def loss(self, model, batch):
        return model(batch).square().mean()

    def tick(self):
        if self.ticks_left is not None:
            self.ticks_left -= 1
            if not self.ticks_left:
                raise Crash

    def over(self, **limits):
        return self.stepper.over(self.loader, save_every_steps=1, **limits)

    def train(self, **limits):
        for batch in self.over(**limits):
            self.tick()
            is_cuts = not isinstance(batch, torch.Tensor)
            self.stepper.step((CutFeatures()[batch] if is_cuts else batch) + random.random())
        self.tick()

    def run(self, loop):
        with suppress(Crash), self.stepper:
            loop(self)
        modules = [self.model, *filter(lambda x: isinstance(x, nn.Module), self.keep.values())]
        weights = [flat_parameters(module).tolist() for module in modules]
        return weights, self.optimizer.param_groups[0]["lr"], self.stepper.steps


def three_epochs(program):
    program.train(epochs=3)


def assert_resumes(tmp_path, loop, crashes, **options):
    """Crash again and again, each time that many ticks after the last resume."""
    for ticks in crashes:
        Program(crash_at=ticks, run_dir=tmp_path / "run", **options).run(loop)
    resumed = Program(run_dir=tmp_path / "run", **options).run(loop)
    assert resumed == Program(run_dir=tmp_path / "whole", **options).run(loop)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_loader",
    [pytest.param(make, id=name) for name, make in LOADERS.items()]
    + [
        pytest.param(make, id=f"workers: {name}", marks=pytest.mark.slow)
        for name, make in WITH_WORKERS.items()
    ],
)
def test_a_resume_is_exact_within_an_epoch_at_its_last_step_and_after_it(
    make_loader, tmp_path, capsys
):
    def run(loop, **options):
        return Program(make_loader, run_dir=tmp_path, **options).run(loop)

    assert run(three_epochs, crash_at=2)[2] == 1
    assert run(three_epochs, crash_at=4)[2] == 4
    assert run(three_epochs, crash_at=3)[2] == 6
    assert run(lambda program: program.train(epochs=2))[2] == 8
    assert run(three_epochs) == Program(make_loader).run(three_epochs)
    assert "not exact" not in capsys.readouterr().err


def test_the_order_is_that_of_a_plain_loop_if_the_loader_has_a_generator():
    def make_loader():
        return DataLoader(range(CLIPS), 2, shuffle=True, generator=seeded())

    plain = make_loader()
    batches = Program(make_loader).over(epochs=2)
    assert [x.tolist() for x in batches] == [x.tolist() for _ in range(2) for x in plain]


@pytest.mark.parametrize("name", ["shuffled", "set_epoch", "lhotse in a loader"])
def test_each_epoch_has_its_own_order_and_augmentation(name):
    rows = torch.cat(list(Program(LOADERS[name]).over(epochs=2)))
    assert len(set(rows[:, 1].tolist())) == 2 * CLIPS
    assert not torch.equal(rows[:CLIPS, 0].argsort(), rows[CLIPS:, 0].argsort())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shuffled", "torchdata", "torchdata stream"])
def test_a_resume_does_not_read_the_epoch_again(name, tmp_path, capsys):
    Program(LOADERS[name], run_dir=tmp_path).run(lambda program: program.train(steps=11))
    resumed = Program(LOADERS[name], run_dir=tmp_path)
    resumed.run(three_epochs)
    checked = 2 if name == "torchdata stream" else 0  # it draws random numbers, so it may shuffle
    assert len(resumed.loader.dataset.read) == checked + 2
    assert "read again" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_stream_whose_state_lacks_its_order_is_read_again_and_named(tmp_path, capsys):
    assert_resumes(tmp_path, three_epochs, [4, 2, 9], make_loader=ShuffledBatches)
    said = capsys.readouterr().err
    assert said.count("the generator by which it shuffles") == 1
    assert "not exact" not in said


@pytest.mark.slow
def test_a_slow_or_inexact_resume_is_said_once(tmp_path, capsys):
    def unrepeatable():
        return (torch.tensor([[float(byte)] * 4 for byte in os.urandom(8)]) / 256 for _ in range(9))

    for steps in (2, 4, 6):
        Program(unrepeatable, run_dir=tmp_path).run(lambda p, steps=steps: p.train(steps=steps))
    said = capsys.readouterr().err
    assert said.count("read again") == said.count("not exact") == 1


@pytest.mark.slow
def test_a_state_that_lags_by_a_batch_is_noticed(tmp_path, capsys):
    class Lagging(ResumableStream):
        def __iter__(self):
            for index in range(self.done, CLIPS):
                yield torch.full((2, 4), index / CLIPS)
                self.done += 1

    for steps in (2, 4):
        Program(Lagging, run_dir=tmp_path).run(lambda p, steps=steps: p.train(steps=steps))
    assert "gives its last batch again" in capsys.readouterr().err


@pytest.mark.slow
def test_a_generator_goes_on_in_the_next_call_and_after_a_resume(tmp_path):
    def make_loader():
        return (augmented(index)[None] for index in range(6))

    def in_two_calls(program):
        program.train(steps=2)
        program.train(epochs=1)

    assert_resumes(tmp_path, in_two_calls, [5], make_loader=make_loader)
    assert Program(make_loader).run(in_two_calls)[2] == 6
    with pytest.raises(UsageError, match="only once"):
        Program(make_loader).over(epochs=2)
    with pytest.raises(UsageError, match="gave no batch"):
        Program(list).train(steps=1)


def validate(program):
    program.tick()
    return sum(float(batch.sum()) for batch in DataLoader(Clips(2), shuffle=True))


def from_the_first_epoch(program):
    for epoch in range(3):
        program.train(epochs=epoch + 1)
        program.optimizer.param_groups[0]["lr"] *= 1 + validate(program) / 100
        program.keep["decay"].step()
        program.stepper.save(score=1.0)


def from_the_steppers_epoch(program):
    for epoch in range(program.stepper.epoch, 3):
        program.train(epochs=epoch + 1)
        program.stepper.save(score=validate(program))
        program.keep["decay"].step()


def with_code_before_each_epoch(program):
    for _ in range(program.stepper.epoch, 3):
        program.keep["decay"].step()
        program.train()


def with_code_in_the_loop(program):
    for batch in program.over(epochs=3):
        program.tick()
        if program.stepper.step(batch).step % 4 == 0:
            program.stepper.save()
            program.keep["decay"].step()


def with_accumulation(program):
    waiting = []
    for batch in program.over(epochs=3):
        program.tick()
        waiting.append(batch)
        if len(waiting) == 3:  # which does not divide an epoch
            program.stepper.step(*waiting)
            waiting.clear()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize(
    "loop",
    [
        from_the_first_epoch,
        from_the_steppers_epoch,
        with_code_before_each_epoch,
        with_code_in_the_loop,
        with_accumulation,
    ],
)
def test_the_programs_own_code_counts_once(loop, tmp_path):
    assert_resumes(tmp_path, loop, [3, 3, 3, 2, 2, 2, 4, 3], kept=("decay", "ema"))


@pytest.mark.slow
def test_validation_may_share_the_loaders_generator(tmp_path):
    def validating(program):
        shared = program.loader.generator
        for batch in program.over(epochs=3):
            program.tick()
            program.stepper.step(batch)
            list(DataLoader(range(3), shuffle=True, generator=shared))

    assert_resumes(tmp_path, validating, [3], make_loader=LOADERS["own generator"])


def test_a_break_is_saved_on_closing_and_its_batch_is_given_again(tmp_path):
    def until_step_three(program):
        for batch in program.stepper.over(program.loader, epochs=3):
            if program.stepper.steps == 3:
                break
            program.stepper.step(batch + random.random())

    def break_and_go_on(program):
        until_step_three(program)
        three_epochs(program)

    Program(run_dir=tmp_path).run(until_step_three)
    resumed = Program(run_dir=tmp_path)
    assert resumed.stepper.steps == 3
    assert (
        resumed.run(three_epochs) == Program().run(three_epochs) == Program().run(break_and_go_on)
    )


def test_a_break_is_saved_in_a_program_that_trains_inside_an_except_block(tmp_path):
    try:
        (tmp_path / "trained.pt").read_bytes()
    except FileNotFoundError:
        program = Program(run_dir=tmp_path)
        with program.stepper as stepper:
            for batch in stepper.over(program.loader):
                stepper.step(batch)
                break
    assert Program(run_dir=tmp_path).stepper.steps == 1


def test_weights_that_were_replaced_after_the_loop_are_not_saved(tmp_path, capsys):
    program = Program(run_dir=tmp_path)
    with program.stepper as stepper:
        for batch in stepper.over(program.loader):
            stepper.step(batch)
            break
        program.model[0].weight.data.zero_()
    assert "Steps 1 to 1 are not saved" in capsys.readouterr().err
    assert Program(run_dir=tmp_path).stepper.steps == 0


@pytest.mark.slow
def test_a_signal_saves_after_the_next_step(tmp_path):
    program = Program(run_dir=tmp_path)
    program.tick = lambda: signal.raise_signal(signal.SIGTERM)
    with pytest.raises(Interrupted):
        program.run(with_accumulation)
    resumed = Program(run_dir=tmp_path)
    assert resumed.stepper.steps == 1
    assert resumed.run(with_accumulation) == Program().run(with_accumulation)


def test_an_epoch_is_counted_when_steps_end_with_it():
    program = Program()
    program.train(steps=8)
    assert program.stepper.epoch == 2


@pytest.mark.slow
def test_other_data_is_refused_unless_it_is_accepted(tmp_path):
    def more_clips():
        return DataLoader(Clips(10), 2)

    Program(run_dir=tmp_path).run(lambda program: program.train(steps=2))
    with pytest.raises(UsageError, match="length was 8, not 10"):
        Program(more_clips, run_dir=tmp_path).run(three_epochs)
    assert Program(more_clips, run_dir=tmp_path, accept_changes=True).run(three_epochs)[2] == 17


def test_a_state_dict_holds_the_position():
    first = Program(LOADERS["own generator"])
    first.train(steps=6)
    second = Program(LOADERS["own generator"])
    for name in ("model", "optimizer", "stepper"):
        state = getattr(first, name).state_dict()
        getattr(second, name).load_state_dict(copy.deepcopy(state))
    assert second.run(three_epochs) == first.run(three_epochs)


def test_a_rollback_takes_the_loader_and_what_is_kept_back(tmp_path):
    program = Program(LOADERS["own generator"], kept=["ema"], run_dir=tmp_path, rollbacks=1)
    stepper = program.stepper
    seen = {}
    repeated = 0
    for batch in stepper.over(program.loader, steps=12, save_every_steps=3):
        repeated += stepper.steps in seen
        assert torch.equal(seen.setdefault(stepper.steps, batch), batch)
        if stepper.steps == 9 and not repeated:
            program.model[2].weight.data.mul_(1e4)
        stepper.step(batch)
        assert program.keep["ema"].n_averaged == stepper.steps
    assert repeated and stepper.steps == 12


@pytest.mark.slow
def test_what_a_loop_would_lose_is_named(tmp_path, capsys):
    program = Program(run_dir=tmp_path)
    plateau = lr_scheduler.ReduceLROnPlateau(program.optimizer)
    ema = swa_utils.AveragedModel(program.model)
    with program.stepper as stepper:
        for batch in program.loader:
            plateau.step(stepper.step(batch).loss)
            ema.update_parameters(program.model)
            if stepper.steps == 2:
                stepper.save()
    said = capsys.readouterr().err
    assert said.count("ReduceLROnPlateau") == said.count("AveragedModel") == 1
    assert "Steps 3 to 4 are not saved" in said

    Program(run_dir=tmp_path).stepper.step(batch)
    assert "position of your own data loader is not kept" in capsys.readouterr().err


@pytest.mark.slow
def test_nothing_is_named_if_all_is_kept(tmp_path, capsys):
    Program(kept=("decay", "ema"), run_dir=tmp_path).run(from_the_steppers_epoch)
    assert "not kept" not in capsys.readouterr().err
