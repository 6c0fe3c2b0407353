"""The trial of fast paths that work, raise, disagree or are slow, and the fallback from them.

The clock is made up, and the passes are real. One test has torchrun start this file as a script.
"""

import copy
import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from support import (
    event_kinds,
    fake_pass_times,
    finish,
    mlp,
    poisoned,
    regression,
    sgd,
    snapshot,
    sum_loss,
    torchrun,
)
from torch import nn

from halfstep import Examples
from halfstep.engine.autotune import fast_path_trial, precision_trial
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda import graphs

SHORTCUT = fast_paths.FastPath("the shortcut")
OTHER = fast_paths.FastPath("the other way")
SLOW_TO_START = fast_paths.FastPath("the costly way", least_run_seconds=100)


def try_paths_on_a_cpu(monkeypatch, time_factors):
    """Have the engine try fast paths on a CPU, with made-up times.

    A pass takes a second, times a factor for each path that is on: ``time_factors[path's name]``,
    or a half. A key ``(precision, *paths)`` adds a factor for that very combination.
    """

    def seconds_of(pass_config):
        combination = (pass_config.numerics.precision, *pass_config.paths)
        seconds = time_factors.get(combination, 1.0)
        for name in pass_config.paths:
            seconds *= time_factors.get(name, 0.5)
        return seconds

    monkeypatch.setattr(fast_paths, "TRIED_ON", {"cpu"})
    fake_pass_times(monkeypatch, seconds_of)


@pytest.fixture
def time_factors(monkeypatch, tmp_path):
    """Turns the trial on, and gives the factors of ``try_paths_on_a_cpu`` for a test to set."""
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    graphs.release()
    factors = {}
    try_paths_on_a_cpu(monkeypatch, factors)
    return factors


def raise_kernel_error(*_):
    raise RuntimeError("no kernel image")


def raise_out_of_memory(_):
    raise torch.OutOfMemoryError("CUDA out of memory")


class Fault(NamedTuple):
    """A bad fast path, and the reason that the engine gives for going on without it."""

    fast: Callable
    reason: str


FAULTS = {
    "raises": Fault(raise_kernel_error, 'a pass raised "no kernel image"'),
    "is not finite": Fault(lambda x: x / 0, "a pass was not finite"),
    "runs out of memory": Fault(raise_out_of_memory, "a pass ran out of memory"),
}
"""These are noticed in any step."""

FAULTS_IN_THE_TRIAL = FAULTS | {
    "disagrees": Fault(lambda x: x * 1.1, "the result is off by"),
    "is slow": Fault(lambda x: x, "the reference implementation is 2.00 times as fast"),
}


class Fork(nn.Module):
    """The identity, with a fast path that computes ``fast(x)``."""

    def __init__(self, path=SHORTCUT, fast=lambda x: x):
        super().__init__()
        self.path = path
        self.fast = fast
        history = []
        self._get_history = lambda: history  # an attribute would be undone with each pass

    @property
    def history(self):
        """For each pass, whether it took the fast path."""
        return self._get_history()

    @property
    def took_the_path(self):
        """Whether the latest pass did."""
        return self.history[-1]

    def forward(self, x):
        self.history.append(self.path.is_on)
        return self.fast(x) if self.took_the_path else x


class Overflowing(nn.Module):
    """The identity in fp32. With a large ``gain`` it gives NaN in fp16."""

    gain = 1.0

    def forward(self, x):
        return x + 0 * (x * self.gain)


def four_examples():
    """Make a data set that is one batch of four seconds."""
    example = {"x": torch.randn(8), "y": torch.ones(1)}
    return Examples([example] * 4, [1.0] * 4)


def test_a_cpu_never_tries_a_path():
    fork = Fork()
    assert sgd(mlp(fork), sum_loss).step(regression()).applied
    assert fork.history == [False]


def test_a_path_that_agrees_and_is_faster_is_taken_and_its_trial_leaves_no_trace(
    time_factors, capsys
):
    fork = Fork()
    batch = regression()
    model = mlp(fork, nn.BatchNorm1d(16), nn.Dropout())
    without_trial = copy.deepcopy(model)
    without_trial[1] = nn.Identity()

    sgd(model, sum_loss).step(batch)
    assert fork.took_the_path
    assert not SHORTCUT.is_on
    messages = capsys.readouterr().err
    assert "Using the shortcut: forward and backward take 500 ms instead of 1000 ms" in messages

    sgd(without_trial, sum_loss).step(batch)
    assert snapshot(model) == snapshot(without_trial)


