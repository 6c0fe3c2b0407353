"""Which encoding a user's file is read in, what is announced, and what ``--encoding`` changes."""

# ruff: noqa: RUF001  # the texts are in many scripts

import gzip
import json
import re

import pytest

from halfstep import UsageError
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.corpus.layouts.splits import CorpusReader
from halfstep.data.text import arpa, lexicon, pronouncing
from halfstep.data.text.normaliser import Normaliser
from halfstep.data.text.textfile import decode, read_lines

FRENCH = ["très bien, à demain", "le café est fermé"]
POLISH = ["proszę zamknąć drzwi", "dziś świeci słońce"]
RUSSIAN = ["привет, как дела", "сегодня хорошая погода"]
JAPANESE = ["今日はいい天気ですね", "駅はどこですか"]


def as_list(texts):
    rows = [f"clips/{number:04d}.wav\t{text}\n" for number, text in enumerate(texts)]
    return "path\ttext\n" + "".join(rows)


def texts_of(corpus):
    return [utterance.text for utterance in corpus.utterances]


@pytest.fixture
def read_list(tmp_path):
    """Saves bytes as a list, and reads it."""

    def read(content, encoding=None):
        path = tmp_path / "list.tsv"
        path.write_bytes(content)
        return read_corpus(path, encoding=encoding)

    return read


@pytest.mark.parametrize(
    ("codec", "texts"),
    [
        ("cp1252", FRENCH),
        ("cp1252", ["it’s fine", "plain words"]),
        ("cp1251", RUSSIAN),
        ("cp1250", POLISH),
        ("iso8859-2", POLISH),
        ("koi8-r", RUSSIAN),
        ("cp1253", ["καλημέρα σας", "τι ώρα είναι"]),
        ("cp1254", ["bugün hava çok güzel", "kapıyı açık bırakmayın"]),
        ("cp1255", ["בוקר טוב לכולם", "מה השעה עכשיו"]),
        ("cp1256", ["صباح الخير", "أين محطة القطار"]),
        ("cp874", ["วันนี้อากาศดีมาก", "สถานีอยู่ที่ไหน"]),
        ("shift_jis", JAPANESE),
        ("euc_jp", JAPANESE),
        ("iso2022_jp", JAPANESE),
        ("iso2022_kr", ["오늘 날씨가 좋네요", "역이 어디에 있습니까"]),
        ("gbk", ["今天天气很好", "请问车站在哪里"]),
        ("big5", ["今天天氣很好", "請問車站在哪裡"]),
        ("euc_kr", ["오늘 날씨가 좋네요", "역이 어디에 있습니까"]),
        ("cp1257", ["šiandien gražus oras", "aš nežinau, ką daryti"]),
        ("cp866", RUSSIAN),
        ("mac_roman", FRENCH),
        ("utf-16-le", RUSSIAN),
        ("utf-16-be", ["plain words"]),
    ],
)
@pytest.mark.parametrize("padding", [b"", b"\0" * 64], ids=["clean", "trailing NULs"])
def test_a_guess_is_right_and_announced_once(read_list, capsys, codec, texts, padding):
    content = as_list(texts).encode(codec) + padding
    assert texts_of(read_list(content)) == texts
    [notice] = capsys.readouterr().err.splitlines()
    announced = re.search(r"reading it as (\S+)\. ", notice)[1]
    assert content.decode(announced).startswith(as_list(texts))
    assert "--encoding" in notice
    assert notice.split("'")[1] in as_list(texts)


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("texts", [["plain"], ["one café"], JAPANESE])
@pytest.mark.parametrize("flag", [None, "cp1251", "utf-16-be"])
def test_unicode_is_read_silently_whatever_the_flag_says(read_list, capsys, codec, texts, flag):
    assert texts_of(read_list(as_list(texts).encode(codec), flag)) == texts
    assert not capsys.readouterr().err


def test_the_flag_holds_for_iso_2022_but_a_terminals_colours_are_no_encoding(read_list, capsys):
    assert texts_of(read_list(as_list(JAPANESE).encode("iso2022_jp"), "iso2022_jp")) == JAPANESE
    coloured = "\x1b[1mbold\x1b(B\x1b[m"
    assert decode(coloured.encode(), "log") == coloured
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("codec", "texts"), [("cp1250", POLISH), ("cp932", JAPANESE), ("iso2022_jp", JAPANESE)]
)
def test_the_guess_finds_letters_that_come_late_in_a_large_file(codec, texts):
    text = as_list(["plain words"] * 20_000 + texts)
    assert decode(text.encode(codec), "list") == text


