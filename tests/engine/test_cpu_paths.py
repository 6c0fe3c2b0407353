"""A CPU's fast paths: the rule that chooses them, what a run records, and resuming with them."""

import math
import os
import signal
import sys

import numpy as np
import pytest
import soundfile
import torch
from jobs import SAMPLE_RATE, make_corpus, step_lines, wait_until
from support import assert_same_weights, finish, last_weights, read_jsonl, start, untimed_metrics

from halfstep.engine import time_limit
from halfstep.engine.autotune import cpu_paths, precision_trial
from halfstep.engine.run.state import State
from halfstep.models.conformer import Block, Conformer
from halfstep.ops import dropout
from halfstep.precision import formats
from halfstep.recipes.conformer.presets import PRESETS
from halfstep.runtime import cpu_compilation, fast_paths
from halfstep.runtime.cpu_compilation import unavailable_reason
from halfstep.runtime.system.hardware import Processor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a CPU compiles only on Linux")
needs_a_compiler = pytest.mark.skipif(bool(unavailable_reason()), reason="needs a C++ compiler")

TINY = ["--preset=tiny", "--workers=0", "--batch-seconds=4", "--lr=1e-3"]


class Compiler:
    """Stands in for Inductor. It counts the blocks' calls, and can spoil them."""

    def __init__(self):
        self.calls = 0
        self.factor = 1.0
        self.most_calls = math.inf

    def __call__(self, function):
        def compiled(*arguments):
            assert not torch.is_autocast_enabled("cuda")  # or Dynamo would turn it on for good
            self.calls += 1
            if self.calls > self.most_calls:
                raise RuntimeError("No space left on device")
            return self.factor * function(*arguments)

        return compiled


@pytest.fixture
def compiler(monkeypatch):
    """Also makes four steps the least that repays compiling."""
    stand_in = Compiler()
    monkeypatch.delenv("HALFSTEP_FAST_PATHS", raising=False)
    monkeypatch.setattr(cpu_compilation, "unavailable_reason", lambda: None)
    monkeypatch.setattr(cpu_compilation, "compile_for_each_shape", stand_in)
    monkeypatch.setattr(Block, "forward", fast_paths.compilable(Block.forward.__wrapped__))
    monkeypatch.setattr(cpu_paths, "_LEAST_STEPS", 4)
    monkeypatch.setattr(cpu_paths, "_LEAST_STEPS_IN_BF16", 4)
    return stand_in


@pytest.fixture
def train(cli, tones, tmp_path):
    """Trains or resumes, and gives the run's events about fast paths."""

    def run(steps, *flags):
        out = tmp_path / "run"
        status, _, messages = cli(
            "train", "conformer", tones, *TINY, f"--steps={steps}", "--out", out, *flags
        )
        assert status == 0, messages
        return [event for event in read_jsonl(out / "events.jsonl") if "used" in event]

    return run


def test_a_long_run_takes_the_paths_and_says_so(train, compiler):
    [event] = train(4, "--precision=fp32")
    assert event["paths"] == ["fixed shapes", "compilation"]
    assert event["gradient_error"] < 1e-4
    assert compiler.calls == (1 + 4) * PRESETS["tiny"].config.layers


def test_a_short_run_takes_none_even_if_it_is_made_longer(train, compiler):
    train(3)
    assert train(8, "--accept-changes") == []
    assert not compiler.calls


@pytest.mark.parametrize(
    ("has_bf16", "precision", "compiles"),
    [(True, "auto", True), (True, "fp32", False), (False, "auto", False)],
)
def test_bf16_instructions_make_a_shorter_run_repay(
    has_bf16, precision, compiles, train, compiler, monkeypatch
):
    monkeypatch.setattr(cpu_paths, "_LEAST_STEPS_IN_BF16", 2)
    monkeypatch.setattr(Processor, "has_matmul_instructions", lambda *_: has_bf16)
    monkeypatch.setattr(precision_trial, "candidates", lambda _: ["fp32"])
    train(2, f"--precision={precision}")
    assert bool(compiler.calls) == compiles


