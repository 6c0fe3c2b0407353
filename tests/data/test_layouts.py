"""The layouts of other toolkits, manifests, audio folders and spreadsheets."""

import errno
import gzip
import json
import os

import openpyxl
import pytest
from corpus_files import ids_paths_and_texts, json_lines, write

from halfstep import UsageError
from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts import pipes
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.text import textfile


@pytest.fixture
def check(cli):
    """Runs ``halfstep check``. Gives (id, text, seconds, speaker, split) rows, and the problems."""

    def run(*arguments):
        listed = map(json.loads, cli("check", *arguments, "--list")[1].splitlines())
        usable = [
            (u["id"], u["text"], round(u["seconds"], 2), u["speaker"], u["split"]) for u in listed
        ]
        problems = json.loads(cli("check", *arguments, "--json")[1])["problems"]
        return usable, {problem["id"]: problem["cause"] for problem in problems}

    return run


def test_kaldi_folders_with_segments_and_splits(check, tmp_path):
    segments = "a rec 0.5 1.5\nb rec 2 -1\nc rec 9 10\nd other 0 1\ne rec 2 1\nf rec 0 1\ng rec 2 6"
    files = {
        "audio/rec.wav": 3,
        "data/train/wav.scp": "rec audio/rec.wav\r\n",
        "data/train/segments": segments,
        "data/train/text": "a one  two\nb\tthree\nc x\nd x\ne x\ng x\nh x",
        "data/train/utt2spk": "a anna",
        "data/test/wav.scp": "rec audio/rec.wav",
        "data/test/text": "rec all",
    }
    usable, problems = check(write(tmp_path, files) / "data")
    assert usable == [
        ("rec", "all", 3, None, "test"),
        ("a", "one  two", 1, "anna", "train"),
        ("b", "three", 1, None, "train"),
    ]
    causes = {
        "c": "ends before",
        "d": "wav.scp lacks",
        "e": "not after its start",
        "f": "no line",
        "g": "ends before that, at 3.00 s",
        "h": "no line",
    }
    assert problems.keys() == causes.keys()
    for name, cause in causes.items():
        assert cause in problems[name]
    samples, _ = audio.read(read_corpus(tmp_path / "data/train").utterances[0].audio, 9)
    assert samples[[0, -1]] == pytest.approx([0.05, 0.15], abs=1e-4)


@pytest.mark.parametrize(
    ("command", "channel"),
    [
        ("flac -c -d -s 'a b.wav'", None),
        ("/usr/bin/flac -cds a\\ b.wav", None),
        ('sox "a b.wav" -t wav -r 16000 -b 16 -c 1 -', None),
        ("sox -t sph 'a b.wav' -t wav - remix 2 rate -v 16k", 1),
        ("tools/sph2pipe -f wav -p -c 1 'a b.wav'", 0),
        ("ffmpeg -v 8 -i 'a b.wav' -f wav -ar 16000 -", None),
    ],
)
def test_decoding_one_file_needs_no_shell(tmp_path, command, channel):
    write(tmp_path, {"a b.wav": 1})
    assert pipes.source(command, [tmp_path]) == Source(tmp_path / "a b.wav", channel=channel)


@pytest.mark.parametrize(
    "command",
    [
        "sox a.wav -t wav - speed 0.9",
        "sox a.wav b.wav -t wav -",
        "flac -cd a.wav;true",
        "flac -cd $HOME/a.wav",
        'flac -cd "`ls`"',
        "flac -cd a.wav | sox - -t wav -",
    ],
)
def test_anything_more_than_decoding_stays_a_command(tmp_path, command):
    assert pipes.source(command, [tmp_path]).command == command


