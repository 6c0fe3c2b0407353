"""Batches that fail in fp32 too: finding their bad examples, skipping them, and giving up."""

import copy

import pytest
import torch
from support import event_kinds, mean_loss, mlp, poisoned, regression, sgd, snapshot, sum_loss
from torch import nn

import halfstep
from halfstep import Examples, Loss, Stepper, TrainingError
from halfstep.engine.recovery.divergence import MAX_SKIPS_IN_A_ROW
from halfstep.runtime import trees


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_bad_utterances_are_named_and_the_rest_trains(precision):
    model = mlp(nn.BatchNorm1d(16), nn.Dropout())
    batch = regression(11)
    reference = copy.deepcopy(model)
    stepper = sgd(model, sum_loss, precision, loss_scale=64)
    report = stepper.step(poisoned(batch, 2, 9))
    assert report.applied
    assert event_kinds(report) == ["data"]
    assert not stepper.pinned
    assert "utt2, utt9: the input holds NaN" in report.events[0].message

    rest = trees.take_rows(batch, [row for row in range(11) if row not in (2, 9)])
    sgd(reference, sum_loss, precision, loss_scale=64).step(rest)
    assert snapshot(model) == snapshot(reference)


def test_without_ids_rows_are_named():
    batch = poisoned(regression(), 5)
    del batch["ids"]
    report = sgd(mlp(), sum_loss).step(regression(), batch)
    assert "row 5 of micro-batch 1" in report.events[0].message


def test_a_users_split_function_finds_the_bad_example():
    def halves(batch):
        rows = range(len(batch["x"]))
        middle = len(rows) // 2
        return [trees.take_rows(batch, part) for part in (rows[:middle], rows[middle:]) if part]

    report = sgd(mlp(), sum_loss, split=halves).step(poisoned(regression(), 5))
    assert report.applied
    assert report.events[0].details["examples"] == ["utt5"]


def test_a_bad_batch_that_may_not_be_split_is_skipped():
    assert not sgd(mlp(), sum_loss, split=None).step(poisoned(regression(), 5)).applied


def test_the_saved_batch_reproduces_the_failure(tmp_path):
    def loss_fn(model, batch):
        total, count = sum_loss(model, batch)
        return Loss(total + batch["weight"].log().sum(), count)

    batch = regression() | {"weight": torch.tensor([1.0] * 7 + [-1.0])}
    report = sgd(mlp(), loss_fn, run_dir=tmp_path).step(batch)
    [failure] = (tmp_path / "failures").iterdir()
    assert str(failure) in report.events[0].message
    finding = halfstep.replay(failure, mlp(), loss_fn)
    assert "because of utt7" in finding
    assert "log in the loss function" in finding
    assert halfstep.replay(failure, mlp(), sum_loss) is None


def test_buffers_are_as_if_the_bad_batch_had_never_come():
    class RunningMean(nn.Module):
        """It assigns its buffer anew, and has another that is infinite on purpose."""

        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(()))
            self.register_buffer("mask", torch.full((2,), -torch.inf))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.detach().float().mean()
            return x

    def count_applied(model, batches):
        stepper = sgd(model, lambda model, x: model(x).square().mean(), "fp16")
        return sum(stepper.step(batch).applied for batch in batches)

    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), RunningMean(), nn.Dropout())
    reference = copy.deepcopy(model)
    good = list(torch.randn(9, 4, 2, 10))
    infinite = good[0] / 0
    assert count_applied(model, [*good[:4], infinite, *good[4:]]) == 9
    assert count_applied(reference, good) == 9
    assert snapshot(model) == snapshot(reference)


def test_a_batch_that_ruins_only_a_buffer_is_not_applied():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1))
    batch = regression()
    batch["x"][0, 0] = 1e30  # its variance is infinite, and its normalised value finite
    assert not sgd(model, mean_loss).step(batch).applied
    assert model[0].running_var.isfinite().all()


def test_a_rebuilt_cache_is_undone_with_its_length():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 0
            self.register_buffer("table", None, persistent=False)

        def forward(self, x):
            if len(x) > self.length:
                self.length = len(x)
                self.table = torch.arange(len(x))[:, None] / 10
            return x + self.table[: len(x)]

    assert sgd(mlp(Positions()), sum_loss).step(poisoned(regression(), 0)).applied


def test_a_lone_survivor_that_batch_statistics_refuse_is_left_out():
    report = sgd(mlp(nn.BatchNorm1d(16)), sum_loss).step(poisoned(regression(2), 0))
    assert not report.applied
    assert "utt1 cannot train alone" in report.events[-1].message


def test_skipped_batches_do_not_move_the_optimizer_or_the_schedule():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    stepper = Stepper(model, optimizer, mean_loss, "fp16", scheduler)
    stepper.step(regression())
    before = snapshot(model, optimizer, scheduler)
    for _ in range(3):
        assert not stepper.step(poisoned(regression(), 1)).applied
    assert snapshot(model, optimizer, scheduler) == before


@pytest.mark.parametrize("source", ["input", "loss"])
def test_nan_on_every_step_stops_the_run_early_and_keeps_the_checkpoints(tmp_path, source):
    loss_factor = 1.0

    def loss_fn(model, batch):
        return mean_loss(model, batch) * loss_factor

    def bad_batch():
        return poisoned(regression(), 0) if source == "input" else regression()

    model = mlp()
    stepper = sgd(model, loss_fn, "fp16", run_dir=tmp_path)
    for _ in range(3):
        stepper.step(regression())
        stepper.save()
    model_before = snapshot(model)
    scale_before = stepper.loss_scale

    if source == "loss":
        loss_factor = torch.nan
    for _ in range(MAX_SKIPS_IN_A_ROW - 1):
        assert not stepper.step(bad_batch()).applied
    with pytest.raises(TrainingError, match=r"in a row.*last good checkpoint is .*step-00000002"):
        stepper.step(bad_batch())
    assert snapshot(model) == model_before
    assert stepper.loss_scale == scale_before
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3
    assert len(list(tmp_path.glob("failures/*"))) <= 5


def test_a_run_that_skips_most_batches_stops():
    stepper = sgd(mlp(), mean_loss)
    good = regression()
    with pytest.raises(TrainingError, match="101 of the last"):
        for number in range(200):
            stepper.step(good if number % 4 == 0 else poisoned(good, 0))


def test_a_short_run_that_skips_every_batch_ends_with_an_error():
    stepper = sgd(mlp(), lambda model, x: model(x).mean())
    examples = Examples(torch.full((6, 8), torch.nan), [1.0] * 6)
    with pytest.raises(TrainingError, match="most batches could not"):
        for batches in stepper.batches(examples, batch_seconds=2, epochs=1):
            stepper.step(*batches)


def test_steps_that_lose_most_of_their_examples_count_as_skipped():
    stepper = sgd(mlp(), sum_loss)
    with pytest.raises(TrainingError, match="in a row"):
        for _ in range(MAX_SKIPS_IN_A_ROW + 1):
            assert stepper.step(poisoned(regression(4), 0, 1, 2)).applied
