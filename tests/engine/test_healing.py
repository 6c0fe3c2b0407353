"""Steps that fail in half precision only."""

import copy
import random

import pytest
import torch
from probes import FAULTS, Apply
from support import (
    distance,
    flat,
    kinds,
    lines,
    mean_loss,
    mlp,
    regression,
    sgd,
    snapshot,
    unhealed_gradient,
    update_error,
)
from torch import nn

from halfstep import Stepper
from halfstep.precision import scaling


class Attention(nn.Module):
    def __init__(self, size=0.0, mask=None):
        super().__init__()
        self.value, self.size, self.mask = nn.Linear(16, 64), size, mask
        self.out = nn.Linear(64, 16)

    def forward(self, x):
        value = self.value(x)
        query = value * 0 + self.size if self.size else value
        scores = query @ query.T / 8
        if self.mask is not None:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=bool).triu(1), self.mask)
        return self.out(scores.softmax(-1) @ value)


def stock_fails(model, loss_fn, batch):
    return not unhealed_gradient(model, loss_fn, batch, "fp16").isfinite().all()


@pytest.mark.parametrize("start", [2.0**16, 2.0**40, 2.0**120])
def test_a1_a_scale_far_too_high_loses_no_batch(start):
    calls = []

    def loss_fn(model, batch):
        calls.append(None)
        return mean_loss(model, batch)

    batch = regression()
    batch["y"] = batch["y"] * 0 + 7
    stepper, report, error = update_error(mlp(), loss_fn, batch, "fp16", loss_scale=start)
    assert report.applied and 40 < report.loss < 60 and error < 0.01
    assert kinds(report) == ["overflow"] and not stepper.pinned
    assert 2**8 < stepper.loss_scale < 2**16 and len(calls) < 25


def test_the_scale_grows_after_clean_steps(monkeypatch):
    monkeypatch.setattr(scaling, "GROWTH_STEPS", 3)
    stepper = sgd(mlp(), mean_loss, "fp16", loss_scale=4)
    for _ in range(7):
        stepper.step(regression())
    assert stepper.loss_scale == 16


def test_a2_attention_scores_overflow(tmp_path):
    model, batch = mlp(nn.Sequential(nn.Linear(16, 16), Attention(size=100))), regression()
    assert stock_fails(model, mean_loss, batch)
    keys = list(model.state_dict())
    stepper, report, error = update_error(model, mean_loss, batch, "fp16", run_dir=tmp_path)
    assert report.applied and stepper.pinned == {"1.1"} and error < 0.01
    [logged] = [e for e in lines(tmp_path / "events.jsonl") if e["kind"] == "precision"]
    assert logged["step"] == 1 and "mm in module '1.1'" in logged["message"]
    assert list(model.state_dict()) == keys and all(
        "forward" not in vars(m) for m in model.modules()
    )
    assert "precision" not in kinds(stepper.step(batch))

    stepper.save()
    assert sgd(model, mean_loss, "fp16", lr=1.0, run_dir=tmp_path).pinned == {"1.1"}


def test_a3_a_mask_constant_that_does_not_fit():
    model, batch = mlp(Attention(mask=-1e9)), regression()
    with pytest.raises(RuntimeError, match="overflow"):
        stock_fails(model, mean_loss, batch)
    stepper, report, error = update_error(model, mean_loss, batch, "fp16")
    assert stepper.pinned == {"1"} and error < 0.01
    assert "masked_fill" in report.events[0].message and "overflow" in report.events[0].message


@pytest.mark.parametrize("mask", [-torch.inf, -65504.0])
def test_a3_a_deliberate_mask_raises_no_alarm_and_takes_no_blame(mask):
    report = sgd(mlp(Attention(mask=mask)), mean_loss, "fp16", loss_scale=64).step(regression())
    assert report.applied and not report.events

    stepper = sgd(mlp(Attention(mask=mask), Attention(size=100)), mean_loss, "fp16")
    assert stepper.step(regression()).applied and stepper.pinned == {"2"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.relu() * x + 1e-8).sqrt(),
        lambda x: torch.where(x > 0, (x * (x > 0) + 1e-9).log(), 0.0).clamp(min=-2),
    ],
)
def test_a4_an_epsilon_that_vanishes(function):
    model, batch = mlp(Apply(function)), regression()
    assert stock_fails(model, mean_loss, batch)
    stepper, report, error = update_error(model, mean_loss, batch, "fp16")
    assert report.applied and stepper.pinned == {"1"} and error < 0.05


