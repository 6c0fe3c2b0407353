"""Released runs go on under ``--shard``, and a stored sharded run opens in every command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from recorded import (
    CASES,
    FORMATS,
    MODELS,
    STORED,
    TONES,
    assert_same_curves,
    curves,
    log,
    saved_state,
    stored,
    succeed,
)

SHARDED = FORMATS / "1-sharded"
RUNS = stored("runs.json")
RESUMED = [
    ("conformer", "optimizer"),
    ("conformer", "model"),
    ("tacotron2", "model"),
    ("wav2vec2-lora", "model"),
    ("wavernn", "model"),
    ("whisper", "model"),
]
TAUGHT = ("--lora", "--steps=2", "--batch-seconds=1.4", "--max-duration=0.8", "--precision=fp32")


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A folder in which two processes have finished each released run, with its sharding."""
    folder = tmp_path_factory.mktemp("sharded")
    for name, shard in RESUMED:
        shutil.copytree(STORED / name, folder / shard / name)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    flags = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*torchrun, *flags, __file__, folder], env=environment, check=True, timeout=900)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shard"), RESUMED)
def test_a_released_run_goes_on_sharded_as_it_would_have(resumed, name, shard):
    run = resumed / shard / name
    assert_same_curves(curves(run), RUNS[name]["curves"])
    assert (run / "checkpoints/step-00000010/optimizer.rank-1.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conformer", "wav2vec2-lora", "whisper"])
def test_a_sharded_model_validates_as_it_scores_on_one_process(resumed, name, tmp_path):
    run = resumed / "model" / name
    alone = shutil.copytree(STORED / name, tmp_path / name)
    CASES[name].resume(alone)
    validated = log(run / "metrics.jsonl")[-1]
    assert "valid_loss" in validated
    assert validated == pytest.approx(log(alone / "metrics.jsonl")[-1], rel=1e-3)
    assert evaluated(run) == pytest.approx(evaluated(alone), rel=1e-3)


@pytest.mark.slow
def test_a_sharded_checkpoint_with_adapters_is_exported(resumed, tmp_path):
    checkpoint = resumed / "model/wav2vec2-lora/checkpoints/step-00000010"
    succeed("export", checkpoint, "--out", tmp_path / "exported")
    assert evaluated(tmp_path / "exported") == pytest.approx(evaluated(checkpoint), rel=1e-3)


@pytest.mark.slow
def test_whisper_learns_from_a_teacher_that_shares_its_sharded_base(resumed, tmp_path):
    train_with_a_teacher(tmp_path / "alone")
    assert_same_curves(curves(resumed / "taught"), curves(tmp_path / "alone"))


def train_with_a_teacher(run, *flags):
    start = ("--from", MODELS / "whisper", "--workers=0", "--device=cpu")
    succeed("train", "whisper", TONES, "--out", run, *start, *TAUGHT, *flags)


def evaluated(model):
    printed = succeed("evaluate", model, TONES, "--json")
    return json.JSONDecoder().raw_decode(printed)[0]["loss"]


def test_a_stored_sharded_run_opens_in_every_command(tmp_path):
    """Never write this folder again: it represents the sharded runs that users have stored."""
    run = shutil.copytree(SHARDED / "run", tmp_path / "run")
    expected = json.loads((SHARDED / "expected.json").read_text())
    for name, loss in expected["evaluated"].items():
        assert evaluated(run / "checkpoints" / name) == pytest.approx(loss, rel=1e-3)
    succeed("average", run, "--last=2", "--out", tmp_path / "average")
    assert evaluated(tmp_path / "average") == pytest.approx(expected["average"], rel=1e-3)

    # Another processor would size the micro-batches anew, and so draw other dropout masks.
    assert "from step 4" in CASES["conformer"].resume(run, "--max-duration=0.7")
    assert_same_curves(curves(run), expected["curves"])


if __name__ == "__main__":
    with mock.patch("halfstep.runtime.distributed.leave"):  # the processes train several runs
        for name, shard in RESUMED:
            run = Path(sys.argv[1], shard, name)
            # On another processor the micro-batches would be planned anew, with other dropout.
            max_duration = saved_state(STORED / name)["plan"]["max_duration"]
            CASES[name].resume(run, f"--shard={shard}", f"--max-duration={max_duration}")
        train_with_a_teacher(Path(sys.argv[1], "taught"), "--shard=model")
