"""``halfstep report``, and what has to be imported for it."""

import json
import shutil

import pytest
from pages import Page, append, make_run, step
from support import ROOT, finish, start


def test_a_comparison_ranks_runs_and_lists_only_what_differs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fast = make_run(tmp_path / "a/run", wers=(50, 20), step_seconds=0.1)
    good = make_run(tmp_path / "b/run", wers=(50, 10), step_seconds=0.2)
    append(fast / "config.json", {"recipe": "conformer", "options": {"lr": 0.1, "seed": 0}})
    append(good / "config.json", {"recipe": "conformer", "options": {"lr": 0.2, "seed": 0}})

    status, output, _ = cli("report", "a/run", "b/run", "b/run/")
    assert (status, output) == (0, "comparison.html\n")
    page = Page(tmp_path / "comparison.html")
    assert page.texts("h1") == ["b/run has the lowest word error rate: 10%, against 20% for a/run."]
    assert "a/run trained fastest, 2 times as fast as b/run." in page.verdict
    assert page.section("differences").texts("th") == ["", "a/run", "b/run"]
    assert page.section("differences").rows() == [["--lr", "0.1", "0.2"]]

    readouts = [json.loads(readout) for readout in page.values("div.plot", "data-readout")]
    [by_time] = [readout["curves"] for readout in readouts if readout["x_name"] == "second"]
    assert [curve["x"] for curve in by_time] == [[5, 10], [10, 20]]
    assert [curve["y"] for curve in by_time] == [[50, 20], [50, 10]]


def test_a_stored_run_opens_without_torch(tmp_path):
    run = shutil.copytree(ROOT / "tests/formats/1/run", tmp_path / "run")
    program = "import sys, halfstep.cli.main as m; m.main(); sys.exit('torch' in sys.modules)"
    assert finish(start("-c", program, "report", run)) == f"{run / 'report.html'}\n"
    verdict = Page(run / "report.html").verdict
    assert "Finished at step 3" in verdict
    assert "overflowed once" in verdict


WITHOUT_DRAWING = """
import sys

sys.modules["jinja2"] = None  # so that importing it fails

import torch
import halfstep
import halfstep.report.html.page
from halfstep.cli.main import main

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with halfstep.Stepper(model, optimizer, lambda m, x: m(x).mean(), run_dir=sys.argv[1]) as stepper:
    stepper.step(torch.ones(3, 2))
main(["--help"])
"""


@pytest.mark.slow
def test_only_drawing_a_page_needs_jinja(tmp_path):
    assert "report" in finish(start("-c", WITHOUT_DRAWING, tmp_path / "run"))


def test_mistakes_are_named(cli, tmp_path):
    run = make_run(tmp_path / "run")
    of_a_later_release = make_run(tmp_path / "later")
    append(of_a_later_release / "summary.json", {"format": 2})
    arguments_by_cause = {
        "Give a run folder": [],
        "does not exist": [run, tmp_path / "nowhere"],
        "is not a run folder": [tmp_path],
        "holds a model": [ROOT / "tests/formats/1-recipes/wavernn"],
        "Upgrade halfstep": [of_a_later_release],
        "is not a report": [run, "--out", run / "metrics.jsonl"],
        "is not a file": [run, "--out", tmp_path],
        "Cannot write": [run, "--out", run / "metrics.jsonl/report.html"],
    }
    for cause, arguments in arguments_by_cause.items():
        status, _, messages = cli("report", *arguments)
        assert status == 2
        assert cause in messages


def test_a_report_replaces_an_earlier_one(cli, tmp_path):
    run = make_run(tmp_path / "run")
    assert cli("report", run)[0] == 0
    append(run / "metrics.jsonl", step(101))
    assert cli("report", run)[0] == 0
    assert "Logged up to step 101" in Page(run / "report.html").verdict
