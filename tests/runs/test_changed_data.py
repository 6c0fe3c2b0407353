"""A resume knows its data and its starting model by content, and says what has changed."""

import json
import shutil

import numpy as np
import pytest
import soundfile
from support import ROOT, last_weights, read_jsonl

from halfstep.checkpoint import codec

FORMATS = ROOT / "tests/formats"
ON_CPU = ("--workers=0", "--device=cpu")
NEW_RUN = ("--preset=tiny", "--batch-seconds=1.4", "--precision=fp32")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with the stored runs' corpus in data/."""
    folder = tmp_path / "project"
    shutil.copytree(FORMATS / "1/data", folder / "data")
    shutil.copy(folder / "data/list.csv", folder / "data/valid.csv")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def train(cli):
    def run(*flags, recipe="conformer", data="data/list.csv", status=0):
        found, _, messages = cli("train", recipe, data, "--out=run", *ON_CPU, *flags)
        assert found == status, messages
        return messages

    return run


def events(project, kind):
    return [event for event in read_jsonl(project / "run/events.jsonl") if event["kind"] == kind]


def scored_steps(project):
    newest = max(project.glob("run/checkpoints/step-*"))
    state = json.loads((newest / "state.json").read_text())["state"]["run"]
    return [step for step, _ in codec.decode(state["scores"], {})]


def rewrite(listing, row, header="path,text"):
    """Write the list again, with ``row`` formatted from each clip's path and text."""
    rows = [line.split(",")[:2] for line in listing.read_text().splitlines()[1:]]
    lines = [row.format(path=path, text=text) for path, text in rows]
    listing.write_text("\n".join([header, *lines]), encoding="utf-8")


def move(project, monkeypatch):
    monkeypatch.chdir(project.parent)
    moved = project.rename(project.with_name("moved"))
    monkeypatch.chdir(moved)
    return moved


def test_the_reading_is_printed_logged_once_and_kept(project, train):
    rewrite(project / "data/list.csv", "{path},{text},{text} la", "path,text,other")
    assert "text=other" in train(*NEW_RUN, "--steps=1", "--columns", "text=other")
    assert "text=other" in train("--steps=2")
    [reading] = events(project, "reading")
    assert (reading["columns"]["text"], reading["unused"]) == ("other", ["text"])

    refusal = train("--steps=3", "--columns", "text=text", status=2)
    assert "transcripts differ" in refusal
    assert "was read as path=path, text=other, and now as path=path, text=text" in refusal


def test_validation_data_may_move_but_not_change(project, train, monkeypatch):
    train(*NEW_RUN, "--steps=1", "--valid", "data/valid.csv")
    project = move(project, monkeypatch)
    train("--steps=2", "--valid", "data/valid.csv")
    assert scored_steps(project) == [1, 2]

    rewrite(project / "data/valid.csv", "{path},{text} do")
    assert "validation data has changed" in train("--steps=3", status=2)
    train("--steps=3", "--accept-changes")
    assert scored_steps(project) == [3], "scores on other data must not pick the best model"
    assert [event["setting"] for event in events(project, "change")] == ["validation data"]
    train("--steps=4")


def test_other_validation_audio_of_the_same_length_is_noticed(project, train):
    shutil.copytree(project / "data", project / "held")
    train(*NEW_RUN, "--steps=1", "--valid", "held/list.csv")
    clip = next(project.glob("held/**/*.flac"))
    samples, rate = soundfile.read(clip)
    soundfile.write(clip, samples[::-1], rate)
    assert "its audio files differ" in train("--steps=2", status=2)


@pytest.mark.parametrize(
    ("recipe", "flag", "model", "other"),
    [
        ("conformer", "--from", "1/run", "1-runs/conformer"),
        pytest.param(
            "tacotron",
            "--encoder",
            "1-recipes/speaker-encoder",
            "1-runs/speaker-encoder",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_project_moves_with_its_starting_model(
    project, train, monkeypatch, recipe, flag, model, other
):
    shutil.copytree(FORMATS / model, project / "start")
    train(*NEW_RUN, "--steps=1", flag, "start", recipe=recipe)
    project = move(project, monkeypatch)
    (project / "start").rename(project / "renamed")
    assert "from step 1" in train("--steps=2", flag, "renamed", recipe=recipe)
    assert "another model" in train("--steps=3", flag, FORMATS / other, recipe=recipe, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["conformer", "tacotron2", pytest.param("wav2vec2", marks=pytest.mark.slow)]
)
def test_a_stored_run_goes_on_with_text_in_new_letters(project, train, cli, recipe):
    shutil.copytree(FORMATS / "1-runs" / recipe, project / "run")
    before = last_weights(project / "run")
    rewrite(project / "data/list.csv", "{path},{text},비 {text}", "path,text,normalized_text")
    refusal = train("--steps=6", recipe=recipe, status=2)
    assert "training data has changed (5 examples then, 5 now;" in refusal
    assert "now read as path=path, text=normalized_text" in refusal

    messages = train("--steps=6", "--accept-changes", recipe=recipe)
    assert "from step 5" in messages
    assert "Left out" not in messages
    after = last_weights(project / "run")
    grown = [key for key in before if before[key].shape != after[key].shape]
    assert grown
    for key in grown:
        np.testing.assert_allclose(after[key][: len(before[key])], before[key], atol=0.05)
    assert cli("average", "run", "--last=2", "--out=mean")[0] == 0
    train("--steps=7", recipe=recipe)


def test_a_stored_run_is_told_that_its_channels_are_now_used(project, train):
    shutil.copytree(FORMATS / "1-runs/conformer", project / "run")
    for clip in project.glob("data/**/*.flac"):
        samples, rate = soundfile.read(clip)
        soundfile.write(clip, np.stack([samples, samples / 2], axis=1), rate)
    rewrite(project / "data/list.csv", "{path},{text},A", "path,text,channel")
    assert "the channels were averaged" in train("--steps=6", status=2)
    assert "from step 5" in train("--steps=6", "--accept-changes")
    train("--steps=7")


@pytest.mark.slow
def test_a_model_of_letters_gains_the_new_ones_and_their_language_model(project, train):
    train(*NEW_RUN, "--steps=1", "--lexicon=letters", recipe="conformer-mmi")
    rewrite(project / "data/list.csv", "{path},비")
    assert "transcripts differ" in train("--steps=2", recipe="conformer-mmi", status=2)
    train("--steps=2", "--accept-changes", recipe="conformer-mmi")
    phones = json.loads((project / "run/model.json").read_text(encoding="utf-8"))["phones"]
    assert phones[-1] == "비"
    assert last_weights(project / "run")["bigram"].shape == (len(phones) + 1,) * 2
    assert "비" in next(project.glob("run/*.arpa")).read_text(encoding="utf-8")


def test_the_validation_list_of_a_users_recipe_is_known_by_its_content(project, cli, monkeypatch):
    recipe = "import support\n\ndef build(options):\n    return support.one_example_recipe()\n"
    (project / "mine.py").write_text(recipe)
    command = ("train", "mine.py:build", "--out=run", "--valid", "data/valid.csv", *ON_CPU)
    assert cli(*command, "--steps=1", "--precision=fp32")[0] == 0
    project = move(project, monkeypatch)
    assert cli(*command, "--steps=2")[0] == 0
    rewrite(project / "data/valid.csv", "{path},other")
    assert "validation data has changed (its files differ)" in cli(*command, "--steps=3")[2]