def test_asking_for_them_too_late_is_answered(train, compiler, monkeypatch):
    train(2)
    monkeypatch.setenv("HALFSTEP_FAST_PATHS", "on")
    [event] = train(3, "--accept-changes")
    assert "only for a new run" in event["message"]
    assert not compiler.calls


def test_large_batches_take_none(train, compiler, monkeypatch):
    monkeypatch.setattr(cpu_paths, "_MOST_BATCH_SECONDS", 3)
    assert train(4) == []
    assert not compiler.calls


def test_a_recheck_compiles_nothing(train, compiler, monkeypatch):
    monkeypatch.setattr(precision_trial, "RECHECK_EVERY_STEPS", 2)
    train(4, "--precision=fp32")
    assert compiler.calls == (1 + 4) * PRESETS["tiny"].config.layers


def test_a_resumed_run_keeps_them_though_little_is_left(train, compiler):
    events = train(4)
    compiler.calls = 0
    assert train(5, "--accept-changes") == events
    assert compiler.calls == PRESETS["tiny"].config.layers


def test_only_a_narrow_conformer_gains():
    with torch.device("meta"):
        models = {name: Conformer(preset.config, classes=5) for name, preset in PRESETS.items()}
    gaining = [name for name, model in models.items() if model.gains_by_compiling_on_a_cpu]
    assert gaining == ["tiny", "small"]


@pytest.mark.parametrize(
    ("setting", "gains", "steps", "compiles"),
    [("", False, 4, False), ("on", False, 1, True), ("off", True, 4, False)],
)
def test_the_variable_overrides_the_rule(
    setting, gains, steps, compiles, train, compiler, monkeypatch
):
    monkeypatch.setenv("HALFSTEP_FAST_PATHS", setting)
    monkeypatch.setattr(Conformer, "gains_by_compiling_on_a_cpu", gains)
    assert [event["used"] for event in train(steps)] == [True] * compiles
    assert bool(compiler.calls) == compiles


def test_half_precision_adds_weight_copies(train, compiler, monkeypatch):
    monkeypatch.setattr(formats, "cpu_must_emulate", lambda precision: False)
    [event] = train(4, "--precision=bf16")
    assert event["paths"] == ["fixed shapes", "half-precision weights", "compilation"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--precision=tf32", "emulate tf32"), ("--memory-limit=1GB", "memory limit")],
)
def test_a_setting_that_rules_them_out_is_named(flag, cause, train, compiler):
    [event] = train(4, flag)
    assert cause in event["reason"]
    assert not compiler.calls


def test_a_run_goes_on_where_there_is_no_compiler(train, compiler, monkeypatch):
    train(4)
    compiler.calls = 0
    with monkeypatch.context() as without_compiler:
        without_compiler.setattr(cpu_compilation, "unavailable_reason", unavailable_reason)
        without_compiler.setenv("PATH", "")
        _, event = train(6, "--accept-changes")
    assert "no C++ compiler" in event["message"]
    assert not compiler.calls

    assert train(7, "--accept-changes")[-1]["used"]


def test_a_compilation_that_fails_later_takes_the_padding_with_it(train, compiler):
    compiler.most_calls = 3 * PRESETS["tiny"].config.layers
    _, event = train(4, "--precision=fp32")
    assert event["paths"] == ["compilation", "fixed shapes"]
    assert "No space left" in event["reason"]
    assert compiler.calls == compiler.most_calls + 1


def test_a_pin_ends_them(train, compiler, monkeypatch):
    monkeypatch.setattr(State, "adopt_numerics", lambda state, _: setattr(state, "pins", ["head"]))
    _, event = train(4, "--precision=fp32")
    assert (event["step"], event["used"]) == (1, False)
    assert "pinned module" in event["reason"]


def test_the_copy_that_a_time_limit_times_is_not_compiled(train, compiler, monkeypatch):
    monkeypatch.setenv("HALFSTEP_FAST_PATHS", "on")
    monkeypatch.setattr(time_limit, "_MOST_TIMING_SECONDS", 0)
    [event] = train(2, "--precision=fp32", "--time-limit=1h")
    assert event["used"]
    assert compiler.calls == (1 + 2) * PRESETS["tiny"].config.layers


