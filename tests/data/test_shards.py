"""Corpora in Parquet, Arrow and tar shards, on this machine and on a server."""

import gzip
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import shard_files
import soundfile
from shard_files import as_dataset, write_nemo, write_parquet, write_shar, write_webdataset

from halfstep import UsageError
from halfstep.data import audio
from halfstep.data.audio.source import BadShard
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.corpus.layouts.splits import CorpusReader
from halfstep.data.corpus.sharded import patterns
from halfstep.data.shards import shard
from halfstep.runtime.system import remote

CARD = """---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/train-*
  - split: test
    path: en/test-*
  - split: other
    path: en/other-*
- config_name: no
  data_files: no/*.parquet
---
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(shard, "BLOCK_BYTES", 50_000)
    monkeypatch.setattr(remote, "RETRY_SECONDS", (0, 0))


@pytest.fixture(scope="module")
def clips(tones):
    return shard_files.clips_of(tones)[:12]


@pytest.fixture
def server(tmp_path):
    with shard_files.serving(tmp_path) as started:
        yield started


@pytest.fixture
def hub(server, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", server.url)  # which HF_ENDPOINT sets at import
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    return server


def assert_holds(corpus, clips):
    assert [utterance.text for utterance in corpus.utterances] == [clip.text for clip in clips]
    for utterance, clip in zip(corpus.utterances, clips, strict=True):
        expected, _ = soundfile.read(clip.path, dtype="float32")
        np.testing.assert_allclose(audio.load(utterance.audio, 60).samples, expected, atol=4e-5)


WRITERS = {
    "Parquet": write_parquet,
    "Arrow": shard_files.write_arrow,
    "WebDataset": write_webdataset,
    "NeMo's tarred set": write_nemo,
    "Lhotse Shar": write_shar,
}


@pytest.mark.parametrize("layout", WRITERS)
def test_each_format_is_read_in_place_here_and_on_any_server(layout, clips, tmp_path, server):
    folder = WRITERS[layout](clips, tmp_path / "set", 3)
    corpus = read_corpus(folder)
    [reading] = corpus.readings
    assert (reading.layout, corpus.problems) == (layout, [])
    assert_holds(corpus, clips)

    assert_holds(read_corpus(Path(f"{server.url}/set")), clips)
    server.knows_ranges = False
    os.environ["HALFSTEP_CACHE"] += "-2"
    assert_holds(read_corpus(Path(f"{server.url}/set/")), clips)

    (folder / "notes.txt").write_text("Recorded in May.\n")
    assert len(read_corpus(folder).utterances) == len(clips)


@pytest.mark.parametrize("layout", WRITERS)
def test_a_missing_or_damaged_shard_is_named_and_the_rest_is_read(layout, clips, tmp_path):
    folder = WRITERS[layout](clips, tmp_path / "set", 4)
    shards = sorted(p for p in folder.iterdir() if p.suffix in (".tar", ".parquet", ".arrow"))
    shards[0].write_bytes(shards[0].read_bytes()[:700])
    shards[2].unlink()
    corpus = read_corpus(folder)
    named = [problem.id for problem in corpus.problems]
    usable = []
    for utterance in corpus.utterances:
        try:
            audio.load(utterance.audio, 60)
            usable.append(utterance)
        except BadShard:  # a manifest's tar is opened only now
            named.append(str(utterance.audio).partition(" in ")[2])
    assert set(named) == {str(shards[0]), str(shards[2])}
    corpus.utterances = usable
    assert_holds(corpus, clips[3:6] + clips[9:])


@pytest.mark.parametrize("form", ["path", "array"])
def test_a_table_may_hold_paths_or_samples(form, clips, tmp_path):
    assert_holds(read_corpus(write_parquet(clips, tmp_path / "parquet", 2, form=form)), clips)
    as_dataset(clips, form).save_to_disk(tmp_path / "arrow")
    assert_holds(read_corpus(tmp_path / "arrow"), clips)


def test_rows_without_audio_are_told_from_those_with(clips, tmp_path):
    import datasets

    parts = [as_dataset(clips[:2]), as_dataset(clips[2:4], "path")]
    datasets.concatenate_datasets(parts).to_parquet(tmp_path / "mixed.parquet")
    assert_holds(read_corpus(tmp_path / "mixed.parquet"), clips[:4])


def test_a_dataset_dict_keeps_its_splits_and_its_columns_are_decided_once(clips, tmp_path):
    import datasets

    def part(some):
        more = {"path": ["gone.mp3"] * len(some), "gloss": [f"a {c.text}" for c in some]}
        more |= {"speaker": [1] * len(some), "tokens": [[1, 2]] * len(some)}
        return as_dataset(some, **more).cast_column(
            "speaker", datasets.ClassLabel(names=["a", "b"])
        )

    parts = {"train": part(clips[:6]), "validation": part(clips[6:9]), "other": part(clips[9:])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "set")
    datasets.load_from_disk(tmp_path / "set").map(lambda row: row)  # leaves cache-*.arrow there
    train, dev = CorpusReader().training([tmp_path / "set"])
    assert_holds(train, clips[:6])
    assert_holds(dev, clips[6:9])
    [reading] = train.readings
    assert reading.choice == "path=audio, text=sentence, speaker=speaker"
    assert reading.unused == ("path", "gloss", "tokens")
    assert (train.utterances[0].id, train.utterances[0].speaker) == ("clip0", "b")

    chosen = read_corpus(tmp_path / "set", columns="text=gloss").select("train")
    assert chosen.utterances[0].text == f"a {clips[0].text}"
    with pytest.raises(UsageError, match="has no such column"):
        read_corpus(tmp_path / "set", columns="text=nothing")


def test_a_data_set_on_the_hub_is_read_by_name_and_config(clips, tmp_path, hub):
    repository = tmp_path / "some-owner/speech"
    for split, some in {"train": clips[:4], "test": clips[4:6], "other": clips[6:8]}.items():
        write_parquet(some, repository / "en", 2, split)
    write_parquet(clips[8:], repository / "no", 1)
    (repository / "README.md").write_text(CARD)

    with pytest.raises(UsageError, match=r"several configs.*some-owner/speech:en"):
        read_corpus(Path("some-owner/speech"))
    train, _ = CorpusReader().training([Path("some-owner/speech:en")])
    assert_holds(train, clips[:4])
    assert {request.token for request in hub.requests} == {"Bearer made-up"}
    assert_holds(read_corpus(Path("hf://datasets/some-owner/speech@main:no")), clips[8:])
    assert_holds(read_corpus(Path("hf://datasets/some-owner/speech/en/test-*")), clips[4:6])
    assert read_corpus(Path(f"{repository}:en")).splits == ["other", "test", "train"]

    with pytest.raises(UsageError, match="does not exist here, and cannot be had"):
        read_corpus(Path("some-owner/misspelt"))
    (tmp_path / "some-owner/scripted").mkdir()
    (tmp_path / "some-owner/scripted/scripted.py").write_text("raise SystemExit")
    with pytest.raises(UsageError, match="loading script, which halfstep never runs"):
        read_corpus(Path("some-owner/scripted"))
    (repository / "README.md").unlink()
    with pytest.raises(UsageError, match=r"several corpora \(en, no\)"):
        read_corpus(repository)


def test_webdataset_takes_json_patterns_and_gzip_and_unpickles_nothing(
    clips, tmp_path, monkeypatch
):
    def describe(clip):
        return {"json": {"text": clip.text, "speaker": "ann", "wav": "x.mp3"}, "pyd": {"a": 1}}

    folder = write_webdataset(clips, tmp_path, 4, ".tar.gz", describe)
    monkeypatch.setattr(pickle, "loads", None)
    corpus = read_corpus(folder / "shard-{001..002}.tar.gz")
    assert_holds(corpus, clips[3:9])
    assert corpus.readings[0].unused == ("pyd", "json.wav")
    assert corpus.utterances[0].listed_seconds == clips[3].seconds
    assert_holds(read_corpus(folder / "*3.tar.gz"), clips[9:])

    from_a_shell = [folder / f"shard-00{number}.tar.gz" for number in (0, 1, 7)]
    corpus = CorpusReader().split(from_a_shell, "all", or_all=True)
    assert len(corpus.readings) == 1
    assert [problem.id for problem in corpus.problems] == [str(from_a_shell[2])]
    assert_holds(corpus, clips[:6])


def test_a_tar_is_paired_by_names_and_read_on_after_damage(clips, tmp_path):
    files = [(f"./v1.2/take.{n}.wav", clip.path.read_bytes()) for n, clip in enumerate(clips[:3])]
    files += [(f"./v1.2/take.{n}.txt", clip.text.encode()) for n, clip in enumerate(clips[:3])]
    path = shard_files.write_tar(tmp_path / "a.tar", [*files, ("._take.0.wav", b"finder")])
    assert_holds(read_corpus(path), clips[:3])

    before = read_corpus(path).utterances[1].audio
    path.write_bytes(path.read_bytes().replace(b"take.1.wav", b"t\xffke.1.wav"))
    os.utime(path, (1, 1))
    corpus = read_corpus(path)
    assert_holds(corpus, [clips[0], clips[2]])
    assert "damaged at byte" in corpus.problems[0].cause
    with pytest.raises(BadShard, match="has changed"):
        audio.load(before, 60)

    two = [("a.clean.wav", files[0][1]), ("a.noisy.wav", files[1][1]), ("a.txt", files[4][1])]
    path = shard_files.write_tar(tmp_path / "b.tar", two)
    with pytest.raises(UsageError, match="several audio files"):
        read_corpus(path)
    assert_holds(read_corpus(path, columns="path=noisy.wav"), clips[1:2])


def tar_of(path, texts):
    """Write a WebDataset with a sample for each text. Its audio is never read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    files = [(f"{number}.wav", b"") for number in range(len(texts))]
    files += [(f"{number}.txt", text) for number, text in enumerate(texts)]
    return shard_files.write_tar(path, files)


