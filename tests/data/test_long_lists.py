"""The fast ways through a long list give what the plain ones do."""

import dataclasses
import json
import os
import random
import re

import pytest

from halfstep.data.corpus.columns import UtteranceColumns, values_of
from halfstep.data.corpus.layouts.detect import read_corpus
from halfstep.data.corpus.lists import rows
from halfstep.data.text import normaliser
from halfstep.data.text.normaliser import Normaliser

ODD_CELLS = {
    "path": ["", "#N/A", "$root/clips/3.wav", "$root/none.wav", "clips\\4.wav", "é", 7],
    "text": ["", "nan", "#NAME?", 'a "b" c', "x" * 20_001, 3, ["a"], "a\ufffdb"],
    "speaker": ["", "e\u0301", 4, 4.0, True, {"a": 1}],
    "split": ["", "DEV", "other"],
    "id": ["", 12],
    "start": ["", "1,5", "0:01", "soon", 99.0],
    "duration": ["", "1500ms", -1, "long", 0],
}


def write_list(folder, suffix, names):
    rng = random.Random(0)
    (folder / "clips").mkdir()
    for name in [*range(70), "e\u0301"]:
        (folder / f"clips/{name}.wav").touch()
    entries = []
    for number in range(300):
        usual = {"path": rng.choice(["{}", "{}.wav", "clips/{}.wav"]).format(number % 70)}
        usual |= {"text": f"we say {number}", "speaker": f"s{number % 9}", "split": "train"}
        usual |= {"id": f"u{number}", "start": number / 4, "duration": 1.25}
        odd = {name: rng.choice(ODD_CELLS[name]) for name in names if rng.random() < 0.1}
        entries.append({name: odd.get(name, usual[name]) for name in names})
    if suffix == ".jsonl":
        lines = [*map(json.dumps, entries), "{broken"]
    else:
        cells = [names, *(map(str, entry.values()) for entry in entries), ["1.wav"], "1234567890"]
        lines = ["\t".join(row) for row in cells]
    path = folder / f"list{suffix}"
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


@pytest.mark.parametrize("suffix", [".tsv", ".jsonl"])
@pytest.mark.parametrize("names", [["path", "text", "duration"], list(ODD_CELLS)])
def test_a_list_reads_the_same_by_columns_as_by_rows(tmp_path, monkeypatch, suffix, names):
    path = write_list(tmp_path, suffix, names)
    by_rows = read_corpus(path)
    monkeypatch.setattr(rows, "MANY_UTTERANCES", 1)
    by_columns = read_corpus(path)

    assert isinstance(by_columns.utterances, UtteranceColumns)
    assert len(by_rows.problems) > 10
    assert by_columns.problems == by_rows.problems
    assert by_columns.readings == by_rows.readings
    expected = list(map(dataclasses.astuple, by_rows.utterances))
    assert list(map(dataclasses.astuple, by_columns.utterances)) == expected


def test_a_file_has_one_spelling_however_a_long_list_names_it(tmp_path, monkeypatch):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a.wav").touch()
    names = ["./clips/a.wav", "clips//a.wav", "clips/./a.wav", "clips/a.wav"]
    path = tmp_path / "list.csv"
    path.write_text("path,text\n" + "".join(f"{name},we say so\n" for name in names))
    monkeypatch.setattr(rows, "MANY_UTTERANCES", 1)
    paths = values_of(read_corpus(path).utterances, "path")
    assert set(paths) == {(tmp_path / "clips/a.wav").as_posix()}


def test_a_wrong_audio_root_is_said_first_and_costs_few_looks(tmp_path, monkeypatch, capsys):
    (tmp_path / "clips").mkdir()
    path = tmp_path / "list.csv"
    path.write_text("path,text\n" + "".join(f"{n}.wav,we say {n}\n" for n in range(3000)))
    looks = []
    stat = os.stat
    monkeypatch.setattr(
        os, "stat", lambda *given, **named: looks.append(1) or stat(*given, **named)
    )
    read_corpus(path)
    assert f"none exists, such as {tmp_path / '0.wav'}" in capsys.readouterr().err
    assert len(looks) < 3000


def test_plain_prose_is_normalised_as_the_full_rules_would(monkeypatch):
    rng = random.Random(0)
    parts = [*"aZ5İ\u0131ßéøжΣ,.?!;:'-", *[" "] * 6, "SIL", "word", "3.5"]
    texts = ["".join(rng.choices(parts, k=rng.randint(1, 7))) for _ in range(4000)]
    texts = list(filter(normaliser._PLAIN_PROSE.fullmatch, texts))
    normalisers = [Normaliser(language=language) for language in (None, "en", "fi", "tr")]
    fast = [normalise(text) for normalise in normalisers for text in texts]
    monkeypatch.setattr(normaliser, "_PLAIN_PROSE", re.compile("(?!)"))
    assert len(texts) > 1000
    assert fast == [normalise(text) for normalise in normalisers for text in texts]
