"""The page that a run keeps up to date by itself."""

import errno
import json
import signal
import sys

import pytest
from pages import Page
from support import assert_same_weights, last_weights, read_jsonl, untimed_metrics

from halfstep import Stepper
from halfstep.report import live
from halfstep.report.html import page
from halfstep.runtime.system import files


@pytest.fixture
def run(tmp_path):
    """The folder that ``train`` trains into by default."""
    return tmp_path / "run"


@pytest.fixture
def train(cli, tones, run, monkeypatch):
    """Trains for six steps, checks the exit status, and gives the messages."""

    def train(*flags, out=run, expected_status=0):
        options = ["--preset", "tiny", "--precision", "fp32", "--workers", "0", "--steps", "6"]
        arguments = ["train", "conformer", str(tones), *options, "--out", str(out), *flags]
        monkeypatch.setattr(sys, "argv", ["/opt/bin/halfstep", *arguments])
        status, _, messages = cli(*arguments)
        assert status == expected_status, messages
        return messages

    return train


@pytest.fixture
def refresh_after_every_step(monkeypatch):
    monkeypatch.setattr(live, "_REFRESH_EVERY_SECONDS", 0)
    monkeypatch.setattr(live, "_MAX_SHARE_OF_TIME", float("inf"))


def before_each_step(monkeypatch, action):
    """Call ``action`` with the number of steps taken, before each further one."""
    step = Stepper.step

    def step_after_action(stepper, *micro_batches):
        action(stepper.steps)
        return step(stepper, *micro_batches)

    monkeypatch.setattr(Stepper, "step", step_after_action)


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def test_a_finished_run_has_its_page_and_a_model_made_from_it_has_none(train, cli, run, tmp_path):
    assert f"The report is {run / 'report.html'}." in train()
    report = Page(run / "report.html")
    assert "Finished at step 6" in report.verdict
    assert "The best checkpoint is step 6." in report.verdict
    assert report.select("div.utterance")[0].select("span.error")
    assert report.texts("pre")[0].startswith("halfstep train conformer ")

    summary = summary_of(run)
    assert summary["scores"]["wer"] == read_jsonl(run / "metrics.jsonl")[-1]["valid_wer"]
    assert summary["padding_steps"] == 6
    assert 0 < summary["padding_share"] < 1
    assert 0 < summary["validation_seconds"] < summary["wall_seconds"]

    assert cli("average", run, "--last", 1, "--out", tmp_path / "model")[0] == 0
    model_files = {path.name for path in (tmp_path / "model").iterdir()}
    assert model_files == {"config.json", "model.json", "model.safetensors", "state.json"}


def test_refreshing_shows_each_step_and_changes_no_bit(
    train, run, tmp_path, monkeypatch, refresh_after_every_step
):
    reports = []
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda _: reports.append(Page(run / "report.html")))
        train()
    for steps, report in enumerate(reports):
        assert f"At step {steps} of 6" in report.verdict
    assert reports[5].values("body", "data-reloads") == [""]
    assert "data-reloads" not in Page(run / "report.html").select("body")[0].attributes

    unreported = tmp_path / "unreported"
    monkeypatch.setattr(live.LiveReport, "_refresh", lambda _: None)
    train(out=unreported)
    assert_same_weights(last_weights(run), last_weights(unreported))
    assert untimed_metrics(run) == untimed_metrics(unreported)
    assert read_jsonl(run / "events.jsonl") == read_jsonl(unreported / "events.jsonl")


def test_an_interrupted_run_says_so_until_it_has_been_resumed(train, run, monkeypatch):
    def interrupt_the_third_step(steps):
        if steps == 2:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        before_each_step(patch, interrupt_the_third_step)
        train(expected_status=128 + signal.SIGTERM)
    assert "Interrupted by SIGTERM at step 3 of 6" in Page(run / "report.html").verdict

    train("--seed", "0")
    report = Page(run / "report.html")
    assert "Finished at step 6" in report.verdict
    assert len(report.texts("pre")) == 2  # both commands
    assert summary_of(run)["padding_steps"] == 6


def test_a_run_that_diverges_says_so_once_even_without_its_summary(train, run):
    messages = train("--lr", "1e30", expected_status=1)
    cause = messages.splitlines()[-1].removeprefix("halfstep: ")
    assert cause.startswith("Training diverged")
    with_summary = Page(run / "report.html")
    (run / "summary.json").unlink()
    without_summary = Page.of(run)
    for report in (with_summary, without_summary):
        assert report.texts("h1")[0].startswith("The run failed")
        assert report.verdict.count(cause) == 1


def test_any_other_error_is_named_on_the_page_and_still_raised(train, run, monkeypatch):
    before_each_step(monkeypatch, lambda steps: 1 / (2 - steps))
    with pytest.raises(ZeroDivisionError):
        train()
    verdict = Page(run / "report.html").verdict
    assert "failed after 2 steps" in verdict
    assert "ZeroDivisionError: division by zero" in verdict


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyError("a fault")])
def test_a_page_that_cannot_be_written_is_mentioned_once_and_tried_again(
    train, run, monkeypatch, refresh_after_every_step, error
):
    write = files.write_atomically
    errors_left = [error] * 4

    def failing_write(path, content):
        if path.name == page.FILE and errors_left:
            raise errors_left.pop()
        write(path, content)

    monkeypatch.setattr(files, "write_atomically", failing_write)
    assert train().count("Cannot refresh report.html") == 1
    assert not errors_left
    assert "Finished" in Page(run / "report.html").verdict
