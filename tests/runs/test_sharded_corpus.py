"""Training from shards: in sequence from a server, resumed, with one lost, and in a mix."""

import json
import shutil

import numpy as np
import pytest
import shard_files
from checkpoints import save_whisper
from support import assert_same_weights, finish, last_weights, read_jsonl, start

from halfstep import Examples
from halfstep.data.audio.members import member_at
from halfstep.engine.run import left_out
from halfstep.recipes import building
from halfstep.recipes.whisper.options import WhisperOptions

TINY = ("--preset=tiny", "--precision=fp32", "--batch-seconds=1.5", "--max-duration=1.5")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def clips(tones):
    return shard_files.clips_of(tones)


def succeed(cli, *arguments):
    status, out, said = cli(*arguments)
    assert status == 0, said
    return out + said


def without_last_checkpoint(run, copy):
    shutil.copytree(run, copy)
    shutil.rmtree(max((copy / "checkpoints").glob("step-*")))
    return copy


@pytest.mark.slow
def test_a_small_local_corpus_trains_to_the_same_bits_as_its_files(cli, tones, clips, tmp_path):
    folder = shard_files.write_webdataset(clips, tmp_path / "set", 4)
    for name, data in {"files": tones, "shards": folder}.items():
        succeed(cli, "train", "conformer", data, *TINY, "--steps=3", "--out", tmp_path / name)
    assert_same_weights(last_weights(tmp_path / "shards"), last_weights(tmp_path / "files"))
    assert "40 usable utterances" in succeed(cli, "check", folder)
    assert "WER" in succeed(cli, "evaluate", tmp_path / "shards", folder / "shard-000.tar")

    (folder / "shard-001.tar").unlink()
    succeed(cli, "train", "conformer", folder, "--steps=4", "--out", tmp_path / "shards")
    shutil.copy(folder / "shard-000.tar", folder / "shard-004.tar")
    status, _, said = cli("train", "conformer", folder, "--steps=5", "--out", tmp_path / "shards")
    assert status != 0
    assert "the training data has changed" in said


@pytest.mark.slow
@pytest.mark.parametrize("write", [shard_files.write_nemo, shard_files.write_parquet])
def test_a_resume_is_exact_and_asks_for_no_earlier_shard(write, cli, clips, tmp_path, monkeypatch):
    write(clips, tmp_path / "set", 10)
    shards_of_steps = []
    load_usable = Examples.load_usable

    def noting_shards(self, micro_batches, *more):
        rows = [self.dataset.rows[index] for batch in micro_batches for index in batch]
        members = [member_at(self.dataset.utterances[row].audio.path) for row in rows]
        shards_of_steps.append({member.shard.rpartition("/")[2] for member in members})
        return load_usable(self, micro_batches, *more)

    monkeypatch.setattr(Examples, "load_usable", noting_shards)
    with shard_files.serving(tmp_path) as server:
        train = ("train", "conformer", f"{server.url}/set", *TINY[:2])
        train += ("--batch-seconds=2.5", "--epochs=1", "--save-every-steps=13", "--workers=0")
        train += ("--out",)
        said = succeed(cli, *train, tmp_path / "whole")
        assert "Shards are read in sequence" in said
        config = json.loads((tmp_path / "whole/config.json").read_text())
        assert config["options"]["data"][0].startswith("http:/")

        shutil.rmtree(tmp_path / "cache/shards/data")
        server.requests.clear()
        to_come = set().union(*shards_of_steps[13:])
        resumed = without_last_checkpoint(tmp_path / "whole", tmp_path / "resumed")
        succeed(cli, *train, resumed)
        requests = list(server.requests)
        shutil.rmtree(tmp_path / "cache/shards/data")
        in_workers = without_last_checkpoint(tmp_path / "whole", tmp_path / "in-workers")
        succeed(cli, *train, in_workers, "--workers=2")
    for run in (resumed, in_workers):
        assert_same_weights(last_weights(run), last_weights(tmp_path / "whole"))
    asked_for = {request.name for request in requests}
    assert 0 < len(to_come) <= 6
    assert asked_for == to_come
    fetched = sum(request.size for request in requests)
    assert fetched < 3 * sum((tmp_path / "set" / name).stat().st_size for name in asked_for)


