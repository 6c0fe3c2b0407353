"""Fast paths that work, raise, disagree or dawdle. The clock is made up; the passes are real."""

import copy
import json
import os
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from models.test_recurrent import synthesizer, vocoder
from support import finish, kinds, mlp, poisoned, regression, sgd, snapshot, sum_loss, torchrun
from torch import nn

from halfstep import Examples
from halfstep.engine.autotune import fast_path_trial, precision_trial
from halfstep.engine.step.runner import Runner
from halfstep.models.wavernn import generation
from halfstep.ops import ctc
from halfstep.runtime import checked, fast_paths
from halfstep.runtime.cuda import capture, graphs

SHORTCUT, OTHER = fast_paths.FastPath("the shortcut"), fast_paths.FastPath("the other way")
COSTLY = fast_paths.FastPath("the costly way", least_run_seconds=100)


@dataclass
class Clock:
    """A pass takes a second, times the factor of each path that is on and of its precision."""

    factors: dict
    now: float = 0.0

    def install(self, monkeypatch):
        attempt = Runner.attempt

        def timed(runner, pieces, choices, **options):
            seconds = self.factors.get((choices.numerics.precision, *choices.paths), 1.0)
            for name in choices.paths:
                seconds *= self.factors.get(name, 0.5)
            self.now += seconds
            return attempt(runner, pieces, choices, **options)

        monkeypatch.setattr(fast_paths, "TRIED_ON", {"cpu"})
        monkeypatch.setattr(Runner, "attempt", timed)
        monkeypatch.setattr(precision_trial, "time", SimpleNamespace(perf_counter=lambda: self.now))


@pytest.fixture
def factors(monkeypatch, tmp_path):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    (clock := Clock({})).install(monkeypatch)
    graphs.release()
    return clock.factors


def raising(*_):
    raise RuntimeError("no kernel image")


def out_of_memory(_):
    raise torch.OutOfMemoryError("CUDA out of memory")


FAULTS = {
    "raises": (raising, 'a pass raised "no kernel image"'),
    "is not finite": (lambda x: x / 0, "a pass was not finite"),
    "runs out of memory": (out_of_memory, "a pass ran out of memory"),
}


class Forked(nn.Module):
    """The identity, unless ``fast`` is not."""

    def __init__(self, path=SHORTCUT, fast=lambda x: x):
        super().__init__()
        self.path, self.fast, self.taken = path, fast, []

    def forward(self, x):
        self.taken.append(self.path.is_on)
        return self.fast(x) if self.taken[-1] else x


def test_a_cpu_never_tries_a_path():
    fork = Forked()
    assert sgd(mlp(fork), sum_loss).step(regression()).applied and fork.taken == [False]


def test_a_path_that_agrees_and_is_faster_is_taken_and_its_trial_leaves_no_trace(factors, capsys):
    fork, batch = Forked(), regression()
    model = mlp(fork, nn.BatchNorm1d(16), nn.Dropout())
    twin = copy.deepcopy(model)
    sgd(model, sum_loss).step(batch)
    assert fork.taken[-1] and not SHORTCUT.is_on
    said = capsys.readouterr().err
    assert "Using the shortcut: forward and backward take 500 ms instead of 1000 ms" in said
    twin[1] = nn.Identity()
    sgd(twin, sum_loss).step(batch)
    assert snapshot(model) == snapshot(twin)


@pytest.mark.parametrize(
    "fast, reason",
    [
        *FAULTS.values(),
        (lambda x: x * 1.1, "the result is off by"),
        (lambda x: x, "the plain path is 2.00 times as fast"),
    ],
)
def test_a_bad_path_is_refused_in_one_line_and_a_good_one_kept(factors, capsys, fast, reason):
    factors[SHORTCUT.name] = 2.0 if "as fast" in reason else 0.5
    bad, good = Forked(fast=fast), Forked(OTHER)
    stepper = sgd(mlp(bad, good), sum_loss)
    assert all(stepper.step(regression()).applied for _ in range(2))
    refusal, taking = capsys.readouterr().err.splitlines()
    assert refusal.startswith(f"Going on without the shortcut: {reason}")
    assert taking.startswith("Using the other way") and good.taken[-1] and not bad.taken[-1]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_path_that_fails_later_is_dropped_for_good_and_the_batch_is_not_lost(
    factors, tmp_path, fault, precision
):
    bad, good = Forked(), Forked(OTHER)
    options = {"precision": precision, "run_dir": tmp_path / "run", "loss_scale": 8}
    with sgd(model := mlp(bad, good), sum_loss, **options) as stepper:
        stepper.step(regression())
        bad.fast, reason = FAULTS[fault]
        report = stepper.step(regression())
        stepper.save()
    assert report.applied and not stepper.pinned and stepper.loss_scale in (1, 8)
    assert report.events[-1].message == f"Going on without the shortcut: {reason}."
    bad.taken, good.taken = [], []
    with sgd(model, sum_loss, **options) as resumed:
        assert not resumed.step(regression()).events
    assert not any(bad.taken) and set(good.taken) == {True}
    assert resumed._run.state.max_elements is None


