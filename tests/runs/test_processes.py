"""Several real processes, over gloo."""

import json
import os
import shutil
import socket
from collections import defaultdict

import job
import pytest
from support import ROOT, assert_same_weights, finish, last_weights, lines, start, torchrun

CUT = {"loop": {"max_duration": 4}}
SCENARIOS = {
    "plain": CUT,
    "checkpointing": CUT | {"activation_checkpointing": True},
    "half-way": CUT | {"steps": 5},
    "one-batch": {"count": 1, "steps": 3},
    "own-cut": {"steps": 7},
    "nan": {"faults": {"1/2": "nan"}, "loop": {"batch_seconds": 20}},
    "memory": {"faults": {"1/2": "memory"}, "loop": {"batch_seconds": 20}},
    "overflow": {"faults": {"1/2": "overflow"}, "precision": "fp16", "loss_scale": 256},
    "nap": {"faults": {"1/2": "nap"}, "loop": {"save_every_seconds": 1, "save_every_steps": 99}},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Every scenario on two processes, which start only once."""
    root = tmp_path_factory.mktemp("two")
    pairs = [part for name, s in SCENARIOS.items() for part in (root / name, json.dumps(s))]
    finish(torchrun(2, job.__file__, *pairs))
    for name in SCENARIOS:
        assert (root / name / "sum-0.txt").read_text() == (root / name / "sum-1.txt").read_text()
    job.train(root / "alone", **CUT)
    return root


def seen(run):
    """The utterances of each step, over all ranks."""
    steps = defaultdict(list)
    for path in run.glob("seen-*.txt"):
        for step, *ids in map(str.split, path.read_text().splitlines()):
            steps[int(step)] += ids
    return {step: sorted(ids) for step, ids in steps.items()}


def parameters(run):
    """Running statistics are rank 0's, so they depend on the number of processes."""
    return {k: v for k, v in last_weights(run).items() if k.endswith(("weight", "bias"))}


def assert_like_one_process(run, runs):
    assert seen(run) == seen(runs / "alone")
    assert_same_weights(parameters(run), parameters(runs / "alone"), 2e-5)


@pytest.mark.parametrize("name", ["plain", "checkpointing"])
def test_b8_layerdrop_on_two_ranks_is_as_on_one(runs, name):
    assert_like_one_process(runs / name, runs)


@pytest.mark.parametrize("count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_b5_saved_on_two_goes_on_with_another_number(runs, tmp_path, count):
    run = shutil.copytree(runs / "half-way", tmp_path / "run")
    if count == 1:
        job.train(run, **CUT)
    else:
        finish(torchrun(count, job.__file__, run, json.dumps(CUT)))
    assert_like_one_process(run, runs)


def test_b6_batches_need_not_divide_among_ranks(runs):
    assert seen(runs / "one-batch") == {step: ["utt0"] for step in (1, 2, 3)}
    epoch = [name for ids in seen(runs / "own-cut").values() for name in ids]
    assert sorted(epoch) == sorted(f"utt{index}" for index in range(28))
    for rank in (0, 1):
        work = (runs / f"own-cut/seen-{rank}.txt").read_text().splitlines()
        assert len(work) == 7 and all("utt" in line for line in work)


@pytest.mark.parametrize(("name", "kind"), [("nan", "data"), ("memory",) * 2, ("overflow",) * 2])
def test_b7_a_fault_on_rank_1_alone_is_met_together(runs, name, kind):
    assert [e["kind"] for e in lines(runs / name / "events.jsonl") if e["step"] == 2] == [kind]
    assert [m["step"] for m in lines(runs / name / "metrics.jsonl")] == list(range(1, 13))


def test_b9_a_rank_that_sleeps_through_a_timed_save(runs):
    assert (runs / "nap/checkpoints/step-00000002").is_dir()


@pytest.mark.slow
def test_b9_torchrun_restarts_after_a_rank_is_killed(runs, tmp_path):
    settings = json.dumps(CUT | {"faults": {"1/8": "SIGKILL"}})
    assert "Resuming" in finish(torchrun(2, job.__file__, tmp_path, settings, restarts=2))
    assert_same_weights(last_weights(tmp_path), last_weights(runs / "plain"))


def by_hand(run, settings, **environment):
    """Two ranks without a launcher, which would end the survivor before it could speak."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared = os.environ | place | environment | {"WORLD_SIZE": "2"}
    return [start(job.__file__, run, json.dumps(settings), env=shared | {"RANK": r}) for r in "01"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["SIGKILL", "hang"])
def test_a_dead_or_stuck_rank_is_named(tmp_path, fault):
    first, second = by_hand(tmp_path, {"faults": {"1/3": fault}}, HALFSTEP_TIMEOUT_SECONDS="15")
    try:
        assert "Lost rank 1" in finish(first, 1)
    finally:
        second.kill()
        second.communicate()


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_both_at_one_step(tmp_path):
    for rank in by_hand(tmp_path, {"faults": {"1/4": "SIGTERM"}}):
        finish(rank, 143)
    assert max(tmp_path.glob("checkpoints/step-*")).name == "step-00000004"


@pytest.mark.slow
def test_two_nodes_finish_after_one_is_killed():
    assert "finished" in finish(start(ROOT / "scripts/two_nodes.py"))
