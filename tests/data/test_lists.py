"""CSV and pipe-separated lists, as people really save them."""

import pytest
from corpus_files import ids_paths_and_texts, write

from halfstep import UsageError
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.text import textfile

CLEAN = 'path,text\nwavs/a.wav,"Well, it\'s ""fine"""\nwavs/b.wav,café au lait\n'
EXPECTED = [("a", "wavs/a.wav", 'Well, it\'s "fine"'), ("b", "wavs/b.wav", "café au lait")]


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, {"wavs/a.wav": "", "wavs/b.wav": ""})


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
def test_a_list_reads_like_the_clean_one(folder, content):
    corpus = read_corpus(write(folder, {"list.csv": content}) / "list.csv")
    assert ids_paths_and_texts(corpus, folder) == EXPECTED
    assert not corpus.problems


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
    assert ids_paths_and_texts(corpus, folder) == EXPECTED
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
        ({"list.csv": "path,text,text\na,b,c"}, "could be the text.*--columns text=2"),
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
