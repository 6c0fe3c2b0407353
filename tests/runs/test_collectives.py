"""All ranks make the same collective calls, whatever befalls one of them.

Two real processes run this file, and record every call that reaches ``torch.distributed``.
"""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import event_kinds, finish, mlp, poisoned, regression, sgd, sum_loss, torchrun
from torch import nn

from halfstep import Examples, Loss, TrainingError

# A call is recorded as its name and the number of elements sent. The model has 6 parameter tensors.
VOTE = "all_reduce 8"  # a few numbers are padded to this
LOSS_SUMS = "all_reduce 10"  # total, count, seconds, terms, and who has each gradient
GRADIENTS = "all_reduce 193"
BUFFERS = ["broadcast 32", "broadcast 1"]  # batch norm's statistics, and its integer counter
GATHER = [VOTE, "all_gather_object"]
FIRST_PASS = [GRADIENTS, VOTE]
REPLAY = [*GATHER, VOTE]
SYNC = [LOSS_SUMS, *BUFFERS]
SYNC_AGAIN = [LOSS_SUMS, *GATHER, GRADIENTS, *BUFFERS]  # on the buckets, and then the gradients


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    """For each rank and scenario, the calls that it made and how the step ended."""
    folder = tmp_path_factory.mktemp("collectives")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        patch.setenv("HALFSTEP_TIMEOUT_SECONDS", "60")
        finish(torchrun(2, __file__, folder))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "events", "calls"),
    [
        ("healthy", [], [*FIRST_PASS, *SYNC]),
        ("no batch", [], [*FIRST_PASS, *SYNC]),
        ("bad example", ["data"], [*FIRST_PASS, *REPLAY, *SYNC_AGAIN]),
        ("overflow", ["overflow"], [*FIRST_PASS, *REPLAY, *SYNC_AGAIN]),
        ("out of memory twice", ["memory"], [*FIRST_PASS, *REPLAY, *REPLAY, *SYNC_AGAIN]),
        ("nothing left", ["data"], [*FIRST_PASS, *REPLAY, LOSS_SUMS]),
    ],
)
def test_a_step_makes_the_same_calls_on_both_ranks(by_rank, scenario, events, calls):
    for recorded in by_rank:
        assert recorded[scenario] == {"calls": calls, "outcome": events}


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["error", "error while the other diverges"])
def test_an_error_on_one_rank_ends_the_step_on_both_after_the_same_calls(by_rank, scenario):
    first, second = (recorded[scenario] for recorded in by_rank)
    assert first["calls"] == second["calls"] == [first["calls"][0], VOTE, *GATHER]
    assert first["outcome"] == "TrainingError"
    assert second["outcome"] == "KeyError"


@pytest.mark.slow
def test_a_run_with_tuning_saving_and_a_rollback_makes_the_same_calls_on_both_ranks(by_rank):
    first, second = (recorded["whole run"] for recorded in by_rank)
    assert first == second
    assert "divergence" in first["outcome"]
    assert len(first["calls"]) > 100


class Recorder:
    """Notes the collective calls of this process, and passes them on."""

    def __init__(self):
        self.calls = []
        for name in ("all_reduce", "broadcast", "all_gather_object"):
            setattr(dist, name, self._recording(name, getattr(dist, name)))

    def _recording(self, name, collective):
        def record(payload, *args, **kwargs):
            is_tensor = isinstance(payload, torch.Tensor)
            self.calls.append(f"{name} {payload.numel()}" if is_tensor else name)
            return collective(payload, *args, **kwargs)

        return record

    def during(self, action):
        self.calls = []
        try:
            outcome = action()
        except (KeyError, TrainingError) as error:
            outcome = type(error).__name__
        return {"calls": list(self.calls), "outcome": outcome}


def overflowing_loss(model, batch):
    total, count = sum_loss(model, batch)
    return Loss(total * 1e4, count)


def loss_for_4_rows(model, batch):
    if len(batch["x"]) > 4:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return sum_loss(model, batch)


def raising_loss(model, batch):
    raise KeyError("labels")


def record_second_step(recorder, batches, loss_fn=sum_loss, precision="fp32"):
    """Record a step after a healthy one, so that no tuning or range check is part of it."""
    current_loss = sum_loss
    stepper = sgd(
        mlp(nn.BatchNorm1d(16)),
        lambda model, batch: current_loss(model, batch),
        precision,
        loss_scale=64,
    )
    stepper.step(regression())
    current_loss = loss_fn
    return recorder.during(lambda: event_kinds(stepper.step(*batches)))


def record_ruined_step(recorder, folder, rank):
    """Record a step on NaN weights, which on rank 1 make the loss function raise."""
    model = mlp()
    current_loss = sum_loss
    stepper = sgd(model, lambda model, batch: current_loss(model, batch), run_dir=folder / "ruined")
    stepper.step(regression())
    model[0].weight.data.fill_(torch.nan)
    if rank == 1:
        current_loss = raising_loss
    return recorder.during(lambda: stepper.step(regression()))


def run_until_rolled_back(folder):
    """Train in fp16 at a learning rate that diverges, and return the kinds of all events."""
    torch.manual_seed(0)
    rows = torch.randn(40, 8)
    examples = Examples([{"x": row, "y": row.sum(0, keepdim=True)} for row in rows], [1.0] * 40)
    seen_kinds = []
    with sgd(nn.Linear(8, 1), sum_loss, "fp16", lr=4.0, run_dir=folder, rollbacks=9) as stepper:
        for batches in stepper.batches(examples, batch_seconds=20, steps=16, save_every_steps=2):
            seen_kinds += event_kinds(stepper.step(*batches))
    return seen_kinds


def record_all_scenarios(folder, rank):
    """Whatever goes wrong does so on rank 1 alone."""
    recorder = Recorder()
    batch = regression()
    faults = {
        "healthy": {},
        "no batch": {"batches": []},
        "bad example": {"batches": [poisoned(batch, 3)]},
        "overflow": {"loss_fn": overflowing_loss},
        "out of memory twice": {"loss_fn": loss_for_4_rows, "batches": [regression(11)]},
        "nothing left": {"batches": [poisoned(batch, *range(8))]},
        "error": {"loss_fn": raising_loss},
    }
    recorded = {}
    for scenario, fault in faults.items():
        settings = {
            "batches": [] if scenario == "nothing left" else [batch],
            "precision": "fp16" if scenario == "overflow" else "fp32",
        }
        if rank == 1:
            settings |= fault
        recorded[scenario] = record_second_step(recorder, **settings)
    recorded["error while the other diverges"] = record_ruined_step(recorder, folder, rank)
    recorded["whole run"] = recorder.during(lambda: run_until_rolled_back(folder / "run"))
    (folder / f"{rank}.json").write_text(json.dumps(recorded))


if __name__ == "__main__":
    torch.manual_seed(0)
    record_all_scenarios(Path(sys.argv[1]), int(os.environ["RANK"]))
