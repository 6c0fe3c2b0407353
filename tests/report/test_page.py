"""What the page says about a folder, and the command that writes it."""

import base64
import json
import os
import shutil
import time

import pytest
from pages import HOSTILE, Page, append, make_full_run, make_run, step, validation
from support import ROOT, finish, mean_loss, mlp, poisoned, regression, sgd, start, sum_loss

from halfstep.engine.autotune import precision_trial
from halfstep.report.analysis.record import Reader
from halfstep.report.analysis.trial import trial_of


def test_the_verdict_gives_the_best_score_and_says_that_it_got_worse(tmp_path):
    run = make_run(tmp_path / "run", (50, 10, 12, 15, 20))
    append(run / "metrics.jsonl", validation(0, 90))
    page = Page.of(run)
    assert page.texts("h1") == ["The model gets 10% of the validation words wrong."]
    assert "It made 20 substitutions in 200 words" in page.verdict
    assert "Before training, the word error rate was 90%" in page.verdict
    assert "best at step 40, and worse by step 100" in page.verdict
    assert "Nothing. No step had to be healed" in page.verdict


@pytest.mark.parametrize(
    ("wers", "trend"),
    [
        ((*range(90, 10, -10), 10, 12), "was still improving at step 90."),
        ((50, 10, 11, 12, 10), "has hardly improved since step 40."),
    ],
)
def test_a_wobble_at_the_end_is_not_taken_for_getting_worse(tmp_path, wers, trend):
    assert trend in Page.of(make_run(tmp_path / "run", wers)).verdict


def test_a_score_of_unknown_direction_is_not_minimised(tmp_path):
    run = make_run(tmp_path / "run")
    append(run / "metrics.jsonl", *({"step": n, "valid_accuracy": n / 100} for n in (50, 90)))
    assert Page.of(run).texts("h1") == ["The validation accuracy is 0.9."]


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({}, "The model's own arithmetic: forward and backward took 90% of a step."),
        ({"step_seconds": 0.3, "data_seconds": 0.21}, "Loading limits the speed: 70% of a step"),
        ({"step_seconds": 0.2, "saving_seconds": 0.11}, "Saving checkpoints takes 55% of a step."),
    ],
)
def test_the_verdict_names_what_limited_the_speed(tmp_path, changes, limit):
    assert f"What limited its speed{limit}" in Page.of(make_run(tmp_path / "a", **changes)).verdict


def test_a_steppers_own_folder_shows_its_bad_data_and_its_loss_scale(tmp_path):
    with sgd(mlp(), sum_loss, "fp16", run_dir=tmp_path / "run", loss_scale=2.0**30) as stepper:
        for batch in (regression(), poisoned(regression(), 3), regression()):
            stepper.step(batch)
            stepper.log({"temperature": 0.5, "remark": "warm"})
        stepper.save()
    page = Page.of(tmp_path / "run")
    assert "Bad data turned up once, in utt3" in page.verdict and "overflowed" in page.verdict
    assert "Nothing has been validated" in page.verdict and "Precisionfp16" in page.verdict
    titles = {label.split(",")[0] for _, a, _ in page.elements if (label := a.get("aria-label"))}
    assert {"Loss", "Loss scale", "Headroom in fp16", "temperature"} <= titles
    assert "remark" not in titles
    assert any("Step 2: Bad data in utt3" in text for text in page.texts("g.mark"))


def test_the_trials_table_has_the_figures_of_a_real_trial(tmp_path, monkeypatch):
    monkeypatch.setattr(precision_trial, "candidates", lambda _: ["fp32", "bf16", "fp16"])
    monkeypatch.setattr(
        precision_trial, "product_rates", lambda *_: {"fp32": 10, "bf16": 30, "fp16": 20}
    )
    monkeypatch.setattr(
        precision_trial, "gradient_errors", lambda *_: ({"bf16": 0.012, "fp16": 0.4}, 0.05)
    )
    monkeypatch.setattr(precision_trial, "timings", lambda *_: ({"fp32": 0.2, "bf16": 0.1}, False))
    with sgd(mlp(), mean_loss, "auto", run_dir=tmp_path / "run") as stepper:
        stepper.step(regression())
    found = trial_of(Reader(tmp_path / "run").read())
    assert found.gigaflops == {"fp32": 10, "bf16": 30, "fp16": 20} and found.tolerance_percent == 5
    assert found.error_percent == {"bf16": 1.2, "fp16": 40}
    page = Page.of(tmp_path / "run")
    assert "It ran in bf16, which measured 2.00 times as fast as fp32." in page.verdict
    assert page.texts("span.badge") == ["chosen", "disagrees"]


def test_errors_in_transcripts_are_marked_and_undone_steps_are_not_shown(tmp_path):
    run = make_run(tmp_path / "run", (20,))
    words = [["one", "one"], ["two", "too"], ["three", None], [None, "four"]]
    append(run / "samples/step-00000100/transcripts.json", [{"id": "a", "alignment": words}])
    append(run / "samples/step-00000200/transcripts.json", [{"id": "b", "alignment": words}])
    page = Page.of(run)
    assert page.texts("div.utterance") == ["a3 errors in 3 wordsone twotoo three four "]
    assert page.texts("del")[-3:] == ["two", "three", ""]
    assert page.texts("ins")[-3:] == ["too", "", "four"]


def test_a_flawless_validation_does_not_show_an_earlier_ones_errors(tmp_path):
    run = make_run(tmp_path / "run", (20, 0))
    append(run / "samples/step-00000050/transcripts.json", [{"id": "a", "alignment": [["a", "b"]]}])
    append(run / "samples/step-00000100/transcripts.json", [])
    page = Page.of(run)
    assert page.texts("h1") == ["The model gets every validation word right."]
    assert "At step 100, no validation utterance had an error." in page.texts("p")


