"""The ``conformer-mmi`` recipe, the beam search, and ``evaluate`` for recognisers."""

import json
import shutil

import pytest
from expect import refusal, succeed
from jobs import make_corpus
from safetensors.torch import load_file

from halfstep.cli.main import main
from halfstep.data.text import lexicon as lexicons
from halfstep.data.text.normaliser import Normaliser

LEXICON = "DO D OW\nDO(2) D UW\nRE R EY\nMI M IY\nFA F AA\nSO S OW\nDOUGH D OW\n<UNK> SPN\n"
TINY = ("--preset=tiny", "--precision=fp32", "--workers=0", "--batch-seconds=8")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """A list of tones, with a lexicon beside it."""
    list_path = make_corpus(tmp_path_factory.mktemp("phones"), 60, most_words=3, speakers=3)
    list_path.with_name("lexicon.txt").write_text(LEXICON)
    return list_path


@pytest.fixture(scope="module")
def mmi_run(corpus, tmp_path_factory):
    return train("conformer-mmi", corpus, tmp_path_factory.mktemp("mmi"), "--steps=70")


@pytest.fixture(scope="module")
def ctc_run(corpus, tmp_path_factory):
    return train("conformer", corpus, tmp_path_factory.mktemp("ctc"), "--steps=80", "--units=chars")


def train(recipe, corpus, out, *flags):
    """Train a tiny model, and give its run folder."""
    arguments = ["train", recipe, corpus, "--out", out, *TINY]
    arguments += ["--no-augment", "--save-every-steps=10", *flags]
    main([str(argument) for argument in arguments])
    return out


def evaluate(cli, *arguments):
    """Give the scores and the messages of ``evaluate``."""
    out, messages = succeed(cli, "evaluate", *arguments, "--json")
    return json.loads(out), messages


def read_rows(corpus):
    """Give a list's rows as dicts, with absolute paths."""
    header, *lines = corpus.read_text().splitlines()
    rows = [dict(zip(header.split(","), line.split(","), strict=True)) for line in lines]
    for row in rows:
        row["path"] = str(corpus.parent / row["path"])
    return rows


def write_rows(path, rows):
    lines = [",".join(rows[0]), *(",".join(row.values()) for row in rows)]
    path.write_text("\n".join(lines))
    return path


def positions_of(character, line):
    return [position for position, other in enumerate(line) if other == character]


def test_a_run_gives_words_with_no_flag_wherever_it_is_moved(cli, mmi_run, corpus, tmp_path):
    moved = shutil.copytree(mmi_run, tmp_path / "moved")
    config = json.loads((moved / "config.json").read_text())
    config["options"]["data"] = [str(tmp_path / "gone")]
    (moved / "config.json").write_text(json.dumps(config))

    scores, messages = evaluate(cli, moved, corpus)
    assert scores["wer"] < 5
    assert "no development set" not in messages  # it was tuned when training ended

    row = read_rows(corpus)[0]
    out, _ = succeed(cli, "transcribe", moved, row["path"])
    assert out.endswith(f"\t{row['text']}\n")

    succeed(cli, "average", moved, "--last=2", "--out", tmp_path / "averaged")
    scores, messages = evaluate(cli, tmp_path / "averaged", corpus)
    assert scores["wer"] < 10
    assert "those tuned for other weights" in messages


def test_check_finds_a_wrong_text_with_a_model_of_phones(cli, mmi_run, corpus, tmp_path):
    rows = read_rows(corpus)
    wrong = next(row for row in rows if row["text"].lower().split().count("mi") == 0)
    wrong["text"] = "mi mi mi"
    data = tmp_path / "list.csv"
    data.write_text("path,text\n" + "".join(f"{row['path']},{row['text']}\n" for row in rows))
    out, _ = succeed(cli, "check", data, "--model", mmi_run, "--json")
    [problem] = json.loads(out)["problems"]
    assert "'mi mi mi' does not match its audio" in problem["cause"]


def test_n_best_lists_are_ranked_and_hold_the_homophone(cli, mmi_run, corpus):
    clip = next(row["path"] for row in read_rows(corpus) if row["text"] == "do")

    out, _ = succeed(cli, "transcribe", mmi_run, clip, "--nbest=3")

    lines = [line.split("\t") for line in out.splitlines()]
    _, ranks, scores, texts = zip(*lines, strict=True)
    assert ranks == ("1", "2", "3")
    assert float(scores[0]) > float(scores[2])
    assert texts[0] == "do"
    assert "dough" in texts[1:]

    out, _ = succeed(cli, "transcribe", mmi_run, clip, "--nbest=3", "--format=json")
    assert [entry["text"] for entry in json.loads(out)["nbest"]] == list(texts)


