"""The benchmark of time to accuracy, with a script that only logs WERs in place of training."""

import shutil
import sys
from dataclasses import replace

import pytest
from time_to_accuracy import curves, jobs, measure
from time_to_accuracy.curves import Point

LOGS_WERS = """
import json, pathlib, sys
out = pathlib.Path(sys.argv[-1])
out.mkdir()
lines = [{"valid_wer": 60.0}, {"loss": 1.0}, {"valid_wer": 20.0}]
(out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\\n" for line in lines))
"""

pytestmark = pytest.mark.skipif(not shutil.which("taskset"), reason="needs Linux's taskset")


def keep(folder, runner, *points):
    curves.write(curves.path_of(folder, "conformer", runner), [Point(*point) for point in points])


def results_in(folder):
    return [row.result for row in measure.measure(["conformer"], folder, keep_in=folder)]


@pytest.fixture
def job(monkeypatch):
    job = replace(jobs.JOBS["conformer"], target_wer=25, peer_learning_rates=(1, 2))
    monkeypatch.setitem(jobs.JOBS, "conformer", job)
    return job


def test_our_first_time_at_the_target_is_set_against_the_peers_fastest_run(job, tmp_path):
    slow_peer, fast_peer = job.peer_runners()
    keep(tmp_path, job.ours[0], (1, 40), (2, 25), (3, 26), (4, 10))
    keep(tmp_path, slow_peer, (10, 30), (20, 15))
    keep(tmp_path, fast_peer, (8, 24), (16, 22))

    results = results_in(tmp_path)

    assert results[0] == "2.0 min; at best 10.0%, in a run of 4.0 min"
    assert results[-1] == "0.25"
    assert (tmp_path / "time_to_accuracy.png").stat().st_size


def test_a_run_that_misses_the_target_gets_no_share(job, tmp_path):
    keep(tmp_path, job.ours[0], (1, 26))
    for peer in job.peer_runners():
        keep(tmp_path, peer, (8, 24))

    ours, *others = results_in(tmp_path)

    assert ours.startswith("never")
    assert len(others) == len(job.peer_runners())


def test_a_commands_wers_are_kept_and_its_failure_is_raised(job, monkeypatch, tmp_path):
    def run_script(script):
        ours = jobs.Runner("ours", (sys.executable, "-c", script))
        monkeypatch.setitem(jobs.JOBS, "conformer", replace(job, ours=(ours,)))
        results_in(tmp_path)
        return curves.read(curves.path_of(tmp_path, "conformer", ours))

    monkeypatch.setattr(curves, "copy_corpus", lambda _corpus, folder: (folder, folder))
    for peer in job.peer_runners():
        keep(tmp_path, peer, (8, 24))

    with pytest.raises(RuntimeError, match="ours has failed"):
        run_script("raise SystemExit(1)")
    assert [point.wer for point in run_script(LOGS_WERS)] == [60, 20]
