"""Never write these folders again: they stand for every unfinished run that users have stored."""

import html
import re
import shutil

import pytest
from recorded import (
    CASES,
    SAVED_STEP,
    STORED,
    assert_same_curves,
    command,
    curves,
    events,
    saved_state,
    stored,
    succeed,
)

RUNS = stored("runs.json")


def copy_of(name, folder):
    return shutil.copytree(STORED / name, folder / "run")


def report_text(run):
    succeed("report", run)
    page = (run / "report.html").read_text(encoding="utf-8")
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


@pytest.mark.parametrize("name", [name for name in RUNS if name in CASES])
def test_a_stored_run_goes_on_as_it_would_have(name, tmp_path):
    run = copy_of(name, tmp_path)
    assert f"from step {SAVED_STEP}" in CASES[name].resume(run)
    assert_same_curves(curves(run), RUNS[name]["curves"])


def test_a_stored_fp16_run_keeps_its_pins_and_its_loss_scale(tmp_path):
    run = copy_of("pinned", tmp_path)
    before = saved_state(run)
    pinnings = events(run, "precision")
    CASES["conformer"].resume(run)
    after = saved_state(run)
    assert after["step"] > before["step"]
    assert after["precision"] == "fp16"
    assert after["pins"] == RUNS["pinned"]["pins"]
    assert after["scale"] <= before["scale"]
    assert events(run, "precision") == pinnings, "the pins were lost, and found again"
    assert_same_curves(curves(run), RUNS["pinned"]["curves"], loss=2e-3, grad_norm=2e-2)


@pytest.mark.parametrize("name", [name for name in RUNS if "replay" in RUNS[name]])
def test_a_stored_bad_batch_fails_again_on_the_same_example(name, tmp_path):
    [failure] = copy_of(name, tmp_path).glob("failures/step-*")
    status, out, messages = command("replay", failure, "--device=cpu")
    assert out.strip() == RUNS[name]["replay"], messages
    assert status == 1


def test_the_report_of_a_stored_run_states_the_figures_of_its_trial(tmp_path):
    run = copy_of("pinned", tmp_path)
    [trial] = events(run, "trial")
    products, _, passes = trial["message"].partition("run at")[2].partition("GFLOP/s")
    rates = [f"{rate} GFLOP/s" for rate in re.findall(r" (\d+)\b", products)]
    times = re.findall(r"\d+ ms", passes)
    shares = re.findall(r"[\d.]+%", passes)
    assert [len(rates), len(times), len(shares)] == [3, 2, 2]
    beside_the_message = report_text(run).replace(trial["message"], "")
    for figure in (*rates, *times, *shares):
        assert f" {figure}" in beside_the_message


def test_the_report_of_a_stored_run_names_its_pins(tmp_path):
    run = copy_of("pinned", tmp_path)
    [pinning] = events(run, "precision")
    section = report_text(run).partition("Pinned to fp32")[2]
    assert f"{pinning['module']} step {pinning['step']}" in section