def test_another_lexicon_brings_new_words(cli, mmi_run, corpus, tmp_path):
    lexicon = tmp_path / "other.txt"
    lexicon.write_text(LEXICON.replace("MI M", "ME M") + "ZOO Z UW\n")
    clips = corpus.parent.glob("clip1?.wav")

    out, messages = succeed(cli, "transcribe", mmi_run, *clips, "--lexicon", lexicon)

    words = {word for line in out.splitlines() for word in line.split("\t")[1].split()}
    assert "me" in words
    assert "mi" not in words
    assert "zoo (Z UW)" in messages  # the model has no Z


def test_a_ctc_models_search_is_tuned_once_and_saved(cli, ctc_run, corpus, tmp_path):
    for order in (2, 4):
        succeed(cli, "lm", corpus, "--order", order, "--out", tmp_path / f"{order}.arpa")
    search = ["--lm", tmp_path / "2.arpa", "--rescore-lm", tmp_path / "4.arpa", "--nbest=5"]

    scores, messages = evaluate(cli, ctc_run, corpus, *search)
    assert "Tuned on 3 development" in messages
    greedy_scores, _ = evaluate(cli, ctc_run, corpus)
    assert scores["oracle_wer"] <= scores["wer"] <= greedy_scores["wer"]

    second_scores, messages = evaluate(cli, ctc_run, corpus, *search)
    assert second_scores == scores
    assert "Tuned" not in messages
    assert "tuned on 3 of these utterances" in messages

    # A tuning on --valid does not replace that on the run's own development set.
    _, messages = evaluate(cli, ctc_run, corpus, *search, "--valid", corpus)
    assert "tuned on 60 of these" in messages
    _, messages = evaluate(cli, ctc_run, corpus, *search)
    assert "tuned on 3 of these" in messages

    # Weights that are given override the tuned ones.
    penalised, _ = evaluate(cli, ctc_run, corpus, *search, "--lm-weight=0", "--word-bonus", -1000)
    assert penalised["deletions"] > scores["deletions"]


@pytest.mark.slow
def test_evaluate_gives_errors_by_speaker_and_compares_two_models(cli, mmi_run, corpus, tmp_path):
    rows = read_rows(corpus)
    rows[0]["text"] = f"so so {rows[0]['text']}"
    data = write_rows(tmp_path / "list.csv", rows)
    untrained = train("conformer", corpus, tmp_path / "untrained", "--steps=1")
    errors = tmp_path / "errors.txt"

    scores, _ = evaluate(cli, mmi_run, data, "--against", untrained, "--errors", errors)

    low, high = scores["wer_interval"]
    assert low <= scores["wer"] < high
    assert sum(speaker["words"] for speaker in scores["speakers"].values()) == scores["words"]
    assert scores["speakers"]["4000 Hz"]["deletions"] >= 2
    assert scores["against"]["difference_interval"][1] < 0
    assert scores["against"]["p"] < 0.01

    title, reference, hypothesis, error_letters = errors.read_text().splitlines()[:4]
    assert title.startswith("clip0: 2 error(s)")
    assert reference.startswith("REF so so")
    assert positions_of("*", hypothesis) == positions_of("D", error_letters)

    out, _ = succeed(cli, "evaluate", mmi_run, data, "--against", mmi_run)
    assert "95% interval" in out
    assert "| 4000 Hz" in out
    assert "cannot tell" in out


def test_mistakes_in_the_search_are_named(cli, mmi_run, ctc_run, corpus, tmp_path):
    german_lm = tmp_path / "lm.arpa"
    (tmp_path / "text.txt").write_text("guten tag")
    succeed(cli, "lm", tmp_path / "text.txt", "--out", german_lm)
    lm = mmi_run / "lm.arpa"
    lexicon = corpus.with_name("lexicon.txt")

    mistakes = [
        (ctc_run, ["--beam=5"], "--beam needs a language model"),
        (ctc_run, ["--lm", lm, "--lexicon", lexicon], "--lexicon is for conformer-mmi"),
        (mmi_run, ["--lm", lexicon], "not an ARPA or KenLM model"),
        (mmi_run, ["--rescore-lm", mmi_run / "gone"], "Cannot read the language model"),
        (mmi_run, ["--lm", german_lm], "can say no word"),
        (mmi_run, ["--nbest=0"], "--nbest must be"),
        (mmi_run, ["--errors", lm], "exists already"),
        (mmi_run, ["--lm-weight=1", "--word-bonus=0", "--valid", corpus], "nothing is tuned"),
    ]
    for model, flags, cause in mistakes:
        assert cause in refusal(cli, "evaluate", model, corpus, *flags)
    assert "takes all the words" in refusal(cli, "evaluate", "--valid", corpus, mmi_run, corpus)


