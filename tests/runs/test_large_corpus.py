"""Training from an index, and on durations that are checked only as the clips are read."""

import json
import os
import shutil
import socket

import pytest
import soundfile
from checkpoints import save_ctc, save_whisper
from jobs import step_lines
from support import assert_same_weights, finish, last_weights, read_jsonl, start

from halfstep.data.corpus.index import durations
from halfstep.engine.run import left_out
from halfstep.recipes.common import corpora

TINY = ("--preset=tiny", "--precision=fp32", "--workers=0", "--batch-seconds=6")
CAUSES = {
    "clip3": "does not exist",
    "clip4": "damaged",
    "clip5": "its manifest says",
    "clip6": "its text needs",
}


@pytest.fixture
def manifest(tones, tmp_path):
    """A NeMo manifest of the tones, four of which are spoilt."""
    folder = shutil.copytree(tones.parent, tmp_path / "corpus")
    entries = []
    for line in tones.read_text().splitlines()[1:]:
        name, text = line.split(",")
        seconds = round(soundfile.info(folder / name).duration, 2)
        entries.append({"audio_filepath": name, "duration": seconds, "text": text})
    (folder / "clip3.wav").unlink()
    (folder / "clip4.wav").write_bytes(b"no audio" * 100)
    entries[5]["duration"] += 1
    entries[6]["text"] = "do re " * 70
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, entries)))
    (folder / "dev.jsonl").write_text(json.dumps(entries[0]))
    (folder / tones.name).unlink()
    return folder


def assert_names_the_spoilt(run, names=tuple(CAUSES)):
    named = sorted(read_jsonl(run / "left_out.jsonl"), key=lambda problem: problem["id"])
    assert [problem["id"] for problem in named] == list(names)
    for problem in named:
        assert CAUSES[problem["id"]] in problem["cause"]
        assert problem["step"] > 0
    events = [event for event in read_jsonl(run / "events.jsonl") if event["kind"] == "left_out"]
    assert len(events) == len(names)


def test_a_run_that_began_without_an_index_goes_on_from_one(cli, tones, tmp_path, monkeypatch):
    train = ("train", "conformer", tones, *TINY, "--steps=4", "--save-every-steps=2", "--out")
    assert cli(*train, tmp_path / "plain")[0] == 0
    shutil.copytree(tmp_path / "plain", tmp_path / "resumed")
    shutil.rmtree(max((tmp_path / "resumed/checkpoints").glob("step-*")))
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(corpora, "MANY_UTTERANCES", 10)
    for name in ("resumed", "indexed"):
        status, _, said = cli(*train, tmp_path / name)
        assert status == 0, said
        assert_same_weights(last_weights(tmp_path / name), last_weights(tmp_path / "plain"))
    assert list((tmp_path / "cache").glob("index/*/scan-*.index"))


@pytest.mark.slow
def test_bad_clips_are_named_as_they_are_read_and_a_resume_is_exact(
    cli, manifest, tmp_path, monkeypatch
):
    monkeypatch.setattr(corpora, "MANY_UTTERANCES", 10)
    monkeypatch.setattr(durations, "TRUSTED_FROM_UTTERANCES", 10)
    train = ("train", "conformer", manifest, *TINY, "--steps=14", "--save-every-steps=11", "--out")
    status, _, said = cli(*train, tmp_path / "whole")
    assert status == 0, said
    assert "Left out clip3" in said
    assert_names_the_spoilt(tmp_path / "whole")

    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(max((tmp_path / "resumed/checkpoints").glob("step-*")))
    monkeypatch.setattr(durations, "TRUSTED_FROM_UTTERANCES", 1000)  # the run keeps its own way
    status, _, said = cli(*train, tmp_path / "resumed", "--workers=1")
    assert status == 0, said
    assert_same_weights(last_weights(tmp_path / "resumed"), last_weights(tmp_path / "whole"))
    assert_names_the_spoilt(tmp_path / "resumed")

    monkeypatch.setattr(left_out, "_MOST_LOST_STEPS", 2)
    for path in manifest.glob("clip[1-9]*.wav"):
        path.write_bytes(b"")
    status, _, said = cli(*train, tmp_path / "whole", "--steps=40")
    assert status != 0
    assert "clips in a row cannot be used" in said


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["wav2vec2", "whisper"])
def test_fine_tuning_takes_trusted_durations(cli, manifest, tmp_path, recipe):
    if recipe == "whisper":
        save_whisper(tmp_path / "model", seconds=4)
        (manifest / "train.jsonl").write_text(
            (manifest / "train.jsonl").read_text().replace("do re " * 70, "do")
        )
    else:
        save_ctc(tmp_path / "model")
    train = ("train", recipe, manifest, "--from", tmp_path / "model", "--durations=trust")
    train += ("--precision=fp32", "--workers=0", "--batch-seconds=20", "--out", tmp_path / "run")
    train += ("--narrow",) if recipe == "whisper" else ()
    for epochs in (1, 2):
        status, _, said = cli(*train, f"--epochs={epochs}")
        assert status == 0, said
    assert_names_the_spoilt(tmp_path / "run", list(CAUSES)[: 3 if recipe == "whisper" else 4])


# Each rank lists the clips that it decodes for a scan.
_RANK = """
import os, sys
from halfstep.cli.main import main
from halfstep.data.features import scanning

extract = scanning.extract
scanning.extract = lambda source, *rest: os.write(1, b"decoded\\n") and extract(source, *rest)
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_two_hosts_divide_a_scan_and_agree_on_what_is_left_out(cli, manifest, tones, tmp_path):
    train = ("train", "conformer", manifest, *TINY, "--durations=trust", "--valid", tones)
    train += ("--epochs=1", "--max-duration=1", "--out")
    assert cli(*train, tmp_path / "one")[0] == 0

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    ranks = []
    for rank in "01":
        own = {"RANK": rank, "LOCAL_RANK": "0", "HALFSTEP_CACHE": str(tmp_path / f"cache{rank}")}
        ranks.append(start("-c", _RANK, *train, tmp_path / "two", env=job | own))
    assert [finish(rank).count("decoded\n") for rank in ranks] == [20, 20]
    assert_names_the_spoilt(tmp_path / "two")
    one, two = (step_lines(tmp_path / name) for name in ("one", "two"))
    expected = [step["audio_seconds"] for step in one]
    assert [step["audio_seconds"] for step in two] == pytest.approx(expected)