def test_a4_a_backward_culprit_is_named_as_one():
    report = sgd(mlp(Apply(lambda x: (x * 0 + 1e-8).sqrt() + x)), mean_loss, "fp16").step(
        regression()
    )
    assert "SqrtBackward in module '1'" in report.events[0].message
    assert "backward pass" in report.events[0].message


@pytest.mark.parametrize("amplitude", [0.0, 1.0])
def test_a5_a_models_own_log_mel_is_healed(amplitude):
    class LogMel(nn.Module):
        def forward(self, samples):
            power = torch.stft(samples, 1024, window=torch.hann_window(1024), return_complex=True)
            self.seen = (power.abs().square().T @ torch.ones(513, 8) + 1e-10).log()
            return self.seen

    model = nn.Sequential(LogMel(), nn.Linear(8, 1))
    samples = amplitude * torch.sin(torch.arange(4096) * 0.3)
    wanted = model[0](samples)
    stepper = sgd(model, lambda m, b: m(b).mean(), "fp16")
    assert stepper.step(samples).applied and stepper.pinned == {"0"}
    assert torch.equal(model[0].seen, wanted)


def test_a7_growing_weights_get_a_warning_and_then_a_pin():
    model, batch = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)), regression()
    model[0].weight.data *= 300
    stepper, seen = sgd(model, mean_loss, "fp16", lr=1e-4, loss_scale=64), []
    while not stepper.pinned:
        model[0].weight.data *= 1.02
        report = stepper.step(batch)
        assert report.applied
        seen += [event for event in report.events if event.kind != "underflow"]
    assert [event.kind for event in seen] == ["headroom", "precision"]
    assert seen[1].step - seen[0].step > 10 and "'0'" in seen[0].message


def test_underflow_is_reported_and_raises_the_scale():
    stepper = sgd(mlp(), lambda m, b: mean_loss(m, b) * 1e-6, "fp16", loss_scale=1)
    assert kinds(stepper.step(regression())) == ["underflow"] and stepper.loss_scale > 1


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a11_a_module_that_rejects_the_type(precision):
    def picky(x):
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        return x

    stepper, report, error = update_error(mlp(Apply(picky)), mean_loss, regression(), precision)
    assert stepper.pinned == {"1"} and "float32 only" in report.events[0].message and error < 0.03


def test_a11_weights_loaded_in_half_become_master_weights():
    model = mlp(nn.BatchNorm1d(16)).half()
    batch = {name: value.half() for name, value in regression().items() if name != "ids"}
    report = sgd(model, mean_loss, "fp16", loss_scale=64).step(batch)
    assert report.applied and kinds(report) == ["weights"]
    assert {t.dtype for t in model.state_dict().values()} == {torch.float32, torch.int64}


def test_a12_a_cell_unrolled_800_steps():
    def loss_fn(cell, x):
        state, total = None, 0
        for frame in x:
            state = cell(frame, state)
            total = total + state[0].float().mean()
        return total / len(x)

    cell, x = nn.LSTMCell(16, 32), torch.randn(800, 4, 16) + 1
    exact = unhealed_gradient(cell, loss_fn, x, "fp32")
    assert 0 < distance(unhealed_gradient(cell, loss_fn, x, "bf16"), exact) < 0.01

    with torch.autocast("cpu", torch.bfloat16):
        stock = loss_fn(cell, x)
    stock.backward()
    assert distance(torch.cat([p.grad.flatten() for p in cell.parameters()]), exact) > 0.05


def test_code_in_the_loss_function_is_pinned_without_the_model():
    def loss_fn(model, batch):
        out = model(batch["x"])
        return ((out + 300) * (out + 300)).mean() / 1000

    lowered = []
    model = mlp(Apply(lambda x: lowered.append(torch.is_autocast_enabled("cpu")) or x))
    stepper, report, error = update_error(model, loss_fn, regression(), "fp16")
    assert stepper.pinned == {""} and "loss function" in report.events[0].message and error < 0.01
    assert lowered[-1]


