"""Steps that fail in half precision only: lowering the loss scale, and pinning modules to fp32."""

import copy
import random

import pytest
import torch
from probes import FAULTS, Apply
from support import (
    distance,
    event_kinds,
    flat_parameters,
    mean_loss,
    mlp,
    plain_autocast_gradient,
    read_jsonl,
    regression,
    sgd,
    snapshot,
    update_error,
)
from torch import nn

from halfstep import Stepper
from halfstep.precision import scaling


class Attention(nn.Module):
    """Self-attention, optionally with large constant queries or a causal mask."""

    def __init__(self, query_size=0.0, mask_value=None):
        super().__init__()
        self.value = nn.Linear(16, 64)
        self.out = nn.Linear(64, 16)
        self.query_size = query_size
        self.mask_value = mask_value

    def forward(self, x):
        value = self.value(x)
        query = value * 0 + self.query_size if self.query_size else value
        scores = query @ query.T / 8
        if self.mask_value is not None:
            future = torch.ones_like(scores, dtype=bool).triu(1)
            scores = scores.masked_fill(future, self.mask_value)
        return self.out(scores.softmax(-1) @ value)


def overflowing_attention():
    return Attention(query_size=100)


def fails_under_plain_autocast(model, batch):
    return not plain_autocast_gradient(model, mean_loss, batch, "fp16").isfinite().all()


# The loss scale


@pytest.mark.parametrize("initial_scale", [2.0**16, 2.0**40, 2.0**120])
def test_a_loss_scale_far_too_high_loses_no_batch(initial_scale):
    pass_count = 0

    def loss_fn(model, batch):
        nonlocal pass_count
        pass_count += 1
        return mean_loss(model, batch)

    batch = regression()
    batch["y"] = torch.full_like(batch["y"], 7)
    stepper, report, error = update_error(mlp(), loss_fn, batch, "fp16", loss_scale=initial_scale)
    assert report.applied
    assert 40 < report.loss < 60
    assert error < 0.01
    assert event_kinds(report) == ["overflow"]
    assert not stepper.pinned
    assert 2**8 < stepper.loss_scale < 2**16
    assert pass_count < 25


def test_the_loss_scale_grows_after_clean_steps(monkeypatch):
    monkeypatch.setattr(scaling, "GROWTH_STEPS", 3)
    stepper = sgd(mlp(), mean_loss, "fp16", loss_scale=4)
    for _ in range(7):
        stepper.step(regression())
    assert stepper.loss_scale == 16


def test_underflow_is_reported_and_raises_the_loss_scale():
    stepper = sgd(mlp(), lambda model, batch: mean_loss(model, batch) * 1e-6, "fp16", loss_scale=1)
    assert event_kinds(stepper.step(regression())) == ["underflow"]
    assert stepper.loss_scale > 1


# Pins


def test_attention_whose_scores_overflow_is_pinned_for_good(tmp_path):
    model = mlp(nn.Sequential(nn.Linear(16, 16), overflowing_attention()))
    batch = regression()
    assert fails_under_plain_autocast(model, batch)
    keys_before = list(model.state_dict())

    stepper, report, error = update_error(model, mean_loss, batch, "fp16", run_dir=tmp_path)
    assert report.applied
    assert stepper.pinned == {"1.1"}
    assert error < 0.01
    [event] = [
        event for event in read_jsonl(tmp_path / "events.jsonl") if event["kind"] == "precision"
    ]
    assert event["step"] == 1
    assert "mm in module '1.1'" in event["message"]
    assert list(model.state_dict()) == keys_before
    assert all("forward" not in vars(module) for module in model.modules())
    assert "precision" not in event_kinds(stepper.step(batch))

    stepper.save()
    resumed = sgd(model, mean_loss, "fp16", lr=1.0, run_dir=tmp_path)
    assert resumed.pinned == {"1.1"}


def test_a_mask_constant_that_does_not_fit_in_fp16_is_pinned():
    model = mlp(Attention(mask_value=-1e9))
    batch = regression()
    with pytest.raises(RuntimeError, match="overflow"):
        fails_under_plain_autocast(model, batch)
    stepper, report, error = update_error(model, mean_loss, batch, "fp16")
    assert stepper.pinned == {"1"}
    assert error < 0.01
    assert "masked_fill" in report.events[0].message
    assert "overflow" in report.events[0].message


