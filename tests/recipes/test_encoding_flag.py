"""``--encoding`` reaches every text file that a recogniser's commands read."""

import json
import shutil

import pytest
from expect import succeed

from halfstep.cli.main import main

RUSSIAN = {"do": "да", "re": "нет", "mi": "мир", "fa": "дом", "so": "сон"}
LEXICON = "\n".join(["да D A", "нет N E T", "мир M I R", "дом D O M", "сон S O N"])


# Windows-1251 could be guessed. No guess is ever Mac Cyrillic, so only the flag can read that.
@pytest.fixture(scope="module", params=["cp1251", "mac_cyrillic"])
def encoding(request):
    return request.param


@pytest.fixture(scope="module")
def corpus(tones, encoding, tmp_path_factory):
    """A list with Russian transcripts and a lexicon beside it, both in the encoding."""
    folder = tmp_path_factory.mktemp("russian")
    header, *rows = tones.read_text().splitlines()
    lines = [header]
    for row in rows:
        name, text = row.split(",")[:2]
        russian = " ".join(RUSSIAN[word] for word in text.split())
        lines.append(f"{tones.parent / name},{russian}")
    (folder / "lexicon.txt").write_text(LEXICON, encoding=encoding)
    (folder / "list.csv").write_text("\n".join(lines), encoding=encoding)
    return folder / "list.csv"


@pytest.fixture(scope="module")
def run(corpus, encoding, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    flags = ["--preset=tiny", "--precision=fp32", "--workers=0", "--steps=1"]
    main(["train", "conformer-mmi", str(corpus), f"--out={out}", f"--encoding={encoding}", *flags])
    return out


def words_of(lm):
    """Give the Russian words that a language model in UTF-8 knows."""
    return set(lm.read_text(encoding="utf-8").split()) & set(RUSSIAN.values())


def test_training_reads_the_list_and_the_lexicon(run):
    assert (run / "lexicon.txt").read_text(encoding="utf-8").startswith("да\tD A\n")
    assert (run / "unknown_words.txt").read_text() == ""
    assert words_of(run / "lm.arpa") == set(RUSSIAN.values())


def test_the_search_reads_its_lexicon_and_language_models(cli, run, corpus, encoding, tmp_path):
    lm = tmp_path / "lm.arpa"
    lm.write_text((run / "lm.arpa").read_text(encoding="utf-8"), encoding=encoding)
    search = ["--lm", lm, "--rescore-lm", lm, "--lexicon", corpus.with_name("lexicon.txt")]

    _, messages = succeed(cli, "evaluate", run, corpus, *search, "--encoding", encoding)

    assert "lacks" not in messages
    assert "is not UTF-8" not in messages


def test_tuning_reads_the_development_set_as_the_run_did(cli, run, tones, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    tuned_in_training = json.loads((copy / "decoding.json").read_text())["tuned"][-1]
    (copy / "decoding.json").unlink()

    succeed(cli, "transcribe", copy, tones.with_name("clip0.wav"))

    # The file has a digest of each development transcript.
    assert json.loads((copy / "decoding.json").read_text())["tuned"] == [tuned_in_training]


def test_a_language_model_is_made_of_a_text_or_a_list(cli, corpus, encoding, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(RUSSIAN.values()), encoding=encoding)
    for source in (text, corpus):
        lm = tmp_path / f"{source.stem}.arpa"
        succeed(cli, "lm", source, "--out", lm, "--encoding", encoding)
        assert words_of(lm) == set(RUSSIAN.values())
