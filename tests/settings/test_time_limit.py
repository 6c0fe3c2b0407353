"""``--time-limit``, on a clock that only the recipe's steps and validations advance."""

import json
import os
import signal
from types import SimpleNamespace

import pytest
from expect import succeed
from support import assert_same_weights, last_weights, untimed_metrics

from halfstep import UsageError
from halfstep.commands.shared import launch
from halfstep.engine import time_limit
from halfstep.engine.autotune import precision_trial
from halfstep.engine.events import PendingEvent
from halfstep.engine.settings import seconds_in
from halfstep.recipes.settings import timing


@pytest.fixture
def clock(monkeypatch, hooks):
    """A step takes ``clock.cost(step, total)`` seconds, and a validation ``clock.validation``."""
    clock = SimpleNamespace(now=1.0, cost=lambda step, total: 10, validation=0)
    clock.monotonic = lambda: clock.now
    for module in (time_limit, timing):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr("halfstep.commands.train.time", clock)

    def step(_model, step, total):
        clock.now += clock.cost(step, total)

    def validate():
        clock.now += clock.validation

    hooks.update(prepare=step, evaluate=validate)
    return clock


def steps_of(run):
    return json.loads((run / "config.json").read_text())["options"]["steps"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("2h", 7200),
        ("90m", 5400),
        ("2 minutes 5 seconds", 125),
        ("1h30m", 5400),
        ("1.5 hours", 5400),
        ("1-00:01:02", 86462),
    ],
)
def test_times_are_read(text, seconds):
    assert seconds_in(text) == seconds


@pytest.mark.parametrize("text", ["", "0s", "-1h", "1h30", "2:30", "100ms", "soon"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(UsageError, match="such as 2h"):
        seconds_in(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cost", "validation"),
    [
        (lambda step, total: 10, 0),
        (lambda step, total: 10, 60),
        (lambda step, total: 5 if step < total / 2 else 25, 0),
    ],
    ids=["even", "slow validation", "later steps cost more"],
)
def test_the_run_fills_the_limit_and_keeps_it(cli, toy, clock, cost, validation):
    clock.cost = cost
    clock.validation = validation
    succeed(cli, *toy("run", "--time-limit", "30m", "--validate-every-steps", 20))
    assert 0.85 * 1800 < clock.now < 1800


@pytest.mark.slow
def test_it_equals_steps_however_it_is_interrupted(cli, toy, clock, tmp_path):
    def stop_when(is_due):
        def cost(step, total):
            if is_due(step, total):
                clock.cost = lambda step, total: 10
                os.kill(os.getpid(), signal.SIGTERM)
            return 10

        clock.cost = cost

    run = tmp_path / "run"
    command = toy("run", "--time-limit", "10m", "--steps", 1000, "--ema")
    stop_when(lambda step, total: step == 1)  # during the timing
    assert cli(*command)[0] != 0
    assert not run.exists()
    stop_when(lambda step, total: step == 3)
    assert cli(*command)[0] != 0
    steps = steps_of(run)

    clock.cost = lambda step, total: 1  # which would give other steps, were they timed again
    (run / "checkpoints").rename(tmp_path / "lost")  # as after a kill before the first save
    succeed(cli, *command)
    succeed(cli, *toy("run"))
    succeed(cli, *toy("plain", "--steps", steps, "--ema"))
    assert 40 < steps == steps_of(run) < 60
    assert_same_weights(last_weights(run), last_weights(tmp_path / "plain"))
    assert untimed_metrics(run) == untimed_metrics(tmp_path / "plain")
    assert not (run / ".timing").exists()


@pytest.mark.slow
def test_the_least_of_the_lengths_holds_and_a_resume_may_give_another(cli, toy, clock, tmp_path):
    run = tmp_path / "run"
    succeed(cli, *toy("run", "--time-limit", "5m", "--epochs", 1))
    assert untimed_metrics(run)[-1]["step"] == 6
    succeed(cli, *toy("run", "--time-limit", "5m", "--steps", 8))
    assert steps_of(run) == 8
    succeed(cli, *toy("run", "--time-limit", "10m"))
    assert 40 < steps_of(run) < 60
    succeed(cli, *toy("run", "--steps", 70))
    assert untimed_metrics(run)[-1]["step"] == 70


@pytest.mark.slow
@pytest.mark.parametrize(("step", "validation", "steps"), [(10, 0, 1), (0.15, 9, 14)])
def test_a_limit_that_is_too_short_is_named_and_the_run_trains(
    cli, toy, clock, tmp_path, step, validation, steps
):
    clock.cost = lambda *_: step
    clock.validation = validation
    status, _, messages = cli(*toy("run", "--time-limit", "20s"))
    assert status == 0 and "20s leaves too little time" in messages
    assert steps_of(tmp_path / "run") == steps


@pytest.mark.slow
def test_timing_leaves_most_of_a_short_limit_to_slow_steps(cli, toy, clock, tmp_path):
    clock.cost = lambda *_: 2
    succeed(cli, *toy("run", "--time-limit", "1m"))
    assert steps_of(tmp_path / "run") >= 20
    assert clock.now < 60


@pytest.mark.slow
def test_the_launcher_s_start_counts(cli, toy, clock, monkeypatch, tmp_path):
    def run_one_process(_arguments):
        clock.now += 300
        with monkeypatch.context() as patch:
            patch.setattr(launch, "is_launched", lambda: True)
            succeed(cli, *toy("run", "--time-limit", "15m"))

    monkeypatch.setattr("torch.distributed.run.run", run_one_process)
    monkeypatch.setattr("halfstep.runtime.system.signals.die_with_parent", lambda: None)
    monkeypatch.setattr(launch, "STOP_SIGNALS", ())
    monkeypatch.setattr(launch.logging, "disable", lambda _level: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    succeed(cli, *toy("run", "--time-limit", "15m", "--devices", 2))
    assert 600 < clock.now < 900


@pytest.mark.slow
def test_the_precision_trial_is_held_once_and_logged(cli, toy, clock, monkeypatch, tmp_path):
    def choose(*_):
        clock.now += 100
        return precision_trial.Decision("bf16", PendingEvent("trial", "Precision bf16.", {}))

    monkeypatch.setattr(precision_trial, "choose", choose)
    monkeypatch.setattr(precision_trial, "candidates", lambda _: ["fp32", "bf16"])
    words = [word for word in toy("run") if word not in ("--precision", "fp32")]
    succeed(cli, *words, "--time-limit", "6m")
    assert 300 < clock.now < 360
    assert "Precision bf16." in (tmp_path / "run/events.jsonl").read_text()

    succeed(cli, *words[:-1], tmp_path / "plain", "--steps", steps_of(tmp_path / "run"))
    assert_same_weights(last_weights(tmp_path / "run"), last_weights(tmp_path / "plain"))