def test_a_study_takes_them_in_no_precision(cli, tones, tmp_path, compiler, monkeypatch):
    monkeypatch.setenv("HALFSTEP_FAST_PATHS", "on")
    flags = [*TINY, "--steps=2", "--seeds=1", "--precisions", "fp32", "--out", tmp_path / "study"]
    status, _, messages = cli("study", "conformer", tones, *flags, "--test", tones)
    assert status == 0, messages
    assert not compiler.calls
    assert os.environ["HALFSTEP_FAST_PATHS"] == "on"


def test_compiled_code_that_is_wrong_is_not_used(train, compiler):
    compiler.factor = 0.5
    [event] = train(4)
    assert "the result is off" in event["reason"]
    assert compiler.calls == PRESETS["tiny"].config.layers


def test_the_masks_of_compiled_code_keep_the_mean_and_differ_by_row():
    mask = dropout._mask_by_rows(torch.empty(4, 250, 96), probability=0.2)
    assert mask.unique().tolist() == [0, 1.25]
    assert mask.mean().item() == pytest.approx(1, abs=0.01)
    assert len(mask.flatten(0, 1).unique(dim=0)) > 980


def test_a_stop_signal_spares_the_compiler():
    stops_itself = "import os, signal; os.kill(os.getpid(), signal.SIGTERM); print('spared')"
    with cpu_compilation.active():
        process = start("-c", stops_itself)
    assert "spared" in finish(process)
    finish(start("-c", stops_itself), status=-signal.SIGTERM)


@pytest.mark.slow
@needs_a_compiler
def test_compiled_dropout_has_one_mask_in_both_passes():
    layer = dropout.Dropout(0.25)
    compiled = cpu_compilation.compile_for_each_shape(lambda x: layer.after_activation("silu", x))
    x = torch.randn(64, 48, requires_grad=True)
    with cpu_compilation.active():
        output = compiled(x)
        [gradient] = torch.autograd.grad(output.sum(), x)
    is_kept = output != 0
    expected = torch.nn.functional.silu(x) * is_kept / 0.75
    assert is_kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(gradient, *torch.autograd.grad(expected.sum(), x))


def clips_of_two_lengths(folder):
    """Write an epoch of two steps, each of one shape."""
    clip_list = make_corpus(folder, 12, most_words=1)
    for number, path in enumerate(sorted(folder.glob("*.wav"))):
        samples, _ = soundfile.read(path)
        length = SAMPLE_RATE if number < 4 else SAMPLE_RATE // 2
        soundfile.write(path, np.resize(samples, length), SAMPLE_RATE)
    return clip_list


@pytest.mark.slow
@needs_a_compiler
def test_compiled_blocks_resume_to_the_same_bits_on_two_threads(tmp_path):
    clips = clips_of_two_lengths(tmp_path / "clips")
    whole = tmp_path / "whole"
    broken = tmp_path / "broken"

    def begin(run, cache):
        environment = os.environ | {
            "HALFSTEP_FAST_PATHS": "on",
            "OMP_NUM_THREADS": "2",
            "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / cache),
        }
        flags = [*TINY, "--precision=fp32", "--no-augment", "--steps=4", "--valid", clips]
        command = ["-m", "halfstep", "train", "conformer", clips, *flags, "--out", run]
        return start(*command, env=environment)

    finish(begin(whole, cache="first"))
    process = begin(broken, cache="first")
    assert wait_until(lambda: step_lines(broken), process)
    process.send_signal(signal.SIGTERM)
    finish(process, status=None)
    assert len(step_lines(broken)) < 4
    finish(begin(broken, cache="empty"))

    [event] = [event for event in read_jsonl(broken / "events.jsonl") if "used" in event]
    assert event["paths"] == ["fixed shapes", "compilation"]
    assert_same_weights(last_weights(broken), last_weights(whole))
    assert untimed_metrics(broken) == untimed_metrics(whole)