@pytest.mark.parametrize("mask_value", [-torch.inf, -65504.0])
def test_a_deliberate_mask_raises_no_alarm_and_takes_no_blame(mask_value):
    stepper = sgd(mlp(Attention(mask_value=mask_value)), mean_loss, "fp16", loss_scale=64)
    report = stepper.step(regression())
    assert report.applied
    assert not report.events

    stepper = sgd(mlp(Attention(mask_value=mask_value), overflowing_attention()), mean_loss, "fp16")
    assert stepper.step(regression()).applied
    assert stepper.pinned == {"2"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.relu() * x + 1e-8).sqrt(),
        lambda x: torch.where(x > 0, (x * x.gt(0) + 1e-9).log(), 0.0).clamp(min=-2),
    ],
    ids=["sqrt", "log"],
)
def test_an_epsilon_that_vanishes_in_fp16_is_pinned(function):
    model = mlp(Apply(function))
    batch = regression()
    assert fails_under_plain_autocast(model, batch)
    stepper, report, error = update_error(model, mean_loss, batch, "fp16")
    assert report.applied
    assert stepper.pinned == {"1"}
    assert error < 0.05


def test_a_failure_in_the_backward_pass_is_named_as_one():
    model = mlp(Apply(lambda x: (x * 0 + 1e-8).sqrt() + x))
    report = sgd(model, mean_loss, "fp16").step(regression())
    assert "SqrtBackward in module '1'" in report.events[0].message
    assert "backward pass" in report.events[0].message


@pytest.mark.parametrize("amplitude", [0.0, 1.0])
def test_a_models_own_log_mel_front_end_is_pinned(amplitude):
    class LogMel(nn.Module):
        def forward(self, samples):
            window = torch.hann_window(1024)
            power = torch.stft(samples, 1024, window=window, return_complex=True).abs().square()
            self.last_output = (power.T @ torch.ones(513, 8) + 1e-10).log()
            return self.last_output

    log_mel = LogMel()
    model = nn.Sequential(log_mel, nn.Linear(8, 1))
    samples = amplitude * torch.sin(torch.arange(4096) * 0.3)
    in_fp32 = log_mel(samples)
    stepper = sgd(model, lambda model, samples: model(samples).mean(), "fp16")
    assert stepper.step(samples).applied
    assert stepper.pinned == {"0"}
    assert torch.equal(log_mel.last_output, in_fp32)


def test_growing_weights_get_a_warning_and_then_a_pin():
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1))
    batch = regression()
    model[0].weight.data *= 300
    stepper = sgd(model, mean_loss, "fp16", lr=1e-4, loss_scale=64)
    events = []
    while not stepper.pinned:
        model[0].weight.data *= 1.02
        report = stepper.step(batch)
        assert report.applied
        events += [event for event in report.events if event.kind != "underflow"]
    assert [event.kind for event in events] == ["headroom", "precision"]
    warning, pin = events
    assert pin.step - warning.step > 10
    assert "'0'" in warning.message


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_module_that_rejects_half_precision_is_pinned(precision):
    def only_fp32(x):
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        return x

    stepper, report, error = update_error(mlp(Apply(only_fp32)), mean_loss, regression(), precision)
    assert stepper.pinned == {"1"}
    assert "float32 only" in report.events[0].message
    assert error < 0.03


def test_code_in_the_loss_function_is_pinned_without_the_model():
    autocast_in_the_model = []

    def note_autocast(x):
        autocast_in_the_model.append(torch.is_autocast_enabled("cpu"))
        return x

    def loss_fn(model, batch):
        out = model(batch["x"])
        return ((out + 300) * (out + 300)).mean() / 1000

    stepper, report, error = update_error(mlp(Apply(note_autocast)), loss_fn, regression(), "fp16")
    assert stepper.pinned == {""}
    assert "loss function" in report.events[0].message
    assert error < 0.01
    assert autocast_in_the_model[-1]


def test_a_cause_upstream_of_its_symptom_is_found():
    """The division fails, in fp32 too, on a zero that an earlier module's underflow made."""
    shrink = Apply(lambda x: (x.abs() + 1) * 1e-9)
    divide = Apply(lambda x: 1e-9 / x.float())
    model = mlp(nn.Sequential(nn.Linear(16, 16), shrink, divide, nn.Linear(16, 16)))
    stepper, report, error = update_error(model, mean_loss, regression(), "fp16")
    assert report.applied
    assert stepper.pinned == {"1.1"}
    assert error < 0.02