@pytest.mark.parametrize("flag", [None, "cp1251"])
def test_a_stray_byte_in_utf8_costs_only_its_line(read_list, capsys, flag):
    corpus = read_list(as_list(FRENCH).encode() + b"x.wav\tbad \xff byte\n", flag)
    assert texts_of(corpus) == FRENCH
    assert [problem.id[-6:] for problem in corpus.problems] == ["line 4"]
    assert "not text in UTF-8, first in line 4" in capsys.readouterr().err


def test_bytes_that_the_named_encoding_lacks_are_named(tmp_path, capsys):
    path = tmp_path / "text"
    path.write_bytes(b"caf\xe9\r\nbad \x81\r\n")
    assert read_lines(path, "cp1252")[0] == "café"
    assert "not text in CP1252, first in line 2" in capsys.readouterr().err


def test_binary_data_is_refused_without_advice_on_encodings(read_list, capsys):
    with pytest.raises(UsageError, match="not a text file"):
        read_list(bytes(range(256)) * 4)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["utf-9", "", "base64", "rot13", "idna"])
def test_what_is_no_text_encoding_is_refused_even_if_no_file_needs_it(read_list, name):
    with pytest.raises(UsageError, match="--encoding"):
        read_list(as_list(["plain"]).encode(), name)


GREEK = "καλημέρα"  # saved in the Greek code page of DOS
RECORDING = {
    "id": "r",
    "sources": [{"type": "file", "channels": [0], "source": "a.wav"}],
    "duration": 1,
}
SUPERVISION = {"id": "a", "recording_id": "r", "start": 0, "duration": 1, "text": GREEK}


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("", {"metadata.csv": f"a|{GREEK}"}),
        ("", {"train/list.csv": f"path,text\na.wav,{GREEK}"}),
        ("", {"list.jsonl": f'{{"path": "a.wav", "text": "{GREEK}"}}'}),
        ("", {"wav.scp": "a a.wav", "text": f"a {GREEK}"}),
        ("", {"etc/x.fileids": "a", "etc/x.transcription": f"{GREEK} (a)"}),
        ("", {"1-2.trans.txt": f"a {GREEK}"}),
        ("", {"a.txt": GREEK}),
        (
            "recordings.jsonl",
            {
                "recordings.jsonl": json.dumps(RECORDING),
                "supervisions.jsonl": json.dumps(SUPERVISION, ensure_ascii=False),
            },
        ),
    ],
)
def test_the_flag_reaches_every_layout(tmp_path, capsys, source, files):
    for name, text in (files | {"a.wav": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode("cp737"))
    corpus = CorpusReader(encoding="cp737").split([tmp_path / source], "all", or_all=True)
    assert texts_of(corpus) == [GREEK]
    assert not capsys.readouterr().err


def test_the_flag_reaches_lexicons(tmp_path):
    path = tmp_path / "lexicon.txt"
    path.write_bytes(f"{GREEK} k a\n".encode("cp737"))
    assert lexicon.read(path, Normaliser(), "cp737") == {GREEK: [("k", "a")]}
    assert pronouncing.read_dictionary(path, Normaliser(), "cp737") == {GREEK: "k a"}


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["read whole", "streamed"])
def test_the_flag_reaches_arpa_files(tmp_path, pack):
    text = f"\\data\\\nngram 1=1\n\\1-grams:\n-1 {GREEK}\n\\end\\\n"
    path = tmp_path / "lm.arpa"
    path.write_bytes(pack(text.encode("cp737")))
    assert arpa.vocabulary(path, "cp737") == [GREEK, "<s>", "</s>"]
    assert not arpa.is_in_utf8(path)


@pytest.mark.parametrize("codec", ["cp1250", "utf-16-le"])
def test_small_transcript_files_share_one_guess_and_one_notice(tmp_path, capsys, codec):
    texts = [*POLISH, "są", "tak", *RUSSIAN]
    codecs = [codec] * 4 + ["utf-8", "utf-16"]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.wav").touch()
        (tmp_path / f"{number}.txt").write_bytes(text.encode(codecs[number]))
    assert texts_of(read_corpus(tmp_path)) == texts
    assert len(capsys.readouterr().err.splitlines()) == 1
