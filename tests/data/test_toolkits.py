"""Other toolkits' layouts, and spreadsheets."""

import gzip
import json

import numpy as np
import openpyxl
import pytest
import soundfile

from halfstep import UsageError
from halfstep.data import audio
from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts import pipes
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.text import textfile


def write(folder, files):
    """Text as it is, and a number as a rising ramp of that many seconds."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_bytes(gzip.compress(content.encode()) if ".gz" in name else content.encode())
        else:
            soundfile.write(path, np.arange(int(8000 * content)) / 80_000, 8000)
    return folder


def lines(*objects):
    return "\n".join(map(json.dumps, objects))


@pytest.fixture
def check(cli):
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
    wanted = {"c": "ends before", "d": "wav.scp lacks", "e": "not after its start", "f": "no line"}
    wanted |= {"g": "ends before that, at 3.00 s", "h": "no line"}
    assert problems.keys() == wanted.keys() and all(wanted[k] in problems[k] for k in wanted)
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
def test_c11_decoding_one_file_needs_no_shell(tmp_path, command, channel):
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
def test_c11_anything_more_is_a_command(tmp_path, command):
    assert pipes.source(command, [tmp_path]).command == command


def test_c11_commands_run_only_with_the_flag(check, tmp_path):
    scp = "a touch ran && cat a.wav |\nb cat a.wav |\nc echo broken >&2; false |"
    write(tmp_path, {"a.wav": 1, "data/wav.scp": scp, "data/text": "a one\nb two\nc three"})
    usable, problems = check(tmp_path / "data")
    assert [u[0] for u in usable] == ["b"] and "--allow-commands" in problems["a"]
    assert not (tmp_path / "ran").exists()
    usable, problems = check(tmp_path / "data", "--allow-commands")
    assert [u[0] for u in usable] == ["a", "b"] and "the command failed (broken)" in problems["c"]
    assert (tmp_path / "ran").exists()


def test_c2_nemo_lines_with_offsets_and_a_wrong_length(check, tmp_path):
    manifest = lines(
        {"audio_filepath": "a.wav", "duration": 3.02, "text": "whole", "speaker": 7},
        {"audio_filepath": "a.wav", "offset": 1, "duration": 0.5, "text": "part"},
        {"audio_filepath": "b.wav", "duration": 9, "text": "wrong"},
        ["a.wav"],
    )
    write(tmp_path, {"a.wav": 3, "b.wav": 1, "manifest.json": manifest + '\n{"audio_filepath": "a'})
    usable, problems = check(tmp_path / "manifest.json")
    assert usable == [("a", "whole", 3, "7", None), ("a-1", "part", 0.5, None, None)]
    assert "says 9 s, but the file holds 1.00 s" in problems["b"]
    assert "not JSON" in problems[f"{tmp_path}/manifest.json line 5"] and len(problems) == 3


def test_lhotse_cuts_and_pairs_of_manifests_agree(check, tmp_path):
    source = {"type": "file", "channels": [0], "source": "wav/a.wav"}
    recording = {"id": "r", "sources": [source], "duration": 3.0}
    said = {"id": "s", "recording_id": "r", "duration": 1.0, "text": "hi", "speaker": "x"}
    cut = {"id": "c", "start": 1, "recording": recording, "supervisions": [said | {"start": 0.5}]}
    files = {
        "wav/a.wav": 3,
        "cuts/my_cuts_dev.jsonl.gz": lines(cut, {"id": "mixed", "tracks": []}),
        "pairs/my_recordings_dev.jsonl.gz": lines(recording),
        "pairs/my_supervisions_dev.jsonl.gz": lines(said | {"start": 1.5}),
    }
    [cuts, pairs] = (read_corpus(write(tmp_path, files) / name) for name in ("cuts", "pairs"))
    assert cuts.utterances == pairs.utterances and cuts.utterances[0].audio.start == 1.5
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
            "data/train/metadata.jsonl": lines({"file_name": "a.wav", "sentence": "one"}),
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
    assert list(problems) == ["bo/2"] and "has no transcript 2.txt" in problems["bo/2"]


def test_a_workbook_with_a_title_numbers_and_a_sheet_for_each_split(check, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes, and no list"])
    for title, rows in {
        "Train": [[12, 1984.0], [], [None, "lost"]],
        "test": [["b", "two"]],
    }.items():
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
        "path,offset,text\ncut.wav,0.4,x",
        "path,start,text\ncut.wav,2024-05-01 10:00,x",
    ],
)
def test_lists_with_times(check, tmp_path, table):
    write(tmp_path, {"a.wav": 3, "cut.wav": 1, "cut.mp3": 1, "list.csv": table})
    assert [u[1:3] for u in check(tmp_path / "list.csv")[0]] == [("x", 1)]


A, B = "path,text\na.wav,one", {"audio_filepath": "b.wav", "text": "two"}
TWO_SPLITS = [("b", "test"), ("a", "train")]


def cuts(name):
    recording = {
        "sources": [{"type": "file", "channels": [0], "source": f"{name}.wav"}],
        "duration": 1,
    }
    said = {"id": name, "start": 0, "duration": 1, "text": "x"}
    return lines({"start": 0, "recording": recording, "supervisions": [said]})


def under(folder, name):
    return {f"{folder}/{name}.wav": 1, f"{folder}/{name}.txt": "x"}


@pytest.mark.parametrize(
    ("files", "found", "named"),
    [
        ({"train_cuts.jsonl": cuts("a"), "test_cuts.jsonl": cuts("b")}, TWO_SPLITS, []),
        ({"train.csv": A, "test.jsonl": lines(B), "train.wav": 1}, TWO_SPLITS, []),
        ({"train.txt": "a.wav|one", "train_config.json": lines({"lr": 1})}, [("a", "train")], []),
        ({"metadata.csv": "path,text\nval/a.wav,one", "val/a.wav": 1}, [("a", None)], []),
        (
            under("train", "a") | under("test", "b") | under("more", "c"),
            TWO_SPLITS,
            ["a.wav", "b.wav", "more"],
        ),
        (under("ann", "c") | under("val", "d"), [("c", None), ("d", None)], ["a", "b"]),
    ],
)
def test_stray_files_and_folders_hide_nothing(tmp_path, files, found, named):
    corpus = read_corpus(write(tmp_path, {"a.wav": 1, "b.wav": 1} | files))
    assert [(u.id, u.split) for u in corpus.utterances] == found
    assert [problem.id.rpartition("/")[2] for problem in corpus.problems] == named


def test_a_segment_without_its_start_is_named(tmp_path):
    rows = "path,start,end,text\na.wav,\uff10\uff0e\uff15,1,x\na.wav,,2,y"
    corpus = read_corpus(write(tmp_path, {"a.wav": 3, "list.csv": rows}))
    assert [u.audio.start for u in corpus.utterances] == [0.5]
    assert corpus.problems[0].cause == "its start is empty"


def test_paths_of_another_machine_and_extra_fields(tmp_path):
    rows = "C:\\x\\ann\\a.wav|hello there|p225\nC:\\x\\bo\\a.wav|yes|p226\nDUMMY/a.wav|7|no"
    corpus = read_corpus(
        write(tmp_path, {"ann/a.wav": 1, "a.wav": 1, "list.txt": rows}) / "list.txt"
    )
    found = [
        (u.text, u.audio.path.is_file() and u.audio.path.parent.name) for u in corpus.utterances
    ]
    assert found == [("hello there", "ann"), ("yes", False), ("no", tmp_path.name)]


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
    found = json.loads(cli("check", tmp_path, "--json")[1])
    shared = {"splits": ["train", "test"], "recordings": 1, "speakers": 1, "texts": 1}
    assert found["overlap"] == [shared] and "".join(found["characters"]) == "!Oenoté"
    assert found["lengths"]["max"] == 2 and found["splits"]["train"]["seconds"] == 3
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
    found, wanted = (check(shared / "data" / name) for name in (source, like))
    assert sorted(u[:4] for u in found[0]) == sorted(u[:4] for u in wanted[0]) != []
    assert not found[1]
