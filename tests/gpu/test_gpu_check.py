"""``make gpu-check`` itself, on a CPU: its table, its limits, and its benchmarks' verdicts.

The benchmarks run their real steps here, but their clock is made up.
"""

import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import gpu_check
import gpu_races
import gpu_speed
import pytest
import timing
import torch
from gpu_outcome import Outcome, run_benchmark
from gpu_rig import Rig
from race import Epoch, Result, StartUp
from race_entries import HALFSTEP, OTHER_PRECISION
from race_processes import ChildFailed, Processes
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
    """Parse the last table into an ``Outcome`` for each ``"part: check"``."""
    last_table = output.strip().split("\n\n")[-1]
    lines = [line for line in last_table.splitlines() if line.startswith("|")]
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
    words = ["rehearsed_dtypes", "race_wavernn"]
    process = run_python(gpu_check.__file__, "--device=cpu", "--only", *words)
    assert process.returncode == 0, process.stderr
    race, test = table_rows(process.stdout).values()
    assert race == Outcome("skipped", "needs a GPU")
    assert test.result == "pass"
    assert test.finding.endswith("probes agree")


def test_a_recipe_races_its_peer_and_its_other_precision():
    process = run_python(
        gpu_check.__file__, "--device=cpu", "--rounds=1", "--only", "speed_wav2vec2"
    )
    rows = table_rows(process.stdout)
    assert "times Trainer, for a target of 2;" in rows["race: wav2vec2"].finding, process.stderr
    assert "32, for a target of 1.3;" in rows["half: wav2vec2"].finding


def test_when_time_runs_out_the_table_names_every_check_that_is_left():
    words = ["engine_deterministic_resume", "out_of_memory_splits", "half_conformer", "half_sv"]
    process = run_python(gpu_check.__file__, "--device=cpu", "--minutes=1e-4", "--only", *words)
    assert process.returncode == 1
    rows = table_rows(process.stdout)
    assert list(rows) == [
        "half: conformer",
        "engine: deterministic resume changes no bit",
        "engine: out of memory splits the step",
        "half: sv2tts-tacotron",
    ]
    assert {outcome.result for outcome in rows.values()} == {"UNFINISHED"}
    assert rows["half: conformer"].finding.startswith("stopped after")
    assert rows["engine: out of memory splits the step"].finding == (
        "no time was left: run it by --only engine_out_of_memory_splits_the_step"
    )


@pytest.mark.parametrize(
    "word, expected",
    [
        ("speed_conformer", ["race_conformer", "half_conformer"]),
        ("speed", ["race_conformer", "half_conformer", "half_conformer-mmi"]),
        ("conformer", ["conformer_speed_is_kept"]),
        ("mmi", ["half_conformer-mmi"]),
    ],
)
def test_a_name_picks_just_what_it_names_and_another_word_all_that_have_it(word, expected):
    names = ["race_conformer", "half_conformer", "half_conformer-mmi", "conformer_speed_is_kept"]
    checks = [gpu_check.Check(name, target=name) for name in names]
    assert [check.name for check in gpu_check.select(checks, [word])] == expected


def test_it_fails_if_no_gpu_is_seen(run_main):
    status, rows = run_main()
    assert "sees no GPU" in status
    assert not rows