def test_commands_run_only_with_the_flag(check, tmp_path):
    scp = "a touch ran && cat a.wav |\nb cat a.wav |\nc echo broken >&2; false |"
    write(tmp_path, {"a.wav": 1, "data/wav.scp": scp, "data/text": "a one\nb two\nc three"})
    usable, problems = check(tmp_path / "data")
    assert [u[0] for u in usable] == ["b"]
    assert "--allow-commands" in problems["a"]
    assert not (tmp_path / "ran").exists()
    usable, problems = check(tmp_path / "data", "--allow-commands")
    assert [u[0] for u in usable] == ["a", "b"]
    assert "the command failed (broken)" in problems["c"]
    assert (tmp_path / "ran").exists()


def test_nemo_lines_with_offsets_and_a_wrong_length(check, tmp_path):
    manifest = json_lines(
        {"audio_filepath": "a.wav", "duration": 3.02, "text": "whole", "speaker": 7},
        {"audio_filepath": "a.wav", "offset": 1, "duration": 0.5, "text": "part"},
        {"audio_filepath": "b.wav", "duration": 9, "text": "wrong"},
        ["a.wav"],
    )
    write(tmp_path, {"a.wav": 3, "b.wav": 1, "manifest.json": manifest + '\n{"audio_filepath": "a'})
    usable, problems = check(tmp_path / "manifest.json")
    assert usable == [("a", "whole", 3, "7", None), ("a-1", "part", 0.5, None, None)]
    assert "says 9 s, but the file holds 1.00 s" in problems["b"]
    assert "not JSON" in problems[f"{tmp_path}/manifest.json line 5"]
    assert len(problems) == 3


def test_lhotse_cuts_and_pairs_of_manifests_agree(check, tmp_path):
    source = {"type": "file", "channels": [0], "source": "wav/a.wav"}
    recording = {"id": "r", "sources": [source], "duration": 3.0}
    supervision = {"id": "s", "recording_id": "r", "duration": 1.0, "text": "hi", "speaker": "x"}
    cut = {
        "id": "c",
        "start": 1,
        "recording": recording,
        "supervisions": [supervision | {"start": 0.5}],
    }
    files = {
        "wav/a.wav": 3,
        "cuts/my_cuts_dev.jsonl.gz": json_lines(cut, {"id": "mixed", "tracks": []}),
        "pairs/my_recordings_dev.jsonl.gz": json_lines(recording),
        "pairs/my_supervisions_dev.jsonl.gz": json_lines(supervision | {"start": 1.5}),
    }
    write(tmp_path, files)
    cuts = read_corpus(tmp_path / "cuts")
    pairs = read_corpus(tmp_path / "pairs")
    assert cuts.utterances == pairs.utterances
    assert cuts.utterances[0].audio.start == 1.5
    assert "mixed cut" in cuts.problems[0].cause
    assert check(tmp_path / "pairs")[0] == [("s", "hi", 1, "x", "dev")]
    (tmp_path / "pairs/my_recordings_dev.jsonl.gz").write_bytes(gzip.compress(b"{}" * 99)[:-9])
    with pytest.raises(UsageError, match="cut short"):
        read_corpus(tmp_path / "pairs")


@pytest.mark.parametrize(
    "lists",
    [
        {"metadata.csv": "file_name,transcription\ndata/test/b.wav,two\ndata/train/a.wav,one"},
        {
            "data/train/metadata.jsonl": json_lines({"file_name": "a.wav", "sentence": "one"}),
            "data/test/metadata.csv": "file_name,text\nb.wav,two",
        },
        {"data/train/a.txt": "\ufeffone\r\n", "data/test/b.lab": "two", "README.txt": "Hello"},
    ],
)
def test_audio_folders_with_a_folder_for_each_split(check, tmp_path, lists):
    write(tmp_path, {"data/train/a.wav": 1, "data/test/b.wav": 2} | lists)
    assert check(tmp_path) == ([("b", "two", 2, None, "test"), ("a", "one", 1, None, "train")], {})


