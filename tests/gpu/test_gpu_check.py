"""``make gpu-check`` itself, on a CPU: its table, its limits, and its benchmarks' verdicts.

The benchmarks run their real steps here, but their clock is made up.
"""

import os
import subprocess
import sys
from types import SimpleNamespace

import gpu_check
import gpu_speed
import pytest
import timing
import torch
from gpu_outcome import Outcome, run_benchmark, run_test
from gpu_rig import Rig
from support import ROOT

from halfstep.engine.autotune import precision_trial
from halfstep.runtime import timers

pytestmark = pytest.mark.slow


def run_python(*arguments, **environment):
    """Run Python in the repository's root, with the import path that the tests have."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=240,
    )


def table_rows(output):
    """Parse the table into an ``Outcome`` for each ``"part: check"``."""
    lines = [line for line in output.splitlines() if line.startswith("|")]
    rows = {}
    for line in lines[2:]:
        part, check, result, finding = (cell.strip() for cell in line.strip("|").split("|"))
        rows[f"{part}: {check}"] = Outcome(result, finding)
    return rows


@pytest.fixture
def run_main(monkeypatch, capsys):
    """A function that runs the command in this process, and gives its status and its rows."""

    def run(*flags):
        monkeypatch.setattr(os, "environ", os.environ.copy())  # which the command changes
        monkeypatch.setattr(sys, "argv", ["gpu_check.py", *flags])
        with pytest.raises(SystemExit) as stop:
            gpu_check.main()
        return stop.value.code, table_rows(capsys.readouterr().out)

    return run


def test_the_table_shows_what_a_test_measured_and_why_a_benchmark_was_skipped():
    process = run_python(gpu_check.__file__, "--device=cpu", "--only", "ctc_graphs", "race_wavernn")
    assert process.returncode == 0, process.stderr
    test, race = table_rows(process.stdout).values()
    assert test.result == "pass"
    assert test.finding.startswith("gradient errors: 50 frames ")
    assert race == Outcome("skipped", "needs a GPU")


def test_when_time_runs_out_the_table_names_every_check_that_is_left():
    words = ["engine_deterministic_resume", "plain_code", "compile_conformer", "half_conformer"]
    process = run_python(gpu_check.__file__, "--device=cpu", "--minutes=1e-4", "--only", *words)
    assert process.returncode == 1
    rows = table_rows(process.stdout)
    assert list(rows) == [
        "engine: deterministic resume changes no bit",
        "paths: the conformers paths equal its reference",
        "compile: compiled blocks agree conformer",
        "half: conformer",
        "half: conformer-mmi",
    ]
    assert {outcome.result for outcome in rows.values()} == {"UNFINISHED"}
    assert rows["half: conformer"].finding.startswith("stopped after")
    assert rows["half: conformer-mmi"].finding == (
        "no time was left: run it by --only half_conformer-mmi"
    )


def test_it_fails_if_no_gpu_is_seen(run_main):
    status, rows = run_main()
    assert "sees no GPU" in status
    assert not rows


def test_without_pytest_it_fails_with_the_remedy_and_still_runs_benchmarks(run_main, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest", None)
    monkeypatch.setattr(gpu_check, "run_in_a_child", lambda *_, **__: Outcome("pass", "fast"))
    status, rows = run_main("--device=cpu", "--only", "wavernn")
    assert status == 1
    assert rows.pop("tests: all").finding.endswith("-m pip install pytest")
    assert list(rows) == ["half: wavernn", "race: wavernn"]


TESTS_THAT_END_IN_EVERY_WAY = """
import pytest

def test_passes(record_property):
    record_property("finding", "error 0")

def test_fails(record_property):
    record_property("finding", "error 1")
    assert False

def test_raises():
    raise RuntimeError("an illegal memory access")

def test_skips():
    pytest.skip("needs two GPUs")

def test_lacks_a_package():
    import an_absent_package
"""


def test_each_way_that_a_test_can_end_has_its_result_and_finding(tmp_path):
    test_file = tmp_path / "test_endings.py"
    test_file.write_text(TESTS_THAT_END_IN_EVERY_WAY)
    expected = {
        "test_passes": Outcome("pass", "error 0"),
        "test_fails": Outcome("FAIL", "error 1"),
        "test_raises": Outcome("ERROR", "RuntimeError: an illegal memory access"),
        "test_skips": Outcome("skipped", "needs two GPUs"),
        "test_lacks_a_package": Outcome("skipped", "needs an_absent_package"),
        "test_that_does_not_exist": Outcome("ERROR", "pytest ended with status 4"),
    }
    actual = {name: run_test(f"{test_file}::{name}", tmp_path) for name in expected}
    assert actual == expected


PRINT_WHAT_A_TEST_SEES = """
import os, pytest, torch

