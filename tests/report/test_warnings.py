"""What a run says on the terminal also reaches its events and the top of its report."""

import json
import shlex
import warnings

import pytest
from pages import Page, append, make_run, validation
from support import read_jsonl

from halfstep.commands.shared.scores import print_scores
from halfstep.decoding import statistics
from halfstep.engine.autotune.throughput import ThroughputMonitor
from halfstep.report.analysis import quality

ALL_IS_WELL = "Nothing. No step had to be retried or skipped."

RECIPE = """
import warnings

import torch

import halfstep
from halfstep.runtime.system.console import say, warn


def recipe(options):
    say("The filter is guessed.")
    warn("The microphone is upside down.")
    warnings.warn("A library frowns.", UserWarning)
    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.weight)
    torch.nn.init.zeros_(model.bias)

    def evaluate(model):
        say("Routine.")
        warn("Validation has a qualm.")
        return {"loss": float(model.bias.abs())}

    return halfstep.Recipe(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        loss=lambda model, batch: (model(batch) - 1).square().mean(),
        data=halfstep.Examples([torch.ones(1)] * 4, [1.0] * 4, torch.stack),
        evaluate=evaluate,
        scores_first=True,
    )
"""


@pytest.fixture
def train_own(cli, tmp_path):
    """Trains a recipe that warns in every way and gets worse, and gives the messages."""
    (tmp_path / "own.py").write_text(RECIPE)

    def train(steps):
        flags = ["--precision", "fp32", "--workers", 0, "--steps", steps, "--accept-changes"]
        with warnings.catch_warnings(action="always"):
            status, _, messages = cli(
                "train", f"{tmp_path}/own.py:recipe", tmp_path, "--out", tmp_path / "run", *flags
            )
        assert status == 0, messages
        return messages

    return train


def events_of(run, kind):
    return [event for event in read_jsonl(run / "events.jsonl") if event["kind"] == kind]


def test_each_warning_is_one_event_however_often_the_run_resumes(train_own, tmp_path):
    run = tmp_path / "run"
    expected = [
        "The microphone is upside down.",
        "UserWarning: A library frowns.",
        "Validation has a qualm.",
    ]
    for steps in (2, 2, 4):
        train_own(steps)
        assert [event["message"] for event in events_of(run, "warning")] == expected
        assert [event["message"] for event in events_of(run, "note")] == ["The filter is guessed."]
        assert len(events_of(run, "worse")) == 1
        verdict = Page(run / "report.html").verdict
        for message in [*expected, "The filter is guessed."]:
            assert message in verdict
        assert ALL_IS_WELL not in verdict


def test_a_model_that_is_worse_than_its_start_is_called_so(train_own, tmp_path):
    assert "worse than before training: its validation loss went from 0 to" in train_own(2)
    [event] = events_of(tmp_path / "run", "worse")
    assert event["after"] > event["before"] == 0
    [headline] = Page(tmp_path / "run/report.html").texts("h1")
    assert headline.startswith("Training has made the model worse")


def test_a_warning_about_speed_is_in_the_report_but_not_in_the_logs(
    train_own, tmp_path, monkeypatch
):
    findings = [["This run is 3 times slower."]]
    monkeypatch.setattr(ThroughputMonitor, "review", lambda *_: findings.pop() if findings else [])
    assert "3 times slower" in train_own(2)
    assert "3 times slower" in Page(tmp_path / "run/report.html").verdict
    assert "3 times slower" not in (tmp_path / "run/events.jsonl").read_text()


def test_warnings_about_the_data_reach_the_verdict_and_the_next_commands_work(cli, tones, tmp_path):
    clips = sorted(tones.parent.rglob("*.wav"))[:3]
    rows = [f"{clip}\tdéjà à côté" for clip in clips]
    listed = tmp_path / "list.tsv"
    listed.write_bytes("\n".join(["path\ttext", *rows, "gone.wav\ta"]).encode("cp1252"))
    run = tmp_path / "my run"
    flags = ["--preset", "tiny", "--precision", "fp32", "--workers", 0, "--steps", 1]
    status, _, messages = cli("train", "conformer", listed, "--valid", listed, "--out", run, *flags)
    assert status == 0, messages

    verdict = Page(run / "report.html").verdict
    logged = json.dumps(read_jsonl(run / "events.jsonl"))
    for words in ("is not UTF-8", "are trained on too", "Left out", "Reading "):
        assert words in messages
        assert words in logged
        assert words in verdict

    own_files = {"AUDIO.wav": clips[0], "TEST_DATA": listed}
    lines = [line for line in messages.splitlines() if line.startswith("Next, try: halfstep ")]
    commands = [shlex.split(line)[3:] for line in lines]
    assert [words[0] for words in commands] == ["transcribe", "evaluate"]
    for words in commands:
        assert cli(*(own_files.get(word, word) for word in words))[0] == 0


def test_a_run_of_an_earlier_release_that_got_worse_is_called_so(tmp_path):
    run = make_run(tmp_path / "run", wers=(50, 30))
    append(run / "metrics.jsonl", validation(0, wer=20))
    page = Page.of(run)
    assert "its word error rate went from 20% to 30%" in page.texts("h1")[0]
    assert ALL_IS_WELL not in page.verdict


def test_a_lower_loss_does_not_hide_a_higher_error_rate():
    before = {"wer": 10.0, "score": 14.0}
    assert quality.regression("score", before, {"wer": 11.0, "score": 12.0}).key == "wer"
    assert quality.regression("score", before, {"wer": 10.0, "score": 15.0}).key == "score"
    assert quality.regression("score", before, {"wer": 9.0, "score": 12.0}) is None
    assert quality.regression("score", {}, {"wer": 9.0, "score": 12.0}) is None


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        ([2, 1, 3, 2, 0, 0], "is worse here, but only 4 utterance(s) differ"),
        ([-1] * 12 + [0] * 5, "the first model is better."),
        ([1, -1, 2, 0, -1, 0], "cannot tell them apart"),
        ([0, 0, 0], "cannot tell them apart"),
    ],
)
def test_a_comparisons_verdict_agrees_with_its_interval(capsys, differences, verdict):
    low, high = statistics.interval(differences, [6] * len(differences))
    against = {
        "model": "other",
        "wer": 20.0,
        "difference": 100 * sum(differences) / (6 * len(differences)),
        "difference_interval": [low, high],
        "utterances_differing": len([gap for gap in differences if gap]),
        "p": statistics.paired_p(differences),
    }
    print_scores({"against": against})
    line = capsys.readouterr().out
    assert verdict in line
    assert ("cannot tell" in line) == (low <= 0 <= high)
