import time

import pytest
import torch
from torch import nn

from halfstep import Examples, Stepper
from halfstep.engine.autotune import throughput
from halfstep.runtime.system import hardware


def stepper(delay=0.0, precision="fp32"):
    def loss(model, batch):
        time.sleep(delay)
        return model(batch["x"]).square().mean()

    model = nn.Linear(3, 1)
    return Stepper(model, torch.optim.SGD(model.parameters(), 0.01), loss, precision)


@pytest.fixture(autouse=True)
def _no_history(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    """Time passes only by sleeping, and by a microsecond at each look."""
    passed = []
    monkeypatch.setattr(time, "sleep", passed.append)
    monkeypatch.setattr(time, "perf_counter", lambda: passed.append(1e-6) or sum(passed))


@pytest.mark.parametrize("read_seconds", [0, 0.02])
def test_d3_slow_reads_are_blamed_with_a_remedy(capsys, read_seconds):
    class Clips:
        def __getitem__(self, _):
            time.sleep(read_seconds)
            return {"x": torch.ones(3)}

    with stepper(delay=0.03) as running:
        for batches in running.batches(Examples(Clips(), [1.0] * 8), batch_seconds=2, steps=8):
            running.step(*batches)
    said = capsys.readouterr().err
    assert ("Loading limits the speed" in said and "--workers" in said) == bool(read_seconds)


def test_d4_the_share_of_padding_is_printed_once(capsys):
    with stepper() as running:
        for _ in range(2 * throughput.REVIEW_AFTER_STEPS + 5):
            report = running.step({"x": torch.ones(4, 3), "lengths": torch.tensor([17, 1, 1, 1])})
    assert report.padding_share == pytest.approx(12 / 17)
    assert capsys.readouterr().err.count("71% of the batches is padding") == 1


def test_d5_a_slower_run_is_told_what_has_changed(capsys, monkeypatch):
    def run(**how):
        with stepper(**how) as running:
            for _ in range(6):
                running.step({"x": torch.ones(4, 3)})
        return capsys.readouterr().err

    assert "slower than an earlier" not in run()
    facts = hardware.describe(torch.device("cpu"))
    monkeypatch.setattr(hardware, "describe", lambda _: facts | {"torch": "9.9"})
    said = run(delay=0.1, precision="tf32")
    assert f"torch was {facts['torch']} and is 9.9; the precision was fp32 and is tf32" in said
