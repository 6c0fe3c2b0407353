"""Events as halfstep 0.1.0 wrote them. Stored runs hold these sentences: never reword them."""

import pytest
from pages import Page, append, make_run

from halfstep.logs.journal import Event
from halfstep.report.analysis.legacy_events import upgraded

TRIAL_ON_A_GPU = (
    "Precision bf16. On Maker fp16 900, matrix products run at fp32 10, tf32 15, bf16 30, fp16 20 "
    "GFLOP/s. Forward and backward, timed earlier: fp32 200 ms, tf32 runs out of memory, bf16 "
    "100 ms (gradient error 1.20%), fp16 disagrees (gradient error 40.00%); the tolerance is "
    "7.125%, by the model's own randomness."
)
TRIAL_WITH_A_FAILURE = (
    "Precision fp32. On Apple M4, matrix products run at fp32 10, fp16 20 GFLOP/s. Forward and "
    "backward, timed now: fp32 8 ms, fp16 fails or is not finite; the tolerance is 5%."
)
TRIAL_OF_FP32_ALONE = (
    "Precision fp32. On AMD EPYC (family 23, model 1), matrix products run at fp32 92, bf16 40, "
    "fp16 68 GFLOP/s; it has no half-precision units."
)
FATAL_DIVERGENCE = (
    "Training diverged: the loss has stayed exploded for 20 steps. Lower the learning rate, warm "
    "it up for longer, or allow rollbacks."
)
ROLLBACK = (
    "Training diverged (the weights are not finite), so it was rolled back to step 50 at half the "
    "learning rate, which is rollback 1 of 2."
)


def trial_details(message, precision):
    return upgraded(Event(0, "trial", message, {"precision": precision})).details


def test_a_trial_gets_every_figure_of_its_sentence():
    assert trial_details(TRIAL_ON_A_GPU, "bf16") == {
        "precision": "bf16",
        "gflops": {"fp32": 10, "tf32": 15, "bf16": 30, "fp16": 20},
        "seconds": {"fp32": 0.2, "bf16": 0.1},
        "gradient_errors": pytest.approx({"bf16": 0.012, "fp16": 0.4}),
        "rejected": {"tf32": "out_of_memory", "fp16": "disagrees"},
        "tolerance": pytest.approx(0.07125),
        "cached": True,
    }


def test_a_precision_that_failed_has_no_time_and_no_error():
    details = trial_details(TRIAL_WITH_A_FAILURE, "fp32")
    assert details["rejected"] == {"fp16": "not_finite"}
    assert details["seconds"] == {"fp32": 0.008}
    assert details["gradient_errors"] == {}
    assert details["cached"] is False


def test_a_trial_that_timed_nothing_has_only_matmul_rates():
    details = trial_details(TRIAL_OF_FP32_ALONE, "fp32")
    assert details["gflops"] == {"fp32": 92, "bf16": 40, "fp16": 68}
    assert details["seconds"] == {}
    assert details["tolerance"] is None


@pytest.mark.parametrize(
    "event",
    [
        Event(0, "trial", TRIAL_ON_A_GPU, {"precision": "fp32", "gflops": {}}),
        Event(9, "divergence", FATAL_DIVERGENCE, {"fatal": False}),
        Event(9, "alarm", FATAL_DIVERGENCE),
    ],
)
def test_a_current_event_is_left_alone_whatever_it_says(event):
    assert upgraded(event) is event


def test_the_report_of_a_stored_trial_has_its_table(tmp_path):
    run = make_run(tmp_path / "run")
    event = {"step": 0, "kind": "trial", "message": TRIAL_ON_A_GPU, "precision": "bf16"}
    append(run / "events.jsonl", event)
    page = Page.of(run)
    assert "It ran in bf16, which measured 2.00 times as fast as fp32." in page.verdict
    rows = page.section("precision").rows()
    assert [row[1] for row in rows] == ["slower", "runs out of memory", "chosen", "disagrees"]
    assert "1.20% of 7.125% allowed" in rows[2]


@pytest.mark.parametrize(("message", "has_failed"), [(FATAL_DIVERGENCE, True), (ROLLBACK, False)])
def test_a_stored_divergence_ended_the_run_unless_it_was_rolled_back(tmp_path, message, has_failed):
    run = make_run(tmp_path / "run")
    append(run / "events.jsonl", {"step": 101, "kind": "divergence", "message": message})
    assert ("The run failed after 100 steps." in Page.of(run).verdict) == has_failed
