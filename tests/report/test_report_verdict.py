"""What the top of a report says about a run."""

import os
import time

import pytest
from pages import Page, append, make_run, validation
from support import mlp, poisoned, regression, sgd, sum_loss


def test_the_verdict_gives_the_best_score_and_says_that_it_got_worse(tmp_path):
    run = make_run(tmp_path / "run", wers=(50, 10, 12, 15, 20))
    append(run / "metrics.jsonl", validation(0, wer=90))
    page = Page.of(run)
    assert page.texts("h1") == ["The model gets 10% of the validation words wrong."]
    assert "It made 20 substitutions in 200 words" in page.verdict
    assert "Before training, the word error rate was 90%" in page.verdict
    assert "best at step 40, and worse by step 100" in page.verdict
    assert "Nothing. No step had to be retried or skipped." in page.verdict


@pytest.mark.parametrize(
    ("wers", "trend"),
    [
        ((90, 80, 70, 60, 50, 40, 30, 20, 10, 12), "was still improving at step 90."),
        ((50, 10, 11, 12, 10), "has hardly improved since step 40."),
    ],
)
def test_a_wobble_at_the_end_is_not_taken_for_getting_worse(tmp_path, wers, trend):
    assert trend in Page.of(make_run(tmp_path / "run", wers)).verdict


def test_the_verdict_leaves_out_the_steps_that_cannot_give_the_best_model(tmp_path):
    run = make_run(tmp_path / "run", wers=(50, 5, 30, 30, 30, 30, 30, 30, 20, 20), steps=1000)
    append(run / "summary.json", {"unranked_steps": 600})
    page = Page.of(run)
    assert page.texts("h1") == ["The model gets 20% of the validation words wrong."]
    assert "has hardly improved since step 900." in page.verdict


def test_a_score_of_unknown_direction_is_not_minimised(tmp_path):
    run = make_run(tmp_path / "run")
    append(run / "metrics.jsonl", {"step": 50, "valid_accuracy": 0.5})
    append(run / "metrics.jsonl", {"step": 90, "valid_accuracy": 0.9})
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
    run = make_run(tmp_path / "run", **changes)
    assert f"What limited its speed {limit}" in Page.of(run).verdict


def test_a_steppers_own_folder_shows_its_bad_data_and_its_loss_scale(tmp_path):
    with sgd(mlp(), sum_loss, "fp16", run_dir=tmp_path / "run", loss_scale=2.0**30) as stepper:
        for batch in (regression(), poisoned(regression(), 3), regression()):
            stepper.step(batch)
            stepper.log({"temperature": 0.5, "remark": "warm"})
        stepper.save()
    page = Page.of(tmp_path / "run")
    assert "Bad data turned up once, in utt3" in page.verdict
    assert "overflowed" in page.verdict
    assert "Nothing has been validated" in page.verdict
    assert "Precision fp16" in page.verdict
    titles = {chart.texts("h3")[0].partition(" by ")[0] for chart in page.select("figure.card")}
    assert {"Loss", "Loss scale", "Headroom in fp16", "temperature"} <= titles
    assert "remark" not in titles
    marks = page.texts("g.mark.warn")
    assert any(mark.startswith("Step 2: ") and "utt3" in mark for mark in marks)


def test_a_run_without_steps_says_so(tmp_path):
    append(tmp_path / "run/config.json", {"recipe": "conformer"})
    assert Page.of(tmp_path / "run").texts("h1") == ["No step has been taken yet."]


def test_a_run_with_no_finite_value_and_damaged_files_has_a_report(tmp_path):
    run = make_run(tmp_path / "run", steps=3, loss=None)
    append(run / "metrics.jsonl", {"step": 3, "valid_loss": None})
    for name in ("config.json", "summary.json", "samples/step-00000003/transcripts.json"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text('{"torn')
    page = Page.of(run)
    assert page.texts("h1") == ["The validation loss is not finite."]
    assert "The loss was not finite at 3 steps." in page.verdict

    append(tmp_path / "new/config.json", {"recipe": "conformer"})
    assert "no validation score in common" in Page.of(run, tmp_path / "new").verdict


def test_a_run_that_was_killed_is_not_shown_as_running(tmp_path):
    run = make_run(tmp_path / "run")
    append(run / "summary.json", {"state": "running", "total_steps": 700})
    assert "with about 60 s to go" in Page.of(run).verdict

    yesterday = time.time() - 24 * 3600
    for path in run.iterdir():
        os.utime(path, (yesterday, yesterday))
    assert "Nothing has been logged since step 100 of 700" in Page.of(run).verdict


@pytest.mark.parametrize(
    ("message", "fatal", "has_failed"),
    [("In other words.", True, True), ("Training diverged: no.", False, False), ("", "no", False)],
)
def test_details_and_not_words_tell_a_fatal_divergence(tmp_path, message, fatal, has_failed):
    run = make_run(tmp_path / "run")
    event = {"step": 101, "kind": "divergence", "message": message, "fatal": fatal}
    append(run / "events.jsonl", event)
    assert ("The run failed after 100 steps." in Page.of(run).verdict) == has_failed