def test_audio_beside_text_files_in_folders_of_speakers(check, tmp_path):
    files = {"ann/1.wav": 1, "ann/1.txt": "one\ntwo", "bo/1.WAV": 1, "bo/1.TXT": "x", "bo/2.wav": 1}
    usable, problems = check(write(tmp_path, files | {"bo/._1.wav": "macOS"}))
    assert usable == [("ann/1", "one two", 1, "ann", None), ("bo/1", "x", 1, "bo", None)]
    assert list(problems) == ["bo/2"]
    assert "has no transcript 2.txt" in problems["bo/2"]


def test_a_video_gives_way_to_the_audio_that_was_extracted_from_it(check, tmp_path):
    write(tmp_path, {"a.wav": 1, "a.txt": "one", "b.wav": 1, "b.txt": "two"})
    (tmp_path / "a.mov").write_bytes((tmp_path / "a.wav").read_bytes())
    (tmp_path / "b.wav").rename(tmp_path / "b.mov")
    usable, problems = check(tmp_path)
    assert [utterance[:2] for utterance in usable] == [("a", "one"), ("b", "two")]
    assert not problems


def test_a_workbook_with_a_title_numbers_and_a_sheet_for_each_split(check, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes, and no list"])
    sheets = {"Train": [[12, 1984.0], [], [None, "lost"]], "test": [["b", "two"]]}
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in [["Recordings of May"], [], [None, "File name", "Transcript "]]:
            sheet.append(row)
        for row in rows:
            sheet.append([None, *row])
    book.save(write(tmp_path, {"12.wav": 1, "b.wav": 2, "~$list.xlsx": "lock"}) / "list.xlsx")
    usable, problems = check(tmp_path)
    assert usable == [("12", "1984", 1, None, "train"), ("b", "two", 2, None, "test")]
    assert problems == {f"{tmp_path}/list.xlsx sheet 'Train' row 6": "it names no audio file"}
    with pytest.raises(UsageError, match="damaged, has a password"):
        read_corpus(write(tmp_path, {"list.xlsx": "path,text"}) / "list.xlsx")


@pytest.mark.parametrize(
    "table",
    [
        "path;start;end;text\na.wav;00:00:01,5;2,5;x",
        "ID,duration,wav,start,stop,wrd\nu,1.0,a.wav,12000,20000,x",
        "path,start_ms,end_ms,text\na.wav,500,1500,x",
        "path,start,end,text\ncut.wav,61.5,62.4,x",
        "path,start,end,text\ncut.mp3,0.4,1.4,x",
        "path,offset,text\na.wav,2,x",
        "path,start,end,text\na.wav,2,,x",
        "path,start,end,text\na.wav,1.0s,2000 ms,x",
        "path,start,duration,text\na.wav,0.5,1,x",
        "path,Start (ms),End (ms),text\na.wav,500,1500,x",
        "path,start,end,duration,text\na.wav,500,1500,1.0,x",
        "ID,start,stop,wav,wrd\nu,8000,16000,a.wav,x",
        "path,start,text\ncut.wav,2024-05-01 10:00,x",
    ],
)
def test_times_in_a_list_count_only_where_they_fit_the_file(check, tmp_path, table):
    write(tmp_path, {"a.wav": 3, "cut.wav": 1, "cut.mp3": 1, "list.csv": table})
    assert [u[1:3] for u in check(tmp_path / "list.csv")[0]] == [("x", 1)]


LIST_OF_A = "path,text\na.wav,one"
MANIFEST_OF_B = json_lines({"audio_filepath": "b.wav", "text": "two"})
TWO_SPLITS = [("b", "test"), ("a", "train")]


def cut_manifest(name):
    recording = {
        "sources": [{"type": "file", "channels": [0], "source": f"{name}.wav"}],
        "duration": 1,
    }
    supervision = {"id": name, "start": 0, "duration": 1, "text": "x"}
    return json_lines({"start": 0, "recording": recording, "supervisions": [supervision]})


def clip_in(folder, name):
    return {f"{folder}/{name}.wav": 1, f"{folder}/{name}.txt": "x"}


@pytest.mark.parametrize(
    ("files", "ids_and_splits", "left_out"),
    [
        (
            {"train_cuts.jsonl": cut_manifest("a"), "test_cuts.jsonl": cut_manifest("b")},
            TWO_SPLITS,
            [],
        ),
        ({"train.csv": LIST_OF_A, "test.jsonl": MANIFEST_OF_B, "train.wav": 1}, TWO_SPLITS, []),
        (
            {"train.txt": "a.wav|one", "train_config.json": json_lines({"lr": 1})},
            [("a", "train")],
            [],
        ),
        ({"metadata.csv": "path,text\nval/a.wav,one", "val/a.wav": 1}, [("a", None)], []),
        (
            clip_in("train", "a") | clip_in("test", "b") | clip_in("more", "c"),
            TWO_SPLITS,
            ["a.wav", "b.wav", "more"],
        ),
        (clip_in("ann", "c") | clip_in("val", "d"), [("c", None), ("d", None)], ["a", "b"]),
    ],
)
def test_stray_files_and_folders_hide_nothing(tmp_path, files, ids_and_splits, left_out):
    corpus = read_corpus(write(tmp_path, {"a.wav": 1, "b.wav": 1} | files))
    assert [(u.id, u.split) for u in corpus.utterances] == ids_and_splits
    assert [problem.id.rpartition("/")[2] for problem in corpus.problems] == left_out


def test_a_segment_without_its_start_is_named(tmp_path):
    rows = "path,start,end,text\na.wav,\uff10\uff0e\uff15,1,x\na.wav,,2,y"
    corpus = read_corpus(write(tmp_path, {"a.wav": 3, "list.csv": rows}))
    assert [u.audio.start for u in corpus.utterances] == [0.5]
    assert corpus.problems[0].cause == "its start is empty"


def test_paths_of_another_machine_and_extra_fields(tmp_path):
    rows = "C:\\x\\ann\\a.wav|hello there|p225\nC:\\x\\bo\\a.wav|yes|p226\nDUMMY/a.wav|no|7"
    corpus = read_corpus(
        write(tmp_path, {"ann/a.wav": 1, "a.wav": 1, "list.txt": rows}) / "list.txt"
    )
    assert [u.text for u in corpus.utterances] == ["hello there", "yes", "no"]
    ann, bo, dummy = (u.audio.path for u in corpus.utterances)
    assert ann == tmp_path / "ann/a.wav"
    assert not bo.is_file()
    assert dummy == tmp_path / "a.wav"


def test_limits_hold_for_what_a_file_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr(textfile, "MAX_BYTES", 10_000)
    write(tmp_path, {"list.jsonl.gz": " " * 20_000})
    book = openpyxl.Workbook()
    book.active.append(["x" * 20_000])
    book.save(tmp_path / "list.xlsx")
    for name in ("list.jsonl.gz", "list.xlsx"):
        assert (tmp_path / name).stat().st_size < 10_000
        with pytest.raises(UsageError, match="over the limit"):
            read_corpus(tmp_path / name)


def test_check_finds_overlap_and_is_cached(cli, tmp_path, monkeypatch):
    rows = "path,text,speaker,split\na.wav,One!,ann,train\nb.wav,té,bo,train\ncopy.wav,one,ann,test"
    write(tmp_path, {"a.wav": 1, "b.wav": 2, "copy.wav": 1, "list.csv": rows})
    summary = json.loads(cli("check", tmp_path, "--json")[1])
    shared = {"splits": ["train", "test"], "recordings": 1, "speakers": 1, "texts": 1}
    assert summary["overlap"] == [shared]
    assert "".join(summary["characters"]) == "!Oenoté"
    assert summary["lengths"]["max"] == 2
    assert summary["splits"]["train"]["seconds"] == 3
    monkeypatch.setattr(audio, "read", None)
    assert "test shares with train: 1 recordings" in cli("check", tmp_path)[1]


@pytest.mark.corpora
@pytest.mark.parametrize(
    ("source", "like"),
    [
        ("kaldi/plain", "librispeech"),
        ("kaldi/piped", "librispeech"),
        ("lhotse/librispeech_cuts_test-other.jsonl.gz", "librispeech"),
        ("lhotse/librispeech_recordings_test-other.jsonl.gz", "librispeech"),
        ("lhotse/ami_cuts.jsonl.gz", "kaldi/segmented"),
        ("lhotse/ami_cuts_trimmed.jsonl.gz", "kaldi/segmented"),
        ("common_voice", "common_voice/en/validated.tsv"),
    ],
)
def test_real_manifests_of_the_same_audio_agree(check, shared, source, like):
    usable, problems = check(shared / "data" / source)
    expected, _ = check(shared / "data" / like)
    assert usable
    assert not problems
    assert sorted(row[:4] for row in usable) == sorted(row[:4] for row in expected)  # but the split


def test_sphinx_pairs_lines_by_id(tmp_path):
    files = {
        "etc/x_train.fileids": "s1/a\ns1/b\ns2/c\n",
        "etc/x_train.transcription": "<s> GO (2) ON </s> (c)\n<s> ++UM++ YES </s> (a)\nNO ID\n",
        "wav/s1/a.flac": "",
        "wav/s2/c.sph": "",
    }
    corpus = read_corpus(write(tmp_path, files))
    assert ids_paths_and_texts(corpus, tmp_path) == [
        ("a", "wav/s1/a.flac", "YES"),
        ("c", "wav/s2/c.sph", "GO (2) ON"),
    ]
    assert [u.speaker for u in corpus.utterances] == ["s1", "s2"]
    assert len(corpus.problems) == 2


@pytest.mark.corpora
@pytest.mark.parametrize(
    ("name", "count", "speakers"),
    [
        ("an4", 1078, 84),
        ("ljspeech", 32, 0),
        ("ljspeech_wav", 3, 0),
        ("asterisk_en", 540, 0),
        ("librispeech", 9, 3),
        ("common_voice/en", 6, 6),
    ],
)
def test_real_corpora_give_all_their_utterances_and_speakers(shared, name, count, speakers):
    corpus = read_corpus(shared / "data" / name)
    assert len(corpus.utterances) == count
    assert not corpus.problems
    assert len({u.speaker for u in corpus.utterances} - {None}) == speakers
    for utterance in corpus.utterances:
        assert utterance.audio.path.is_file()
        assert utterance.text
        assert "<s>" not in utterance.text


def test_a_folder_that_cannot_be_read_is_named_unless_it_is_the_disks_own(tmp_path, monkeypatch):
    write(tmp_path, dict.fromkeys(["ann/1.wav", "bob/1.wav", "lost+found/2.wav"], ""))
    scandir = os.scandir

    def guarded(path):
        if str(path).endswith(("bob", "lost+found")):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", guarded)
        corpus = read_corpus(tmp_path, needs_text=False)
    assert [u.audio.path for u in corpus.utterances] == [tmp_path / "ann/1.wav"]
    [problem] = corpus.problems
    assert problem.id == str(tmp_path / "bob")
    assert "Permission denied" in problem.cause


def test_a_transcript_may_be_named_after_the_whole_name_of_its_audio(tmp_path):
    corpus = read_corpus(write(tmp_path, {"a.wav": 1, "a.wav.txt": "Shut the gate."}))
    assert ids_paths_and_texts(corpus, tmp_path) == [("a", "a.wav", "Shut the gate.")]


def test_a_negative_channel_of_a_kaldi_segment_is_named(tmp_path):
    segments = "a rec 0 1 -1\nb rec 0 1 1"
    write(tmp_path, {"wav.scp": "rec rec.wav", "text": "a x\nb y", "segments": segments})
    corpus = read_corpus(tmp_path)
    assert [(u.id, u.audio.channel) for u in corpus.utterances] == [("b", 1)]
    assert "channel -1" in corpus.problems[0].cause