torch.set_num_threads(2)

def report():
    print(f"GPUs {os.environ['CUDA_VISIBLE_DEVICES']!r}, threads {torch.get_num_threads()}")

@pytest.mark.gpu
def test_on_a_gpu():
    report()

def test_ordinary():
    report()
"""


@pytest.mark.parametrize(
    "marker, expected", [("gpu", "GPUs '0', threads 2"), ("not gpu", "GPUs '', threads 1")]
)
def test_only_gpu_tests_see_the_gpus_and_all_threads(tmp_path, marker, expected):
    (tmp_path / "conftest.py").write_text((ROOT / "tests/conftest.py").read_text())
    (tmp_path / "test_seen.py").write_text(PRINT_WHAT_A_TEST_SEES)
    process = run_python("-m", "pytest", tmp_path, "-s", "-m", marker, CUDA_VISIBLE_DEVICES="0")
    assert expected in process.stdout


def make_up_times(monkeypatch, seconds_by_job):
    """Have the benchmarks see these seconds for their jobs, and a second for any other."""

    def time_in_turn(jobs, rounds, device):
        timing.time_in_turn(jobs, min(rounds, 1), device)
        return {name: [seconds_by_job.get(name, 1.0)] for name in jobs}

    monkeypatch.setattr(gpu_speed, "time_in_turn", time_in_turn)


@pytest.fixture
def rig(tmp_path):
    return Rig("cpu", tmp_path)


@pytest.mark.parametrize("name", [name for name in gpu_speed.BENCHMARKS if name.startswith("half")])
def test_half_precision_passes_if_every_step_applies_and_one_format_keeps_up(
    rig, monkeypatch, name
):
    make_up_times(monkeypatch, {"bf16": 2.0, "fp16": 1.02})
    finding = "fp32 1000 ms, bf16 2000 ms, fp16 1020 ms; fp16 with no fast path"
    assert run_benchmark(name, rig) == Outcome("pass", finding)


def test_half_precision_fails_if_both_formats_are_slower(rig, monkeypatch):
    make_up_times(monkeypatch, {"bf16": 1.04, "fp16": 1.1})
    assert run_benchmark("half_conformer", rig).result == "FAIL"


@pytest.mark.parametrize("seconds, result", [(1.02, "pass"), (1.04, "FAIL")])
def test_the_engine_may_add_3_percent(rig, monkeypatch, seconds, result):
    make_up_times(monkeypatch, {"halfstep": seconds})
    assert run_benchmark("engine_engine_adds_under_3_percent", rig).result == result


@pytest.mark.parametrize("bf16_seconds, result", [(0.9, "pass"), (0.8, "FAIL")])
def test_auto_may_be_15_percent_behind_the_fastest(rig, monkeypatch, bf16_seconds, result):
    # The benchmark times both, while auto has only fp32 to choose from.
    both = SimpleNamespace(candidates=lambda device: ["fp32", "bf16"])
    monkeypatch.setattr(gpu_speed, "precision_trial", both)
    monkeypatch.setattr(precision_trial, "candidates", lambda device: ["fp32"])
    make_up_times(monkeypatch, {"bf16": bf16_seconds})
    assert run_benchmark("engine_auto_precision_and_speed", rig).result == result


@pytest.mark.parametrize("timers_share, result", [(1.0, "pass"), (0.1, "FAIL")])
def test_a_phase_must_take_the_wall_time_of_its_work(rig, monkeypatch, timers_share, result):
    matmuls = []  # each takes a second
    monkeypatch.setattr(torch, "mm", lambda *operands: matmuls.append(operands))
    wall_clock = SimpleNamespace(perf_counter=lambda: len(matmuls))
    timers_clock = SimpleNamespace(perf_counter=lambda: timers_share * len(matmuls))
    monkeypatch.setattr(gpu_speed, "time", wall_clock)
    monkeypatch.setattr(timers, "time", timers_clock)
    outcome = run_benchmark("engine_phases_are_timed_on_the_device", rig)
    assert outcome == Outcome(result, f"{timers_share:.0%} of the wall time")
