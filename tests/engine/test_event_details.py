"""Every figure and name in an event's message is in its details, so nothing need parse it.

The trial's details are tested with the trial.
"""

import math

import pytest
import torch
from probes import FAULTS
from support import (
    fake_pass_times,
    mean_loss,
    mlp,
    one_example_recipe,
    poisoned,
    read_jsonl,
    regression,
    sgd,
    sum_loss,
)
from torch import nn

from halfstep import Diverged, RunOptions, TrainingError
from halfstep.engine.fit import fit
from halfstep.runtime import fast_paths


def last_logged(run):
    return read_jsonl(run / "events.jsonl")[-1]


def test_an_overflow_has_both_loss_scales():
    stepper = sgd(mlp(), mean_loss, "fp16", loss_scale=2.0**40)
    [event] = stepper.step(regression()).events
    assert event.details == {"scale": stepper.loss_scale, "overflowed_scale": 2.0**40}


@pytest.mark.parametrize(
    ("fault", "details"),
    [
        ("overflow", {"operation": "mul", "backward": False}),
        ("backward", {"operation": "SqrtBackward", "backward": True}),
    ],
)
def test_a_pin_has_its_module_and_the_operation_that_failed(fault, details):
    stepper = sgd(mlp(FAULTS[fault]()), mean_loss, "fp16", loss_scale=64)
    [event] = stepper.step(regression()).events
    assert event.details == {"module": "1", "failed_in": "1", "failed_precision": "fp16", **details}


def test_a_pin_for_an_exception_has_its_text():
    stepper = sgd(mlp(FAULTS["constant"]()), mean_loss, "fp16", loss_scale=64)
    [event] = stepper.step(regression()).events
    assert "without overflow" in event.details["error"]


def test_little_headroom_has_the_module_and_its_peak():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[0].weight, 32768)
    stepper = sgd(model, lambda model, x: model(x).float().mean(), "fp16", loss_scale=1)
    [event] = stepper.step(torch.ones(1, 1)).events
    assert event.details == {"module": "0", "peak": 32768, "headroom": 65504 / 32768}


def test_underflow_has_the_share_and_the_raised_loss_scale():
    stepper = sgd(mlp(), lambda model, batch: mean_loss(model, batch) * 1e-6, "fp16", loss_scale=1)
    [event] = stepper.step(regression()).events
    assert event.details.keys() == {"share", "raised_scale"}
    assert event.details["share"] > 0.5
    assert event.details["raised_scale"] == stepper.loss_scale == 16


def test_bad_data_has_the_examples_and_where_they_were_saved(tmp_path):
    with sgd(mlp(), sum_loss, run_dir=tmp_path) as stepper:
        [event] = stepper.step(poisoned(regression(8), 1, 6)).events
    details = {
        "examples": ["utt1", "utt6"],
        "share": 0.25,
        "in_input": True,
        "saved_batch": str(tmp_path / "failures/step-00000001"),
    }
    assert event.details == details
    assert last_logged(tmp_path) == {"step": 1, "kind": "data", "message": event.message, **details}


def test_an_example_that_needs_checkpointing_is_named_but_not_as_left_out():
    model = mlp(nn.Sequential(nn.Linear(16, 16)))
    errors = [torch.OutOfMemoryError("CUDA out of memory.")]

    def loss_fn(model, batch):
        if errors:
            raise errors.pop()
        return sum_loss(model, batch)

    [event] = sgd(model, loss_fn).step(regression(1)).events
    assert event.details == {"activation_checkpointing": True, "too_large": ["utt0"]}


@pytest.mark.parametrize(("seconds", "is_used"), [(0.5, True), (2.0, False)])
def test_a_fast_paths_trial_has_its_name_and_timings(monkeypatch, tmp_path, seconds, is_used):
    shortcut = fast_paths.FastPath("the shortcut")

    def loss_fn(model, batch):
        return mean_loss(model, batch.copy() if shortcut.is_on else batch)

    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fast_paths, "TRIED_ON", {"cpu"})
    fake_pass_times(monkeypatch, lambda config: seconds if config.paths else 1.0)
    with sgd(mlp(), loss_fn, run_dir=tmp_path / "run") as stepper:
        stepper.step(regression())
    event = last_logged(tmp_path / "run")
    assert [event["path"], event["used"]] == ["the shortcut", is_used]
    assert [event["seconds"], event["seconds_without"]] == [seconds, 1.0]
    assert event["gradient_error"] == event["gradient_error_without"] == 0


def test_master_weights_have_their_number():
    [event] = sgd(mlp().half(), mean_loss).step(regression()).events
    assert event.details == {"tensors": 4}


def test_a_stop_has_the_skips_and_keeps_the_last_one_apart(tmp_path):
    with sgd(mlp(), mean_loss, run_dir=tmp_path) as stepper:
        stepper.save()
        with pytest.raises(TrainingError):
            for _ in range(30):
                stepper.step(poisoned(regression(1), 0))
    event = last_logged(tmp_path)
    assert event["kind"] == "stop"
    assert event["skipped"] == event["out_of"] == 25
    assert event["last_good_checkpoint"] == str(tmp_path / "checkpoints/step-00000000")
    assert event["last_skip"]["examples"] == ["utt0"]
    assert "examples" not in event  # the report would count them twice


def test_divergence_has_the_losses_and_says_whether_it_was_fatal(tmp_path):
    batch = regression(64)
    stepper = sgd(nn.Linear(8, 1), mean_loss, lr=8.0, run_dir=tmp_path, rollbacks=1)
    with stepper, pytest.raises(Diverged):
        for _ in range(99):
            stepper.step(batch)
    rollback, fatal = read_jsonl(tmp_path / "events.jsonl")
    assert [rollback["fatal"], fatal["fatal"]] == [False, True]
    assert [rollback[key] for key in ("rolled_back_to", "rollback", "max_rollbacks")] == [0, 1, 1]
    for event in (rollback, fatal):
        loss_now = event["loss_now"] or math.nan  # JSON has no NaN
        assert f"was {event['loss_before']:.3g} now gives {loss_now:.3g}" in event["message"]


def test_an_accepted_change_has_the_setting_and_both_values(tmp_path):
    with sgd(mlp(), mean_loss, run_dir=tmp_path, seed=3) as stepper:
        stepper.save()
    sgd(mlp(), mean_loss, run_dir=tmp_path, seed=4, accept_changes=True).close()
    event = last_logged(tmp_path)
    assert [event["setting"], event["saved"], event["requested"]] == ["seed", 3, 4]


def test_a_damaged_checkpoint_has_its_name_and_the_step_fallen_back_to(tmp_path):
    with sgd(mlp(), mean_loss, run_dir=tmp_path) as stepper:
        for _ in range(2):
            stepper.step(regression())
            stepper.save()
    (tmp_path / "checkpoints/step-00000002/model.safetensors").unlink()
    sgd(mlp(), mean_loss, run_dir=tmp_path).close()
    event = last_logged(tmp_path)
    assert [event["checkpoint"], event["fell_back_to"]] == ["step-00000002", 1]
    assert "model.safetensors" in event["error"]


def test_an_alarm_has_the_scores_that_raised_it(tmp_path):
    recipe = one_example_recipe(
        evaluate=lambda model: {"loss": 0.25},
        alarm=lambda scores, step, total: f"The loss is still {scores['loss']}.",
    )
    options = RunOptions(out=tmp_path, steps=1, precision="fp32", workers=0)
    fit(recipe, options, on_start=lambda: None)
    assert last_logged(tmp_path)["scores"] == {"loss": 0.25}
