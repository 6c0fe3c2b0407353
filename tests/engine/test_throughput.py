"""What the terminal says about a slow run. The clock is made up."""

import time

import pytest
import torch
from support import sgd
from torch import nn

from halfstep import Examples
from halfstep.engine.autotune import throughput
from halfstep.runtime.system import hardware


def slow_stepper(pass_seconds=0.0, precision="fp32"):
    def loss_fn(model, batch):
        time.sleep(pass_seconds)
        return model(batch["x"]).square().mean()

    return sgd(nn.Linear(3, 1), loss_fn, precision)


@pytest.fixture(autouse=True)
def _no_earlier_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    """Time passes only by sleeping, and by a microsecond at each look."""
    intervals = []

    def perf_counter():
        intervals.append(1e-6)
        return sum(intervals)

    monkeypatch.setattr(time, "sleep", intervals.append)
    monkeypatch.setattr(time, "perf_counter", perf_counter)


@pytest.mark.parametrize(("read_seconds", "is_blamed"), [(0, False), (0.02, True)])
def test_slow_reads_are_blamed_with_a_remedy(capsys, read_seconds, is_blamed):
    class Clips:
        def __getitem__(self, index):
            time.sleep(read_seconds)
            return {"x": torch.ones(3)}

    with slow_stepper(pass_seconds=0.03) as stepper:
        for batches in stepper.batches(Examples(Clips(), [1.0] * 8), batch_seconds=2, steps=8):
            stepper.step(*batches)
    messages = capsys.readouterr().err
    assert ("Loading limits the speed" in messages) == is_blamed
    assert ("--workers" in messages) == is_blamed


def test_the_share_of_padding_is_printed_once(capsys):
    batch = {"x": torch.ones(4, 3), "lengths": torch.tensor([17, 1, 1, 1])}
    with slow_stepper() as stepper:
        for _ in range(2 * throughput.REVIEW_AFTER_STEPS + 5):
            report = stepper.step(batch)
    assert report.padding_share == pytest.approx(12 / 17)
    assert capsys.readouterr().err.count("71% of the batches is padding") == 1


def test_a_slower_run_is_told_what_has_changed(capsys, monkeypatch):
    def messages_of_a_run(**options):
        with slow_stepper(**options) as stepper:
            for _ in range(6):
                stepper.step({"x": torch.ones(4, 3)})
        return capsys.readouterr().err

    assert "slower than an earlier" not in messages_of_a_run()
    facts = hardware.describe(torch.device("cpu"))
    monkeypatch.setattr(hardware, "describe", lambda device: facts | {"torch": "9.9"})
    messages = messages_of_a_run(pass_seconds=0.1, precision="tf32")
    assert f"torch was {facts['torch']} and is 9.9; the precision was fp32 and is tf32" in messages
