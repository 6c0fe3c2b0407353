"""Choosing a precision. The processor and the clock are made up; the passes are real."""

import copy
import itertools
import json

import pytest
import torch
from probes import FAULTS
from support import (
    event_kinds,
    fake_pass_times,
    mean_loss,
    mlp,
    poisoned,
    read_jsonl,
    regression,
    sgd,
    snapshot,
)
from torch import nn

import halfstep
from halfstep.engine.autotune import precision_trial


@pytest.fixture(autouse=True)
def pass_seconds(monkeypatch, tmp_path):
    """Makes up a CPU with bf16 units. A test may change how long a pass takes in each precision."""
    seconds = {"fp32": 1.0, "tf32": 1.0, "bf16": 0.5, "fp16": 2.0}

    def matmul_rates(precisions, device):
        return {precision: 9 / seconds[precision] for precision in precisions}

    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(precision_trial, "candidates", lambda device: ["fp32", "bf16"])
    monkeypatch.setattr(precision_trial, "matmul_gflops", matmul_rates)
    fake_pass_times(monkeypatch, lambda config: seconds[config.precision])
    return seconds


class Cancelling(nn.Module):
    """The identity, but bf16 keeps too little of ``x`` beside the offset. Nothing overflows."""

    offset = 100

    def forward(self, x):
        return (x + self.offset) - self.offset


def is_under_autocast():
    return torch.is_autocast_enabled("cpu")


def trial_event(run, model, loss_fn=mean_loss, **options):
    """Take one step, and return the trial's line of ``events.jsonl``."""
    with sgd(model, loss_fn, "auto", run_dir=run, **options) as stepper:
        assert stepper.step(regression(64)).applied
    [event] = read_jsonl(run / "events.jsonl")
    assert event["kind"] == "trial"
    assert event["precision"] == stepper.precision
    return event


def test_the_faster_precision_wins_and_the_trial_leaves_no_trace(capsys):
    model = mlp(nn.BatchNorm1d(16), nn.Dropout())
    batch = regression(64)
    reference = copy.deepcopy(model)
    stepper = sgd(model, mean_loss, "auto")
    assert stepper.precision == "auto"
    assert stepper.step(batch).applied
    assert stepper.precision == "bf16"
    assert "fp32 1000 ms, bf16 500 ms (gradient error" in capsys.readouterr().err
    sgd(reference, mean_loss, "bf16").step(batch)
    assert snapshot(model) == snapshot(reference)


def test_the_trials_event_has_its_figures(tmp_path):
    event = trial_event(tmp_path / "run", mlp())
    assert event["precision"] == "bf16"
    assert event["gflops"] == {"fp32": 9, "bf16": 18, "fp16": 4.5}
    assert event["seconds"] == {"fp32": 1.0, "bf16": 0.5}
    assert list(event["gradient_errors"]) == ["bf16"]
    assert 0 < event["gradient_errors"]["bf16"] < event["tolerance"] == 0.05
    assert event["rejected"] == {}
    assert event["cached"] is False


def test_a_precision_that_is_barely_faster_loses(pass_seconds, tmp_path):
    pass_seconds["bf16"] = 0.99
    assert trial_event(tmp_path / "run", mlp())["precision"] == "fp32"


def test_a_faster_precision_that_disagrees_loses(tmp_path):
    event = trial_event(tmp_path / "run", mlp(Cancelling()))
    assert event["precision"] == "fp32"
    assert "bf16 disagrees" in event["message"]
    assert event["rejected"] == {"bf16": "disagrees"}
    assert event["gradient_errors"]["bf16"] > event["tolerance"]
    assert list(event["seconds"]) == ["fp32"]


class Erratic:
    """A loss whose gradient in each half precision is off by the next error at each new seed."""

    def __init__(self, bf16=(), fp16=()):
        self.errors = {torch.bfloat16: list(bf16), torch.float16: list(fp16)}
        self.by_draw = {}

    def __call__(self, model, batch):
        draw = float(torch.rand(()))
        loss = mean_loss(model, batch)
        if not is_under_autocast():
            return loss
        dtype = torch.get_autocast_dtype("cpu")
        if (draw, dtype) not in self.by_draw:
            self.by_draw[draw, dtype] = self.errors[dtype].pop(0) if self.errors[dtype] else 0
        return (1 + self.by_draw[draw, dtype]) * loss


@pytest.mark.parametrize(
    ("errors", "error", "precision"),
    [
        ((0, 2, 2), 0, "bf16"),
        ((2, 0, 0), 0, "bf16"),
        ((2, 2, 2, 0, 0, 0, 0), 0, "bf16"),
        ((2, 0, 3, 0, 3, 0, 3), 2, "fp32"),
        ((3, 3, 3, 2, 0, 0, 0, 0), 2, "fp32"),
        ((2, torch.inf, 0, 0), 0, "bf16"),
        ((2, torch.inf, 0, 2, 0, 2, 0), 2, "fp32"),
    ],
)
def test_a_noisy_model_that_disagrees_has_its_median_error(tmp_path, errors, error, precision):
    event = trial_event(tmp_path / "run", mlp(nn.Dropout(0.8)), Erratic(errors))
    assert event["precision"] == precision
    assert event["gradient_errors"]["bf16"] == pytest.approx(error, abs=0.05)