def test_an_overflow_that_a_tanh_hides_is_pinned_too():
    model = mlp(Apply(lambda x: x * 1e6 * 1e-6))
    batch = regression()
    assert not fails_under_plain_autocast(model, batch)
    stepper, _, error = update_error(model, mean_loss, batch, "fp16")
    assert stepper.pinned == {"1"}
    assert error < 0.01


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch 2.16 has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pins_work_in_a_model_with_a_scripted_part():
    def loss_fn(model, batch):
        return (model(batch["x"]) + 300).square().mean() * 1e-3

    model = mlp(torch.jit.script(nn.Linear(16, 16)), overflowing_attention())
    stepper = sgd(model, loss_fn, "fp16")
    for _ in range(2):
        assert stepper.step(regression()).applied
    assert "2" in stepper.pinned


def test_pins_work_under_activation_checkpointing():
    model = mlp(overflowing_attention(), Attention())
    batch = regression()
    reference = copy.deepcopy(model)
    stepper = sgd(model, mean_loss, "fp16", activation_checkpointing=True)
    assert stepper.step(batch).applied
    assert stepper.pinned == {"1"}
    sgd(reference, mean_loss, "fp16").step(batch)
    assert torch.equal(flat_parameters(model), flat_parameters(reference))


# Weights and their gradients


def test_weights_loaded_in_half_become_master_weights():
    model = mlp(nn.BatchNorm1d(16)).half()
    batch = {name: value.half() for name, value in regression().items() if name != "ids"}
    report = sgd(model, mean_loss, "fp16", loss_scale=64).step(batch)
    assert report.applied
    assert event_kinds(report) == ["weights"]
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float32, torch.int64}


def test_a_cell_unrolled_800_steps_sums_its_weight_gradient_in_fp32():
    def loss_fn(cell, frames):
        state = None
        total = 0
        for frame in frames:
            state = cell(frame, state)
            total = total + state[0].float().mean()
        return total / len(frames)

    cell = nn.LSTMCell(16, 32)
    frames = torch.randn(800, 4, 16) + 1
    in_fp32 = plain_autocast_gradient(cell, loss_fn, frames, "fp32")
    assert 0 < distance(plain_autocast_gradient(cell, loss_fn, frames, "bf16"), in_fp32) < 0.01

    with torch.autocast("cpu", torch.bfloat16):  # whose weight cache sums it in bf16
        loss = loss_fn(cell, frames)
    loss.backward()
    with_weight_cache = torch.cat([parameter.grad.flatten() for parameter in cell.parameters()])
    assert distance(with_weight_cache, in_fp32) > 0.05


# Random models with planted faults


def random_model(rng):
    """Make nested blocks with dropout and batch statistics. Also name the faulty modules."""
    blocks = []
    faulty = set()
    for number in range(1, rng.randint(1, 4) + 1):
        fault = rng.choice(list(FAULTS))
        norm = rng.choice([nn.BatchNorm1d(16), nn.Identity()])
        blocks.append(nn.Sequential(nn.Linear(16, 16), norm, FAULTS[fault](), nn.Dropout(0.2)))
        if fault != "none":
            faulty.add(f"{number}.2")
    return mlp(*blocks), faulty


@pytest.mark.parametrize("seed", range(12))
def test_a_step_commits_whole_or_changes_nothing(seed):
    rng = random.Random(seed)
    model, faulty = random_model(rng)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.9)
    loss_scale = 2.0 ** rng.randint(8, 40)
    stepper = Stepper(model, optimizer, mean_loss, "fp16", scheduler, loss_scale=loss_scale)

    def all_state():
        return snapshot(model, optimizer, scheduler), stepper.loss_scale, stepper.pinned

    good_count = 0
    for is_bad in rng.sample([True, True, False, False, False], 5):
        batch = regression()
        if is_bad:
            batch["x"][3, 2] = rng.choice([torch.nan, torch.inf])
            batch["y"][3] = torch.inf
        before = all_state()
        report = stepper.step(batch)
        if is_bad:
            assert not report.applied
            assert all_state() == before
        else:
            good_count += 1
            assert report.applied
            assert all_state() != before
        assert stepper.steps == scheduler.last_epoch == good_count

    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            assert module.num_batches_tracked == 3
    assert stepper.pinned == faulty


@pytest.mark.parametrize("seed", range(8))
def test_a_replayed_step_equals_a_clean_one_at_the_final_loss_scale(seed):
    model, _ = random_model(random.Random(100 + seed))
    batch = regression()
    reference = copy.deepcopy(model)
    replayed = sgd(model, mean_loss, "fp16", loss_scale=2.0**50)
    assert "overflow" in event_kinds(replayed.step(batch))

    clean = sgd(reference, mean_loss, "fp16", loss_scale=replayed.loss_scale)
    clean._run.state.pins = sorted(replayed.pinned)
    assert {"overflow", "precision"}.isdisjoint(event_kinds(clean.step(batch)))
    assert snapshot(model) == snapshot(reference)
