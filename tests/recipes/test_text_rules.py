"""Languages, tags and scripts without spaces, from a list to a model's scores and speech."""

# ruff: noqa: RUF001

import csv
import json
import re
import shutil
from types import SimpleNamespace

import pytest
from support import ROOT

from halfstep.data.text.normaliser import Normaliser
from halfstep.data.text.spoken import spell_numbers
from halfstep.data.text.symbols import Symbols
from halfstep.recipes.common.ctc import CtcRecogniser
from halfstep.recipes.common.recognition import Transcript
from halfstep.recipes.tacotron import preparation
from halfstep.recipes.tacotron.description import Description
from halfstep.recipes.tacotron.options import SynthesisOptions
from halfstep.recipes.tacotron.speaking import split_text

QUICK = ["--preset=tiny", "--precision=fp32", "--workers=0"]
FORMATS = ROOT / "tests/formats"
CHINESE = {"do": "我们", "re": "今天", "mi": "学校", "fa": "下雨", "so": "外面"}


def rewritten(tones, path, write, **columns):
    """Copies the list, with ``write(words)`` for each text."""
    with tones.open() as source, path.open("w", encoding="utf-8", newline="") as target:
        writer = csv.writer(target)
        writer.writerow(["path", "text", *columns])
        for row in csv.DictReader(source):
            text = write(row["text"].split())
            writer.writerow([tones.parent / row["path"], text, *columns.values()])
    return path


def in_chinese(gap, end=""):
    return lambda words: gap.join(CHINESE[word] for word in words) + end


def description(run):
    return json.loads((run / "model.json").read_text(encoding="utf-8"))


def succeed(cli, *words):
    status, out, messages = cli(*words)
    assert status == 0, messages
    return out, messages


@pytest.fixture
def always_writes(monkeypatch):
    """Makes every CTC model write one text."""

    def patch(text):
        monkeypatch.setattr(
            CtcRecogniser, "recognise", lambda _, clips: [Transcript(text) for _ in clips]
        )

    return patch


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["conformer", "conformer-mmi"])
def test_chinese_is_scored_by_characters_however_it_is_spaced(recipe, cli, tones, tmp_path):
    plain = rewritten(tones, tmp_path / "plain.csv", in_chinese(""))
    run = tmp_path / "run"
    out, _ = succeed(cli, "train", recipe, plain, *QUICK, "--steps=150", "--out", run)
    assert out.startswith("CER ")
    assert "WER" not in out
    assert re.search("validation characters? (right|wrong)", (run / "report.html").read_text())

    succeed(cli, "lm", plain, "--out", tmp_path / "lm.arpa")
    for search in ([], ["--lm", tmp_path / "lm.arpa"]):
        rates = set()
        for write in (in_chinese(""), in_chinese(" "), in_chinese("，", "。")):
            test = rewritten(tones, tmp_path / "test.csv", write)
            rates.add(json.loads(succeed(cli, "evaluate", run, test, "--json", *search)[0])["cer"])
        assert len(rates) == 1
        assert rates.pop() < 30


def test_the_cer_picks_the_best_model(cli, tones, tmp_path, always_writes):
    always_writes("我们用 deep earning")
    data = rewritten(tones, tmp_path / "list.csv", lambda _: "我们用deep learning")
    run = tmp_path / "run"
    out, _ = succeed(cli, "train", "conformer", data, *QUICK, "--steps=1", "--out", run)
    assert "CER 6.67%" in out
    assert "score 6.667" in out
    out, _ = succeed(cli, "evaluate", run, data, "--against", run)
    assert "has a CER of 6.67%" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "columns", "flags", "units", "language"),
    [
        ("Ilik [noise]", {}, [], "ikl", None),
        ("Ilik [noise]", {"language": "tr"}, [], "iklı", "tr"),
        ("Ilik [noise]", {"language": "en"}, ["--language=tr"], "iklı", "tr"),
        ("Işık İl", {}, [], "iklış", "tr"),
        ("Ilik~", {}, ["--no-normalise"], "Iikl~", None),
    ],
)
def test_a_run_stores_its_normaliser(text, columns, flags, units, language, cli, tones, tmp_path):
    data = rewritten(tones, tmp_path / "list.csv", lambda _: text, **columns)
    train = ["train", "conformer", data, *QUICK, "--units=chars", "--out", tmp_path / "run"]
    _, messages = succeed(cli, *train, "--steps=1", *flags)
    assert ("[noise] (38)" in messages) == ("[noise]" in text)
    assert ("taken for Turkish" in messages) == ("İ" in text)
    stored = description(tmp_path / "run")
    assert "".join(stored["units"]["pieces"]).strip() == units
    is_on = "--no-normalise" not in flags
    assert stored["text"] == {"version": 2, "language": language, "normalise": is_on}

    _, messages = succeed(cli, *train, "--steps=2")
    assert "Resuming" in messages
    assert description(tmp_path / "run") == stored


