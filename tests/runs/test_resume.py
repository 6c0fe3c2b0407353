"""Kills, signals, damage and changed settings, on one process."""

import errno
import json
import resource
import shutil
import signal
import sys

import job
import pytest
import torch
from support import (
    ROOT,
    assert_same_weights,
    finish,
    last_weights,
    mean_loss,
    mlp,
    read_jsonl,
    regression,
    sgd,
    snapshot,
    start,
    untimed_metrics,
    wait_for_step,
)
from torch import nn
from torch.optim import lr_scheduler

from halfstep import Stepper, TrainingError, UsageError
from halfstep.checkpoint import bundle

FP16 = {"precision": "fp16", "steps": 16}
FP16_WITH_WORKERS = FP16 | {"loop": {"workers": 2}}


def start_job(run, **settings):
    return start(job.__file__, run, json.dumps(settings))


def steps_saved(run):
    paths = sorted(run.glob("checkpoints/step-*"))
    return [int(path.name.removeprefix("step-")) for path in paths]


def untimed_events(run):
    return [event for event in read_jsonl(run / "events.jsonl") if event["kind"] != "speed"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder of a run that nothing interrupted."""
    run = tmp_path_factory.mktemp("unbroken")
    stepper, _ = job.train(run, **FP16)
    assert stepper.pinned == {"loud"}
    assert stepper.epoch == 2
    return run


def assert_same_run(run, unbroken):
    assert_same_weights(last_weights(run), last_weights(unbroken))
    assert untimed_metrics(run) == untimed_metrics(unbroken)
    assert untimed_events(run) == untimed_events(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 7, 8])  # before any save; an epoch's last step; its first
def test_a_killed_run_resumes_bit_for_bit(tmp_path, unbroken, step):
    process = start_job(tmp_path, **FP16_WITH_WORKERS, faults={f"0/{step}": "SIGKILL"})
    finish(process, status=-signal.SIGKILL)
    job.train(tmp_path, **FP16_WITH_WORKERS)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["SIGINT", "SIGTERM", pytest.param("SIGUSR1", marks=pytest.mark.slow)]
)
def test_a_stop_signal_saves_and_leaves_cleanly(tmp_path, unbroken, name):
    process = start_job(tmp_path, **FP16_WITH_WORKERS, faults={"0/7": name})
    output = finish(process, status=128 + getattr(signal, name))
    assert f"Stopped by {name} after step 7" in output
    assert "Traceback" not in output
    assert steps_saved(tmp_path) == [3, 6, 7]
    job.train(tmp_path, **FP16_WITH_WORKERS)
    assert_same_run(tmp_path, unbroken)


def test_signal_handlers_are_put_back(tmp_path):
    before = signal.getsignal(signal.SIGINT)
    job.train(tmp_path, steps=1)
    assert signal.getsignal(signal.SIGINT) is before


def damage_file(path, damage):
    content = bytearray(path.read_bytes())
    path.unlink()
    if damage == "truncate":
        path.write_bytes(content[: len(content) // 2])
    elif damage == "flip":
        # A digit or a tensor's byte, so that the file can still be parsed.
        place = content.rfind(b"1") if path.suffix == ".json" else -2
        content[place] ^= 1
        path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json"])
@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, unbroken, name, damage):
    run = shutil.copytree(unbroken, tmp_path / "run")
    damage_file(run / "checkpoints/step-00000016" / name, damage)
    job.train(run, **FP16)
    assert_same_weights(last_weights(run), last_weights(unbroken))
    assert untimed_metrics(run) == untimed_metrics(unbroken)
    message = untimed_events(run)[-1]["message"]
    assert f"damaged ({name}" in message
    assert "step 15" in message


def test_a_run_whose_only_checkpoint_is_damaged_does_not_start_over(tmp_path):
    job.train(tmp_path, steps=2)
    (tmp_path / "checkpoints/step-00000002/state.json").write_text("")
    with pytest.raises(UsageError, match="Every checkpoint"):
        job.train(tmp_path)
    assert len(read_jsonl(tmp_path / "metrics.jsonl")) == 2


@pytest.mark.slow
def test_a_full_disk_destroys_nothing(tmp_path):
    """The system refuses large files from step 6 on."""
    job.train(tmp_path / "whole", width=128)
    run = tmp_path / "run"
    job.train(run, width=128, steps=6)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, hard_limit))
    try:
        with pytest.raises(TrainingError, match=r"could not be saved.*intact"):
            job.train(run, width=128)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert len(read_jsonl(run / "metrics.jsonl")) == 12
    assert "training goes on" in untimed_events(run)[0]["message"]
    names = sorted(path.name for path in (run / "checkpoints").iterdir())
    assert names == ["step-00000003", "step-00000006"]
    job.train(run, width=128)
    assert_same_weights(last_weights(run), last_weights(tmp_path / "whole"))


def test_log_lines_wait_out_a_full_disk(tmp_path, monkeypatch):
    stepper = sgd(mlp(), mean_loss, run_dir=tmp_path)
    stepper.step(regression())

    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "open", disk_full)
        assert stepper.step(regression()).applied
    stepper.step(regression())
    assert [line["step"] for line in read_jsonl(tmp_path / "metrics.jsonl")] == [1, 2, 3]


def test_a_kill_while_replacing_a_checkpoint_loses_nothing(tmp_path):
    job.train(tmp_path, steps=2)
    folder = tmp_path / "checkpoints"
    (folder / "step-00000002").rename(folder / ".step-00000002.old")
    (folder / ".step-00000002.partial").mkdir()
    _, data = job.train(tmp_path, steps=2)
    assert not data.read
    assert [path.name for path in folder.iterdir()] == ["step-00000002"]


def test_resuming_at_batch_100000_reads_nothing_earlier(tmp_path):
    settings = {"count": 120_000, "loop": {"batch_seconds": 2}}
    job.train(tmp_path, steps=1, **settings)
    path = tmp_path / "checkpoints/step-00000001"
    saved = bundle.read(path)
    saved.state["run"]["index"] = 100_000
    bundle.write(path, saved)
    stepper, data = job.train(tmp_path, steps=2, **settings)
    assert len(data.read) == 1
    assert stepper._run.state.index == 100_001


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"count": 29}, "training data has changed"),
        ({"lr": 0.02}, "learning rate .* was 0.01, not 0.02"),
        ({"precision": "bf16"}, "precision was fp32"),
        ({"seed": 5}, "seed was 0"),
        ({"loop": {"batch_seconds": 9}}, "batch_seconds was 8"),
    ],
)
def test_a_change_is_refused_by_name_or_applied_on_request(tmp_path, change, cause):
    job.train(tmp_path, steps=6)
    with pytest.raises(UsageError, match=cause):
        job.train(tmp_path, **change)
    stepper, _ = job.train(tmp_path, accept_changes=True, **change)
    assert stepper.steps == 12
    assert [event["kind"] for event in untimed_events(tmp_path)] == ["change"]
    assert read_jsonl(tmp_path / "metrics.jsonl")[-1]["lr"] == change.get("lr", 0.01)
    stepper, _ = job.train(tmp_path, steps=13, **change)  # it need not be accepted again
    assert stepper.steps == 13


@pytest.mark.slow
def test_a_longer_schedule_or_other_decay_is_refused_or_applied(tmp_path):
    def train(folder, steps, total=9, decay=0.0, **options):
        """Return the learning rates of the steps that were made, and the final weight decay."""
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total)
        stepper = Stepper(model, optimizer, mean_loss, "fp32", scheduler, run_dir=folder, **options)
        with stepper:
            lrs = [stepper.step(regression()).lr for _ in range(steps - stepper.steps)]
            stepper.save()
        return lrs, optimizer.param_groups[0]["weight_decay"]

    train(tmp_path / "a", steps=4)
    with pytest.raises(UsageError, match="total_steps was 9, not 20"):
        train(tmp_path / "a", steps=15, total=20)
    with pytest.raises(UsageError, match=r"weight_decay was 0\.0, not 0\.1"):
        train(tmp_path / "a", steps=5, decay=0.1)
    lrs_from_scratch, _ = train(tmp_path / "b", steps=15, total=20)
    lrs, decay = train(tmp_path / "a", steps=15, total=20, decay=0.1, accept_changes=True)
    assert lrs == lrs_from_scratch[4:]
    assert decay == 0.1


def test_another_model_is_refused_by_name(tmp_path):
    job.train(tmp_path, steps=1)
    with pytest.raises(UsageError, match=r"'first.bias' was \(16,\) and is \(8,\)"):
        job.train(tmp_path, width=8, accept_changes=True)


@pytest.mark.slow
def test_a_second_run_on_one_folder_is_refused(tmp_path):
    first = start_job(tmp_path, faults={"0/2": "hang"})
    try:
        wait_for_step(first, tmp_path, 1)
        with pytest.raises(UsageError, match="in use by another run"):
            job.train(tmp_path)
        assert len(read_jsonl(tmp_path / "metrics.jsonl")) == 1
    finally:
        first.kill()
        first.communicate()


def test_a_newer_format_is_refused_by_name(tmp_path):
    job.train(tmp_path, steps=6)
    path = tmp_path / "checkpoints/step-00000006/state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(UsageError, match="format 3, and this halfstep reads up to format 2"):
        job.train(tmp_path)
    assert steps_saved(tmp_path) == [3, 6]


def test_the_last_few_and_the_best_are_kept(tmp_path):
    with sgd(mlp(), mean_loss, run_dir=tmp_path) as stepper:
        for score in [5, 1, 4, float("nan"), 3, 3, 3, 3, 3, 3]:
            stepper.step(regression())
            stepper.save(score)
    assert steps_saved(tmp_path) == [2, 6, 7, 8, 9, 10]


def test_checkpoints_are_saved_by_the_clock(tmp_path):
    job.train(tmp_path, steps=4, loop={"save_every_steps": None, "save_every_seconds": 1e-9})
    assert steps_saved(tmp_path) == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: lr_scheduler.MultiStepLR(optimizer, milestones=[1, 4]),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
        lambda optimizer: lr_scheduler.SequentialLR(
            optimizer,
            [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 5)],
            milestones=[4],
        ),
    ],
    ids=["multi-step", "one-cycle", "sequential"],
)
def test_schedulers_tied_weights_and_a_loss_modules_parameters_resume(tmp_path, make_scheduler):
    def train(folder, steps):
        torch.manual_seed(0)
        model = mlp(nn.Linear(16, 16), nn.Linear(16, 16))
        model[2].weight = model[1].weight
        outside = nn.Linear(1, 1)
        batch = regression()
        optimizer = torch.optim.Adam([*model.parameters(), *outside.parameters()])
        scheduler = make_scheduler(optimizer)

        def loss_fn(model, batch):
            return mean_loss(nn.Sequential(model, outside), batch)

        with Stepper(model, optimizer, loss_fn, "fp32", scheduler, run_dir=folder) as stepper:
            while stepper.steps < steps:
                stepper.step(batch)
            stepper.save()
        return snapshot(model, outside), optimizer.param_groups[0]["lr"]

    train(tmp_path / "resumed", steps=3)
    assert train(tmp_path / "resumed", steps=6) == train(tmp_path / "unbroken", steps=6)


@pytest.mark.slow
def test_kills_at_random_moments_change_no_bit():
    assert "no bit differs" in finish(start(ROOT / "scripts/soak.py", "--kills=6", "--seed=1"))


@pytest.mark.slow
def test_the_engine_needs_none_of_the_commands_dependencies(tmp_path):
    blocked = ["soundfile", "soxr", "rich", "tyro", "sentencepiece", "kaldialign", "tensorboard"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked})); sys.path[:0] = {sys.path}; "
        f"import job; job.train({str(tmp_path)!r}, precision='auto'); from halfstep import *"
    )
    finish(start("-c", program))
    assert steps_saved(tmp_path)[-1] == 12
