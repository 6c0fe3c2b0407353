"""What a shell and its user do to a command: hang up, close a pipe, move a folder, run it twice."""

import json
import signal
from types import SimpleNamespace

import pytest
from support import finish, start, wait_for_step

from halfstep import UsageError
from halfstep.checkpoint.store import CheckpointStore
from halfstep.recipes.aligning.outputs import Outputs
from halfstep.recipes.exporting import comparison
from halfstep.runtime.system import files
from halfstep.runtime.system.signals import StopRequest

WRITES_A_FOLDER = """
import pathlib, sys, time
from halfstep.recipes.aligning.outputs import Outputs
from halfstep.recipes.exporting import comparison
from halfstep.runtime.system import files
with files.new_folder(pathlib.Path(sys.argv[1])) as folder:
    folder.mkdir()
    (folder / "whose").write_text("the first's")
    print("started", flush=True)
    while not pathlib.Path(sys.argv[2]).exists():
        time.sleep(0.01)
"""


def train(corpus, run, steps=100_000):
    flags = ["--preset=tiny", f"--steps={steps}", "--precision=fp32", "--workers=0"]
    flags += ["--save-every-steps=2", "--out", run]
    return start("-m", "halfstep", "train", "conformer", corpus, *flags)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP"])
def test_a_run_whose_terminal_has_gone_saves_and_stops(tones, tmp_path, name):
    number = signal.Signals[name]
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    process = train(tones, tmp_path)
    signal.signal(signal.SIGHUP, inherited)
    wait_for_step(process, tmp_path, 3)

    process.stderr.close()
    process.send_signal(number)

    assert process.wait(120) == 128 + number
    process.stdout.close()
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["state"], summary["cause"]) == ("interrupted", name)
    assert CheckpointStore(tmp_path).steps()[-1] >= 3


def test_a_hangup_stays_ignored_under_nohup():
    inherited = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    stop = StopRequest()
    try:
        with stop.listening():
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, inherited)

    assert stop.number == 0


@pytest.mark.slow
def test_a_run_whose_folder_is_moved_stops_and_resumes_from_there(tones, tmp_path):
    run = tmp_path / "run"
    moved = tmp_path / "moved"
    process = train(tones, run)
    wait_for_step(process, run, 7)

    run.rename(moved)

    assert "give the new one as --out" in finish(process, status=1)
    assert not (run / "summary.json").exists()
    saved_step = CheckpointStore(moved).steps()[-1]
    assert f"from step {saved_step}" in finish(train(tones, moved, steps=saved_step + 2))


def test_a_second_command_may_not_write_the_same_new_folder(tmp_path):
    out = tmp_path / "export"
    may_finish = tmp_path / "may_finish"
    first = start("-c", WRITES_A_FOLDER, out, may_finish)
    assert first.stdout.readline() == "started\n"

    try:
        with pytest.raises(UsageError, match="export is in use"), files.new_folder(out):
            pass
    finally:
        may_finish.touch()
        finish(first)

    assert (out / "whose").read_text() == "the first's"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["export", "may_finish"]


def test_a_list_that_is_edited_while_align_runs_is_kept(tmp_path):
    listing = tmp_path / "list.tsv"
    outputs = Outputs(listing, words_path=None)
    listing.write_text("corrected by the user")

    with pytest.raises(UsageError, match="may hold edits"):
        outputs.write()

    assert listing.read_text() == "corrected by the user"


def test_ctrl_c_in_a_consumers_import_is_not_taken_for_a_failed_export():
    def run(_samples):
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt as interrupt:
            raise ImportError("initialization failed") from interrupt

    consumer = SimpleNamespace(name="ONNX Runtime", how_to_install=None, run=run)

    with pytest.raises(KeyboardInterrupt):
        comparison.compare(consumer, SimpleNamespace(samples=[]))


@pytest.mark.slow
def test_evaluate_writes_its_errors_though_nobody_reads_its_scores(tones, tmp_path):
    finish(train(tones, tmp_path / "run", steps=2))
    errors = tmp_path / "errors.txt"
    process = start("-u", "-m", "halfstep", "evaluate", tmp_path / "run", tones, "--errors", errors)

    process.stdout.close()

    assert process.wait(120) == 128 + signal.SIGPIPE
    process.stderr.close()
    assert errors.read_text()
