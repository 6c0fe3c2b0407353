"""A large corpus's index: when it is used, when it is not, and the scan that fills it."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from halfstep import UsageError
from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.batching.shaped_plan import ShapedExamples
from halfstep.data.batching.unusable import Unusable
from halfstep.data.corpus import digests
from halfstep.data.corpus.index import durations, entries
from halfstep.data.corpus.index.entries import Content
from halfstep.data.corpus.index.memory import IndexedUtterances, trusts_durations
from halfstep.data.corpus.index.stored_columns import Strings
from halfstep.data.corpus.layouts import splits
from halfstep.data.features import folder as cache_folder
from halfstep.data.features import scanning
from halfstep.data.features.augment import Augment
from halfstep.data.features.cache import FeatureCache
from halfstep.data.features.filterbank import Filterbank
from halfstep.data.text.normaliser import Normaliser
from halfstep.engine.options import RunOptions
from halfstep.recipes.common import corpora, large_corpora
from halfstep.recipes.conformer.clips import Clips, collate


@pytest.fixture
def corpus(tones, tmp_path, monkeypatch):
    """A copy of the tones, which counts as large, with a cache of its own."""
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(corpora, "MANY_UTTERANCES", 10)
    return shutil.copytree(tones.parent, tmp_path / "corpus") / tones.name


def count_calls(monkeypatch, owner, name):
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


def read(source, **flags):
    return corpora.for_training(RunOptions(data=(source,), **flags), may_trust=True)


def clips_of(source, **flags):
    train, _ = read(source, **flags)
    clips = Clips(train.utterances, Normaliser(), FeatureCache(10**8), Filterbank(), (1.0, 0.9))
    clips.label(list, "characters")
    clips.leave_out_unalignable()
    return clips


def with_durations(corpus, factor=1):
    _, *lines = corpus.read_text().splitlines()
    seconds = [soundfile.info(corpus.parent / line.split(",")[0]).duration for line in lines]
    rows = [f"{line},{factor * each:.2f}" for line, each in zip(lines, seconds, strict=True)]
    corpus.write_text("\n".join(["path,text,duration", *rows]))
    return corpus


def test_an_index_gives_what_reading_does_and_spares_the_second_reading(
    corpus, monkeypatch, capsys
):
    with corpus.open("ab") as file:
        file.write(b"none.wav,do re\nclip1.wav,[noise]\nclip2.wav," + b"do " * 99 + b"\n,do\n")

    def describe():
        clips = clips_of(corpus)
        by_field = digests.of_fields(clips, reads_audio=False)
        in_worker = pickle.loads(pickle.dumps(clips))
        features = [in_worker.features.get(row, 1).tobytes() for row in in_worker.rows]
        said = capsys.readouterr().err
        utterances = list(clips.utterances)
        return (
            utterances,
            clips.problems,
            clips.identity,
            [*clips.seconds],
            by_field,
            features,
            said,
        )

    first = describe()
    readings = count_calls(monkeypatch, splits, "read_corpus")
    lookups = count_calls(monkeypatch, FeatureCache, "features_and_keys")
    normalised = count_calls(monkeypatch, Normaliser, "__call__")
    assert describe() == first
    assert not readings + lookups + normalised
    assert len(first[1]) == 3

    monkeypatch.setattr(corpora, "MANY_UTTERANCES", 1000)
    assert describe() == first
    assert readings


def edit_keeping_size_and_time(corpus, monkeypatch):
    status = corpus.stat()
    corpus.write_text(corpus.read_text().replace("do", "la"))
    os.utime(corpus, ns=(status.st_atime_ns, status.st_mtime_ns))


def flip_a_bit(corpus, monkeypatch):
    [path] = (corpus.parents[1] / "cache").glob("index/*/utterances.index")
    path.write_bytes(path.read_bytes().replace(b"clip7", b"clip6", 1))


def cut_short(corpus, monkeypatch):
    for path in (corpus.parents[1] / "cache").glob("index/*/*.index"):
        os.truncate(path, path.stat().st_size // 2)


def upgrade(corpus, monkeypatch):
    monkeypatch.setattr(entries, "_code_version", lambda: "the next")


def move_the_audio(corpus, monkeypatch):
    (corpus.parent / "wavs").mkdir()
    for path in corpus.parent.glob("*.wav"):
        path.rename(corpus.parent / "wavs" / path.name)


@pytest.mark.parametrize(
    "change", [edit_keeping_size_and_time, flip_a_bit, cut_short, upgrade, move_the_audio]
)
def test_a_stale_or_damaged_index_is_made_again(corpus, monkeypatch, change):
    corpus.write_text(corpus.read_text() + "\n" * 70_000)  # so that it is known by its content
    clips_of(corpus)
    change(corpus, monkeypatch)
    readings = count_calls(monkeypatch, splits, "read_corpus")
    indexed = clips_of(corpus)
    assert len(readings) == 1
    monkeypatch.setattr(corpora, "MANY_UTTERANCES", 1000)
    plain = clips_of(corpus)
    assert list(indexed.utterances) == plain.utterances
    assert indexed.identity == plain.identity


@pytest.mark.corpora
@pytest.mark.parametrize(
    "name",
    [
        *("an4", "speechocean", "ljspeech", "librispeech", "common_voice/en", "kaldi/piped"),
        *("kaldi/segmented", "lhotse/ami_cuts.jsonl.gz"),
    ],
)
def test_each_layout_comes_back_from_its_index_as_it_was_read(shared, monkeypatch, name):
    plain = read(shared / "data" / name)
    monkeypatch.setattr(corpora, "MANY_UTTERANCES", 1)
    read(shared / "data" / name)
    readings = count_calls(monkeypatch, splits, "read_corpus")
    indexed = read(shared / "data" / name)
    assert not readings
    assert [replace(part, utterances=list(part.utterances)) for part in indexed] == list(plain)


def test_other_flags_have_an_index_of_their_own(corpus):
    read(corpus)
    train, _ = read(corpus, columns="text=text,speaker=text")
    assert isinstance(train.utterances, IndexedUtterances)
    assert train.utterances[0].speaker == train.utterances[0].text


def test_a_folder_is_read_again_when_a_transcript_changes_or_comes(corpus, monkeypatch):
    folder = corpus.parent / "deep/down"
    folder.mkdir(parents=True)
    for path in corpus.parent.glob("*.wav"):
        path.rename(folder / path.name).with_suffix(".txt").write_text("do re")
    corpus.unlink()

    def texts():
        return sorted(u.text for part in read(corpus.parent) for u in part.utterances)

    assert texts() == ["do re"] * 40
    readings = count_calls(monkeypatch, splits, "read_corpus")
    assert texts() == ["do re"] * 40
    assert not readings
    (folder / "clip3.txt").write_text("mi")
    assert texts()[-1] == "mi"
    shutil.copy(folder / "clip3.wav", folder / "new.wav")
    (folder / "new.txt").write_text("so")
    assert texts()[-2:] == ["mi", "so"]


def test_changed_audio_is_never_served_from_the_index(corpus):
    clips = clips_of(corpus)
    path = clips.utterances[0].audio.path
    samples, rate = soundfile.read(path)
    before = clips.features.get(0)
    soundfile.write(path, samples[::-1], rate)
    assert not np.array_equal(clips.features.get(0), before)
    path.unlink()
    with pytest.raises(Unusable, match="does not exist"):
        clips.features.get(0)
    assert len(clips_of(corpus).problems) == 1
    soundfile.write(path, samples, rate)
    assert not clips_of(corpus).problems


def test_durations_are_trusted_by_the_rule_unless_they_are_absent_or_wrong(
    corpus, monkeypatch, capsys
):
    plain = corpus.read_text()
    assert not trusts_durations(read(with_durations(corpus))[0].utterances)
    monkeypatch.setattr(durations, "TRUSTED_FROM_UTTERANCES", 30)
    assert not trusts_durations(read(corpus, durations="scan")[0].utterances)
    capsys.readouterr()
    decoded = count_calls(monkeypatch, scanning, "extract")
    assert clips_of(corpus).trusts_durations
    assert not decoded
    said = capsys.readouterr().err
    assert "Column duration gives the durations" in said
    assert "--durations scan" in said

    corpus.write_text(plain)
    assert not trusts_durations(read(corpus)[0].utterances)
    assert "are listed with a duration" in capsys.readouterr().err
    assert not trusts_durations(read(with_durations(corpus, factor=2))[0].utterances)
    with pytest.raises(UsageError, match=r"sampled clips are not as listed.*--durations scan"):
        read(corpus, durations="trust")


def test_a_gpus_plan_leaves_out_a_trusted_clip_that_is_too_short_for_its_text(corpus):
    with corpus.open("a") as file:
        file.write("clip2.wav," + "do " * 99 + "\n")
    clips = clips_of(with_durations(corpus), durations="trust", valid=(corpus,))
    clips.label(lambda text: list(map(ord, text[::3])))
    clips.augment = Augment()
    examples = ShapedExamples.of(clips.as_examples(collate))
    plan = examples.plan(batch_seconds=10, seed=0, epoch=0)
    step = examples.load_usable([plan[index] for index in range(len(plan))], 0, 0, slice(None))
    assert list(step.left_out) == [40]
    assert sum(len(batch.ids) for batch in step.micro_batches) == 40
    [measured] = examples.load([np.array([40])], 0, 0)
    assert measured.label_count < 10


def test_a_trusted_corpus_validates_on_a_part_of_a_large_split(corpus, monkeypatch):
    monkeypatch.setattr(large_corpora, "_MOST_VALIDATED", 4)
    for name in ("dev.csv", "train.csv"):
        shutil.copy(corpus, corpus.with_name(name))
    with_durations(corpus.with_name("train.csv"))
    corpus.unlink()
    assert len(read(corpus.parent, durations="trust")[1].utterances) == 4
    assert len(read(corpus.parent)[1].utterances) == 40


def test_a_large_list_without_its_audio_is_refused_at_once(corpus):
    elsewhere = corpus.parents[1] / "elsewhere"
    elsewhere.mkdir()
    with pytest.raises(UsageError, match="None of the audio of the 38 training utterances"):
        read(elsewhere / shutil.copy(corpus, elsewhere))


def test_an_index_that_cannot_be_written_is_kept_in_memory(corpus, capsys):
    (corpus.parents[1] / "cache").touch()
    clips = pickle.loads(pickle.dumps(clips_of(corpus)))
    assert len(clips) == 38
    assert capsys.readouterr().err.count("Cannot write the corpus's index") == 1


def test_an_entry_is_computed_once_for_all_who_wait_and_keeps_any_string(tmp_path):
    strings = ["", "a\0b", "\udcff.wav", "日本\n語"]
    computed = []

    def compute():
        computed.append(1)
        return Content(arrays=Strings.pack("s", strings))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: entries.fetch(tmp_path / "e.index", compute), range(4)))
    assert len(computed) == 1
    for entry in found:
        column = Strings(entry, "s")
        assert list(column) == column[:] == strings


def test_a_killed_scan_goes_on_even_beyond_the_budget(corpus, monkeypatch):
    sources = [Source(path) for path in sorted(corpus.parent.glob("*.wav"))]
    monkeypatch.setattr(scanning, "_CLIPS_PER_ROUND", 16)
    monkeypatch.setattr(cache_folder, "_PUBLISH_SECONDS", 0)
    monkeypatch.setattr(cache_folder, "_PUBLISH_COST_RATIO", 0)
    load = audio.load
    with monkeypatch.context() as killed:
        killed.setattr(cache_folder.Filler, "close", lambda _: None)  # which a kill never reaches
        killed.setattr(audio, "load", lambda s, most: load(s, most) if s in sources[:32] else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            FeatureCache(0).features(sources, Filterbank())
    decoded = count_calls(monkeypatch, audio, "load")
    assert FeatureCache(0).features(sources, Filterbank()).frames.min() > 0
    assert {source for source, _ in decoded} == set(sources[32:])


@pytest.mark.parametrize("is_noted", [True, False])
def test_a_command_without_a_budget_keeps_a_larger_cache(corpus, is_noted):
    if is_noted:
        corpora.cache(RunOptions(cache_size="500GB"))
    large = cache_folder.default_folder() / "other-settings.f16"
    large.parent.mkdir(parents=True, exist_ok=True)
    large.with_suffix(".npy").touch()
    large.touch()
    os.truncate(large, 40 * 10**9)  # which takes no room
    sources = [Source(corpus.with_name("clip0.wav"))]
    corpora.cache(RunOptions()).features(sources, Filterbank())
    assert large.exists()
    corpora.cache(RunOptions(cache_size="1GB")).features(sources, Filterbank())
    assert not large.exists()