@pytest.mark.parametrize("name", ["{split}-{number}.tar", "{split}/{number}.tar"])
def test_shards_that_a_shell_has_expanded_keep_their_splits(name, tmp_path):
    shards = [
        tar_of(tmp_path / name.format(split=split, number=number), [split.encode()])
        for split in ("test", "train", "validation")
        for number in (0, 1)
    ]
    train, dev = CorpusReader().training(shards)
    scored = CorpusReader().split(shards, "test", or_all=True)
    for corpus, split in [(train, "train"), (dev, "validation"), (scored, "test")]:
        assert [utterance.text for utterance in corpus.utterances] == [split, split]


def test_what_is_left_out_of_a_split_of_shards_is_named_with_it(tmp_path):
    tar_of(tmp_path / "train-0.tar", [b"a"])
    tar_of(tmp_path / "podcasts-0.tar", [b"b"])
    tar_of(tmp_path / "test-0.tar", ["ça".encode("utf-16"), b"caf\xe9", b"#N/A"])
    train, _ = CorpusReader().training([tmp_path])
    assert not train.problems
    assert "Not trained on, unless given as DATA of their own: podcasts." in train.readings[0].notes
    scored = CorpusReader().split([tmp_path], "test", or_all=True)
    assert [utterance.text for utterance in scored.utterances] == ["ça"]
    assert [problem.split for problem in scored.problems] == ["test", "test"]


