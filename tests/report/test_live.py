"""The page that a run keeps up to date by itself."""

import errno
import json
import signal
import sys

import pytest
from pages import Page
from support import assert_same_weights, last_weights, lines, untimed_metrics

from halfstep import Stepper
from halfstep.report import live
from halfstep.report.html import page
from halfstep.runtime.system import files


@pytest.fixture
def train(cli, tones, tmp_path, monkeypatch):
    def run(*flags, out=tmp_path / "run", status=0):
        options = ["--preset", "tiny", "--precision", "fp32", "--workers", "0", "--steps", "6"]
        arguments = ["train", "conformer", str(tones), *options, "--out", str(out), *flags]
        monkeypatch.setattr(sys, "argv", ["/opt/bin/halfstep", *arguments])
        found, _, messages = cli(*arguments)
        assert found == status, messages
        return messages

    return run


@pytest.fixture
def after_every_step(monkeypatch):
    monkeypatch.setattr(live, "_EVERY_SECONDS", 0)
    monkeypatch.setattr(live, "_MOST_OF_THE_TIME", float("inf"))


def before_each_step(monkeypatch, action):
    step = Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda self, *b: (action(self.steps), step(self, *b))[1])


def test_a_finished_run_has_its_page_and_a_model_made_from_it_has_none(train, cli, tmp_path):
    assert f"The report is {tmp_path / 'run' / 'report.html'}." in train()
    shown = Page(tmp_path / "run/report.html")
    assert "Finished at step 6" in shown.verdict and "The run stands for step 6." in shown.verdict
    assert shown.texts("div.utterance") and shown.texts("span.error")
    assert shown.texts("pre")[0].startswith("halfstep train conformer ")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["scores"]["wer"] == lines(tmp_path / "run/metrics.jsonl")[-1]["valid_wer"]
    assert summary["padding_steps"] == 6 and 0 < summary["padding_share"] < 1
    assert 0 < summary["validation_seconds"] < summary["wall_seconds"]
    assert cli("average", tmp_path / "run", "--last", 1, "--out", tmp_path / "model")[0] == 0
    kept = {path.name for path in (tmp_path / "model").iterdir()}
    assert kept == {"config.json", "model.json", "model.safetensors", "state.json"}


def test_refreshing_shows_each_step_and_changes_no_bit(
    train, tmp_path, monkeypatch, after_every_step
):
    run, plain, seen = tmp_path / "run", tmp_path / "plain", []
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda _: seen.append(Page(run / "report.html")))
        train()
    assert all(f"At step {n} of 6" in shown.verdict for n, shown in enumerate(seen))
    assert seen[5].values("body", "data-reloads") == [""]
    assert "data-reloads=" not in (run / "report.html").read_text(encoding="utf-8")
    monkeypatch.setattr(live.LiveReport, "_refresh", lambda _: False)
    train(out=plain)
    assert_same_weights(last_weights(run), last_weights(plain))
    assert untimed_metrics(run) == untimed_metrics(plain)
    assert lines(run / "events.jsonl") == lines(plain / "events.jsonl")


def test_an_interrupted_run_says_so_until_it_has_been_resumed(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda step: step == 2 and signal.raise_signal(signal.SIGTERM))
        train(status=128 + signal.SIGTERM)
    assert "Interrupted by SIGTERM at step 3 of 6" in Page(tmp_path / "run/report.html").verdict
    train("--seed", "0")
    shown = Page(tmp_path / "run/report.html")
    assert "Finished at step 6" in shown.verdict and len(shown.texts("pre")) == 2
    assert json.loads((tmp_path / "run/summary.json").read_text())["padding_steps"] == 6


def test_a_run_that_diverges_says_so_once_even_without_its_summary(train, tmp_path):
    said = train("--lr", "1e30", status=1)
    cause = said.splitlines()[-1].removeprefix("halfstep: ")
    assert cause.startswith("Training diverged")
    shown = [Page(tmp_path / "run/report.html")]
    (tmp_path / "run/summary.json").unlink()
    for one in (*shown, Page.of(tmp_path / "run")):
        assert one.texts("h1")[0].startswith("The run failed") and one.verdict.count(cause) == 1


def test_any_other_error_is_named_on_the_page_and_still_raised(train, tmp_path, monkeypatch):
    before_each_step(monkeypatch, lambda step: 1 / (2 - step))
    with pytest.raises(ZeroDivisionError):
        train()
    verdict = Page(tmp_path / "run/report.html").verdict
    assert "failed after 2 steps" in verdict and "ZeroDivisionError: division by zero" in verdict


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyError("a fault")])
def test_a_page_that_cannot_be_written_is_mentioned_once_and_tried_again(
    train, tmp_path, monkeypatch, after_every_step, error
):
    write, failures = files.write_atomically, [error] * 4

    def failing(path, content):
        if path.name == page.FILE and failures:
            raise failures.pop()
        write(path, content)

    monkeypatch.setattr(files, "write_atomically", failing)
    assert train().count("Cannot refresh report.html") == 1
    assert not failures and "Finished" in Page(tmp_path / "run/report.html").verdict
