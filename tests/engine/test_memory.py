"""Running out of memory, under a budget that holds on a CPU."""

import copy

import numpy as np
import pytest
import torch
from support import (
    event_kinds,
    flat_parameters,
    mean_loss,
    mlp,
    read_jsonl,
    regression,
    sgd,
    snapshot,
    sum_loss,
)
from torch import nn

from halfstep import Examples, Loss, UsageError
from halfstep.engine.autotune import batch_size
from halfstep.runtime.system.memory import MemoryCounter, parse_bytes


class LimitedLoss:
    """Runs out of memory above ``max_rows``, and notes the rows of each batch that it is given."""

    def __init__(self, max_rows):
        self.max_rows = max_rows
        self.rows_seen = []

    def __call__(self, model, batch):
        loss = sum_loss(model, batch)
        self.rows_seen.append(len(batch["x"]))
        if len(batch["x"]) > self.max_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss


def deep_model(width=64):
    """Make six feed-forward blocks, which keep 13.8 kB of activations for each frame."""

    def block():
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    return nn.Sequential(*(block() for _ in range(6)))


def frames_loss(model, frames):
    clip_count, frame_count, _ = frames.shape
    return Loss(model(frames).square().sum(), clip_count * frame_count)


def test_when_memory_shrinks_the_step_is_split_and_the_size_is_remembered(tmp_path):
    model = mlp()
    reference = copy.deepcopy(model)
    loss_fn = LimitedLoss(max_rows=32)
    stepper = sgd(model, loss_fn, run_dir=tmp_path)
    reference_stepper = sgd(reference, sum_loss)
    for step in range(1, 53):
        if step == 50:
            loss_fn.max_rows = 5
        batch = regression(32)
        report = stepper.step(batch)
        assert report.loss == pytest.approx(reference_stepper.step(batch).loss, rel=1e-4)
        assert event_kinds(report) == (["memory"] if step == 50 else [])
    torch.testing.assert_close(flat_parameters(model), flat_parameters(reference))

    stepper.save()
    loss_fn = LimitedLoss(max_rows=5)
    resumed = sgd(model, loss_fn, run_dir=tmp_path)
    assert not resumed.step(regression(32)).events
    assert max(loss_fn.rows_seen) <= 5


def test_a_batch_whose_loss_compares_its_examples_is_never_split():
    def loss_fn(model, batch):
        if len(batch["x"]) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        outputs = model(batch["x"])
        return nn.functional.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))

    report = sgd(mlp(), loss_fn).step(regression(8))
    assert not report.applied
    assert "if the loss is a Loss" in report.events[-1].message


def test_one_long_clip_turns_on_checkpointing_and_gets_the_same_update():
    model = deep_model()
    short_clips = torch.randn(20, 100, 64)
    long_clip = torch.randn(1, 3000, 64)
    reference = copy.deepcopy(model)
    report = sgd(model, frames_loss, memory_limit="22MB").step(short_clips, long_clip)
    assert report.applied
    assert any("checkpointing is now on" in event.message for event in report.events)
    sgd(reference, frames_loss).step(short_clips, long_clip)
    torch.testing.assert_close(flat_parameters(model), flat_parameters(reference))


def test_a_clip_that_never_fits_is_named_and_the_rest_trains():
    def loss_fn(model, batch):
        return frames_loss(model, batch["frames"])

    def clip(frame_count):
        return {"frames": torch.randn(1, frame_count, 64), "ids": [f"{frame_count}-frames"]}

    report = sgd(deep_model(), loss_fn, memory_limit="8MB").step(clip(50), clip(6000))
    assert report.applied
    assert "6000-frames alone, which was left out" in report.events[-1].message


def test_checkpointing_keeps_dropout_numpy_and_batch_statistics():
    class Noisy(nn.Module):
        def forward(self, x):
            return x * x * np.random.rand()

    model = mlp(nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(), Noisy(), nn.Linear(16, 16)))
    reference = copy.deepcopy(model)
    batch = regression()
    sgd(model, mean_loss, activation_checkpointing=True).step(batch)
    sgd(reference, mean_loss).step(batch)
    assert snapshot(model) == snapshot(reference)


def test_a_model_that_cannot_be_recomputed_goes_on_without_checkpointing():
    model = mlp(nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(16, 16)))
    report = sgd(model, mean_loss, activation_checkpointing=True).step(regression())
    assert report.applied
    assert "checkpointing is off" in report.events[0].message


def state_after_sizing(run, precision="fp32", clip_seconds=1.0, **options):
    """Let a run size its micro-batches, check that a step fits, and return the run's state."""
    frames = torch.randn(int(100 * clip_seconds), 64)
    clips = Examples([frames] * 200, [clip_seconds] * 200)
    with sgd(deep_model(), frames_loss, precision, run_dir=run, **options) as stepper:
        for micro_batches in stepper.batches(clips, batch_seconds=100, steps=1):
            assert stepper.step(*micro_batches).applied
    assert "memory" not in [event["kind"] for event in read_jsonl(run / "events.jsonl")]
    return stepper._run.state


def test_without_a_limit_a_cpu_takes_no_more_than_its_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_size, "_CPU_ACTIVATION_BYTES", 14e6)
    assert 9 <= state_after_sizing(tmp_path).plan["max_duration"] <= 12


@pytest.mark.slow
def test_max_duration_follows_the_limit_the_precision_and_checkpointing(tmp_path):
    def max_duration(name, **options):
        state = state_after_sizing(tmp_path / name, memory_limit="20MB", **options)
        return state.plan["max_duration"]

    in_fp32 = max_duration("fp32")
    assert 8 < in_fp32 < 14
    assert max_duration("bf16", precision="bf16") > 1.45 * in_fp32
    assert max_duration("checkpointed", activation_checkpointing=True) > 2 * in_fp32


def test_sizing_turns_on_checkpointing_if_the_longest_clip_needs_it(tmp_path):
    assert state_after_sizing(tmp_path, clip_seconds=25, memory_limit="20MB").recompute


def test_sizing_refuses_a_clip_that_never_fits(tmp_path):
    with pytest.raises(UsageError, match=r"25\.0 s, does not fit"):
        state_after_sizing(tmp_path, clip_seconds=25, memory_limit="5MB")


def test_live_bytes_counts_storage_once_and_lets_it_go():
    with MemoryCounter(100, None) as counter:
        x = torch.zeros(1000)
        views = [x[:10], x.view(10, 100).add_(1)]
        assert counter.live == 4100
        del x, views
        assert counter.live == 100
        assert counter.peak == 4100


@pytest.mark.parametrize(
    ("text", "size"), [("4GB", 4e9), ("1.5 GiB", 1.5 * 2**30), ("512m", 512e6), (1e9, 1e9), (7, 7)]
)
def test_a_memory_limit_is_read_in_any_unit(text, size):
    assert parse_bytes(text) == size
