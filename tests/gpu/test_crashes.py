"""A fast path that loses the GPU is off when the run is restarted.

One test starts this file as a script, to have a process abort.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import fake_pass_times, mlp, read_jsonl, regression, sgd, sum_loss

from halfstep import TrainingError
from halfstep.engine.step import crashes, replayed_step
from halfstep.runtime import fast_paths

SAFE = fast_paths.FastPath("the safe way")
RISKY = fast_paths.FastPath("the risky way")
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


def try_paths_on_a_cpu(monkeypatch):
    monkeypatch.setattr(fast_paths, "TRIED_ON", {"cpu"})
    fake_pass_times(monkeypatch, lambda config: 1 / (1 + len(config.paths)))


@pytest.fixture
def run(monkeypatch, tmp_path):
    """The folder of a run in which every path gains."""
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    try_paths_on_a_cpu(monkeypatch)
    return tmp_path / "run"


def raise_illegal_access():
    raise RuntimeError(ILLEGAL_ACCESS)


def train(folder, crash_step, crash=raise_illegal_access, crashes_anyway=False, steps=3):
    """Train, saving each step, and return the paths that the last pass took."""
    taken = []

    def loss_fn(model, batch):
        taken[:] = [path for path in (SAFE, RISKY) if path.is_on]
        if stepper.steps >= crash_step and (RISKY in taken or crashes_anyway):
            crash()
        return sum_loss(model, batch)

    with sgd(mlp(), loss_fn, run_dir=folder) as stepper:
        while stepper.steps < steps:
            stepper.step(regression())
            stepper.save()
    return taken


def crash_events(folder):
    return [event for event in read_jsonl(folder / "events.jsonl") if event.get("crashed")]


def test_a_crash_in_the_trial_costs_only_the_path_that_was_being_tried(run):
    with pytest.raises(TrainingError, match=r"at fault: the risky way\. Run the same command"):
        train(run, crash_step=0)
    assert train(run, crash_step=0) == [SAFE]
    [event] = crash_events(run)
    assert event["path"] == RISKY.name
    assert event["error"] == ILLEGAL_ACCESS


@pytest.mark.slow
def test_after_a_crash_in_training_its_paths_stay_off_until_the_note_is_deleted(run):
    with pytest.raises(TrainingError, match="at fault: the risky way, the safe way"):
        train(run, crash_step=2)
    assert train(run, crash_step=2) == []
    assert train(run, crash_step=2, steps=4) == []
    [event] = crash_events(run)

    [note] = (run / "crashes").iterdir()
    assert str(note) in event["message"]
    note.unlink()
    assert train(run, crash_step=9, steps=5) == [SAFE, RISKY]


@pytest.mark.slow
def test_a_crash_that_comes_back_without_the_paths_clears_them(run):
    with pytest.raises(TrainingError, match="may be at fault"):
        train(run, crash_step=2, crashes_anyway=True)
    with pytest.raises(TrainingError, match="No fast path was on"):
        train(run, crash_step=2, crashes_anyway=True)
    assert train(run, crash_step=9) == [SAFE, RISKY]


def test_a_run_that_ends_well_leaves_no_note(run):
    assert train(run, crash_step=9) == [SAFE, RISKY]
    assert not (run / "crashes").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name, paths_after", [("SIGABRT", []), ("SIGKILL", [SAFE, RISKY])])
def test_an_abort_in_a_pass_counts_as_a_crash_and_a_kill_does_not(run, name, paths_after):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, str(run), name]
    result = subprocess.run(command, env=environment, cwd=run.parent, check=False)
    assert result.returncode == -signal.Signals[name]
    assert train(run, crash_step=9) == paths_after


def test_an_abort_in_a_gans_replayed_step_counts_as_a_crash(tmp_path):
    frame = f'File "{replayed_step.__file__}", line 1 in {replayed_step.replay_step.__name__}'
    note = f'{{"paths": ["CUDA graphs"]}}\nFatal Python error: Aborted\n\n  {frame}\n'
    (tmp_path / "1-rank-0.txt").write_text(note)
    assert [crash.paths for crash in crashes.read_all(tmp_path)] == [["CUDA graphs"]]


if __name__ == "__main__":
    try_paths_on_a_cpu(pytest.MonkeyPatch())
    fatal_signal = signal.Signals[sys.argv[2]]
    train(Path(sys.argv[1]), crash_step=2, crash=lambda: signal.raise_signal(fatal_signal))
