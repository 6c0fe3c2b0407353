"""Weights that go bad: telling that from hard data, stopping, and rolling back."""

import pytest
import torch
from support import flat_parameters, mean_loss, mlp, read_jsonl, regression, sgd, sum_loss
from torch import nn

from halfstep import Diverged, Examples, Stepper


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
def test_a_learning_rate_1000_times_too_high_is_divergence(tmp_path, precision, optimizer_class):
    model = nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)
    )
    optimizer = optimizer_class(model.parameters(), lr=10.0)
    stepper = Stepper(model, optimizer, mean_loss, precision, run_dir=tmp_path)
    with pytest.raises(Diverged, match="Lower the learning rate"):
        for _ in range(40):
            stepper.step(regression())
    kinds = [event["kind"] for event in read_jsonl(tmp_path / "events.jsonl")]
    assert kinds[-1] == "divergence"
    assert "data" not in kinds


def test_harder_data_is_not_divergence():
    stepper = sgd(mlp(), mean_loss, lr=1e-6)
    for target_size in [1] * 5 + [100] * 60:
        batch = regression()
        batch["y"] *= target_size
        assert stepper.step(batch).applied


def train_linear(run_dir, *, rollbacks, lr=4.0, steps=60, **options):
    """Return the model and the last report. At learning rates over about 1, it diverges."""
    torch.manual_seed(0)
    model = nn.Linear(8, 1)
    rows = torch.randn(200, 8)
    examples = Examples([{"x": row, "y": row.sum(0, keepdim=True)} for row in rows], [1.0] * 200)
    with sgd(model, sum_loss, lr=lr, run_dir=run_dir, rollbacks=rollbacks, **options) as stepper:
        for batch in stepper.batches(examples, batch_seconds=100, steps=steps, save_every_steps=2):
            report = stepper.step(*batch)
    return model, report


def test_rollbacks_halve_the_learning_rate_until_the_run_converges(tmp_path):
    model, report = train_linear(tmp_path, rollbacks=5)
    assert report.loss < 1e-6
    assert report.lr == 0.5
    assert [line["step"] for line in read_jsonl(tmp_path / "metrics.jsonl")] == list(range(1, 61))
    assert [event["kind"] for event in read_jsonl(tmp_path / "events.jsonl")] == ["divergence"] * 3
    weights = flat_parameters(model)[:8]
    assert (weights - 1).abs().max() < 1e-3


def test_rollbacks_are_bounded(tmp_path):
    with pytest.raises(Diverged, match="last good checkpoint"):
        train_linear(tmp_path, rollbacks=1)


def test_a_run_that_reaches_its_end_with_an_exploded_loss_has_diverged(tmp_path):
    with pytest.raises(Diverged):
        train_linear(tmp_path, rollbacks=0, steps=5)


@pytest.mark.slow
def test_a_diverged_run_resumes_from_its_last_good_checkpoint_at_a_lower_learning_rate(tmp_path):
    train_linear(tmp_path, rollbacks=0, lr=0.01, steps=6)
    with pytest.raises(Diverged, match="step-00000006"):
        train_linear(tmp_path, rollbacks=0, accept_changes=True)
    _, report = train_linear(tmp_path, rollbacks=0, lr=0.3, accept_changes=True)
    assert report.loss < 1e-6
    assert max(line["loss"] for line in read_jsonl(tmp_path / "metrics.jsonl")) < 20


def test_a_rollback_to_before_a_resume_keeps_what_the_resume_asked_for(tmp_path):
    train_linear(tmp_path, rollbacks=0, lr=0.01, steps=6, precision="bf16", seed=1)
    changes = {"precision": "fp32", "seed": 2, "memory_limit": "1GB", "accept_changes": True}
    model = nn.Linear(8, 1)
    with sgd(model, sum_loss, lr=8.0, run_dir=tmp_path, rollbacks=1, **changes) as stepper:
        while stepper.step(regression()).applied:
            pass
        state = stepper._run.state
    assert state.rollbacks == 1
    assert state.step == 6
    assert (state.precision, state.seed, state.memory_limit) == ("fp32", 2, 10**9)


def test_a_rollback_does_not_bring_back_scores_on_other_validation_data(tmp_path):
    with sgd(nn.Linear(8, 1), sum_loss, lr=8.0, run_dir=tmp_path, rollbacks=1) as stepper:
        stepper.save(score=0.5)
        stepper._run.state.scores = []  # as ``fit`` does when the validation data has changed
        while stepper.step(regression()).applied:
            pass
        assert stepper.steps == 0
        assert stepper.scores == []
