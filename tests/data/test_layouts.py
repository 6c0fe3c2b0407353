"""Corpora and lists, as people really save them."""

import errno
import os

import pytest

from halfstep import UsageError
from halfstep.data.audio.source import Source
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.corpus.layouts.splits import Reader
from halfstep.data.corpus.utterance import Utterance, hold_out, kind_of
from halfstep.data.text import textfile

read_split, read_training = Reader().split, Reader().training
CLEAN = 'path,text\nwavs/a.wav,"Well, it\'s ""fine"""\nwavs/b.wav,café au lait\n'
WANTED = [("a", "wavs/a.wav", 'Well, it\'s "fine"'), ("b", "wavs/b.wav", "café au lait")]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, {"wavs/a.wav": "", "wavs/b.wav": ""})


def rows(corpus, folder):
    return [(u.id, u.audio.path.relative_to(folder).as_posix(), u.text) for u in corpus.utterances]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("cp1252"),
        "My recordings,\n\n" + CLEAN.replace("\n", "\n\n,\n"),
        "sep=;\n" + CLEAN.replace("wav,", "wav;").replace("path,text", " Path ; TEXT "),
        CLEAN.replace("wav,", "wav\t").replace("h,t", "h\tt"),
        CLEAN.replace("/", "\\").replace("wav,", "wav , "),
        CLEAN.replace("path,text", "audio_filepath,Transcript"),
        CLEAN.replace("path,text\n", ""),
        'path,text\nwavs/a.wav,Well, it\'s "fine"\nwavs/b.wav,café au lait,,',
        'text,path\nWell, it\'s "fine",wavs/a.wav\ncafé au lait,wavs/b.wav',
        'a|Well|Well, it\'s "fine"\nb|café au lait|\n',
        'wavs/a.wav|Well, it\'s "fine"|0\nwavs/b.wav|café au lait|1\n',
    ],
)
def test_c7_a_list_reads_like_the_clean_one(folder, content):
    corpus = read_corpus(write(folder, {"list.csv": content}) / "list.csv")
    assert rows(corpus, folder) == WANTED and not corpus.problems


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ('a,"two\nlines, here"\nb,x', ["two\nlines, here", "x"]),
        ('a.wav,"He said\nb.wav,no"', ['"He said', 'no"']),
        ('a,"Yes" he said\nb,5" nails', ['"Yes" he said', '5" nails']),
    ],
)
def test_quotes_swallow_no_row(folder, body, texts):
    corpus = read_corpus(write(folder, {"list.csv": f"path,text\n{body}"}))
    assert [u.text for u in corpus.utterances] == texts


def test_bad_lines_are_named_and_the_rest_is_read(folder):
    content = CLEAN.encode() + "lonely\n,no file\nb,ééé".encode() + b"\xff"
    corpus = read_corpus(write(folder, {"list.csv": content}))
    assert rows(corpus, folder) == WANTED
    assert [(p.id[-6:], p.cause[:16]) for p in corpus.problems] == [
        ("line 4", "it has 1 of 2 fi"),
        ("line 5", "it names no audi"),
        ("line 6", "the text of b ha"),
    ]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "holds audio, but no transcripts"),
        ({"list.csv": ""}, "it is empty"),
        ({"list.csv": "where,what\nx,y"}, "first line is 'where,what'"),
        ({"list.csv": b"PK\3\4\0\0\0\x08" * 9}, "not a text file"),
        ({"list.csv": "path,text,text\na,b,c"}, "two columns named 'text'"),
        ({"list.csv": "path,speaker\na,Anna"}, "no column of transcripts"),
        ({"one.csv": CLEAN, "two.csv": CLEAN}, "several lists"),
    ],
)
def test_what_is_no_corpus_is_refused_with_the_cause(folder, files, cause):
    with pytest.raises(UsageError, match=cause):
        read_corpus(write(folder, files))


