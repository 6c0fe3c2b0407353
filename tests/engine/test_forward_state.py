"""What ``forward`` changes outside the buffers, and frozen weights."""

import copy
import threading
from collections import deque

import pytest
import torch
import torch.nn.functional as F
from support import CPU, fake_pass_times, mean_loss, mlp, poisoned, regression, sgd, sum_loss
from torch import nn

import halfstep
from halfstep.engine.autotune import gradient_check, precision_trial
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.pass_config import PassConfig
from halfstep.engine.step.runner import Runner
from halfstep.precision.formats import Numerics


class Meter:
    def __init__(self):
        self.total = 0.0


class Stateful(nn.Module):
    """Keeps state in every way but a persistent buffer, and its output depends on all of it."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.mean = torch.zeros(16)
        self.in_place = torch.zeros(16)
        self.history = []
        self.recent = deque(maxlen=2)
        self.meter = Meter()
        self.late = torch.zeros(())
        self.register_buffer("peak", torch.zeros(()), persistent=False)
        self.codebook = nn.Parameter(torch.zeros(16), requires_grad=False)
        self.large = nn.Embedding(2**16, 16).requires_grad_(False)

    def forward(self, x):
        mean = x.detach().float().mean(0)
        self.calls += 1
        self.mean = 0.9 * self.mean + 0.1 * mean
        self.in_place.lerp_(mean, 0.1)
        self.history.append(mean[0].item())
        self.recent.append(mean)
        self.meter.total += mean[1].item()
        self.peak.copy_(torch.maximum(self.peak, mean.max()))
        self.codebook.data.add_(mean / 10)
        self.large.weight.data[0] += mean
        if self.calls >= 3:
            self.late.data += 1
            self.seen = getattr(self, "seen", 0) + 1
        return x + self.summary() / 100

    def summary(self):
        numbers = self.calls + sum(self.history) + self.meter.total + getattr(self, "seen", 0)
        tensors = self.mean + self.in_place + self.codebook + self.large.weight[0]
        return numbers + tensors + sum(self.recent) + self.peak + self.late


def stateful_model():
    torch.manual_seed(0)
    return mlp(Stateful())


def test_replays_and_bad_batches_leave_no_trace_in_attributes_or_frozen_parameters():
    def forgetful_loss(model, batch):
        loss = sum_loss(model, batch)
        if is_short_of_memory:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss

    batches = [regression(1) for _ in range(4)]
    reference = stateful_model()
    stepper = sgd(reference, sum_loss)
    for batch in batches:
        stepper.step(batch)

    model = stateful_model()
    stepper = sgd(model, forgetful_loss)
    for batch in batches:
        is_short_of_memory = True
        assert not stepper.step(batch).applied
        is_short_of_memory = False
        assert not stepper.step(poisoned(batch, 0)).applied
        assert stepper.step(batch).applied
    assert model[1].calls == 4
    assert torch.equal(model[1].summary(), reference[1].summary())


def test_a_batch_that_ruins_only_an_attribute_is_not_applied():
    class Variance(nn.Module):
        def __init__(self):
            super().__init__()
            self.variance = torch.ones(())

        def forward(self, x):
            self.variance = 0.9 * self.variance + 0.1 * x.detach().square().mean()
            return x.tanh()

    model = nn.Sequential(Variance(), mlp())
    batch = regression()
    batch["x"][0, 0] = 1e30
    assert not sgd(model, mean_loss).step(batch).applied
    assert model[0].variance == 1


def test_doctor_and_the_trial_leave_attributes_alone(monkeypatch):
    monkeypatch.setattr(precision_trial, "candidates", lambda device: ["fp32", "bf16"])
    monkeypatch.setattr(precision_trial, "matmul_gflops", lambda *_: {"fp32": 1, "bf16": 2})
    fake_pass_times(monkeypatch, lambda config: 1.0)
    model = stateful_model()
    before = model[1].summary()
    halfstep.doctor(model, torch.optim.SGD(model.parameters()), sum_loss, [regression()])
    assert torch.equal(model[1].summary(), before)
    sgd(model, sum_loss, "auto").step(regression())
    assert model[1].calls == len(model[1].history) == 1


@pytest.mark.slow
def test_a_resume_keeps_what_forward_has_changed(tmp_path):
    batches = [regression() for _ in range(6)]

    def train(run_dir, until):
        model = stateful_model()
        with sgd(model, sum_loss, run_dir=run_dir) as stepper:
            for batch in batches[stepper.steps : until]:
                stepper.step(batch)
            stepper.save()
        return model[1].summary()

    train(tmp_path / "resumed", until=2)
    train(tmp_path / "resumed", until=4)
    assert torch.equal(train(tmp_path / "resumed", until=6), train(tmp_path / "whole", until=6))


class Adapted(nn.Module):
    """A frozen base in bf16, with a small adapter."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Linear(8, 256), nn.LayerNorm(256), nn.Linear(256, 256), nn.BatchNorm1d(256)]
        self.base = nn.Sequential(*layers).bfloat16().requires_grad_(False).eval()
        self.adapter = nn.Linear(8, 8).bfloat16()

    def forward(self, x):
        return self.base(self.adapter(x)).mean(1, keepdim=True)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_frozen_half_precision_base_stays_so_and_trains_like_a_widened_one(precision):
    model = Adapted()
    reference = copy.deepcopy(model).float()
    batch = regression()
    sgd(model, sum_loss, precision).step(batch)
    sgd(reference, sum_loss, precision).step(batch)
    assert {parameter.dtype for parameter in model.base.parameters()} == {torch.bfloat16}
    assert torch.equal(model.adapter.weight, reference.adapter.weight)


