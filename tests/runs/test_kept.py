"""``keep=``, and a Stepper's state as a dict."""

import io
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from halfstep import Stepper, UsageError


class Warmup:
    """A scheduler as people write them: its state has a function, and another scheduler."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.after = lr_scheduler.StepLR(optimizer, 1, 0.7)
        self.is_over = lambda count: count > 1
        self.counts = set()
        self.numpy_state = np.random.RandomState(0).get_state()

    def step(self):
        self.counts.add(len(self.counts))
        if self.is_over(len(self.counts)):
            self.after.step()

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Program:
    def __init__(self, names=("ema", "plateau", "warmup"), **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.ema = swa_utils.AveragedModel(self.model)
        self.plateau = lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=2)
        self.warmup = Warmup(self.optimizer)
        self.stepper = Stepper(
            self.model,
            self.optimizer,
            lambda model, x: model(x).square().mean(),
            "fp32",
            keep={name: getattr(self, name) for name in names},
            **options,
        )

    def train(self, steps):
        while self.stepper.steps < steps:
            self.stepper.step(torch.arange(8.0).view(2, 4) / (self.stepper.steps + 1))
            self.ema.update_parameters(self.model)
            self.plateau.step(1.0)
            self.warmup.step()
        return self

    def result(self):
        weights = [*self.model.parameters(), *self.ema.parameters()]
        return [weight.tolist() for weight in weights], self.warmup.after.last_epoch


def test_kept_objects_resume_exactly(tmp_path):
    Program(run_dir=tmp_path).train(3).stepper.save()
    resumed = Program(run_dir=tmp_path).train(7)
    assert resumed.result() == Program().train(7).result()
    assert resumed.warmup.after.optimizer is resumed.optimizer


def test_a_framework_resumes_from_state_dicts_without_pickle():
    first = Program().train(3)
    states = [part.state_dict() for part in (first.model, first.optimizer, first.stepper)]
    file = io.BytesIO()
    torch.save(states, file)
    file.seek(0)

    second = Program()
    parts = (second.model, second.optimizer, second.stepper)
    for part, state in zip(parts, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    assert second.stepper.steps == 3
    assert second.train(7).result() == first.train(7).result()


@pytest.mark.parametrize(
    ("state", "message"), [({}, "needs what"), ({"format": 99}, "newer halfstep")]
)
def test_another_dict_is_refused(state, message):
    with pytest.raises(UsageError, match=message):
        Program().stepper.load_state_dict(state)


def test_a_name_that_vanishes_is_refused_and_one_that_appears_is_named(tmp_path, capsys):
    Program(["ema"], run_dir=tmp_path).train(1).stepper.save()
    with pytest.raises(UsageError, match="keep= had 'ema'"):
        Program(["plateau"], run_dir=tmp_path)
    capsys.readouterr()
    assert Program(["plateau"], run_dir=tmp_path, accept_changes=True).stepper.steps == 1
    assert "no state for keep['plateau']" in capsys.readouterr().err


def test_what_cannot_be_kept_is_refused_at_once():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    locked = Warmup(optimizer)
    locked.lock = threading.Lock()
    for keep, message in [
        ([model], "give each object a name"),
        ({"best": 1.0}, r"keep\['best'\] is a float"),
        ({"warmup": locked}, "keep.warmup.lock is a lock"),
    ]:
        with pytest.raises(UsageError, match=message):
            Stepper(model, optimizer, lambda model, x: model(x).sum(), keep=keep)


def test_the_hooks_see_true_gradients_and_applied_steps_only():
    model = nn.Linear(4, 1, bias=False)
    start = model.weight.detach().clone()
    calls = []

    def before_update():
        calls.append(model.weight.grad.tolist())
        model.weight.grad[0, 1:] = 0

    stepper = Stepper(
        model,
        torch.optim.SGD(model.parameters(), 1.0),
        lambda model, x: model(x).mean(),
        "fp16",
        clip_norm=1.0,
        before_update=before_update,
        after_update=lambda: calls.append(stepper.steps),
    )
    assert stepper.step(torch.full((2, 4), 3.0)).applied
    assert not stepper.step(torch.full((2, 4), torch.nan)).applied
    assert calls == [[[3.0] * 4], 1]
    torch.testing.assert_close(start - model.weight, torch.tensor([[1.0, 0, 0, 0]]))
