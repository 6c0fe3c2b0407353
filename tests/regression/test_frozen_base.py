"""A stored run under LoRA, whose checkpoints leave the frozen weights to its folder ``frozen``.

Never write that run again: it represents those that users have stored.
"""

import json
import shutil

import pytest
from recorded import CASES, FORMATS, TONES, command, succeed

STORED = FORMATS / "2-frozen"
EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))
NEWEST = "step-00000004"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


def assert_scores(model, loss):
    printed = succeed("evaluate", model, TONES, "--json")
    assert json.JSONDecoder().raw_decode(printed)[0]["loss"] == pytest.approx(loss, rel=1e-3)


def test_each_checkpoint_opens_by_its_own_path_and_by_a_link(run):
    for name, loss in EXPECTED["evaluated"].items():
        assert_scores(run / "checkpoints" / name, loss)
    (run / "latest").symlink_to(run / "checkpoints" / NEWEST)
    assert_scores(run / "latest", EXPECTED["evaluated"][NEWEST])


def test_an_average_and_an_export_hold_all_weights(run, tmp_path):
    succeed("average", run, "--last=2", "--out", tmp_path / "average")
    succeed("export", run / "checkpoints" / NEWEST, "--out", tmp_path / "exported")
    shutil.rmtree(run)
    assert_scores(tmp_path / "average", EXPECTED["average"])
    assert_scores(tmp_path / "exported", EXPECTED["evaluated"][NEWEST])
    assert json.loads((tmp_path / "average/state.json").read_text())["format"] == 1


def test_its_bad_batch_fails_again(run):
    [failure] = run.glob("failures/*")
    assert command("replay", failure, "--device=cpu")[:2] == (1, EXPECTED["replay"] + "\n")


@pytest.mark.slow
def test_it_resumes_and_another_run_starts_from_it(run, tmp_path):
    assert "from step 4" in CASES["wav2vec2-lora"].resume(run, "--steps=5")
    start = ("--from", run / "checkpoints" / NEWEST, "--steps=1", "--precision=fp32")
    CASES["wav2vec2-lora"].resume(tmp_path / "next", *start)


def test_without_the_frozen_weights_each_command_names_them_and_nothing_is_moved(run, tmp_path):
    shutil.rmtree(run / "frozen")
    before = sorted(run.glob("checkpoints/*/*"))
    for words in (
        ("evaluate", run, TONES),
        ("export", run / "checkpoints" / NEWEST, "--out", tmp_path / "exported"),
        ("average", run, "--last=2", "--out", tmp_path / "average"),
        ("replay", *run.glob("failures/*")),
        ("train", "wav2vec2", TONES, "--out", run, "--steps=5", "--workers=0"),
    ):
        status, _, messages = command(*words)
        assert status == 2, words
        assert f"frozen weights in {run / 'frozen'}, but that folder is missing" in messages
    assert sorted(run.glob("checkpoints/*/*")) == before
