"""Each replaceable part of a step, replaced by a small other implementation."""

import copy
import itertools
from dataclasses import dataclass, field

import pytest
import torch
from support import (
    flat_parameters,
    mean_loss,
    mlp,
    poisoned,
    regression,
    sgd,
    sum_loss,
)
from torch import nn

from halfstep.engine.run.batch_loop import LoopSettings
from halfstep.engine.run.batch_source import LoadedStep
from halfstep.engine.run.state import Position
from halfstep.engine.step.gradient_sync import ScaledGradient


@dataclass
class HandWrittenLeastSquares:
    """Forward and backward for a linear model without a bias, with no autograd."""

    weight: torch.Tensor
    returns_sums: bool = True

    @torch.no_grad()
    def __call__(self, batch, config, sums, timer):
        error = batch["x"] @ self.weight.T - batch["y"]
        count = torch.tensor(float(len(error)))
        gradient = 2 * error.T @ batch["x"] / sums.divisor_for(count) * sums.loss_scale
        self.weight.grad = gradient if self.weight.grad is None else self.weight.grad + gradient
        sums.add(error.square().sum(), count)


def test_another_forward_and_backward_gets_accumulation_and_recovery():
    model = nn.Linear(8, 1, bias=False)
    reference = copy.deepcopy(model)
    batches = [regression(3), poisoned(regression(9), 4)]
    stepper = sgd(model, loss_fn=None)
    stepper._run.runner.forward_backward = HandWrittenLeastSquares(model.weight)

    report = stepper.step(*batches)
    assert report.events[0].details["examples"] == ["utt4"]
    assert report.loss == pytest.approx(sgd(reference, sum_loss).step(*batches).loss)
    torch.testing.assert_close(flat_parameters(model), flat_parameters(reference))


@dataclass
class DoublingSync:
    """Notes its calls, and acts as if a second process had sent the same gradient."""

    calls: list = field(default_factory=list)

    def begin(self, trainable):
        self.calls.append("begin")

    def finish(self, trainable, local, is_used):
        self.calls.append("finish")
        for gradient in trainable.gradients():
            gradient.mul_(2 * local.factor)
        return ScaledGradient(factor=1.0, norm=2 * local.norm)

    def abort(self):
        self.calls.append("abort")


@pytest.mark.parametrize(
    ("bad_rows", "calls"),
    [
        ([], ["begin", "finish"]),
        ([3], ["begin", "abort", "finish"]),
        (range(8), ["begin", "abort", "abort"]),
    ],
    ids=["healthy", "recovered", "skipped"],
)
def test_another_gradient_sync_decides_the_gradient_and_is_aborted_on_failure(bad_rows, calls):
    model = mlp()
    reference = copy.deepcopy(model)
    batch = poisoned(regression(), *bad_rows)
    stepper = sgd(model, sum_loss, lr=0.01)
    sync = DoublingSync()
    stepper._transaction.gradient_sync = sync

    stepper.step(batch)
    sgd(reference, sum_loss, lr=0.02).step(batch)
    assert sync.calls == calls
    torch.testing.assert_close(flat_parameters(model), flat_parameters(reference))


@dataclass
class ListSource:
    """Goes round a list of ready-made batches, one to a step."""

    batches: list

    def check(self):
        pass

    def steps_from(self, position):
        count = len(self.batches)
        for number in itertools.count(position.epoch * count + position.index):
            next_position = Position(*divmod(number + 1, count))
            yield LoadedStep((self.batches[number % count],), 1.5, next_position)


def test_another_batch_source_is_resumed_from_its_stored_position(tmp_path):
    source = ListSource([regression() | {"number": number} for number in range(3)])

    def train(**limits):
        numbers = []
        with sgd(mlp(), mean_loss, run_dir=tmp_path) as stepper:
            for [batch] in stepper._loop.iterate(source, LoopSettings(**limits)):
                assert stepper.step(batch).audio_seconds == 1.5
                numbers.append(batch["number"])
        return numbers

    assert train(steps=4) == [0, 1, 2, 0]
    assert train(epochs=2) == [1, 2]
