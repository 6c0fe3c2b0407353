"""Choosing a precision. The processor and the clock are made up; the passes are real."""

import copy
import itertools
import json

import pytest
import torch
from support import kinds, lines, mean_loss, mlp, poisoned, regression, sgd, snapshot
from torch import nn

import halfstep
from halfstep.engine.autotune import precision_trial


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A CPU with bf16 units, on which a pass takes ``seconds[precision]``."""
    seconds, clock = {"fp32": 1.0, "tf32": 1.0, "bf16": 0.5, "fp16": 2.0}, [0.0]
    attempt = precision_trial.Runner.attempt

    def timed(runner, pieces, choices, **options):
        clock[0] += seconds[choices.numerics.precision]
        return attempt(runner, pieces, choices, **options)

    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(precision_trial.Runner, "attempt", timed)
    monkeypatch.setattr(
        precision_trial, "time", type("Clock", (), {"perf_counter": lambda: clock[0]})
    )
    monkeypatch.setattr(precision_trial, "candidates", lambda device: ["fp32", "bf16"])
    monkeypatch.setattr(
        precision_trial, "matmul_rates", lambda names, _: {n: 9 / seconds[n] for n in names}
    )
    return seconds


class Cancelling(nn.Module):
    """bf16 keeps too little of ``x`` beside 100, and nothing overflows."""

    offset = 100

    def forward(self, x):
        return (x + self.offset) - self.offset


def test_the_faster_precision_wins_and_the_trial_leaves_no_trace(machine, capsys):
    model, batch = mlp(nn.BatchNorm1d(16), nn.Dropout()), regression(64)
    twin, stepper = copy.deepcopy(model), sgd(model, mean_loss, "auto")
    assert stepper.precision == "auto" and stepper.step(batch).applied
    assert stepper.precision == "bf16"
    assert "fp32 1000 ms, bf16 500 ms (gradient error" in capsys.readouterr().err
    sgd(twin, mean_loss, "bf16").step(batch)
    assert snapshot(model) == snapshot(twin)


def test_a_faster_precision_that_disagrees_loses(machine, capsys):
    stepper = sgd(mlp(Cancelling()), mean_loss, "auto")
    stepper.step(regression())
    assert stepper.precision == "fp32" and "bf16 disagrees" in capsys.readouterr().err


def test_a_hopeless_precision_gets_no_pass(machine):
    machine["bf16"], lowered = 5.0, []
    loss_fn = lambda m, b: lowered.append(torch.is_autocast_enabled("cpu")) or mean_loss(m, b)  # noqa: E731
    stepper = sgd(mlp(), loss_fn, "auto")
    stepper.step(regression())
    assert stepper.precision == "fp32" and lowered == [False]


def test_timings_are_cached_and_a_resume_holds_no_trial(machine, tmp_path, capsys):
    for name, expected in (("a", "timed now"), ("b", "timed earlier"), ("b", "Resuming")):
        with sgd(mlp(), mean_loss, "auto", run_dir=tmp_path / name) as stepper:
            stepper.step(regression())
            stepper.save()
        assert expected in capsys.readouterr().err
    assert [event["kind"] for event in lines(tmp_path / "b/events.jsonl")] == ["trial"]


def test_a_bad_first_batch_postpones_the_trial(machine):
    stepper = sgd(mlp(), mean_loss, "auto")
    assert not stepper.step(poisoned(regression(), 0)).applied and stepper.precision == "auto"
    assert stepper.step(regression()).applied and stepper.precision == "bf16"


def test_half_precision_can_win_by_memory_alone(machine, capsys):
    def loss_fn(model, batch):
        if len(batch["x"]) > 32 and not torch.is_autocast_enabled("cpu"):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return mean_loss(model, batch)

    stepper = sgd(mlp(), loss_fn, "auto")
    assert stepper.step(regression(64)).applied and stepper.precision == "bf16"
    assert "fp32 runs out of memory" in capsys.readouterr().err


def test_under_batches_each_precision_is_timed_on_the_same_new_batches(machine):
    seen = {False: [], True: []}

    def loss_fn(model, batch):
        seen[torch.is_autocast_enabled("cpu")].append(batch[0, 0].item())
        return model(batch).square().mean()

    machine.update(fp32=0.2, bf16=0.1)
    stepper, data = sgd(mlp(), loss_fn, "auto"), halfstep.Examples(torch.randn(99, 8), [1.0] * 99)
    next(stepper.batches(data, batch_seconds=20))
    assert stepper.precision == "bf16" and seen[True] == seen[False]
    assert len(set(seen[True][1:])) == 4  # the first is the longest clip, for sizing


def test_agreement_is_checked_again(machine, monkeypatch):
    monkeypatch.setattr(precision_trial, "RECHECK_EVERY_STEPS", 3)
    model = mlp(Cancelling())
    model[1].offset, stepper = 0, sgd(model, mean_loss, "auto")
    stepper.step(regression())
    model[1].offset = 1000
    reports = [stepper.step(regression()) for _ in range(3)]
    assert list(map(kinds, reports)) == [[], [], ["precision"]] and stepper.precision == "fp32"


def test_a13_a_forced_slower_precision_is_obeyed_with_its_cost(machine, capsys):
    stepper = sgd(mlp(), mean_loss, "fp16", loss_scale=64)
    for _ in range(2):
        stepper.step(regression())
    [line] = capsys.readouterr().err.splitlines()
    assert stepper.precision == "fp16" and "2.00 times slower than in fp32" in line


def test_doctor_reports_and_changes_nothing(machine):
    class Loud(nn.Module):
        def forward(self, x):
            return x * 1e6 * 1e-6

    model = mlp(nn.BatchNorm1d(16), Loud())
    optimizer = torch.optim.Adam(model.parameters())
    before = snapshot(model, optimizer)
    batches = itertools.repeat(regression(64) | {"lengths": [10] + [2] * 63})
    found = halfstep.doctor(model, optimizer, mean_loss, batches)
    assert snapshot(model, optimizer) == before and all(p.grad is None for p in model.parameters())

    plain = json.loads(json.dumps(found.to_json(), allow_nan=False))
    fp32, fp16 = plain["precisions"]["fp32"], plain["precisions"]["fp16"]
    assert plain["best"] == "bf16" and list(fp16["pins"]) == ["2"]
    assert fp32["gradient_error"] == 0 < fp16["gradient_error"] < 0.01 and fp32["peak_bytes"] > 0
    assert plain["padding_share"] == pytest.approx(1 - 136 / 640) and plain["headroom"]["0"] > 1000
    assert "Batch by duration" in plain["advice"][0]
    assert any("Train in bf16" in advice for advice in plain["advice"])
    assert "mul in module '2'" in str(found)