def test_a_cause_upstream_of_its_symptom_is_found():
    """The division fails, in fp32 too, on a zero that an earlier module's underflow made."""
    shrink, divide = Apply(lambda x: (x.abs() + 1) * 1e-9), Apply(lambda x: 1e-9 / x.float())
    model = mlp(nn.Sequential(nn.Linear(16, 16), shrink, divide, nn.Linear(16, 16)))
    stepper, report, error = update_error(model, mean_loss, regression(), "fp16")
    assert report.applied and stepper.pinned == {"1.1"} and error < 0.02


def test_an_overflow_that_a_tanh_swallows_is_pinned_too():
    model, batch = mlp(Apply(lambda x: x * 1e6 * 1e-6)), regression()
    assert not stock_fails(model, mean_loss, batch)
    stepper, _, error = update_error(model, mean_loss, batch, "fp16")
    assert stepper.pinned == {"1"} and error < 0.01


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_with_a_scripted_part_is_healed():
    model = mlp(torch.jit.script(nn.Linear(16, 16)), Attention(size=100))
    stepper = sgd(model, lambda m, b: (m(b["x"]) + 300).square().mean() * 1e-3, "fp16")
    assert all(stepper.step(regression()).applied for _ in range(2)) and "2" in stepper.pinned


def test_pins_work_under_activation_checkpointing():
    model, batch = mlp(Attention(size=100), Attention()), regression()
    twin = copy.deepcopy(model)
    stepper = sgd(model, mean_loss, "fp16", activation_checkpointing=True)
    assert stepper.step(batch).applied and stepper.pinned == {"1"}
    sgd(twin, mean_loss, "fp16").step(batch)
    assert torch.equal(flat(model), flat(twin))


def random_model(rng):
    """Nested blocks with dropout and batch statistics, and the names of the planted faults."""
    blocks, planted = [], set()
    for number in range(rng.randint(1, 4)):
        fault = rng.choice(list(FAULTS))
        norm = rng.choice([nn.BatchNorm1d(16), nn.Identity()])
        blocks.append(nn.Sequential(nn.Linear(16, 16), norm, FAULTS[fault](), nn.Dropout(0.2)))
        planted |= {f"{number + 1}.2"} if fault != "none" else set()
    return mlp(*blocks), planted


@pytest.mark.parametrize("seed", range(12))
def test_a_step_commits_whole_or_changes_nothing(seed):
    rng = random.Random(seed)
    model, planted = random_model(rng)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    stepper = Stepper(
        model, optimizer, mean_loss, "fp16", scheduler, loss_scale=2.0 ** rng.randint(8, 40)
    )
    for bad in rng.sample([True, True, False, False, False], 5):
        batch = regression()
        batch["x"][3, 2] += rng.choice([torch.nan, torch.inf]) if bad else 0
        batch["y"][3] += torch.inf if bad else 0
        before = snapshot(model, optimizer, scheduler), stepper.loss_scale, stepper.pinned
        steps = stepper.steps
        report = stepper.step(batch)
        after = snapshot(model, optimizer, scheduler), stepper.loss_scale, stepper.pinned
        assert report.applied == (not bad) == (after != before)
        assert stepper.steps == scheduler.last_epoch == steps + report.applied
    tracked = {int(b) for name, b in model.named_buffers() if name.endswith("tracked")}
    assert tracked <= {3} and stepper.pinned == planted


@pytest.mark.parametrize("seed", range(8))
def test_a_replayed_step_equals_a_clean_one_at_the_final_scale(seed):
    (model, _), batch = random_model(random.Random(100 + seed)), regression()
    twin = copy.deepcopy(model)
    replayed = sgd(model, mean_loss, "fp16", loss_scale=2.0**50)
    assert "overflow" in kinds(replayed.step(batch))
    clean = sgd(twin, mean_loss, "fp16", loss_scale=replayed.loss_scale)
    clean._run.state.pins = sorted(replayed.pinned)
    assert not {"overflow", "precision"} & set(kinds(clean.step(batch)))
    assert snapshot(model) == snapshot(twin)