def test_a_shard_that_fails_in_training_is_named_and_the_rest_trains(
    cli, clips, tmp_path, monkeypatch
):
    monkeypatch.setattr(left_out, "_MOST_LOST_STEPS", 1)
    folder = shard_files.write_nemo(clips, tmp_path / "set", 2)
    (folder / "audio_1.tar").write_bytes(b"Not found")
    train = ("train", "conformer", folder, *TINY, "--durations=trust", "--steps=12")
    said = succeed(cli, *train, "--out", tmp_path / "run")
    assert said.count(f"goes on without some or all of {folder / 'audio_1.tar'}") == 1
    assert all("audio_1.tar" in row["cause"] for row in read_jsonl(tmp_path / "run/left_out.jsonl"))


@pytest.mark.slow
def test_a_mix_is_printed_resumed_exactly_and_guarded(cli, tones, clips, tmp_path):
    few = shard_files.write_nemo(clips[:6], tmp_path / "few", 2)
    train = ("train", "conformer", tones, few, *TINY, "--steps=6", "--save-every-steps=4", "--out")
    said = succeed(cli, *train, tmp_path / "whole", "--mix", 1, 3)
    assert f"25.0% {tones}" in said
    assert f"75.0% {few}" in said
    resumed = without_last_checkpoint(tmp_path / "whole", tmp_path / "resumed")
    succeed(cli, *train, resumed)
    assert_same_weights(last_weights(resumed), last_weights(tmp_path / "whole"))

    status, _, said = cli(*train, resumed, "--mix", 1, 1)
    assert status != 0
    assert "--mix was 1.0 3.0, not 1.0 1.0" in said
    said = succeed(cli, *train, resumed, "--steps=7", "--accept-changes", "--mix", 1, 1)
    assert "the mix was [0.25, 0.75], not [0.5, 0.5]" in said
    assert "1 weight(s) for 2 DATA" in cli(*train, tmp_path / "new", "--mix", 1)[2]


@pytest.mark.slow
def test_two_processes_list_a_servers_shards_and_one_goes_on(cli, tones, clips, tmp_path):
    shard_files.write_webdataset(clips, tmp_path / "set", 5)
    with shard_files.serving(tmp_path) as server:
        train = ("train", "conformer", f"{server.url}/set/shard-{{000..004}}.tar", tones, *TINY)
        train += ("--mix", 2, 1, "--durations=scan", "--cache-size=1kB", "--steps=6")
        train += ("--save-every-steps=3", "--out")
        finish(start("-m", "halfstep", *train, tmp_path / "whole", "--devices=2"))
        fetched = [request.name for request in server.requests if request.method == "GET"]
        assert sorted(fetched) == [f"shard-00{number}.tar" for number in range(5)]
        resumed = without_last_checkpoint(tmp_path / "whole", tmp_path / "resumed")
        succeed(cli, *train, resumed)
    assert_same_weights(last_weights(resumed), last_weights(tmp_path / "whole"), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["conformer-mmi", "tacotron2", "vits", "wavernn", "speaker-encoder"]
)
def test_other_recipes_take_shards(recipe, cli, voices, tmp_path):
    clips = shard_files.clips_of(voices)
    speaker_of = {clip: number % 4 for number, clip in enumerate(clips)}
    shard_files.write_webdataset(
        clips, tmp_path / "set", 4, describe=lambda c: {"txt": c.text, "spk": str(speaker_of[c])}
    )
    flags = ["--lexicon=letters"] if recipe == "conformer-mmi" else []
    with shard_files.serving(tmp_path) as server:
        train = ("train", recipe, f"{server.url}/set", "--preset=tiny", "--precision=fp32", *flags)
        succeed(cli, *train, "--steps=1", "--out", tmp_path / "run")


@pytest.mark.slow
def test_whisper_joins_only_neighbours_of_one_corpus_and_keeps_the_mix(tones, clips, tmp_path):
    folder = shard_files.write_webdataset(clips[:12], tmp_path / "set", 3)
    save_whisper(tmp_path / "whisper", seconds=4, timed=True)
    options = WhisperOptions(
        data=(tones, folder),
        mix=(1, 1),
        start_from=tmp_path / "whisper",
        replay=(tones,),
        language="en",
        no_normalise=True,
        no_forgetting_check=True,
        out=tmp_path / "run",
    )
    examples = building.build("whisper", options).data
    own = examples.dataset.own
    seconds = [0.0, 0.0]
    for index in np.concatenate(list(examples.plan(3, seed=0, epoch=0))):
        slot = examples.dataset.slots[index]
        if slot.speech is own:
            utterances = [own.clips.utterances[own.clips.rows[i]] for i in slot.windows[0].clips]
            [(corpus, _)] = {(u.corpus, str(u.audio).partition(" in ")[2]) for u in utterances}
            seconds[corpus] += examples.lengths[index]
    assert seconds[0] == pytest.approx(seconds[1], rel=0.25)
