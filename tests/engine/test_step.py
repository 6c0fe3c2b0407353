"""A healthy step: the same update as a plain loop's, for any batch and optimizer."""

import copy
import doctest
import math
from collections import UserDict, namedtuple
from dataclasses import dataclass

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
from torch.optim import lr_scheduler

import halfstep
from halfstep import Loss, Stepper, UsageError
from halfstep.engine import stepper as stepper_module
from halfstep.runtime import trees


def test_a_step_matches_a_plain_loop_with_clipping_and_a_scheduler():
    def adamw_and_scheduler(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        return optimizer, lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

    model = mlp()
    reference = copy.deepcopy(model)
    optimizer, scheduler = adamw_and_scheduler(model)
    reference_optimizer, reference_scheduler = adamw_and_scheduler(reference)
    stepper = Stepper(model, optimizer, mean_loss, "fp32", scheduler, clip_norm=0.5)
    for _ in range(5):
        batch = regression()
        report = stepper.step(batch)

        reference_optimizer.zero_grad()
        loss = mean_loss(reference, batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        reference_optimizer.step()
        reference_scheduler.step()
        assert report.loss == pytest.approx(loss.item(), rel=1e-5)
        assert report.grad_norm == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(flat_parameters(model), flat_parameters(reference))


@pytest.mark.parametrize("count_type", [int, torch.tensor])
def test_accumulating_micro_batches_of_2_and_50_equals_one_batch_of_52(count_type):
    def loss_fn(model, batch):
        total, count = sum_loss(model, batch)
        return Loss(total, count_type(count))

    whole = regression(52)
    model = mlp()
    reference = copy.deepcopy(model)
    small = trees.take_rows(whole, range(2))
    large = trees.take_rows(whole, range(2, 52))
    accumulated = sgd(model, loss_fn).step(small, large)
    assert accumulated.loss == pytest.approx(sgd(reference, loss_fn).step(whole).loss)
    torch.testing.assert_close(flat_parameters(model), flat_parameters(reference))


def test_a_function_of_the_step_is_a_schedule():
    stepper = sgd(mlp(), mean_loss, lr=0.1, scheduler=lambda step: 1 / (step + 1))
    lrs = [stepper.step(regression()).lr for _ in range(3)]
    assert lrs == pytest.approx([0.1, 0.05, 0.1 / 3])


def test_an_unused_parameter_is_not_decayed():
    def loss_fn(model, batch):
        return mean_loss(model["used"], batch)

    model = nn.ModuleDict({"used": mlp(), "idle": mlp()})
    before = flat_parameters(model["idle"])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    Stepper(model, optimizer, loss_fn, "fp32").step(regression())
    assert torch.equal(flat_parameters(model["idle"]), before)


def test_sparse_gradients_are_unscaled_and_clipped():
    model = nn.Embedding(10, 4, sparse=True)
    before = flat_parameters(model)
    stepper = sgd(model, lambda model, tokens: model(tokens).sum(), "fp16", lr=1.0, clip_norm=1.0)
    stepper.step(torch.tensor([1, 1, 2]))
    assert (flat_parameters(model) - before).norm().item() == pytest.approx(1.0, abs=1e-4)


def test_a_step_leaves_the_models_mode_and_the_global_generator_alone():
    model = mlp(nn.Dropout()).eval()
    batch = regression()
    generator_state = torch.get_rng_state()
    loss_without_dropout = mean_loss(model, batch).item()
    assert sgd(model, mean_loss).step(batch).loss == pytest.approx(loss_without_dropout)
    assert not model.training
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_dropout_differs_between_steps_and_micro_batches():
    masks = []

    def loss_fn(model, batch):
        masks.append(tuple(nn.functional.dropout(torch.ones(64)).tolist()))
        return mean_loss(model, batch)

    stepper = sgd(mlp(), loss_fn)
    batch = regression()
    stepper.step(batch, batch)
    stepper.step(batch, batch)
    assert len(set(masks)) == len(masks) == 4


@dataclass(frozen=True)
class FrozenBatch:
    x: torch.Tensor
    rest: object


def test_rows_are_taken_from_any_nesting():
    Pair = namedtuple("Pair", "names weight")
    x = torch.arange(2)
    rest = UserDict(tensors=[x, x + 10], pair=Pair(["p", "q"], torch.tensor(0.5)), note="text")
    batch = FrozenBatch(x, rest)
    taken = trees.take_rows(batch, [1])
    assert taken.x.tolist() == [1]
    assert [tensor.tolist() for tensor in taken.rest["tensors"]] == [[1], [11]]
    assert taken.rest["pair"] == Pair(["q"], 0.5)
    assert taken.rest["note"] == "text"
    assert batch.rest["pair"].names == ["p", "q"]


def test_a_loss_function_that_consumes_its_batch_can_be_replayed():
    def loss_fn(model, batch):
        doubled_in_place = batch.pop("x").mul_(2)
        return nn.functional.mse_loss(model(doubled_in_place), batch["y"])

    batch = regression()
    x_before = batch["x"].clone()
    report = sgd(mlp(), loss_fn, "fp16", loss_scale=2.0**40).step(batch)
    assert report.applied
    assert event_kinds(report) == ["overflow"]
    assert torch.equal(batch["x"], x_before)


def test_a_batch_with_a_count_of_zero_changes_nothing():
    def loss_fn(model, batch):
        return Loss(model(batch["x"]).sum() * 0, count=0)

    model = mlp()
    before = snapshot(model)
    report = sgd(model, loss_fn).step(regression())
    assert not report.applied
    assert math.isnan(report.loss)
    assert snapshot(model) == before


def test_an_error_in_the_loss_function_is_raised_and_changes_nothing():
    def loss_fn(model, batch):
        model(batch["x"])
        raise KeyError("labels")

    model = mlp(nn.BatchNorm1d(16))
    before = snapshot(model)
    with pytest.raises(KeyError, match="labels"):
        sgd(model, loss_fn, "bf16").step(regression())
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("loss_fn", "options", "cause"),
    [
        (lambda model, batch: model(batch["x"]), {}, r"scalar tensor.*shape \(8, 1\)"),
        (lambda model, batch: mean_loss(model, batch).detach(), {}, "no gradient"),
        (mean_loss, {"precision": "fp61"}, "Did you mean 'fp16'"),
        (mean_loss, {"memory_limit": "lots"}, "not a size"),
        (mean_loss, {"rollbacks": 1}, "run_dir"),
        (mean_loss, {"clip_norm": 0}, "positive"),
    ],
)
def test_misuse_is_named(loss_fn, options, cause):
    with pytest.raises(UsageError, match=cause):
        sgd(mlp(), loss_fn, **options).step(regression())


def test_metrics_have_a_line_per_step_whose_phases_fit_in_it(tmp_path):
    with sgd(mlp(), mean_loss, run_dir=tmp_path) as stepper:
        stepper.step(regression() | {"seconds": [0.5] * 8})
        stepper.log({"valid_loss": math.nan})
    step_line, logged_line = read_jsonl(tmp_path / "metrics.jsonl")
    assert step_line["step"] == 1
    assert step_line["audio_seconds"] == 4.0
    phases = ("transfer", "forward", "backward", "update")
    phase_seconds = [step_line[f"{phase}_seconds"] for phase in phases]
    assert min(phase_seconds) > 0
    assert sum(phase_seconds) <= step_line["step_seconds"]
    assert logged_line == {"step": 1, "valid_loss": None}


def test_the_docstring_example_runs():
    results = doctest.testmod(stepper_module)
    assert results.attempted == 4
    assert results.failed == 0


@pytest.mark.parametrize("name", halfstep.__all__)
def test_a_public_name_exists_and_is_documented(name):
    assert getattr(halfstep, name).__doc__
