import json
import shutil

import pytest
from jobs import make_corpus
from safetensors.torch import load_file

from halfstep.cli.main import main
from halfstep.data.text import lexicon as lexicons

LEXICON = "DO D OW\nDO(2) D UW\nRE R EY\nMI M IY\nFA F AA\nSO S OW\nDOUGH D OW\n<UNK> SPN\n"
TINY = ("--preset", "tiny", "--precision", "fp32", "--workers", 0, "--batch-seconds", 8)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    listed = make_corpus(tmp_path_factory.mktemp("phones"), 60, most_words=3, speakers=3)
    (listed.parent / "lexicon.txt").write_text(LEXICON)
    return listed


def trained(recipe, corpus, out, *more):
    main(
        [
            *map(
                str,
                (
                    "train",
                    recipe,
                    corpus,
                    "--out",
                    out,
                    *TINY,
                    "--no-augment",
                    "--save-every-steps",
                    10,
                    *more,
                ),
            )
        ]
    )
    return out


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    return trained("conformer-mmi", corpus, tmp_path_factory.mktemp("mmi"), "--steps", 70)


@pytest.fixture(scope="module")
def ctc_run(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("ctc")
    return trained("conformer", corpus, out, "--steps", 80, "--units", "chars")


def scores(cli, *arguments):
    status, out, err = cli("evaluate", *arguments, "--json")
    assert status == 0, err
    return json.loads(out), err


def test_a_run_gives_words_with_no_flag_wherever_it_is_moved(cli, run, corpus, tmp_path):
    shutil.copytree(run, moved := tmp_path / "moved")
    config = json.loads((moved / "config.json").read_text())
    config["options"]["data"] = [str(tmp_path / "gone")]
    (moved / "config.json").write_text(json.dumps(config))
    found, said = scores(cli, moved, corpus)
    assert found["wer"] < 5 and "no development set" not in said  # tuned when training ended
    name, text, _ = corpus.read_text().splitlines()[1].split(",")
    assert cli("transcribe", moved, corpus.parent / name)[1].endswith(f"\t{text}\n")
    assert cli("average", moved, "--last", 2, "--out", tmp_path / "mean")[0] == 0
    found, said = scores(cli, tmp_path / "mean", corpus)
    assert found["wer"] < 10 and "those tuned for other weights" in said


def test_n_best_lists_are_ranked_and_hold_the_homophone(cli, run, corpus):
    rows = (line.split(",") for line in corpus.read_text().splitlines())
    clip = corpus.parent / next(name for name, text, _ in rows if text == "do")
    lines = [
        line.split("\t") for line in cli("transcribe", run, clip, "--nbest", 3)[1].splitlines()
    ]
    assert [line[1] for line in lines] == ["1", "2", "3"] and lines[0][3] == "do"
    assert "dough" in (lines[1][3], lines[2][3]) and float(lines[0][2]) > float(lines[2][2])
    listed = json.loads(cli("transcribe", run, clip, "--nbest", 3, "--format", "json")[1])
    assert [entry["text"] for entry in listed["nbest"]] == [line[3] for line in lines]


def test_another_lexicon_brings_new_words(cli, run, corpus, tmp_path):
    (other := tmp_path / "other.txt").write_text(LEXICON.replace("MI M", "ME M") + "ZOO Z UW\n")
    status, out, err = cli("transcribe", run, *corpus.parent.glob("clip1?.wav"), "--lexicon", other)
    heard = {word for line in out.splitlines() for word in line.split("\t")[1].split()}
    assert status == 0 and "me" in heard and "mi" not in heard and "zoo (Z UW)" in err


def test_a_ctc_models_weights_are_tuned_once_and_saved(cli, ctc_run, corpus, tmp_path):
    for order in (2, 4):
        cli("lm", corpus, "--order", order, "--out", tmp_path / f"{order}.arpa")
    flags = "--lm", tmp_path / "2.arpa", "--rescore-lm", tmp_path / "4.arpa", "--nbest", 5
    (first, tuning), (second, quiet) = (scores(cli, ctc_run, corpus, *flags) for _ in range(2))
    assert "Tuned on 3 development" in tuning and "Tuned" not in quiet and first == second
    assert first["oracle_wer"] <= first["wer"] <= scores(cli, ctc_run, corpus)[0]["wer"]
    assert "tuned on 3 of these utterances" in quiet
    assert "tuned on 60 of these" in scores(cli, ctc_run, corpus, *flags, "--valid", corpus)[1]
    assert "tuned on 3 of these" in scores(cli, ctc_run, corpus, *flags)[1]
    muted, _ = scores(cli, ctc_run, corpus, *flags, "--lm-weight", 0, "--word-bonus", -1000)
    assert muted["deletions"] > first["deletions"]


def test_evaluate_says_who_errs_where_and_whether_two_models_differ(cli, run, corpus, tmp_path):
    header, *rows = corpus.read_text().splitlines()
    rows = [f"{corpus.parent}/{row}" for row in rows]
    rows[0] = rows[0].replace(".wav,", ".wav,so so ")
    (listed := tmp_path / "list.csv").write_text("\n".join([header, *rows]))
    weak = trained("conformer", corpus, tmp_path / "weak", "--steps", 1)
    found, _ = scores(cli, run, listed, "--against", weak, "--errors", tmp_path / "errors.txt")
    assert found["wer_interval"][0] <= found["wer"] < found["wer_interval"][1]
    assert sum(own["words"] for own in found["speakers"].values()) == found["words"]
    assert found["speakers"]["4000 Hz"]["deletions"] >= 2
    assert found["against"]["difference_interval"][1] < 0 and found["against"]["p"] < 0.01
    title, reference, heard, marks = (tmp_path / "errors.txt").read_text().splitlines()[:4]
    assert title.startswith("clip0: 2 error(s)") and reference.startswith("REF so so")
    assert [at for at, c in enumerate(heard) if c == "*"] == [
        at for at, c in enumerate(marks) if c == "D"
    ]
    printed = cli("evaluate", run, listed, "--against", run)[1]
    assert "95% interval" in printed and "| 4000 Hz" in printed and "cannot tell" in printed


def test_mistakes_in_the_search_are_named(cli, run, ctc_run, corpus, tmp_path):
    (tmp_path / "text.txt").write_text("guten tag")
    cli("lm", tmp_path / "text.txt", "--out", foreign := tmp_path / "lm.arpa")
    assert "takes all the words" in cli("evaluate", "--valid", corpus, run, corpus)[2]
    lm, words = run / "lm.arpa", corpus.parent / "lexicon.txt"
    for arguments, cause in [
        ((ctc_run, "--beam", 5), "--beam needs a language model"),
        ((ctc_run, "--lm", lm, "--lexicon", words), "--lexicon is for conformer-mmi"),
        ((run, "--lm", words), "no ARPA or KenLM model"),
        ((run, "--rescore-lm", run / "gone"), "Cannot read the language model"),
        ((run, "--lm", foreign), "can say no word"),
        ((run, "--nbest", 0), "--nbest must be"),
        ((run, "--errors", lm), "exists already"),
        ((run, "--lm-weight", 1, "--word-bonus", 0, "--valid", corpus), "nothing is tuned"),
    ]:
        status, _, message = cli("evaluate", arguments[0], corpus, *arguments[1:])
        assert status == 2 and cause in message


def test_a_test_split_is_never_tuned_on_even_if_it_validates_the_run(cli, corpus, tmp_path):
    header, *rows = corpus.read_text().splitlines()
    rows = [f"{corpus.parent}/{row},{'test' if n < 9 else 'train'}" for n, row in enumerate(rows)]
    (listed := tmp_path / "list.csv").write_text("\n".join([f"{header},split", *rows]))
    run = trained("conformer-mmi", listed, tmp_path / "run", "--steps", 1, "--valid", listed)
    assert "the defaults" in scores(cli, run, listed)[1] and not (run / "decoding.json").exists()


def test_missing_words_and_clips_that_cannot_align_are_named(cli, corpus, tmp_path):
    header, *rows = corpus.read_text().splitlines()
    rows = [
        f"{corpus.parent}/{row}".replace("clip1.wav,", f"clip1.wav,{'do ' * 40}") for row in rows
    ]
    (listed := tmp_path / "list.csv").write_text("\n".join([header, *rows]))
    (words := tmp_path / "words").write_text(LEXICON.replace("FA F AA\n", ""))
    train = "train", "conformer-mmi", listed, *TINY, "--steps", 2, "--valid", corpus
    status, _, said = cli(*train, "--out", tmp_path / "run", "--lexicon", words)
    assert status == 0 and "Left out clip1: its text needs" in said
    assert (tmp_path / "run" / "unknown_words.txt").read_text().startswith("fa\t")
    assert "errors: fa" in said
    words.write_text("HELLO HH AH L OW\n")
    status, _, said = cli(*train, "--out", tmp_path / "other", "--lexicon", words)
    assert status == 2 and "lacks most" in said


def test_letters_serve_without_a_lexicon_and_a_resumed_run_is_the_same_run(cli, tones, tmp_path):
    train = "train", "conformer-mmi", tones, *TINY, "--steps", 8, "--save-every-steps", 4
    whole = tmp_path / "whole"
    assert "from letters" in cli(*train, "--out", whole)[2]
    shutil.copytree(whole, cut := tmp_path / "cut")
    shutil.rmtree(cut / "checkpoints" / "step-00000008")
    assert cli(*train, "--out", cut)[0] == 0
    ours, theirs = (
        load_file(r / "checkpoints/step-00000008/model.safetensors") for r in (whole, cut)
    )
    assert all(ours[key].equal(theirs[key]) for key in ours) and ours["bigram"].std() > 0
    assert cli(*train, "--out", tmp_path / "next", "--from", whole)[0] == 0


def test_a_lexicon_may_move_but_not_change_and_no_file_of_the_users_is_replaced(
    cli, corpus, tmp_path
):
    (words := tmp_path / "lexicon.txt").write_text(LEXICON)
    train = "train", "conformer-mmi", corpus, *TINY, "--steps", 1, "--out"
    status, _, said = cli(*train, tmp_path, "--lexicon", words)
    assert status == 2 and "would replace" in said and words.read_text() == LEXICON
    assert cli(*train, tmp_path / "run", "--lexicon", words)[0] == 0
    moved = words.rename(tmp_path / "moved.txt")
    assert (
        cli(*train, tmp_path / "run")[0]
        == cli(*train, tmp_path / "run", "--lexicon", moved)[0]
        == 0
    )
    moved.write_text(LEXICON + "FEE F IY\n")
    assert "is not the one" in cli(*train, tmp_path / "run")[2]
    assert cli(*train, tmp_path / "run", "--accept-changes")[0] == 0
    assert "fee" in (tmp_path / "run" / "lexicon.txt").read_text()


def test_lexicons_read_alike_in_the_usual_formats(tmp_path):
    wanted = {"do": [("D", "OW"), ("D", "UW")], "it's": [("IH", "T", "S")]}
    for text in (
        ";;; CMU\nDO  D OW\nDO(1)  D UW # rare\nIT'S  IH T S\n",
        "!SIL SIL\n<unk> SPN\n[noise] NSN\ndo 1.0 D OW\ndo 0.5 D UW\ndo D OW\nit's 1.0 IH T S",
        '"do"\t"D OW"\ndo\t"D UW"\n"it\'s"\t"IH T S"',
        "\ufeffDo\t0.9\t0.1\t1.0\t1.0\tD OW\r\n\r\ndo\tD UW\r\nIt\u2019s\tIH T S\r\n",
    ):
        (path := tmp_path / "lexicon.txt").write_bytes(text.encode())
        assert lexicons.read(path, "lower") == wanted


@pytest.mark.slow
def test_a_study_tabulates_each_precision_against_the_first(cli, corpus, tmp_path):
    study = "study", "conformer-mmi", corpus, "--out", tmp_path, "--preset", "tiny", "--steps", 6
    study += "--seeds", 2, "--workers", 0, "--memory-limit", "12MB", "--precisions", "fp32", "fp16"
    status, _, said = cli(*study)
    assert status == 2 and "--test" in said
    status, out, said = cli(*study, "--test", corpus.parent / "list.csv")
    assert status == 0, said
    assert out == (tmp_path / "study.md").read_text() and "| fp16 less fp32 |" in out
    full, half = json.loads((tmp_path / "study.json").read_text())["precisions"]
    assert list(half["wer"]) == ["last", "averaged", "rescored"] and half["steps"] == 12
    assert half["largest_batch_seconds"] > full["largest_batch_seconds"] > 0
    assert cli("report", tmp_path, "--out", tmp_path / "all.html")[0] == 0
    alone, _ = scores(cli, tmp_path / "fp16-seed-1/checkpoints/step-00000006", corpus)
    assert half["wer"]["last"]["by_seed"][1] == pytest.approx(alone["wer"])