def test_a_list_over_the_limit_is_refused(folder, monkeypatch):
    monkeypatch.setattr(textfile, "MAX_BYTES", 10)
    with pytest.raises(UsageError, match="over the limit"):
        read_corpus(write(folder, {"list.csv": CLEAN}))


def test_splits_come_from_file_names_or_a_column(folder):
    write(folder, {"train.csv": "path,text\na,x", "test.tsv": "path\ttext\nb\ty"})
    write(folder, {"all/l.csv": "path,text,split\nq,x,Train\nr,y,validation\ns,z,test"})
    train, dev = read_training([folder, folder / "all/l.csv"])
    assert [[u.id for u in part.utterances] for part in (train, dev)] == [["a", "q"], ["r"]]
    assert [u.id for u in read_split([folder], "test", or_all=True).utterances] == ["b"]
    assert [u.id for u in read_training([folder / "test.tsv"])[0].utterances] == ["b"]
    with pytest.raises(UsageError, match="no split 'dev'"):
        read_split([folder], "dev", or_all=False)


def test_sphinx_pairs_lines_by_id(tmp_path):
    files = {
        "etc/x_train.fileids": "s1/a\ns1/b\ns2/c\n",
        "etc/x_train.transcription": "<s> GO (2) ON </s> (c)\n<s> ++UM++ YES </s> (a)\nNO ID\n",
        "wav/s1/a.flac": "",
        "wav/s2/c.sph": "",
    }
    corpus = read_corpus(write(tmp_path, files))
    assert rows(corpus, tmp_path) == [
        ("a", "wav/s1/a.flac", "YES"),
        ("c", "wav/s2/c.sph", "GO (2) ON"),
    ]
    assert [u.speaker for u in corpus.utterances] == ["s1", "s2"] and len(corpus.problems) == 2


def test_librispeech_splits_count_only_below_the_given_folder(tmp_path, capsys):
    chapter = "LibriSpeech/test-other/7/9/"
    write(tmp_path, {chapter + "7-9.trans.txt": "7-9-0 HI THERE\n", chapter + "7-9-0.flac": ""})
    [utterance] = read_corpus(tmp_path).utterances
    assert utterance == Utterance(
        "7-9-0", Source(tmp_path / chapter / "7-9-0.flac"), "HI THERE", "7", "test-other"
    )
    assert read_training([tmp_path])[0].utterances == [utterance]
    assert "only test-other, so that is trained on" in capsys.readouterr().err
    write(tmp_path, {"LibriSpeech/dev-clean/1/2/1-2.trans.txt": "1-2-0 HI\n"})
    with pytest.raises(UsageError, match="no training split, only dev-clean, test-other"):
        read_training([tmp_path])
    assert read_training([tmp_path / "LibriSpeech/test-other"])[0].utterances


def test_kinds_of_split():
    names = ["an4_test", "train-clean-100", "validation", "validated", "latest", "devices"]
    assert list(map(kind_of, names)) == ["test", "train", "dev", None, None, None]


@pytest.mark.parametrize("speakers", [1, 50])
def test_holding_out_ignores_order_and_keeps_speakers_apart(speakers):
    utterances = [Utterance(str(i), None, "", f"s{i % speakers}") for i in range(500)]
    train, dev = hold_out(utterances)
    assert 25 <= len(dev) <= 30 and len(train) + len(dev) == 500
    assert set(hold_out(utterances[::-1])[1]) == set(dev)
    assert {u.speaker for u in train}.isdisjoint(u.speaker for u in dev) == (speakers > 1)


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
def test_real_corpora(shared, name, count, speakers):
    corpus = read_corpus(shared / "data" / name)
    assert len(corpus.utterances) == count and not corpus.problems
    assert len({u.speaker for u in corpus.utterances} - {None}) == speakers
    assert all(u.audio.path.is_file() and u.text and "<s>" not in u.text for u in corpus.utterances)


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
    assert problem.id == str(tmp_path / "bob") and "Permission denied" in problem.cause
