"""``GuardedBackward`` in a plain loop, and the frameworks that are built on it in two processes."""

import copy
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import (
    assert_same_weights,
    distance,
    finish,
    mean_loss,
    mlp,
    poisoned,
    regression,
    torchrun,
)
from torch import nn

from halfstep import Diverged, TrainingError, UsageError
from halfstep.integrations import GuardedBackward


def guarded(model, precision="fp32"):
    return GuardedBackward(model, torch.optim.SGD(model.parameters()), precision)


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def test_a_replay_draws_the_same_dropout_and_spares_the_accumulated_gradient():
    model = mlp(nn.Dropout(0.5))
    plain = copy.deepcopy(model)
    first, second = regression(), regression()
    torch.manual_seed(1)
    mean_loss(plain, first).backward()
    mean_loss(plain, second).backward()
    expected_draw = torch.rand(())

    failures = [RuntimeError("once")]

    def flaky_loss(model, batch):
        loss = mean_loss(model, batch)
        return loss * math.inf if failures and failures.pop() else loss

    guard = guarded(model, "fp16")
    guard._tuner.has_reported_costs = True  # whose passes would use up the failure
    torch.manual_seed(1)
    guard.backward(mean_loss, first)
    assert math.isnan(guard.backward(mean_loss, poisoned(first, *range(8))))
    guard.backward(flaky_loss, second)
    assert not failures
    assert distance(gradient(model), gradient(plain)) < 0.01
    assert torch.rand(()) == expected_draw


def test_a_mean_over_rows_of_one_size_loses_only_its_bad_row():
    model = mlp()
    plain = copy.deepcopy(model)
    batch = regression()
    mean_loss(plain, {"x": batch["x"][1:], "y": batch["y"][1:]}).backward()
    guard = guarded(model)
    guard.backward(mean_loss, poisoned(batch, 0))
    assert guard.events[0].details["examples"] == ["utt0"]
    assert distance(gradient(model), gradient(plain)) < 1e-6


def test_the_trial_compares_the_gradients_behind_a_frozen_base(monkeypatch):
    trial = "halfstep.engine.autotune.precision_trial"
    monkeypatch.setattr(f"{trial}.candidates", lambda device: ["fp32", "bf16"])
    monkeypatch.setattr(f"{trial}.matmul_gflops", lambda *_: {"fp32": 1.0, "bf16": 2.0})
    model = mlp()
    model[0].requires_grad_(False)
    guard = GuardedBackward(model, torch.optim.SGD(model[-1].parameters()))
    guard.backward(mean_loss, regression())
    assert guard.events[0].details["gradient_errors"]["bf16"] > 1e-4


def test_a_precision_that_the_user_did_not_set_is_said_once_with_the_way_to_fp32(
    monkeypatch, capsys
):
    trial = "halfstep.engine.autotune.precision_trial"
    monkeypatch.setattr(f"{trial}.candidates", lambda device: ["fp32", "bf16"])
    monkeypatch.setattr(f"{trial}.matmul_gflops", lambda *_: {"fp32": 1.0, "bf16": 2.0})
    monkeypatch.setattr("halfstep.report.analysis.adviser.fastest_precision", lambda _: "bf16")

    def hints(guard):
        for _ in range(2):
            guard.backward(mean_loss, regression())
            guard.finish()
        assert guard.precision == "bf16"
        return capsys.readouterr().err.count('pass precision="fp32"')

    measured = guarded(mlp(), "auto")
    assert hints(measured) == 1
    resumed = guarded(mlp(), "auto")
    resumed.load_state_dict(measured.state_dict())
    assert hints(resumed) == 1
    assert hints(guarded(mlp(), "bf16")) == 0


def test_an_error_of_the_loss_reaches_the_user_and_changes_nothing():
    model = mlp(nn.BatchNorm1d(16))
    guard = guarded(model)
    guard.backward(mean_loss, regression())
    before = copy.deepcopy(model.state_dict())
    accumulated = gradient(model)

    def failing_loss(model, batch):
        mean_loss(model, batch)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        guard.backward(failing_loss, regression())
    assert_same_weights(model.state_dict(), before)
    assert torch.equal(gradient(model), accumulated)


def test_ruined_weights_and_endless_bad_data_end_the_run():
    model = mlp()
    guard = guarded(model)
    with pytest.raises(TrainingError, match="in a row"):
        for _ in range(30):
            guard.backward(mean_loss, poisoned(regression(1), 0))

    model[0].weight.data.fill_(torch.nan)
    with pytest.raises(Diverged, match="earlier checkpoint"):
        guarded(model).backward(mean_loss, regression())


def test_a_wrapped_model_is_refused():
    with pytest.raises(UsageError, match="DataParallel"):
        guarded(nn.ModuleDict({"encoder": nn.DataParallel(mlp())}))


@pytest.mark.slow
def test_a_missing_framework_is_named_with_the_command_that_installs_it():
    code = "import sys; sys.modules['accelerate'] = None; import halfstep.integrations.transformers"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "halfstep's Trainer needs accelerate. Run:" in result.stderr


@pytest.mark.slow
def test_two_processes_match_ddp_bit_for_bit_and_recover_together(tmp_path):
    output = finish(torchrun(2, Path(__file__).with_name("frameworks_job.py"), tmp_path))
    assert output.count("All checks passed.") == 2