@pytest.mark.parametrize("fault_name", FAULTS_IN_THE_TRIAL)
def test_a_bad_path_is_refused_in_one_line_and_a_good_one_kept(time_factors, capsys, fault_name):
    fault = FAULTS_IN_THE_TRIAL[fault_name]
    if fault_name == "is slow":
        time_factors[SHORTCUT.name] = 2.0
    bad = Fork(fast=fault.fast)
    good = Fork(OTHER)
    stepper = sgd(mlp(bad, good), sum_loss)
    for _ in range(2):
        assert stepper.step(regression()).applied

    refusal, acceptance = capsys.readouterr().err.splitlines()
    assert refusal.startswith(f"Going on without the shortcut: {fault.reason}")
    assert acceptance.startswith("Using the other way")
    assert good.took_the_path
    assert not bad.took_the_path


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("fault_name", FAULTS)
def test_a_path_that_fails_later_is_dropped_for_good_and_the_batch_is_not_lost(
    time_factors, tmp_path, fault_name, precision
):
    fault = FAULTS[fault_name]
    bad = Fork()
    good = Fork(OTHER)
    model = mlp(bad, good)
    options = {"precision": precision, "run_dir": tmp_path / "run", "loss_scale": 8}
    with sgd(model, sum_loss, **options) as stepper:
        stepper.step(regression())
        bad.fast = fault.fast
        report = stepper.step(regression())
        stepper.save()
    assert report.applied
    assert report.events[-1].message == f"Going on without the shortcut: {fault.reason}."
    assert not stepper.pinned
    assert stepper.loss_scale == (8 if precision == "fp16" else 1)

    bad.history.clear()
    good.history.clear()
    with sgd(model, sum_loss, **options) as resumed:
        assert not resumed.step(regression()).events
    assert set(bad.history) == {False}
    assert set(good.history) == {True}
    assert resumed._run.state.max_elements is None


def test_bad_data_and_a_pin_are_found_without_the_fast_path_and_do_not_cost_it(time_factors):
    fork = Fork()
    overflowing = Overflowing()
    stepper = sgd(mlp(fork, overflowing), sum_loss, "fp16", loss_scale=8)
    stepper.step(regression())

    report = stepper.step(poisoned(regression(), 3))
    assert report.applied
    assert event_kinds(report) == ["data"]
    assert fork.took_the_path

    overflowing.gain = 1e6
    report = stepper.step(regression())
    assert event_kinds(report) == ["precision"]
    assert stepper.pinned == {"2"}
    assert fork.took_the_path


def test_a_path_that_drifts_is_dropped_at_the_next_check(time_factors, monkeypatch):
    monkeypatch.setattr(precision_trial, "RECHECK_EVERY_STEPS", 2)
    fork = Fork()
    stepper = sgd(mlp(fork), sum_loss)
    for _ in range(4):
        assert not stepper.step(regression()).events
    assert fork.took_the_path

    fork.fast = lambda x: -x
    [event] = stepper.step(regression()).events
    assert "without the shortcut: the gradient no longer agrees" in event.message
    assert not fork.took_the_path


def test_a_bad_batch_puts_the_trial_off(time_factors):
    fork = Fork()
    stepper = sgd(mlp(fork), sum_loss)
    stepper.step(poisoned(regression(), 0))
    assert not any(fork.history)
    stepper.step(regression())
    assert fork.took_the_path


def test_a_trial_that_no_batch_can_settle_is_given_up(time_factors, monkeypatch, capsys):
    trials = []

    def choose_nothing(*arguments):
        trials.append(arguments)

    monkeypatch.setattr(fast_path_trial, "choose", choose_nothing)
    stepper = sgd(mlp(Fork()), sum_loss)
    for _ in range(15):
        stepper.step(regression())
    assert len(trials) == 10
    assert capsys.readouterr().err.count("without the fast paths") == 1


def test_the_environment_variable_turns_a_runs_saved_paths_off(time_factors, tmp_path, monkeypatch):
    fork = Fork()
    model = mlp(fork)

    def train_a_step():
        with sgd(model, sum_loss, run_dir=tmp_path / "run") as stepper:
            stepper.step(regression())
            stepper.save()

    monkeypatch.setenv("HALFSTEP_FAST_PATHS", "")
    train_a_step()
    assert fork.took_the_path
    monkeypatch.setenv("HALFSTEP_FAST_PATHS", "off")
    train_a_step()
    assert not fork.took_the_path


