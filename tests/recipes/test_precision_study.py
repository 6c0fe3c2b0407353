"""``halfstep study``, with a built-in recipe and with a user's."""

import json
from pathlib import Path

import pytest
from expect import refusal, succeed
from jobs import make_corpus

OWN_RECIPE = Path(__file__).parents[2] / "examples/own_recipe_with_flags.py"
LEXICON = "DO D OW\nDO(2) D UW\nRE R EY\nMI M IY\nFA F AA\nSO S OW\nDOUGH D OW\n"


def wer_of(cli, model, data):
    out, _ = succeed(cli, "evaluate", model, data, "--json")
    return json.loads(out)["wer"]


@pytest.mark.slow
def test_a_study_tabulates_each_precision_against_the_first(cli, tmp_path):
    corpus = make_corpus(tmp_path / "corpus", 60, most_words=3, speakers=3)
    corpus.with_name("lexicon.txt").write_text(LEXICON)
    out = tmp_path / "study"
    study = ["study", "conformer-mmi", corpus, "--out", out, "--preset=tiny", "--steps=6"]
    study += ["--seeds=2", "--workers=0", "--memory-limit=12MB", "--precisions", "fp32", "fp16"]

    assert "--test" in refusal(cli, *study)  # the corpus has no test split

    printed, _ = succeed(cli, *study, "--test", corpus)
    assert printed == (out / "study.md").read_text()
    assert "| fp16 minus fp32 |" in printed
    fp32, fp16 = json.loads((out / "study.json").read_text())["precisions"]
    assert list(fp16["wer"]) == ["last", "averaged", "rescored"]
    assert all(wer["interval"][0] >= 0 for wer in fp16["wer"].values())
    assert fp16["steps"] == 12
    assert fp16["largest_batch_seconds"] > fp32["largest_batch_seconds"] > 0

    last_checkpoint = out / "fp16-seed-1/checkpoints/step-00000006"
    assert fp16["wer"]["last"]["by_seed"][1] == pytest.approx(wer_of(cli, last_checkpoint, corpus))
    succeed(cli, "report", out, "--out", tmp_path / "all.html")


def test_a_study_takes_a_users_recogniser_whose_batches_do_not_give_their_seconds(cli, tmp_path):
    corpus = make_corpus(tmp_path / "corpus", 8, most_words=2)
    out = tmp_path / "study"
    flags = ["--hidden-size=8", "--steps=2", "--batch-seconds=1", "--workers=0", "--seeds=1"]
    flags += ["--test", corpus, "--precisions", "fp32"]

    printed, _ = succeed(cli, "study", f"{OWN_RECIPE}:SPEC", corpus, "--out", out, *flags)

    assert "over utterances only" in printed
    [fp32] = json.loads((out / "study.json").read_text())["precisions"]
    assert list(fp32["wer"]) == ["last", "averaged"]
    assert fp32["audio_seconds_a_second"] > 0
    last_checkpoint = out / "fp32-seed-0/checkpoints/step-00000002"
    assert fp32["wer"]["last"]["mean"] == pytest.approx(wer_of(cli, last_checkpoint, corpus))
