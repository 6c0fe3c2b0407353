"""Running out of memory, under a budget that holds on a CPU."""

import copy

import numpy as np
import pytest
import torch
from support import flat, kinds, lines, mean_loss, mlp, regression, sgd, snapshot, sum_loss
from torch import nn

from halfstep import Examples, Loss, UsageError
from halfstep.engine.autotune import batch_size
from halfstep.runtime.system.memory import LiveBytes, parse_bytes


def limited(rows, loss_fn=sum_loss):
    """A loss function that runs out of memory above ``rows[0]`` rows, and logs each size."""

    def checked(model, batch):
        loss = loss_fn(model, batch)
        rows.append(len(batch["x"]))
        if rows[-1] > rows[0]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss

    return checked


def test_b10_memory_that_shrinks_splits_the_step_and_is_remembered(tmp_path):
    rows, model = [32], mlp()
    twin = copy.deepcopy(model)
    stepper, plain = sgd(model, limited(rows), run_dir=tmp_path), sgd(twin, sum_loss)
    for step in range(1, 53):
        rows[:] = [32 if step < 50 else 5]
        report, batch = stepper.step(batch := regression(32)), batch
        assert report.loss == pytest.approx(plain.step(batch).loss, 1e-4)
        assert kinds(report) == (["memory"] if step == 50 else [])
    torch.testing.assert_close(flat(model), flat(twin))

    stepper.save()
    rows[:] = [5]
    assert not sgd(model, limited(rows), run_dir=tmp_path).step(regression(32)).events
    assert max(rows) <= 5


def test_a_mean_is_never_split():
    def loss_fn(model, batch):
        if len(batch["x"]) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return mean_loss(model, batch)

    report = sgd(mlp(), loss_fn).step(regression(8))
    assert not report.applied and "if the loss is a Loss" in report.events[-1].message


def deep(width=64):
    def block():
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    return nn.Sequential(*(block() for _ in range(6)))


def frames_loss(model, x):
    return Loss(model(x).square().sum(), x.shape[0] * x.shape[1])


def test_b10_one_long_clip_turns_on_checkpointing_and_gets_the_same_update():
    model, short, long = deep(), torch.randn(20, 100, 64), torch.randn(1, 3000, 64)
    twin = copy.deepcopy(model)
    report = sgd(model, frames_loss, memory_limit="22MB").step(short, long)
    assert report.applied and any("checkpointing is now on" in e.message for e in report.events)
    sgd(twin, frames_loss).step(short, long)
    torch.testing.assert_close(flat(model), flat(twin))


def test_a_clip_that_never_fits_is_named_and_the_rest_trains():
    stepper = sgd(deep(), lambda m, b: frames_loss(m, b["x"]), memory_limit="8MB")
    short, long = ({"x": torch.randn(1, n, 64), "ids": [f"{n}-frames"]} for n in (50, 6000))
    report = stepper.step(short, long)
    assert report.applied and "6000-frames alone, which was left out" in report.events[-1].message


def test_checkpointing_keeps_dropout_numpy_and_batch_statistics():
    class Noisy(nn.Module):
        def forward(self, x):
            return x * x * np.random.rand()

    model = mlp(nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(), Noisy(), nn.Linear(16, 16)))
    twin, batch = copy.deepcopy(model), regression()
    sgd(model, mean_loss, activation_checkpointing=True).step(batch)
    sgd(twin, mean_loss).step(batch)
    assert snapshot(model) == snapshot(twin)


def found_duration(tmp_path, precision, limit, seconds=1.0, **options):
    clips = Examples([torch.randn(int(100 * seconds), 64)] * 200, [seconds] * 200)
    folder = tmp_path / f"{precision}{limit}{len(options)}"
    with sgd(deep(), frames_loss, precision, run_dir=folder, memory_limit=limit, **options) as s:
        for micro_batches in s.batches(clips, batch_seconds=100, steps=1):
            assert s.step(*micro_batches).applied
    assert "memory" not in [event["kind"] for event in lines(folder / "events.jsonl")]
    return s._run.state.plan["max_duration"], s._run.state.recompute


def test_without_a_limit_a_cpu_takes_no_more_than_its_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_size, "_CPU_ACTIVATION_BYTES", 14e6)
    assert 9 <= found_duration(tmp_path, "fp32", None)[0] <= 12  # 13.8 kB of activations a frame


def test_max_duration_follows_the_budget_the_precision_and_checkpointing(tmp_path):
    exact, _ = found_duration(tmp_path, "fp32", "20MB")
    assert 8 < exact < 14  # 13.8 kB of activations a frame
    assert found_duration(tmp_path, "bf16", "20MB")[0] > 1.45 * exact
    assert found_duration(tmp_path, "fp32", "20MB", activation_checkpointing=True)[0] > 2 * exact


def test_sizing_turns_on_checkpointing_or_refuses(tmp_path):
    assert found_duration(tmp_path, "fp32", "20MB", seconds=25)[1]
    with pytest.raises(UsageError, match=r"25\.0 s, does not fit"):
        found_duration(tmp_path, "fp32", "5MB", seconds=25)


def test_live_bytes_counts_storage_once_and_lets_it_go():
    with LiveBytes(100, None) as counter:
        x = torch.zeros(1000)
        views = x[:10], x.view(10, 100).add_(1)
        assert counter.live == 4100
        del x, views
        assert (counter.live, counter.peak) == (100, 4100)


@pytest.mark.parametrize(
    ("text", "size"), [("4GB", 4e9), ("1.5 GiB", 1.5 * 2**30), ("512m", 512e6), (1e9, 1e9), (7, 7)]
)
def test_sizes(text, size):
    assert parse_bytes(text) == size


def test_a_model_that_cannot_be_recomputed_goes_on_without():
    model = mlp(nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(16, 16)))
    report = sgd(model, mean_loss, activation_checkpointing=True).step(regression())
    assert report.applied and "checkpointing is off" in report.events[0].message
