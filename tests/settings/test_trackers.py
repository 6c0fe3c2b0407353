"""``--tracker``, against stores in a temporary folder. Nothing is sent anywhere."""

import json
import os
import signal
import struct
import subprocess
import sys

import pytest
from expect import refusal, succeed
from filelock import FileLock
from support import finish, read_jsonl, start

from halfstep.logs.trackers import tracking
from halfstep.logs.trackers.forwarding import Forwarder
from halfstep.logs.trackers.tracker import State

RUN = ("--steps", 12, "--validate-every-steps", 4)


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_")):
            monkeypatch.delenv(name)
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DISABLE_GIT": "true",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    for kind in ("CONFIG", "CACHE", "DATA"):
        settings[f"WANDB_{kind}_DIR"] = str(tmp_path / "wandb-home")
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


class Recorder:
    """A tracker that keeps what it is given."""

    def __init__(self):
        self.calls = []

    def log_points(self, points):
        self.calls += [(point.position.step, point.values) for point in points]

    def log_samples(self, step, paths):
        self.calls.append((step, [path.name for path in paths]))

    def log_events(self, events):
        self.events = events


def write_log(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_replayed_steps_are_sent_once_and_those_after_a_rollback_again(tmp_path):
    tracker = Recorder()
    state_path = tmp_path / "state.json"
    steps = [{"step": step, "loss": step / 10} for step in (1, 2, 3)]
    write_log(tmp_path / "metrics.jsonl", *steps[:2])
    Forwarder(tmp_path, tracker, State(), state_path).send(has_ended=True)

    forwarder = Forwarder(tmp_path, tracker, State.read(state_path), state_path)
    validation = {"step": 2, "valid_wer": 50, "valid_loss": None}
    write_log(tmp_path / "metrics.jsonl", *steps[:2], validation)
    forwarder.send(has_ended=False)
    (tmp_path / "samples/step-00000002").mkdir(parents=True)
    (tmp_path / "samples/step-00000002/one.png").touch()
    write_log(tmp_path / "metrics.jsonl", *steps[:2], validation, steps[2])
    forwarder.send(has_ended=False)

    write_log(tmp_path / "metrics.jsonl", steps[0], {"step": 2, "parts": {"ctc": 7}})
    write_log(tmp_path / "events.jsonl", {"step": 4, "kind": "divergence", "rolled_back_to": 1})
    forwarder.send(has_ended=True)
    assert tracker.calls == [
        (1, {"train/loss": 0.1}),
        (2, {"train/loss": 0.2}),
        (2, {"valid/wer": 50}),
        (2, ["one.png"]),
        (3, {"train/loss": 0.3}),
        (2, {"parts/ctc": 7}),
    ]
    assert tracker.events[0]["kind"] == "divergence"


def kill_and_resume(cli, toy, run, tracker):
    """Kill a run two steps after its last checkpoint, and resume it. Give its losses by step."""
    words = toy("run", *RUN, "--tracker", tracker, recipe="with_samples")
    killed = start("-m", "halfstep", *words, env=os.environ | {"KILL_AT": "10"})
    finish(killed, status=-signal.SIGKILL)
    _, messages = succeed(cli, *toy("run", recipe="with_samples"))
    assert f"Logging to {tracker}" in messages
    with FileLock(run / f"tracker/{tracker}.lock"):
        lines = read_jsonl(run / "metrics.jsonl")
    return [(line["step"], line["loss"]) for line in lines if "loss" in line]


@pytest.mark.slow
def test_mlflow_has_one_run_with_each_step_once_and_its_report(cli, toy, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    losses = kill_and_resume(cli, toy, tmp_path / "run", "mlflow")

    client = mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    [run] = client.search_runs([client.get_experiment_by_name("halfstep").experiment_id])

    def curve(name):
        return [(one.step, one.value) for one in client.get_metric_history(run.info.run_id, name)]

    assert curve("train/loss") == losses
    assert [step for step, _ in curve("valid/loss")] == [4, 8, 12]
    assert run.info.status == "FINISHED" and "best/loss" in run.data.metrics
    assert run.data.params["weight_decay"] == "0.02"
    assert len(client.list_artifacts(run.info.run_id, "samples")) == 3


def wandb_records(path):
    """Read an offline run's file: blocks of 32 kB, with records in chunks that have a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    position = 7
    record = b""
    while position + 7 <= len(content):
        if -position % 32768 in range(1, 7):  # too little of the block is left for a header
            position += -position % 32768
            continue
        _checksum, length, kind = struct.unpack_from("<IHB", content, position)
        record += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last chunk
            yield Record.FromString(record)
            record = b""


@pytest.mark.slow
def test_wandb_has_one_run_with_each_step_once_and_its_report(cli, toy, tmp_path):
    pytest.importorskip("wandb")
    losses = kill_and_resume(cli, toy, tmp_path / "run", "wandb")

    paths = sorted((tmp_path / "run/tracker/wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in paths}) == 1
    records = [record for path in paths for record in wandb_records(path)]
    rows = [
        {
            ".".join(item.nested_key) or item.key: json.loads(item.value_json)
            for item in history.item
        }
        for history in (record.history for record in records if record.HasField("history"))
    ]
    assert [(row["_step"], row["train/loss"]) for row in rows] == losses
    assert [row["step"] for row in rows if "valid/loss" in row] == [4, 8, 12]
    assert sum(any(key.startswith("audio/hum") for key in row) for row in rows) == 3
    assert "weight_decay" in [item.key for record in records for item in record.config.update]


@pytest.fixture
def fake_wandb(tmp_path, monkeypatch):
    """Makes a package named wandb of the given source."""

    def install(source):
        (tmp_path / "packages/wandb").mkdir(parents=True)
        (tmp_path / "packages/wandb/__init__.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "packages")

    return install


def test_a_tracker_that_fails_costs_only_a_warning(cli, toy, fake_wandb):
    fake_wandb("raise ConnectionError('no route')")
    _, messages = succeed(cli, *toy("run", *RUN, "--tracker", "wandb"))
    assert messages.count("Cannot log to wandb (ConnectionError: no route)") == 1


def test_a_tracker_that_hangs_does_not_hold_the_run(cli, toy, fake_wandb, monkeypatch):
    fake_wandb("import time; time.sleep(100)")
    monkeypatch.setattr(tracking, "_WAIT_AT_THE_END_SECONDS", 0.1)
    processes = []
    popen = subprocess.Popen

    def start_and_note(*arguments, **settings):
        processes.append(popen(*arguments, **settings))
        return processes[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_note)
    try:
        _, messages = succeed(cli, *toy("run", *RUN, "--tracker", "wandb"))
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert "has not taken everything yet" in messages


def test_a_missing_package_is_refused_at_once(cli, toy, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "pip install mlflow-skinny" in refusal(cli, *toy("run", "--tracker", "mlflow"))
