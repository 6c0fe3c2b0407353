"""Choosing a precision together with its fast paths, by a made-up clock."""

import itertools
import os

import pytest
import torch
from support import fake_pass_times, mlp, read_jsonl, sgd, sum_loss

from halfstep import Examples
from halfstep.engine.autotune import precision_trial
from halfstep.runtime import fast_paths

QUICK = fast_paths.FastPath("the shortcut")
COMPILED = fast_paths.COMPILED


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """A function that starts a run whose passes take ``seconds_of(config)``.

    It returns the trial's event, and the paths.
    """
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fast_paths, "TRIED_ON", {"cpu"})
    monkeypatch.setattr(precision_trial, "candidates", lambda device: ["fp32", "tf32", "bf16"])
    rates = {"fp32": 1, "tf32": 2, "bf16": 4}
    monkeypatch.setattr(precision_trial, "matmul_gflops", lambda *_: rates)
    folders = (tmp_path / f"run-{number}" for number in itertools.count())

    def loss_fn(model, batch):
        _offers = [path.is_on for path in (QUICK, COMPILED)]
        return sum_loss(model, batch)

    def start_run(seconds_of, steps=10**6):
        folder = next(folders)
        examples = Examples([{"x": x, "y": torch.ones(1)} for x in torch.randn(8, 8)], [1.0] * 8)
        with pytest.MonkeyPatch.context() as patch:
            fake_pass_times(patch, seconds_of)
            with sgd(mlp(), loss_fn, "auto", run_dir=folder) as stepper:
                stepper.step(*next(stepper.batches(examples, batch_seconds=8, steps=steps)))
        return read_jsonl(folder / "events.jsonl")[0], stepper._run.state.paths

    return start_run


def compilation_favours_bf16(config):
    if COMPILED.name in config.paths:
        return {"fp32": 1.9, "tf32": 0.9, "bf16": 0.5}[config.precision]
    return {"fp32": 2.0, "tf32": 1.0, "bf16": 1.2}[config.precision]


def test_half_precision_gets_its_chance_with_compilation_though_it_loses_without(choose):
    trial, paths = choose(compilation_favours_bf16)
    assert trial["precision"] == "bf16"
    assert COMPILED.name in paths


def test_a_short_run_compiles_nothing(choose):
    def seconds_of(config):
        assert COMPILED.name not in config.paths
        return compilation_favours_bf16(config)

    trial, _ = choose(seconds_of, steps=100)
    assert trial["precision"] == "tf32"
    assert not trial["cached"]  # though tf32's own trial of the paths had it timed twice


def test_a_difference_within_the_noise_neither_drops_a_path_nor_adds_compilation(choose):
    def seconds_of(config):
        seconds = 1.02 if QUICK.name in config.paths else 1.0
        return seconds * 0.98 if COMPILED.name in config.paths else seconds

    trial, paths = choose(seconds_of)
    assert trial["precision"] == "fp32"
    assert paths == [QUICK.name]


def test_noisy_timings_are_not_cached(choose):
    jitter = itertools.cycle([0.8, 1.0, 1.3, 0.9, 1.1])

    def noisy(config):
        return next(jitter) if config.precision == "bf16" else 1.0

    choose(noisy, steps=100)
    trial, _ = choose(lambda config: 0.5 if config.precision == "tf32" else 1.0, steps=100)
    assert not trial["cached"]
    assert trial["precision"] == "tf32"


def test_clear_timings_are_cached_until_they_are_old(choose, tmp_path):
    def is_cached():
        trial, _ = choose(compilation_favours_bf16, steps=100)
        return trial["cached"]

    assert not is_cached()
    assert is_cached()
    for file in (tmp_path / "cache/trials").iterdir():
        os.utime(file, (0, 0))
    assert not is_cached()