def test_a_test_split_is_never_tuned_on_even_if_it_validates_the_run(cli, corpus, tmp_path):
    rows = read_rows(corpus)
    for number, row in enumerate(rows):
        row["split"] = "test" if number < 9 else "train"
    data = write_rows(tmp_path / "list.csv", rows)
    run = train("conformer-mmi", data, tmp_path / "run", "--steps=1", "--valid", data)

    _, messages = evaluate(cli, run, data)

    assert "the defaults" in messages
    assert not (run / "decoding.json").exists()


def test_missing_words_and_clips_that_cannot_align_are_named(cli, corpus, tmp_path):
    rows = read_rows(corpus)
    rows[1]["text"] = "do " * 40 + rows[1]["text"]
    data = write_rows(tmp_path / "list.csv", rows)
    lexicon = tmp_path / "words"
    command = ["train", "conformer-mmi", data, *TINY, "--steps=2", "--valid", corpus]
    command += ["--lexicon", lexicon]

    lexicon.write_text(LEXICON.replace("FA F AA\n", ""))
    _, messages = succeed(cli, *command, "--out", tmp_path / "run")
    assert "Left out clip1: its text needs" in messages
    assert "errors: fa" in messages
    assert (tmp_path / "run/unknown_words.txt").read_text().startswith("fa\t")

    lexicon.write_text("HELLO HH AH L OW\n")
    assert "lacks most" in refusal(cli, *command, "--out", tmp_path / "other")


def test_letters_serve_without_a_lexicon_and_a_resumed_run_is_the_same_run(cli, tones, tmp_path):
    command = ["train", "conformer-mmi", tones, *TINY, "--steps=8", "--save-every-steps=4"]
    last_checkpoint = "checkpoints/step-00000008"
    whole = tmp_path / "whole"
    _, messages = succeed(cli, *command, "--out", whole)
    assert "from letters" in messages

    resumed = shutil.copytree(whole, tmp_path / "resumed")
    shutil.rmtree(resumed / last_checkpoint)
    succeed(cli, *command, "--out", resumed)

    expected = load_file(whole / last_checkpoint / "model.safetensors")
    actual = load_file(resumed / last_checkpoint / "model.safetensors")
    assert all(actual[key].equal(expected[key]) for key in expected)
    assert expected["bigram"].std() > 0
    succeed(cli, *command, "--out", tmp_path / "next", "--from", whole)


def test_a_new_run_does_not_replace_the_users_lexicon(cli, corpus, tmp_path):
    lexicon = tmp_path / "lexicon.txt"
    lexicon.write_text(LEXICON)
    command = ["train", "conformer-mmi", corpus, *TINY, "--steps=1", "--lexicon", lexicon]

    assert "would replace" in refusal(cli, *command, "--out", tmp_path)
    assert lexicon.read_text() == LEXICON


def test_a_resumed_runs_lexicon_may_move_but_not_change(cli, corpus, tmp_path):
    lexicon = tmp_path / "lexicon.txt"
    lexicon.write_text(LEXICON)
    run = tmp_path / "run"
    command = ["train", "conformer-mmi", corpus, *TINY, "--steps=1", "--out", run]
    succeed(cli, *command, "--lexicon", lexicon)

    moved = lexicon.rename(tmp_path / "moved.txt")
    succeed(cli, *command)
    succeed(cli, *command, "--lexicon", moved)

    moved.write_text(LEXICON + "FEE F IY\n")
    assert "is not the one" in refusal(cli, *command)
    succeed(cli, *command, "--accept-changes")
    assert "fee" in (run / "lexicon.txt").read_text()


LEXICON_FORMATS = {
    "cmudict": ";;; CMU\nDO  D OW\nDO(1)  D UW # rare\nIT'S  IH T S\n",
    "kaldi": (
        "!SIL SIL\n<unk> SPN\n[noise] NSN\ndo 1.0 D OW\ndo 0.5 D UW\ndo D OW\nit's 1.0 IH T S"
    ),
    "quoted": '"do"\t"D OW"\ndo\t"D UW"\n"it\'s"\t"IH T S"',
    "mfa": "\ufeffDo\t0.9\t0.1\t1.0\t1.0\tD OW\r\n\r\ndo\tD UW\r\nIt\u2019s\tIH T S\r\n",
}


@pytest.mark.parametrize("name", LEXICON_FORMATS)
def test_lexicons_read_alike_in_the_usual_formats(tmp_path, name):
    path = tmp_path / "lexicon.txt"
    path.write_bytes(LEXICON_FORMATS[name].encode())

    entries = lexicons.read(path, Normaliser())

    assert entries == {"do": [("D", "OW"), ("D", "UW")], "it's": [("IH", "T", "S")]}