def test_a_gzipped_tar_whose_checksum_fails_is_not_trained_on(tmp_path):
    for number in (0, 1):
        content = tar_of(tmp_path / "plain.tar", [b"shut the gate"]).read_bytes()
        packed = gzip.compress(content, compresslevel=0)
        if number:
            packed = packed.replace(b"gate", b"gaze")
        (tmp_path / f"a-{number}.tar.gz").write_bytes(packed)
    corpus = read_corpus(tmp_path / "a-{0..1}.tar.gz")
    assert [utterance.text for utterance in corpus.utterances] == ["shut the gate"]
    assert "checksum" in corpus.problems[0].cause


def test_nemo_is_read_by_its_pattern_or_an_old_manifest_and_in_segments(clips, tmp_path, server):
    folder = write_nemo(clips, tmp_path / "new", 4)
    corpus = read_corpus(Path(f"{server.url}/new/audio__OP_1..2_CL_.tar"))
    assert not [r for r in server.requests if r.method == "GET" and r.name.endswith(".tar")]
    assert_holds(corpus, clips[3:9])
    manifest = folder / "tarred_audio_manifest.json"
    both = CorpusReader().split([manifest, folder / "audio_{0..3}.tar"], "all", or_all=True)
    assert len(both.utterances) == len(clips)
    old = write_nemo(clips, tmp_path / "old", 2, numbered=False)
    assert_holds(read_corpus(old), clips)
    assert_holds(read_corpus((old / manifest.name).rename(old / "manifest.json")), clips)

    first = json.loads(manifest.read_text().splitlines()[0]) | {"offset": 0, "duration": 0.1}
    second = first | {"audio_filepath": "_data_v1_0_clip0-sub1.wav", "offset": 0.05}
    manifest.write_text(f"{json.dumps(first)}\n{json.dumps(second)}\n")
    samples, rate = audio.read(read_corpus(manifest).utterances[1].audio, 60)
    whole, _ = soundfile.read(clips[0].path, dtype="float32")
    np.testing.assert_array_equal(samples, whole[rate // 20 :][: rate // 10])


def test_lists_and_their_audio_may_be_on_a_server(clips, tmp_path, server):
    for clip in clips[:2]:
        (tmp_path / clip.path.name).write_bytes(clip.path.read_bytes())
    for name, prefix in {"there.csv": "", "here.csv": f"{server.url}/"}.items():
        rows = [f"{prefix}{clip.path.name},{clip.text}\n" for clip in clips[:2]]
        (tmp_path / name).write_text("path,text\n" + "".join(rows))
    assert_holds(read_corpus(Path(f"{server.url}/there.csv")), clips[:2])
    corpus = read_corpus(tmp_path / "here.csv")
    assert_holds(corpus, clips[:2])
    assert str(corpus.utterances[0].audio) == f"{server.url}/clip0.wav"


def test_a_failing_server_is_asked_again_and_never_taken_for_a_bad_shard(clips, tmp_path, server):
    write_nemo(clips, tmp_path / "set", 2)
    corpus = read_corpus(Path(f"{server.url}/set/tarred_audio_manifest.json"))
    server.failures = 2
    audio.load(corpus.utterances[0].audio, 60)
    server.failures = 99
    with pytest.raises(remote.Unreachable, match=r"audio_1\.tar.*503"):
        audio.load(corpus.utterances[-1].audio, 60)


def test_the_buffer_stays_within_its_size(clips, tmp_path, server, monkeypatch):
    monkeypatch.setenv("HALFSTEP_SHARD_BUFFER", "120kB")
    monkeypatch.setattr("halfstep.data.shards.buffers._FRESH_SECONDS", -1)
    write_webdataset(clips, tmp_path / "set", 1)
    assert_holds(read_corpus(Path(f"{server.url}/set/shard-000.tar")), clips)
    assert (tmp_path / "set/shard-000.tar").stat().st_size > 200_000
    assert sum(p.stat().st_size for p in (tmp_path / ".cache/shards/data").iterdir()) <= 120_000


def test_a_buffer_that_a_power_cut_has_torn_is_filled_again(clips, tmp_path, server):
    write_parquet(clips, tmp_path / "set", 1)
    write_nemo(clips, tmp_path / "nemo", 1)
    corpora = [read_corpus(Path(server.url, name)) for name in ("set", "nemo")]
    for length in (0, 1000, 0):
        for corpus in corpora:
            assert_holds(corpus, clips)
        for path in (tmp_path / ".cache/shards/data").iterdir():
            os.truncate(path, length)


def test_patterns_and_urls_survive_being_paths():
    assert patterns.expand("a-{08..10}.{x,y}")[::2] == ["a-08.x", "a-09.x", "a-10.x"]
    assert patterns.expand("a__OP_9..10_CL_.tar") == ["a_9.tar", "a_10.tar"]
    assert patterns.gaps(["t-00001-of-00003.arrow"]) == [
        f"t-0000{n}-of-00003.arrow" for n in (0, 2)
    ]
    assert patterns.gaps(["19.tar", "250.tar"]) == []
    with pytest.raises(UsageError, match="Check its numbers"):
        patterns.expand("a-{0..99999999999}.tar")
    for url in ("https://host:8/a.tar?x=1", "simplecache::s3://bucket/a", "file:///data/a.tar"):
        assert remote.url_of(remote.resolved(Path(url))) == url
