"""Gradients are sent during the backward pass, and no result depends on that.

Three forked processes run each scenario with and without overlap. With three, the order of a sum
shows in its bits. One process then trains on all of their batches.
"""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
from ranks import ForkedJob
from support import finish, flat_parameters, start
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfstep import Loss, Stepper
from halfstep.engine.step import buckets, training_pass
from halfstep.engine.step.half_weights import HALF_WEIGHTS
from halfstep.runtime.distributed import World

RANKS = 3
STEPS = 5
WIDTH = 8

SCENARIOS = {
    "plain": {},
    "uneven micro-batches": {},
    "layerdrop": {},
    "checkpointing": {"activation_checkpointing": True},
    "reentrant checkpointing": {},
    "nested backward": {},
    "loss scale": {"precision": "fp16", "loss_scale": 96},
    "half weights": {"precision": "bf16"},
    "two optimizers": {},
    "sharded optimizer": {"shard": "optimizer"},
    "unfreezing": {},
    "freezing in the loss": {},
    "out of memory in backward": {},
    "nan": {},
}


class Again(torch.autograd.Function):
    """Runs a layer whose gradient autograd's graph does not show, as a reversible network does."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return None, x.grad


class Model(nn.Module):
    def __init__(self, scenario):
        super().__init__()
        self.scenario = scenario
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(5)
        )
        self.never_used = nn.Linear(WIDTH, WIDTH)
        self.first = nn.Linear(WIDTH, WIDTH)  # its gradient comes last, though it is listed last
        self.at_the_end_of_backward = lambda gradient: None

    def forward(self, x, dropped, is_too_large):
        x = self.first(x)
        x.register_hook(self.at_the_end_of_backward)
        for number, layer in enumerate(self.layers):
            if self.scenario == "layerdrop" and number == dropped:
                continue
            if self.scenario == "reentrant checkpointing":
                x = x + checkpoint(self.layers[number % 2], x, use_reentrant=True)
            elif self.scenario == "nested backward":
                x = x + Again.apply(layer, x)
            else:
                x = x + layer(x)
            if number == 1 and is_too_large:
                x.register_hook(run_out_of_memory)
        return x


def run_out_of_memory(_gradient):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def loss(model, batch):
    x = batch["x"]
    if model.scenario == "freezing in the loss":
        model.layers[2].requires_grad_(int(batch["step"][0]) % 3 == 1)
    is_too_large = model.scenario == "out of memory in backward" and len(x) > 6
    out = model(x, int(batch["dropped"][0]), is_too_large)
    return Loss((out.float() - x.flip(1)).square().sum() / WIDTH, len(x))


def batches_of(scenario, rank, step):
    """Ranks have different numbers of rows. What goes wrong does so on rank 1, in step 3."""
    is_uneven = scenario in ("uneven micro-batches", "freezing in the loss")
    is_struck = (rank, step) == (1, 2)
    batches = []
    for number in range((rank + step) % 3 if is_uneven else 1):
        generator = torch.Generator().manual_seed(100 * step + 10 * rank + number)
        rows = 8 if is_struck else 2 + rank + number
        x = torch.randn(rows, WIDTH, generator=generator)
        if is_struck and scenario == "nan":
            x[0] = torch.nan
        dropped = 4 if step == 3 else 4 - rank
        batches.append(
            {"x": x, "dropped": torch.full([rows], dropped), "step": torch.full([rows], step)}
        )
    return batches


def train(scenario, ranks, sent):
    """Return the weights, the events, and how many buckets had gone as the last pass ended."""
    torch.manual_seed(0)
    model = Model(scenario)
    early = []
    model.at_the_end_of_backward = lambda _gradient: early.append(len(sent))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-2, weight_decay=0.1)
    losses = loss
    if scenario == "two optimizers":
        parts = {"a": model.layers[:3], "b": nn.ModuleList([model.layers[3:], model.first])}
        optimizer = {name: torch.optim.SGD(part.parameters(), 0.01) for name, part in parts.items()}
        losses = {"a": loss, "b": loss}
    options = {"precision": "fp32", "clip_norm": 1.0} | SCENARIOS[scenario]
    stepper = Stepper(model, optimizer, losses, **options)
    events = []
    for step in range(STEPS):
        if scenario == "unfreezing":
            model.layers[3].requires_grad_(step >= 2)
        if scenario == "half weights":
            stepper._run.state.paths = [HALF_WEIGHTS.name]
        sent.clear()
        report = stepper.step(*(b for rank in ranks for b in batches_of(scenario, rank, step)))
        events += [event.kind for event in report.events]
    return {"weights": flat_parameters(model).tolist(), "events": events, "early": early[-1]}


def run_rank(folder, rank):
    sent = []
    start_sum = World.start_sum

    def counting(world, flat):
        sent.append(len(flat))
        return start_sum(world, flat)

    found = {}
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(World, "start_sum", counting))
        patches.enter_context(mock.patch.object(buckets, "_LEAST_BYTES", 4 * (WIDTH + 1) * WIDTH))
        patches.enter_context(mock.patch.dict("os.environ", LOCAL_WORLD_SIZE="1"))
        for scenario in SCENARIOS:
            found[scenario] = {"with": train(scenario, [rank], sent)}
            with mock.patch.object(training_pass, "_can_overlap", lambda *_: False):
                found[scenario]["without"] = train(scenario, [rank], sent)
    (folder / f"{rank}.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlap")
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "HALFSTEP_TIMEOUT_SECONDS": "60"}
    finish(start(__file__, folder, env=os.environ | variables))
    results = [folder / f"{rank}.json" for rank in range(RANKS)]
    assert all(map(Path.exists, results)), [path.read_text() for path in folder.glob("*.txt")]
    return [json.loads(path.read_text()) for path in results]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_all_ranks_get_the_same_bits_with_overlap_and_without(by_rank, scenario):
    expected = by_rank[0][scenario]["without"]
    for found in by_rank:
        for result in found[scenario].values():
            assert result["weights"] == expected["weights"]
            assert result["events"] == expected["events"]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_weights_are_those_of_one_process_to_rounding(by_rank, scenario):
    alone = train(scenario, range(RANKS), sent=[])
    found = by_rank[0][scenario]["with"]
    tolerance = 1e-3 if "precision" in SCENARIOS[scenario] else 1e-6
    assert found["weights"] == pytest.approx(alone["weights"], abs=tolerance)
    assert found["events"] == alone["events"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    sorted(
        SCENARIOS.keys() - {"reentrant checkpointing", "nested backward"} - {"freezing in the loss"}
    ),
)
def test_buckets_leave_before_the_backward_pass_has_ended(by_rank, scenario):
    found = by_rank[0][scenario]
    earlier = 3 if scenario == "two optimizers" else 0  # the buckets of the first
    assert found["with"]["early"] >= earlier + 2
    assert found["without"]["early"] == earlier


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "kind"), [("out of memory in backward", "memory"), ("nan", "data")]
)
def test_a_rank_that_fails_after_some_buckets_have_gone_strands_nobody(by_rank, scenario, kind):
    assert by_rank[0][scenario]["with"]["events"] == [kind]


if __name__ == "__main__":
    results_folder = Path(sys.argv[1])
    ForkedJob(RANKS, lambda rank: run_rank(results_folder, rank), results_folder).wait(200)