def test_each_precision_has_its_own_median(tmp_path, monkeypatch, pass_seconds):
    pass_seconds["fp16"] = 0.6
    monkeypatch.setattr(precision_trial, "candidates", lambda device: ["fp32", "bf16", "fp16"])
    loss_fn = Erratic(bf16=(2, 0, 2, 0, 2, 0, 2), fp16=(0, 2, 0, 2, 0, 2, 0))
    event = trial_event(tmp_path / "run", mlp(nn.Dropout(0.8)), loss_fn, loss_scale=64)
    assert event["precision"] == "fp16"
    assert event["rejected"] == {"bf16": "disagrees"}


@pytest.mark.parametrize(("odd_batches", "precision"), [(1, "bf16"), (3, "fp32")])
def test_one_odd_batch_does_not_decide_for_a_noisy_model(odd_batches, precision):
    batches = [regression(rows) for rows in (61, 62, 63, 64)]

    def loss_fn(model, batch):
        is_odd = len(batch["x"]) < 61 + odd_batches
        return mean_loss(model, batch) * (3 if is_odd and is_under_autocast() else 1)

    stepper = sgd(mlp(nn.Dropout(0.8)), loss_fn, "auto")
    stepper.step(*batches)
    assert stepper.precision == precision


def test_under_batches_each_draw_of_a_noisy_model_has_a_new_batch():
    drawn = []

    def loss_fn(model, batch):
        if not is_under_autocast():
            return mean_loss(model, batch)
        drawn.append(tuple(batch["ids"]))
        return 3 * mean_loss(model, batch)

    dataset = [{"x": torch.randn(8), "y": torch.ones(1), "ids": f"utt{n}"} for n in range(80)]
    stepper = sgd(mlp(nn.Dropout(0.8)), loss_fn, "auto")
    examples = halfstep.Examples(dataset, [1.0] * 80)
    next(stepper.batches(examples, batch_seconds=8, max_duration=12))
    assert stepper.precision == "fp32"
    assert len(set(drawn)) == 7


def test_one_draw_decides_for_a_model_without_noise(tmp_path):
    assert trial_event(tmp_path / "run", mlp(), Erratic((2, 0, 0)))["precision"] == "fp32"


@pytest.mark.parametrize(
    ("errors", "precision"),
    [
        ((2, 0, 0), "bf16"),
        ((2, 0.2, 0.2), "bf16"),
        ((2, 0, 2, 0, 2, 0, 2), "fp32"),
        ((2, torch.inf, 2, 2, 2, 2, 2), "fp32"),
        ((-1,) * 7, "fp32"),  # a gradient of zero
    ],
)
def test_one_draw_of_a_noisy_model_does_not_end_half_precision(monkeypatch, errors, precision):
    monkeypatch.setattr(precision_trial, "RECHECK_EVERY_STEPS", 1)
    loss_fn = Erratic()
    stepper = sgd(mlp(nn.Dropout(0.8)), loss_fn, "auto")
    stepper.step(regression(64))
    loss_fn.errors[torch.bfloat16] = list(errors)
    stepper.step(regression(64))
    assert not loss_fn.errors[torch.bfloat16]
    assert stepper.precision == precision


def test_a_faster_precision_that_is_not_finite_loses(tmp_path):
    def loss_fn(model, batch):
        loss = mean_loss(model, batch)
        return loss * torch.nan if is_under_autocast() else loss

    event = trial_event(tmp_path / "run", mlp(), loss_fn)
    assert event["precision"] == "fp32"
    assert event["rejected"] == {"bf16": "not_finite"}
    assert event["gradient_errors"] == {}


def test_a_precision_that_runs_out_of_memory_is_not_called_not_finite(tmp_path):
    def loss_fn(model, batch):
        if is_under_autocast():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return mean_loss(model, batch)

    event = trial_event(tmp_path / "run", mlp(), loss_fn)
    assert event["precision"] == "fp32"
    assert event["rejected"] == {"bf16": "out_of_memory"}
    assert "bf16 runs out of memory" in event["message"]


def test_half_precision_can_win_by_memory_alone(tmp_path):
    def loss_fn(model, batch):
        if len(batch["x"]) > 32 and not is_under_autocast():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return mean_loss(model, batch)

    event = trial_event(tmp_path / "run", mlp(), loss_fn)
    assert event["precision"] == "bf16"
    assert "fp32 runs out of memory" in event["message"]
    assert event["rejected"] == {"fp32": "out_of_memory"}
    assert list(event["seconds"]) == ["bf16"]