def test_bad_data_and_a_pin_are_found_on_the_plain_path_and_cost_no_fast_one(factors):
    class Loud(nn.Module):
        gain = 1.0

        def forward(self, x):
            return x + 0 * (x * self.gain)

    fork, loud = Forked(), Loud()
    stepper = sgd(mlp(fork, loud), sum_loss, "fp16", loss_scale=8)
    stepper.step(regression())
    report = stepper.step(poisoned(regression(), 3))
    assert report.applied and kinds(report) == ["data"] and fork.taken[-1]
    loud.gain = 1e6
    report = stepper.step(regression())
    assert kinds(report) == ["precision"] and stepper.pinned == {"2"} and fork.taken[-1]


def test_a_path_that_drifts_is_dropped_at_the_next_check(factors, monkeypatch):
    monkeypatch.setattr(precision_trial, "RECHECK_EVERY_STEPS", 2)
    stepper = sgd(mlp(fork := Forked()), sum_loss)
    assert not any(stepper.step(regression()).events for _ in range(4)) and fork.taken[-1]
    fork.fast = lambda x: -x
    [event] = stepper.step(regression()).events
    assert "without the shortcut: the gradient no longer agrees" in event.message
    assert not fork.taken[-1]


def test_a_batch_that_cannot_tell_puts_the_trial_off(factors):
    stepper = sgd(mlp(fork := Forked()), sum_loss)
    stepper.step(poisoned(regression(), 0))
    assert not any(fork.taken)
    stepper.step(regression())
    assert fork.taken[-1]


def test_a_trial_that_no_batch_can_settle_is_given_up(factors, monkeypatch, capsys):
    tries = []
    monkeypatch.setattr(fast_path_trial, "choose", lambda *_: tries.append(1))
    stepper = sgd(mlp(Forked()), sum_loss)
    for _ in range(15):
        stepper.step(regression())
    assert len(tries) == 10 and capsys.readouterr().err.count("without the fast paths") == 1


def test_the_variable_turns_recorded_paths_off(factors, tmp_path, monkeypatch):
    model = mlp(fork := Forked())
    for setting in ("", "off"):
        monkeypatch.setenv("HALFSTEP_FAST_PATHS", setting)
        with sgd(model, sum_loss, run_dir=tmp_path / "run") as stepper:
            stepper.step(regression())
            stepper.save()
        assert fork.taken[-1] == (setting != "off")


def test_precisions_are_timed_on_the_paths_that_they_will_run_on(factors, monkeypatch):
    monkeypatch.setattr(precision_trial, "candidates", lambda device: ["fp32", "bf16"])
    monkeypatch.setattr(
        precision_trial, "product_rates", lambda names, _: {n: n == "bf16" for n in names}
    )
    factors["bf16", SHORTCUT.name] = 0.5  # without it, the host hides the gain
    stepper = sgd(mlp(fork := Forked(), Forked(OTHER, raising)), sum_loss, "auto")
    stepper.step(regression(64))
    assert stepper.precision == "bf16" and fork.taken[-1]


@pytest.mark.parametrize("steps", [None, 50, 500])
def test_a_path_that_is_slow_to_start_is_tried_in_a_long_run_only(factors, steps):
    stepper = sgd(mlp(fork := Forked(COSTLY)), sum_loss)
    data = Examples([{"x": torch.randn(8), "y": torch.ones(1)}] * 4, [1.0] * 4)
    stepper.step(*next(stepper.batches(data, batch_seconds=4, steps=steps)))
    assert any(fork.taken) == (steps == 500)


def test_compiled_code_is_used_until_a_module_is_pinned(factors, monkeypatch):
    compiled = []
    monkeypatch.setattr(fast_paths, "COMPILED", replace(fast_paths.COMPILED, least_run_seconds=0))
    monkeypatch.setattr(
        torch, "compile", lambda f, dynamic: lambda *given: compiled.append(1) or f(*given)
    )

    class Block(nn.Module):
        gain = 1.0

        @fast_paths.compilable
        def forward(self, x):
            return x + 0 * (x * self.gain)

    stepper = sgd(mlp(block := Block()), sum_loss, "fp16", loss_scale=8)
    for block.gain, is_used in ((1.0, True), (1.0, True), (1e6, True), (1e6, False)):
        compiled.clear()
        assert stepper.step(regression()).applied and bool(compiled) == is_used
    assert stepper.pinned == {"1"}