def test_a_frozen_base_is_saved_once(tmp_path):
    def train(steps):
        model = Adapted()
        with sgd(model, sum_loss, run_dir=tmp_path) as stepper:
            loaded = copy.deepcopy(model.state_dict())
            for _ in range(steps):
                stepper.step(regression())
                stepper.save()
                model.base[0].bias.data += 1  # as a moving average is frozen, and still changes
            stepper.step(poisoned(regression(), 1, 2, 3, 4, 5, 6, 7, 0))
            stepper.save()
        return loaded, model.state_dict()

    _, saved = train(steps=3)
    base_bytes = saved["base.2.weight"].nbytes
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 1.3 * base_bytes
    assert "not finite" in halfstep.replay(*tmp_path.glob("failures/*"), Adapted(), sum_loss)
    torch.testing.assert_close(train(steps=0)[0], saved, rtol=0, atol=0)

    (tmp_path / "frozen/model.safetensors").unlink()
    other = Adapted()
    other.base[2].weight += 1
    with pytest.raises(halfstep.UsageError, match=r"needs the frozen weights in .* copy the run"):
        sgd(other, sum_loss, run_dir=tmp_path)
    # A program that has loaded the same base has all that it takes.
    torch.testing.assert_close(train(steps=0)[0], saved, rtol=0, atol=0)


def test_a_base_that_is_unfrozen_gets_master_weights(tmp_path):
    model = Adapted()
    stepper = sgd(model, sum_loss, run_dir=tmp_path)
    stepper.step(regression())
    model.base[2].requires_grad_(True)
    assert stepper.step(regression()).applied
    assert model.base[2].weight.dtype == torch.float32
    stepper.save()
    stepper.close()
    resumed = Adapted()
    sgd(resumed, sum_loss, run_dir=tmp_path).close()
    assert torch.equal(resumed.base[2].weight, model.base[2].weight)


class InPlaceAfterDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x.sigmoid(), 0.1).add_(1)


class Recomputed(nn.Module):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(F.dropout, x.sigmoid(), use_reentrant=False)


@pytest.mark.parametrize("module", [InPlaceAfterDropout(), Recomputed()])
def test_fp32_agrees_with_itself_whatever_follows_dropout(module):
    model = mlp(module)
    runner = Runner(model, torch.optim.SGD(model.parameters()), sum_loss)
    with runner.transaction(0):
        sample = [MicroBatch(regression(), (0,))]
        comparison = gradient_check.gradient_errors(runner, sample, PassConfig(), ["fp32"])
    assert comparison.errors == {"fp32": 0}


def test_a_trial_that_never_can_tell_ends_in_fp32(monkeypatch):
    monkeypatch.setattr(precision_trial, "choose", lambda *_: None)
    stepper = sgd(mlp(), sum_loss, "auto")
    for _ in range(10):
        stepper.step(regression())
    assert stepper.precision == "fp32"


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_a_rehearsal_obeys_what_a_model_says_to_cudas_autocast():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    @torch.autocast("cuda", enabled=False)
    def square(x):
        return x @ x

    numerics = Numerics("fp16")
    x = torch.full((2, 2), 300.0)
    with numerics.kernels(mlp(), CPU), numerics.forward(CPU):
        assert torch.is_autocast_enabled()
        assert Square.apply(x.half()).isfinite().all()
        assert square(x).isfinite().all()
        assert (x @ x).isinf().all()


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_rehearsal_does_not_change_another_threads_arithmetic(precision):
    x = torch.randn(32, 32)
    results = []

    def compute():
        with torch.autocast("cpu", torch.bfloat16):
            shares = (x @ x).softmax(0)
            with torch.autocast("cuda", enabled=False):
                results.append([shares, x @ x])
        results[-1].append(x @ x)

    compute()
    with Numerics(precision).kernels(mlp(), CPU):
        thread = threading.Thread(target=compute)
        thread.start()
        thread.join()
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