def test_a_precision_with_slow_matmuls_gets_no_pass(pass_seconds, tmp_path):
    pass_seconds["bf16"] = 5.0
    autocast_by_pass = []

    def loss_fn(model, batch):
        autocast_by_pass.append(is_under_autocast())
        return mean_loss(model, batch)

    event = trial_event(tmp_path / "run", mlp(), loss_fn)
    assert autocast_by_pass == [False]
    assert event["precision"] == "fp32"
    assert event["gflops"]["bf16"] == 1.8
    assert event["seconds"] == event["gradient_errors"] == event["rejected"] == {}
    assert event["tolerance"] is None


def test_timings_are_cached_and_a_resume_holds_no_trial(tmp_path, capsys):
    for name, expected in (("a", "timed now"), ("b", "timed earlier"), ("b", "Resuming")):
        with sgd(mlp(), mean_loss, "auto", run_dir=tmp_path / name) as stepper:
            stepper.step(regression())
            stepper.save()
        assert expected in capsys.readouterr().err
    [event] = read_jsonl(tmp_path / "b/events.jsonl")
    assert event["kind"] == "trial"
    assert event["cached"] is True


def test_a_bad_first_batch_postpones_the_trial():
    stepper = sgd(mlp(), mean_loss, "auto")
    assert not stepper.step(poisoned(regression(), 0)).applied
    assert stepper.precision == "auto"
    assert stepper.step(regression()).applied
    assert stepper.precision == "bf16"


def test_under_batches_each_precision_is_timed_on_the_same_new_batches(pass_seconds):
    first_values = {"fp32": [], "bf16": []}

    def loss_fn(model, batch):
        precision = "bf16" if is_under_autocast() else "fp32"
        first_values[precision].append(batch[0, 0].item())
        return model(batch).square().mean()

    pass_seconds.update(fp32=0.2, bf16=0.1)
    stepper = sgd(mlp(), loss_fn, "auto")
    examples = halfstep.Examples(torch.randn(99, 8), [1.0] * 99)
    next(stepper.batches(examples, batch_seconds=20))
    assert stepper.precision == "bf16"
    assert first_values["bf16"] == first_values["fp32"]
    after_sizing = first_values["bf16"][1:]  # the first pass is on the longest clip
    assert len(set(after_sizing)) == 4


def test_a_precision_that_drifts_from_fp32_is_given_up_at_the_next_check(monkeypatch):
    monkeypatch.setattr(precision_trial, "RECHECK_EVERY_STEPS", 3)
    cancelling = Cancelling()
    cancelling.offset = 0
    stepper = sgd(mlp(cancelling), mean_loss, "auto")
    stepper.step(regression())
    cancelling.offset = 1000
    reports = [stepper.step(regression()) for _ in range(3)]
    assert [event_kinds(report) for report in reports] == [[], [], ["precision"]]
    assert stepper.precision == "fp32"
    details = reports[-1].events[0].details
    assert [details["failed_precision"], details["precision"]] == ["bf16", "fp32"]
    assert details["gradient_error"] > details["tolerance"]


def test_a_forced_slower_precision_is_obeyed_and_its_cost_is_said_once(capsys, tmp_path):
    with sgd(mlp(), mean_loss, "fp16", loss_scale=64, run_dir=tmp_path / "run") as stepper:
        for _ in range(2):
            stepper.step(regression())
        stepper.save()
    assert stepper.precision == "fp16"
    [line] = capsys.readouterr().err.splitlines()
    assert "2.00 times slower than in fp32" in line
    [event] = read_jsonl(tmp_path / "run/events.jsonl")
    assert event["time_ratio"] == 2.0


def test_doctor_reports_and_changes_nothing():
    model = mlp(nn.BatchNorm1d(16), FAULTS["overflow"]())
    optimizer = torch.optim.Adam(model.parameters())
    before = snapshot(model, optimizer)
    batches = itertools.repeat(regression(64) | {"lengths": [10] + [2] * 63})
    diagnosis = halfstep.doctor(model, optimizer, mean_loss, batches)
    assert snapshot(model, optimizer) == before
    assert all(parameter.grad is None for parameter in model.parameters())
    assert "mul in module '2'" in str(diagnosis)

    as_json = json.loads(json.dumps(diagnosis.to_json(), allow_nan=False))
    fp32 = as_json["precisions"]["fp32"]
    fp16 = as_json["precisions"]["fp16"]
    assert as_json["best"] == "bf16"
    assert list(fp16["pins"]) == ["2"]
    assert fp32["gradient_error"] == 0
    assert 0 < fp16["gradient_error"] < 0.01
    assert fp32["peak_bytes"] > 0
    assert as_json["padding_share"] == pytest.approx(1 - 136 / 640)
    assert as_json["headroom"]["0"] > 1000
    assert "Batch by duration" in as_json["advice"][0]
    assert any("Train in bf16" in advice for advice in as_json["advice"])
