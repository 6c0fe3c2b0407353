"""The adviser's thresholds and ranking, and that its three users say the same."""

import math
import time
from types import SimpleNamespace

import pytest
import torch
from pages import Page, append, make_run
from support import mean_loss, mlp, regression, sgd

from halfstep import Examples
from halfstep.report.analysis.adviser import Measurements, advise, fastest_precision
from halfstep.report.analysis.diagnosis import Diagnosis, PrecisionMeasurement


def measured(seconds, error=0.0, native=True, pins=None):
    return PrecisionMeasurement(
        seconds=seconds,
        peak_bytes=1000,
        gradient_error=error,
        tolerance=0.05,
        native=native,
        pins=pins or {},
    )


def diagnosis(precisions=None, waiting=0.0, padding=None, headroom=None):
    """A diagnosis of a step of one second."""
    compute = (1 - waiting) / 2
    return Diagnosis(
        hardware={"device": "a processor"},
        precisions=precisions or {"fp32": measured(1.0)},
        headroom=headroom or {},
        underflow_share=0.0,
        phase_seconds={"data": waiting, "forward": compute, "backward": compute},
        padding_share=padding,
        tf32="off",
    )


def test_a_healthy_run_gets_no_advice():
    shares = {"forward": 0.3, "backward": 0.6, "data": 0.1}
    assert advise(Measurements()) == []
    assert advise(Measurements(phase_shares=shares, padding_share=0.4, validation_share=0.25)) == []


@pytest.mark.parametrize(
    ("phase", "limit", "words"),
    [
        ("data", 0.1, "waiting for data"),
        ("transfer", 0.1, "Copying batches"),
        ("saving", 0.1, "Saving checkpoints"),
        ("update", 0.25, "optimizer's update"),
        ("other", 0.25, "Other work"),
    ],
)
def test_a_phase_is_named_only_above_its_limit(phase, limit, words):
    assert advise(Measurements(phase_shares={phase: limit - 0.01})) == []
    [advice] = advise(Measurements(phase_shares={phase: limit + 0.01}))
    assert words in advice
    assert f"{limit + 0.01:.0%} of a step" in advice


def test_advice_is_ranked_by_the_time_that_it_could_save():
    measurements = Measurements(
        phase_shares={"data": 0.2, "update": 0.3},
        padding_share=0.6,
        validation_share=0.3,
        best_precision="bf16",
        speedup=2.0,
        inaccurate_precisions=["fp16"],
    )
    first_words = [advice.split()[0] for advice in advise(measurements)]
    assert first_words == ["60%", "Train", "Validation", "Loading", "The", "Avoid"]


@pytest.mark.parametrize(
    ("changes", "limit", "cause"),
    [
        (["torch was 2.6 and is 2.7"], 1.5, "What has changed: torch was 2.6 and is 2.7."),
        ([], 3.0, "the machine may be busy."),
    ],
)
def test_a_slowdown_must_be_larger_to_be_named_if_nothing_has_changed(changes, limit, cause):
    assert advise(Measurements(slowdown=limit - 0.1, changes_since=changes)) == []
    [advice] = advise(Measurements(slowdown=limit, changes_since=changes))
    assert advice.startswith(f"This run is {limit} times slower")
    assert advice.endswith(cause)


@pytest.mark.parametrize(
    ("seconds", "fastest"),
    [
        ({"fp32": 1.0, "bf16": 0.98}, "fp32"),
        ({"fp32": 1.0, "bf16": 0.96}, "bf16"),
        ({"fp32": 1.0, "bf16": 0.5, "fp16": 0.5}, "bf16"),
        ({"fp32": math.inf, "fp16": 9.0}, "fp16"),
        ({}, "fp32"),
    ],
)
def test_a_lower_precision_must_be_clearly_faster(seconds, fastest):
    assert fastest_precision(seconds) == fastest


def test_doctor_recommends_only_what_is_native_and_accurate():
    precisions = {
        "fp32": measured(1.0),
        "tf32": measured(0.8),
        "bf16": measured(0.1, native=False),
        "fp16": measured(0.1, error=math.nan, pins={"": "exp overflows"}),
    }
    document = diagnosis(precisions, headroom={"decoder": 2.0, "encoder": 50.0}).to_json()
    assert document["best"] == "tf32"
    assert document["advice"] == [
        "Train in tf32: it runs 1.25 times as fast as fp32.",
        "In fp16, keep the loss function in fp32; halfstep does so by itself.",
        "Avoid fp16: its gradient disagrees with fp32's.",
        "Prefer bf16 to fp16: there is little headroom before overflow in decoder.",
    ]
    fields = {"seconds", "peak_bytes", "gradient_error", "tolerance", "native", "pins"}
    assert set(document["precisions"]["fp16"]) == fields


def advice_of_doctor(waiting, padding):
    return [
        text for text in diagnosis(waiting=waiting, padding=padding).advice if "fp32" not in text
    ]


def advice_in_the_report(folder, waiting, padding):
    compute = (1 - waiting) / 2
    run = make_run(
        folder,
        step_seconds=1.0,
        data_seconds=waiting,
        forward_seconds=compute,
        backward_seconds=compute,
    )
    append(run / "summary.json", {"padding_share": padding, "padding_steps": 100})
    about_speed = Page.of(run).select("ul")[1]
    return about_speed.texts("li")[1:]  # after the share of forward and backward


def advice_in_the_terminal(capsys, monkeypatch, waiting, padding):
    """Train on a clock that moves only between steps and inside the loss function."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.seconds)

    def slow_loss(model, batch):
        clock.seconds += 1 - waiting
        return mean_loss(model, batch)

    class SlowClips:
        def __getitem__(self, index):
            clock.seconds += waiting / 2  # a step has two
            return index

    def collate(_):
        return regression(2) | {"lengths": torch.tensor([100, round(100 - 200 * padding)])}

    clips = Examples(SlowClips(), [1.0] * 16, collate=collate)
    with sgd(mlp(), slow_loss) as stepper:
        for batches in stepper.batches(clips, batch_seconds=2, steps=8, max_duration=2, workers=0):
            capsys.readouterr()
            stepper.step(*batches)
    return capsys.readouterr().err.splitlines()


@pytest.mark.parametrize(
    ("waiting", "padding", "count"), [(0.08, 0.3, 0), (0.2, 0.3, 1), (0.2, 0.45, 2)]
)
def test_the_terminal_doctor_and_the_report_give_the_same_advice(
    tmp_path, capsys, monkeypatch, waiting, padding, count
):
    advice = advice_of_doctor(waiting, padding)
    assert len(advice) == count
    assert advice_in_the_report(tmp_path / "run", waiting, padding) == advice
    assert advice_in_the_terminal(capsys, monkeypatch, waiting, padding) == advice
