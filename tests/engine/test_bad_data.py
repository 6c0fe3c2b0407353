"""Steps that fail in fp32 too: bad data, and divergence."""

import copy

import pytest
import torch
from support import (
    flat,
    kinds,
    lines,
    mean_loss,
    mlp,
    poisoned,
    regression,
    sgd,
    snapshot,
    sum_loss,
)
from torch import nn

import halfstep
from halfstep import Diverged, Examples, Stepper, TrainingError
from halfstep.engine.recovery.divergence import MAX_SKIPS_IN_A_ROW
from halfstep.runtime import trees


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_guilty_utterances_are_named_and_the_rest_trains(precision):
    model, batch = mlp(nn.BatchNorm1d(16), nn.Dropout()), regression(11)
    twin = copy.deepcopy(model)
    stepper = sgd(model, sum_loss, precision, loss_scale=64)
    report = stepper.step(poisoned(batch, 2, 9))
    assert report.applied and kinds(report) == ["data"] and not stepper.pinned
    assert "utt2, utt9: the input holds NaN" in report.events[0].message

    rest = trees.take_rows(batch, [row for row in range(11) if row not in (2, 9)])
    sgd(twin, sum_loss, precision, loss_scale=64).step(rest)
    assert snapshot(model) == snapshot(twin)


def test_without_ids_rows_are_named():
    batch = poisoned(regression(), 5)
    del batch["ids"]
    assert (
        "row 5 of micro-batch 1" in sgd(mlp(), sum_loss).step(regression(), batch).events[0].message
    )


def test_a_users_rule_splits_and_none_does_not():
    def halves(batch):
        rows = range(len(batch["x"]))
        parts = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        return [trees.take_rows(batch, part) for part in parts if part]

    batch = poisoned(regression(), 5)
    report = sgd(mlp(), sum_loss, split=halves).step(batch)
    assert report.applied and report.events[0].details["examples"] == ["utt5"]
    assert not sgd(mlp(), sum_loss, split=None).step(batch).applied


def test_the_saved_batch_reproduces_the_failure(tmp_path):
    def loss_fn(model, batch):
        total, count = sum_loss(model, batch)
        return halfstep.Loss(total + batch["weight"].log().sum(), count)

    batch = regression() | {"weight": torch.tensor([1.0] * 7 + [-1.0])}
    report = sgd(mlp(), loss_fn, run_dir=tmp_path).step(batch)
    [failure] = (tmp_path / "failures").iterdir()
    assert str(failure) in report.events[0].message
    finding = halfstep.replay(failure, mlp(), loss_fn)
    assert "because of utt7" in finding and "log in the loss function" in finding
    assert halfstep.replay(failure, mlp(), sum_loss) is None


def test_a6_buffers_are_as_if_the_bad_batch_had_never_come():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(()))
            self.register_buffer("mask", torch.full((2,), -torch.inf))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.detach().float().mean()
            return x

    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), Counting(), nn.Dropout())
    twin, batches = copy.deepcopy(model), list(torch.randn(9, 4, 2, 10))
    for one, given in ((model, [*batches[:4], batches[0] / 0, *batches[4:]]), (twin, batches)):
        stepper = sgd(one, lambda m, x: m(x).square().mean(), "fp16")
        assert sum(stepper.step(batch).applied for batch in given) == 9
    assert snapshot(model) == snapshot(twin)


def test_a_batch_that_spoils_only_a_buffer_is_not_applied():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1))
    batch = regression()
    batch["x"][0, 0] = 1e30  # its variance is infinite, and its normalised value finite
    assert not sgd(model, mean_loss).step(batch).applied and model[0].running_var.isfinite().all()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_a8_a_rate_1000_times_too_high_is_divergence(tmp_path, precision, optimizer):
    model = nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)
    )
    stepper = Stepper(
        model, optimizer(model.parameters(), 10.0), mean_loss, precision, run_dir=tmp_path
    )
    with pytest.raises(Diverged, match="Lower the learning rate"):
        for _ in range(40):
            stepper.step(regression())
    events = [event["kind"] for event in lines(tmp_path / "events.jsonl")]
    assert events[-1] == "divergence" and "data" not in events


def test_harder_data_is_not_divergence():
    stepper = sgd(mlp(), mean_loss, lr=1e-6)
    for size in [1] * 5 + [100] * 60:
        batch = regression()
        batch["y"] *= size
        assert stepper.step(batch).applied