def test_a_model_of_version_1_keeps_its_rules_and_a_new_one_from_it_does_not(
    cli, tones, tmp_path, always_writes
):
    always_writes("do re")
    data = rewritten(tones, tmp_path / "list.csv", lambda _: "do [re]")
    old = shutil.copytree(FORMATS / "1/run", tmp_path / "old")
    out, messages = succeed(cli, "evaluate", old, data)
    assert "WER 0.00%" in out
    assert "Tags count as words" in messages

    new = tmp_path / "new"
    out, messages = succeed(
        cli, "train", "conformer", data, "--from", old, "--steps=1", "--out", new
    )
    assert "WER 100.00%" in out
    assert "[re] (38)" in messages


@pytest.mark.parametrize(
    ("reference", "flags", "wer", "notice"),
    [
        ("the twelve of them", [], 25, "WER of 25.00% is only spelling"),
        ("the twelve of them", ["--ignore-spelling"], 0, None),
        ("the twenty of them", ["--ignore-spelling"], 25, None),
        ("the zwölf of them", ["--ignore-spelling", "--language=de"], 0, None),
        ("the mejila of them", ["--ignore-spelling", "--language=yo"], 25, "digits on one side"),
    ],
)
def test_spelling_is_named_and_can_be_ignored(
    reference, flags, wer, notice, cli, tones, tmp_path, always_writes
):
    always_writes("the 12 of them")
    data = rewritten(tones, tmp_path / "list.csv", lambda _: reference)
    out, messages = succeed(cli, "evaluate", FORMATS / "1/run", data, "--json", *flags)
    assert json.loads(out)["wer"] == wer
    assert notice in messages if notice else "only spelling" not in messages


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "flags", "said", "notice"),
    [
        ({}, [], "watoto 3", "digits are not spelled out. Give --language"),
        ({"language": "Swahili"}, [], "watoto tatu", None),
        ({}, ["--language=yo"], "watoto 3", "no number words for 'yo'"),
    ],
)
def test_a_voice_says_numbers_in_its_language_or_says_why_not(
    columns, flags, said, notice, cli, tones, tmp_path
):

    data = rewritten(
        tones, tmp_path / "list.csv", lambda words: f"Nina watoto 3 {words[0]}", **columns
    )
    run = tmp_path / "run"
    _, messages = succeed(
        cli, "train", "tacotron2", data, *QUICK, "--steps=1", "--out", run, *flags
    )
    [sentence] = split_text("Watoto 3", Description.read(run))
    assert sentence.text == said
    _, speaking = succeed(cli, "speak", run, "Watoto 3", "--out", tmp_path / "a.wav")
    for printed in (messages, speaking):
        assert notice in printed if notice else "digits" not in printed


@pytest.mark.parametrize(("language", "is_warned"), [("en", True), ("zh", False)])
def test_a_voice_keeps_digits_that_are_tones_or_says_how(language, is_warned, capsys):
    utterance = SimpleNamespace(text="ni3 hao3 ma5", language=language)
    symbols = preparation.symbols_for_new_run(Symbols(), [utterance], SynthesisOptions())
    assert (symbols.clean(utterance.text) == utterance.text) != is_warned
    assert ("give --no-normalise" in capsys.readouterr().err) == is_warned


def test_check_lists_tags_and_names_a_transcript_that_has_nothing_else(cli, tones, tmp_path):
    texts = iter(["[noise]", *["do <unk>"] * 39])
    data = rewritten(tones, tmp_path / "list.csv", lambda _: next(texts))
    summary = json.loads(succeed(cli, "check", data, "--json")[0])
    assert summary["tags"] == {"<unk>": 39}
    assert [each["cause"] for each in summary["problems"]] == [
        "its transcript is empty but for tags"
    ]


def test_the_manual_shows_what_happens():
    page = (ROOT / "docs/text.md").read_text(encoding="utf-8")
    numbers = re.findall(r"^\| `(\w+)` \| `(.+)` \| (.+) \|$", page, re.MULTILINE)
    assert len(numbers) > 5
    for language, written, said in numbers:
        assert spell_numbers(written, language).text == said
    for row in re.findall(r"\| (`.+`) \| the same \|$", page, re.MULTILINE):
        for written in re.findall("`(.+?)`", row.rpartition(" | ")[2]):
            assert Normaliser()(written) == written