@pytest.mark.slow
def test_a_compiled_block_may_ask_for_another_path(factors, monkeypatch, capsys):
    monkeypatch.setattr(
        fast_paths, "COMPILED", replace(fast_paths.COMPILED, least_run_seconds=1e-9)
    )
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True)
    )

    class Block(nn.Linear):
        @fast_paths.compilable
        def forward(self, x):
            x = nn.functional.dropout(super().forward(x))
            return x + x if SHORTCUT.is_on else 2 * x

    stepper = sgd(mlp(Block(16, 16), Block(16, 16)), sum_loss)
    data = Examples([{"x": torch.randn(8), "y": torch.ones(1)}] * 4, [1.0] * 4)
    for batches in stepper.batches(data, batch_seconds=4, steps=2):
        assert not stepper.step(*batches).events
    said = capsys.readouterr().err
    assert "Using the shortcut" in said and "Using compilation" in said


def record_badly(monkeypatch, fault):
    """A graph that cannot be recorded, or that reads what it read when it was recorded."""

    def stale(_, work):
        work()
        return lambda: None

    if fault in ("raises", "disagrees"):
        monkeypatch.setattr(capture.Recorder, "record", raising if fault == "raises" else stale)


VERDICTS = {
    None: "Using {}",
    "raises": "Going on without {}: ",
    "disagrees": "Going on without {}: ",
    "is slow": "Going on without {}: the plain path is 3.00 times as fast.",
}


@pytest.mark.parametrize("fault", VERDICTS)
@pytest.mark.parametrize("name", ["tacotron2", "tacotron", "ctc"])
def test_each_graph_in_training_falls_back(factors, monkeypatch, capsys, name, fault):
    if name == "ctc":
        path, model, batch = ctc.GRAPHED, nn.Linear(3, 4), torch.randn(2, 20, 3)
        labels = torch.randint(1, 4, (2, 3))

        def loss(model, x):
            return ctc.ctc_losses(model(x).log_softmax(2), [20, 9], labels, [3, 2]).mean()
    else:
        path, (model, batch) = graphs.GRAPHS, synthesizer(name, lengths=(60, 9, 7))

        def loss(model, inputs):
            return model(*inputs).mels.square().mean()

    factors[path.name] = 3.0 if fault == "is slow" else 0.5
    record_badly(monkeypatch, fault)
    twin = copy.deepcopy(model)
    assert sgd(model, loss).step(batch).applied
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(VERDICTS[fault].format(path.name))
    monkeypatch.setenv("HALFSTEP_FAST_PATHS", "off")
    sgd(twin, loss).step(batch)
    assert (snapshot(model) == snapshot(twin)) == bool(fault)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("fault", [*VERDICTS, "raises later"])
@pytest.mark.parametrize("mode", ["raw", "mol"])
def test_generation_by_graphs_is_the_plain_loops_or_falls_back(monkeypatch, capsys, mode, fault):
    model, mels, scans = vocoder(mode).eval(), torch.randn(13, 7).double(), []
    generate = lambda: generation.generate(model, mels, 70, 12, torch.manual_seed(0))  # noqa: E731
    model.plain = True
    wanted, model.plain = generate(), False

    def scan(*arguments):
        scans.append(1)
        return (raising if fault == "raises later" and scans[1:] else graphs.scan)(*arguments)

    seconds = iter([1.0, 3.0 if fault == "is slow" else 0.5])
    graphs.release()
    record_badly(monkeypatch, fault)
    monkeypatch.setattr(fast_paths, "TRIED_ON", {"cpu"})
    monkeypatch.setattr(generation, "scan", scan)
    monkeypatch.setattr(checked, "_seconds", lambda *_: next(seconds))
    for _ in range(2):
        torch.testing.assert_close(generate(), wanted)
    said = capsys.readouterr().err.splitlines()
    assert len(said) == bool(fault) and all("Going on without CUDA graphs: " in s for s in said)
    assert len(scans) == {None: 4, "raises later": 2}.get(fault, 1)


@pytest.mark.slow
def test_rank_0_chooses_and_a_path_that_fails_on_one_rank_is_dropped_by_all(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    finish(torchrun(2, __file__, tmp_path))
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert found[0] == found[1] and found[0]["taken"] == [[True, True], [False, True]]


if __name__ == "__main__":
    rank, forks, taken = int(os.environ["RANK"]), [Forked(), Forked(OTHER)], []
    Clock({SHORTCUT.name: 9.0} if rank else {}).install(pytest.MonkeyPatch())
    stepper = sgd(model := mlp(*forks), sum_loss)
    for _ in range(2):
        assert stepper.step(regression()).applied
        taken.append([fork.taken[-1] for fork in forks])
        forks[0].fast = raising if rank else forks[0].fast
    result = {"taken": taken, "weights": model[0].weight.tolist()}
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(result))