@pytest.mark.parametrize("source", ["input", "loss"])
def test_a9_nan_on_every_step_stops_early_and_keeps_the_checkpoint(tmp_path, source):
    factor, model = [1.0], mlp()
    stepper = sgd(model, lambda m, b: mean_loss(m, b) * factor[0], "fp16", run_dir=tmp_path)
    for _ in range(3):
        stepper.step(regression())
        stepper.save()
    before, scale, calls = snapshot(model), stepper.loss_scale, 0
    factor[0] = torch.nan if source == "loss" else 1.0
    with pytest.raises(TrainingError, match=r"in a row.*last good checkpoint is .*step-00000002"):
        while calls := calls + 1:
            assert not stepper.step(
                poisoned(regression(), 0) if source == "input" else regression()
            ).applied
    assert calls == MAX_SKIPS_IN_A_ROW and snapshot(model) == before and stepper.loss_scale == scale
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3
    assert len(list(tmp_path.glob("failures/*"))) <= 5


def test_a_run_that_skips_most_batches_stops():
    stepper, good = sgd(mlp(), mean_loss), regression()
    with pytest.raises(TrainingError, match="101 of the last"):
        for number in range(200):
            stepper.step(poisoned(good, 0) if number % 4 else good)


def test_a10_unapplied_steps_do_not_move_the_schedule():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    stepper = Stepper(model, optimizer, mean_loss, "fp16", scheduler)
    stepper.step(regression())
    before = snapshot(model, optimizer, scheduler)
    assert not any(stepper.step(poisoned(regression(), 1)).applied for _ in range(3))
    assert snapshot(model, optimizer, scheduler) == before


def train_line(run_dir, rollbacks, lr=4.0, steps=60, **options):
    """Gradient descent on this problem diverges at rates over about 1."""
    torch.manual_seed(0)
    model, x = nn.Linear(8, 1), torch.randn(200, 8)
    data = Examples([{"x": row, "y": row.sum(0, keepdim=True)} for row in x], [1.0] * 200)
    with sgd(model, sum_loss, lr=lr, run_dir=run_dir, rollbacks=rollbacks, **options) as stepper:
        for batches in stepper.batches(data, batch_seconds=100, steps=steps, save_every_steps=2):
            report = stepper.step(*batches)
    return model, report


def test_rollback_halves_the_rate_until_the_run_converges(tmp_path):
    model, report = train_line(tmp_path / "rolled", rollbacks=5)
    assert report.loss < 1e-6 and report.lr == 0.5
    assert [m["step"] for m in lines(tmp_path / "rolled/metrics.jsonl")] == list(range(1, 61))
    assert [e["kind"] for e in lines(tmp_path / "rolled/events.jsonl")] == ["divergence"] * 3
    assert (flat(model)[:8] - 1).abs().max() < 1e-3


def test_rollbacks_are_bounded(tmp_path):
    with pytest.raises(Diverged, match="last good checkpoint"):
        train_line(tmp_path, rollbacks=1)


def test_a_run_does_not_end_well_on_an_exploded_loss(tmp_path):
    with pytest.raises(Diverged):
        train_line(tmp_path, rollbacks=0, steps=5)


def test_a_diverged_run_goes_on_from_its_last_good_checkpoint_at_a_lower_rate(tmp_path):
    train_line(tmp_path, rollbacks=0, lr=0.01, steps=6)
    with pytest.raises(Diverged, match="step-00000006"):
        train_line(tmp_path, rollbacks=0, accept_changes=True)
    assert train_line(tmp_path, rollbacks=0, lr=0.3, accept_changes=True)[1].loss < 1e-6
    assert max(line["loss"] for line in lines(tmp_path / "metrics.jsonl")) < 20


def test_a_short_run_that_skips_every_batch_does_not_end_well():
    stepper, data = sgd(mlp(), lambda m, x: m(x).mean()), torch.full((6, 8), torch.nan)
    with pytest.raises(TrainingError, match="most batches could not"):
        for batches in stepper.batches(Examples(data, [1.0] * 6), batch_seconds=2, epochs=1):
            stepper.step(*batches)


def test_steps_that_lose_most_of_their_examples_are_bounded_too():
    stepper = sgd(mlp(), sum_loss)
    with pytest.raises(TrainingError, match="in a row"):
        for _ in range(MAX_SKIPS_IN_A_ROW + 1):
            assert stepper.step(poisoned(regression(4), 0, 1, 2)).applied


def test_a_lone_survivor_that_batch_statistics_refuse_is_left_out():
    report = sgd(mlp(nn.BatchNorm1d(16)), sum_loss).step(poisoned(regression(2), 0))
    assert not report.applied and "utt1 cannot train alone" in report.events[-1].message


def test_a_rebuilt_cache_is_undone_with_its_length():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 0
            self.register_buffer("table", None, persistent=False)

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.table = len(x), torch.arange(len(x))[:, None] / 10
            return x + self.table[: len(x)]

    assert sgd(mlp(Positions()), sum_loss).step(poisoned(regression(), 0)).applied