def test_samples_are_inside_the_page_unless_they_are_too_large(tmp_path):
    run = make_run(tmp_path / "run")
    for number in range(10, 101, 10):
        (folder := run / f"samples/step-{number:08d}").mkdir(parents=True)
        (folder / "attention.png").write_bytes(b"%d" % number)
    (folder / "speech.wav").write_bytes(b"RIFF")
    (folder / "long.wav").write_bytes(bytes(5 << 20))
    page = Page.of(run)
    shown = [base64.b64decode(source.split(",")[1]) for source in page.values("img", "src")]
    assert shown == [b"100", b"10", b"50"]
    assert page.values("audio", "src") == ["data:audio/wav;base64,UklGRg=="]
    assert "in samples/step-00000100: long.wav." in page.texts("main")[0]


def test_users_text_stays_text(tmp_path):
    def page_with(text, count):
        runs = [make_full_run(tmp_path / str(len(text)) / name, text) for name in "ab"]
        return Page.of(*runs[:count])

    for count in (1, 2):
        plain, hostile = page_with("PLAIN", count), page_with(HOSTILE, count)
        shapes = [[(name, list(a)) for name, a, _ in p.elements] for p in (plain, hostile)]
        assert shapes[0] == shapes[1]
        assert hostile.texts("main")[0].count(HOSTILE) == plain.texts("main")[0].count("PLAIN") > 5


def test_text_that_is_not_valid_unicode_is_still_shown(tmp_path):
    assert "caf?\ufffd語" in Page.of(make_full_run(tmp_path / "run", "caf\udce9\0語")).verdict


def test_a_long_run_with_many_events_gives_a_small_page(tmp_path):
    run = make_run(tmp_path / "run", steps=50_000)
    overflow = {"kind": "overflow", "message": "It overflowed."}
    append(run / "events.jsonl", *({"step": n} | overflow for n in range(1, 50_000, 5)))
    page = Page.of(run)
    assert "overflowed 10,000 times" in page.verdict
    assert (tmp_path / "page.html").stat().st_size < 100_000


def test_runs_without_steps_or_finite_values_or_sound_files(tmp_path):
    append(tmp_path / "new/config.json", {"recipe": "conformer"})
    assert Page.of(tmp_path / "new").texts("h1") == ["No step has been taken yet."]
    run = make_run(tmp_path / "run", steps=3, loss=None)
    append(run / "metrics.jsonl", {"step": 3, "valid_loss": None})
    for name in ("config.json", "summary.json", "samples/step-00000003/transcripts.json"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text('{"torn')
    page = Page.of(run)
    assert page.texts("h1") == ["The validation loss is not finite."]
    assert "The loss was not finite at 3 steps." in page.verdict
    assert "no validation score in common" in Page.of(run, tmp_path / "new").verdict


def test_a_run_that_was_killed_does_not_pass_for_a_running_one(tmp_path):
    run = make_run(tmp_path / "run")
    append(run / "summary.json", {"state": "running", "total_steps": 700})
    assert "with about 60 s to go" in Page.of(run).verdict
    for path in run.iterdir():
        os.utime(path, (time.time() - 86_400,) * 2)
    assert "Nothing has been logged since step 100 of 700" in Page.of(run).verdict


def test_a_comparison_ranks_runs_and_lists_only_what_differs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, wer, lr, seconds in (("a", 20, 0.1, 0.1), ("b", 10, 0.2, 0.2)):
        run = make_run(tmp_path / name / "run", (50, wer), step_seconds=seconds)
        append(run / "config.json", {"recipe": "conformer", "options": {"lr": lr, "seed": 0}})
    assert cli("report", "a/run", "b/run", "b/run/")[:2] == (0, "comparison.html\n")
    page = Page(tmp_path / "comparison.html")
    assert page.texts("h1") == ["b/run has the lowest word error rate: 10%, against 20% for a/run."]
    assert "a/run trained fastest, 2 times as fast as b/run." in page.verdict
    assert page.texts("table.even") == ["a/runb/run--lr0.10.2"]
    drawn = [json.loads(readout) for readout in page.values("div.plot", "data-readout")]
    [by_time] = [readout["curves"] for readout in drawn if readout["along"] == "second"]
    assert [curve[2:] for curve in by_time] == [[[5, 10], [50, 20]], [[10, 20], [50, 10]]]


def test_a_stored_run_opens_without_torch(tmp_path):
    run = shutil.copytree(ROOT / "tests/formats/1/run", tmp_path / "run")
    program = "import sys, halfstep.cli.main as m; m.main(); sys.exit('torch' in sys.modules)"
    assert finish(start("-c", program, "report", run)) == f"{run / 'report.html'}\n"
    verdict = Page(run / "report.html").verdict
    assert "Finished at step 3" in verdict and "overflowed once" in verdict


def test_mistakes_are_named(cli, tmp_path):
    run, later = make_run(tmp_path / "run"), make_run(tmp_path / "later")
    append(later / "summary.json", {"format": 2})
    mistakes = {
        "Give a run folder": (),
        "does not exist": (run, tmp_path / "nowhere"),
        "is not a run folder": (tmp_path,),
        "holds a model": (ROOT / "tests/formats/1-recipes/wavernn",),
        "Upgrade halfstep": (later,),
        "is not a report": (run, "--out", run / "metrics.jsonl"),
        "is not a file": (run, "--out", tmp_path),
        "Cannot write": (run, "--out", run / "metrics.jsonl/report.html"),
    }
    for cause, arguments in mistakes.items():
        status, _, said = cli("report", *arguments)
        assert status == 2 and cause in said
    append(run / "metrics.jsonl", step(101))
    assert [cli("report", run)[0] for _ in range(2)] == [0, 0]