def test_precisions_are_timed_on_the_paths_that_they_will_run_on(time_factors, monkeypatch):
    def matmul_rates(precisions, _device):
        return {precision: 1.0 if precision == "bf16" else 0.0 for precision in precisions}

    monkeypatch.setattr(precision_trial, "candidates", lambda device: ["fp32", "bf16"])
    monkeypatch.setattr(precision_trial, "matmul_gflops", matmul_rates)
    time_factors["bf16", SHORTCUT.name] = 0.5  # without the path, the host hides bf16's gain
    fork = Fork()
    stepper = sgd(mlp(fork, Fork(OTHER, raise_kernel_error)), sum_loss, "auto")
    stepper.step(regression(64))
    assert stepper.precision == "bf16"
    assert fork.took_the_path


@pytest.mark.parametrize("steps, is_tried", [(None, False), (50, False), (500, True)])
def test_a_path_that_is_slow_to_start_is_tried_in_a_long_run_only(time_factors, steps, is_tried):
    fork = Fork(SLOW_TO_START)
    stepper = sgd(mlp(fork), sum_loss)
    loader = stepper.batches(four_examples(), batch_seconds=4, steps=steps)
    stepper.step(*next(loader))
    assert any(fork.history) == is_tried


def test_compiled_code_is_used_until_a_module_is_pinned(time_factors, monkeypatch):
    compiled_calls = []

    def fake_compile(function, dynamic):
        def compiled(*arguments):
            compiled_calls.append(function)
            return function(*arguments)

        return compiled

    monkeypatch.setattr(fast_paths, "COMPILED", replace(fast_paths.COMPILED, least_run_seconds=0))
    monkeypatch.setattr(torch, "compile", fake_compile)

    class Block(Overflowing):
        forward = fast_paths.compilable(Overflowing.forward)

    block = Block()
    stepper = sgd(mlp(block), sum_loss, "fp16", loss_scale=8)

    def next_step_runs_compiled_code():
        compiled_calls.clear()
        assert stepper.step(regression()).applied
        return bool(compiled_calls)

    assert next_step_runs_compiled_code()
    assert next_step_runs_compiled_code()
    block.gain = 1e6
    assert next_step_runs_compiled_code()  # its first pass, which overflows
    assert stepper.pinned == {"1"}
    assert not next_step_runs_compiled_code()


@pytest.mark.slow
def test_a_compiled_block_may_ask_for_another_path(time_factors, monkeypatch, capsys):
    in_any_run = replace(fast_paths.COMPILED, least_run_seconds=1e-9)
    trace_only = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(fast_paths, "COMPILED", in_any_run)
    monkeypatch.setattr(torch, "compile", trace_only)

    class Block(nn.Linear):
        @fast_paths.compilable
        def forward(self, x):
            x = nn.functional.dropout(super().forward(x))
            return x + x if SHORTCUT.is_on else 2 * x

    stepper = sgd(mlp(Block(16, 16), Block(16, 16)), sum_loss)
    for micro_batches in stepper.batches(four_examples(), batch_seconds=4, steps=2):
        assert not stepper.step(*micro_batches).events
    messages = capsys.readouterr().err
    assert "Using the shortcut" in messages
    assert "Using compilation" in messages


@pytest.mark.slow
def test_rank_0_chooses_and_a_path_that_fails_on_one_rank_is_dropped_by_all(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    finish(torchrun(2, __file__, tmp_path))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first["paths_taken"] == [[True, True], [False, True]]


def run_as_a_rank(folder):
    """Take two steps. On rank 1 alone, the shortcut is first slow, and then raises."""
    rank = int(os.environ["RANK"])
    try_paths_on_a_cpu(pytest.MonkeyPatch(), {SHORTCUT.name: 9.0} if rank == 1 else {})
    shortcut = Fork()
    other = Fork(OTHER)
    model = mlp(shortcut, other)
    stepper = sgd(model, sum_loss)
    paths_taken = []
    for _ in range(2):
        assert stepper.step(regression()).applied
        paths_taken.append([shortcut.took_the_path, other.took_the_path])
        if rank == 1:
            shortcut.fast = raise_kernel_error
    result = {"paths_taken": paths_taken, "weights": model[0].weight.tolist()}
    (folder / f"{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    run_as_a_rank(Path(sys.argv[1]))
