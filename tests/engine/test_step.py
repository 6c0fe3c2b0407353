"""A healthy step: the same update as a plain loop's, for any batch and optimizer."""

import copy
import doctest
import math
from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from support import flat, kinds, lines, mean_loss, mlp, regression, sgd, snapshot, sum_loss
from torch import nn
from torch.optim import lr_scheduler

import halfstep
from halfstep import Loss, Stepper, UsageError
from halfstep.engine import stepper as stepper_module
from halfstep.runtime import trees


def test_matches_a_plain_loop_with_clipping_and_a_scheduler():
    models = [mlp()]
    models.append(copy.deepcopy(models[0]))
    optimizers = [torch.optim.AdamW(model.parameters(), 0.01) for model in models]
    schedulers = [lr_scheduler.StepLR(optimizer, 2, 0.5) for optimizer in optimizers]
    stepper = Stepper(models[0], optimizers[0], mean_loss, "fp32", schedulers[0], clip_norm=0.5)
    for _ in range(5):
        batch = regression()
        report = stepper.step(batch)
        optimizers[1].zero_grad()
        (loss := mean_loss(models[1], batch)).backward()
        norm = nn.utils.clip_grad_norm_(models[1].parameters(), 0.5)
        optimizers[1].step()
        schedulers[1].step()
        assert (report.loss, report.grad_norm) == pytest.approx((loss.item(), norm.item()), 1e-5)
    torch.testing.assert_close(flat(models[0]), flat(models[1]))


@pytest.mark.parametrize("count_type", [int, torch.tensor])
def test_a14_micro_batches_of_2_and_50_equal_their_union(count_type):
    def loss_fn(model, batch):
        total, count = sum_loss(model, batch)
        return Loss(total, count_type(count))

    whole, model = regression(52), mlp()
    twin = copy.deepcopy(model)
    parts = [trees.take_rows(whole, rows) for rows in (range(2), range(2, 52))]
    assert sgd(model, loss_fn).step(*parts).loss == pytest.approx(
        sgd(twin, loss_fn).step(whole).loss
    )
    torch.testing.assert_close(flat(model), flat(twin))


def test_a_function_of_the_step_is_a_schedule():
    stepper = sgd(mlp(), mean_loss, lr=0.1, scheduler=lambda step: 1 / (step + 1))
    assert [stepper.step(regression()).lr for _ in range(3)] == pytest.approx([0.1, 0.05, 0.1 / 3])


def test_an_unused_parameter_is_not_decayed():
    model = nn.ModuleDict({"used": mlp(), "idle": mlp()})
    before = flat(model["idle"])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    Stepper(model, optimizer, lambda m, b: mean_loss(m["used"], b), "fp32").step(regression())
    assert torch.equal(flat(model["idle"]), before)


def test_sparse_gradients_are_scaled_and_clipped():
    model = nn.Embedding(10, 4, sparse=True)
    before = flat(model)
    sgd(model, lambda m, b: m(b).sum(), "fp16", lr=1.0, clip_norm=1.0).step(torch.tensor([1, 1, 2]))
    assert (flat(model) - before).norm().item() == pytest.approx(1.0, abs=1e-4)


def test_mode_and_global_generator_are_the_callers():
    model, batch = mlp(nn.Dropout()).eval(), regression()
    state = torch.get_rng_state()
    expected = mean_loss(model, batch).item()
    assert sgd(model, mean_loss).step(batch).loss == pytest.approx(expected)
    assert not model.training and torch.equal(torch.get_rng_state(), state)


def test_dropout_differs_between_steps_and_micro_batches():
    masks = []

    def loss_fn(model, batch):
        masks.append(tuple(nn.functional.dropout(torch.ones(64)).tolist()))
        return mean_loss(model, batch)

    stepper, batch = sgd(mlp(), loss_fn), regression()
    stepper.step(batch, batch)
    stepper.step(batch, batch)
    assert len(set(masks)) == len(masks) == 4


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    rest: object


def test_rows_are_taken_from_any_nesting():
    Pair = namedtuple("Pair", "names weight")
    x = torch.arange(2)
    batch = Frozen(x, UserDict(a=[x, x + 10], b=Pair(["p", "q"], torch.tensor(0.5)), c="text"))
    taken = trees.take_rows(batch, [1])
    assert taken.x.tolist() == [1] and [t.tolist() for t in taken.rest["a"]] == [[1], [11]]
    assert taken.rest["b"] == Pair(["q"], 0.5) and taken.rest["c"] == "text"
    assert batch.rest["b"].names == ["p", "q"]


def test_a_loss_function_that_consumes_its_batch_can_be_replayed():
    def loss_fn(model, batch):
        return nn.functional.mse_loss(model(batch.pop("x").mul_(2)), batch["y"])

    batch = regression()
    x = batch["x"].clone()
    report = sgd(mlp(), loss_fn, "fp16", loss_scale=2.0**40).step(batch)
    assert report.applied and kinds(report) == ["overflow"] and torch.equal(batch["x"], x)


def test_a_batch_with_a_count_of_zero_changes_nothing():
    model = mlp()
    before = snapshot(model)
    report = sgd(model, lambda m, b: Loss(m(b["x"]).sum() * 0, 0)).step(regression())
    assert not report.applied and math.isnan(report.loss) and snapshot(model) == before


def test_an_error_in_the_loss_function_is_raised_and_changes_nothing():
    def loss_fn(model, batch):
        model(batch["x"])
        raise KeyError("mine")

    model = mlp(nn.BatchNorm1d(16))
    before = snapshot(model)
    with pytest.raises(KeyError, match="mine"):
        sgd(model, loss_fn, "bf16").step(regression())
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("loss_fn", "options", "cause"),
    [
        (lambda m, b: m(b["x"]), {}, r"scalar tensor.*shape \(8, 1\)"),
        (lambda m, b: mean_loss(m, b).detach(), {}, "no gradient"),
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
    step, other = lines(tmp_path / "metrics.jsonl")
    assert (step["step"], step["audio_seconds"]) == (1, 4.0)
    phases = [step[f"{name}_seconds"] for name in ("transfer", "forward", "backward", "update")]
    assert min(phases) > 0 and sum(phases) <= step["step_seconds"]
    assert other == {"step": 1, "valid_loss": None}


def test_the_docstring_example_runs():
    assert doctest.testmod(stepper_module) == (0, 4)


def test_every_public_name_exists():
    assert all(getattr(halfstep, name).__doc__ for name in halfstep.__all__)