def test_without_pytest_it_fails_with_the_remedy_and_still_runs_benchmarks(run_main, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest", None)
    status, rows = run_main("--device=cpu", "--only", "race_wavernn", "generation_takes")
    assert status == 1
    assert rows.pop("tests: all").finding.endswith("-m pip install pytest")
    assert list(rows) == ["race: wavernn", "paths: generation takes its graphs"]


TESTS_THAT_END_IN_EVERY_WAY = """
import os, pytest

def test_passes(record_property):
    record_property("finding", "error 0")

def test_fails(record_property):
    record_property("finding", "error 1")
    assert False

def test_raises():
    raise RuntimeError("an illegal memory access")

def test_crashes():
    os._exit(3)

def test_skips():
    pytest.skip("needs two GPUs")

def test_lacks_a_package():
    import an_absent_package
"""


def test_each_way_that_a_test_can_end_has_its_result_and_finding(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    test_file = tmp_path / "test_endings.py"
    test_file.write_text(TESTS_THAT_END_IN_EVERY_WAY)
    expected = {
        "test_passes": Outcome("pass", "error 0"),
        "test_fails": Outcome("FAIL", "error 1"),
        "test_raises": Outcome("ERROR", "RuntimeError: an illegal memory access"),
        "test_crashes": Outcome("ERROR", "its process ended with status 3"),
        "test_skips": Outcome("skipped", "needs two GPUs"),
        "test_lacks_a_package": Outcome("skipped", "needs an_absent_package"),
    }
    checks = [gpu_check.Check(name, f"{test_file}::{name}") for name in expected]
    actual = {}
    gpu_check.run_in_children(
        checks, "cpu", 200, lambda check, outcome: actual.update({check.name: outcome})
    )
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


def test_half_precision_passes_if_every_step_applies_and_one_format_keeps_up(rig, monkeypatch):
    make_up_times(monkeypatch, {"bf16": 2.0, "fp16": 1.02})
    finding = "fp32 1000 ms, bf16 2000 ms, fp16 1020 ms; fp16 with no fast path"
    assert run_benchmark("half_sv2tts-tacotron", rig) == Outcome("pass", finding)


def test_half_precision_fails_if_both_formats_are_slower(rig, monkeypatch):
    make_up_times(monkeypatch, {"bf16": 1.04, "fp16": 1.1})
    assert run_benchmark("half_sv2tts-tacotron", rig).result == "FAIL"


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


def conformer_race(seconds, auto="bf16", other="tf32", skipped_steps=0):
    """Make up a race in which the runners' epochs take these seconds."""
    entry = replace(gpu_races.CONTESTS["conformer"].entry, variants=[OTHER_PRECISION])
    precisions = {HALFSTEP: auto, OTHER_PRECISION: other}
    result = Result(entry)
    for runner, elapsed in zip([*precisions, *entry.peers], seconds, strict=True):
        precision = precisions.get(runner, "bf16")
        result.epochs[runner] = [Epoch(precision, 1, elapsed, 100, 0, skipped_steps=skipped_steps)]
        result.start_ups[runner] = StartUp(0, 0, 0, 0)
    return result


@pytest.mark.parametrize(
    "race, expected",
    [
        (conformer_race([1, 1.4, 3.1, 5]), ["pass", "pass"]),
        (conformer_race([1, 1.2, 5, 2.9]), ["FAIL", "FAIL"]),
        (conformer_race([1, 1.4, 5, 5], auto="tf32", other="bf16"), ["pass", "FAIL"]),
        (conformer_race([1, 1.4, 5, 5], auto="fp32"), ["pass", "FAIL"]),
        (conformer_race([1, 1.4, 5, 5], skipped_steps=1), ["FAIL", "FAIL"]),
    ],
)
def test_a_race_is_judged_by_the_fastest_peer_and_by_half_over_full_precision(race, expected):
    assert [outcome.result for outcome in gpu_races.outcomes(race).values()] == expected


def test_a_broken_peer_costs_only_its_own_row():
    race = conformer_race([1, 1.4, 5, 5])
    del race.epochs["speechbrain"]
    race.failures["speechbrain"] = "it raised"
    against_peers, half = gpu_races.outcomes(race).values()
    assert against_peers == Outcome("ERROR", "it raised")
    assert half.result == "pass"


def test_races_are_let_in_as_they_fit_and_one_that_never_does_runs_alone():
    memory = gpu_races.DeviceMemory(80, {"a": 50, "b": 40, "c": 30, "huge": 90})
    admitted = [list(memory._admitted)]
    for name in ("a", "c", "b"):
        memory.leave(name)
        admitted.append(list(memory._admitted))
    assert admitted == [["a", "c"], ["c", "b"], ["b"], ["huge"]]


CHILD_THAT_LOOKS_AT_ANOTHER = """
import pathlib, sys, time
from peers import protocol

def state_of(pid):
    return pathlib.Path(f"/proc/{pid}/stat").read_text().split()[2]

pid = protocol.next_request()["pid"]
with protocol.alone():
    while state_of(pid) != "T":
        time.sleep(0.01)
protocol.answer(saw="it paused")
sys.exit("its last words")
"""
CHILD_THAT_ANSWERS = """
import os
from peers import protocol

while protocol.next_request():
    protocol.answer(pid=os.getpid())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_others_are_paused_while_a_child_is_alone_and_go_on_afterwards():
    environment = {"PYTHONPATH": os.pathsep.join(sys.path)}
    with closing(Processes(environment, turn_seconds=20)) as processes:
        other = processes.start("other", [sys.executable, "-c", CHILD_THAT_ANSWERS])
        timed = processes.start("timed", [sys.executable, "-c", CHILD_THAT_LOOKS_AT_ANOTHER])
        first_answer = other.ask("pid")
        assert timed.ask("look", **first_answer) == {"saw": "it paused"}
        assert other.ask("pid") == first_answer
        with pytest.raises(ChildFailed, match="timed ended without an answer: its last words"):
            timed.ask("look")
