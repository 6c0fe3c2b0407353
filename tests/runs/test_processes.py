"""Several real processes, over gloo."""

import json
import os
import shutil
import socket
from collections import defaultdict

import job
import pytest
from support import ROOT, assert_same_weights, finish, last_weights, read_jsonl, start, torchrun

# With the same micro-batches, any number of processes makes the same updates.
FIXED_MICRO_BATCHES = {"loop": {"max_duration": 4}}
SCENARIOS = {
    "plain": FIXED_MICRO_BATCHES,
    "checkpointing": FIXED_MICRO_BATCHES | {"activation_checkpointing": True},
    "half-way": FIXED_MICRO_BATCHES | {"steps": 5},
    "one-example": {"count": 1, "steps": 3},
    "sized-by-itself": {"steps": 7},
    "nan": {"faults": {"1/2": "nan"}, "loop": {"batch_seconds": 20}},
    "memory": {"faults": {"1/2": "memory"}, "loop": {"batch_seconds": 20}},
    "overflow": {"faults": {"1/2": "overflow"}, "precision": "fp16", "loss_scale": 256},
    "nap": {"faults": {"1/2": "nap"}, "loop": {"save_every_seconds": 1, "save_every_steps": 99}},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder with every scenario run on two processes, which start only once, and "alone"."""
    root = tmp_path_factory.mktemp("two")
    arguments = []
    for name, settings in SCENARIOS.items():
        arguments += [root / name, json.dumps(settings)]
    finish(torchrun(2, job.__file__, *arguments))
    for name in SCENARIOS:
        assert (root / name / "sum-0.txt").read_text() == (root / name / "sum-1.txt").read_text()
    job.train(root / "alone", **FIXED_MICRO_BATCHES)
    return root


def utterances_by_step(run):
    """Return the sorted ids that each step trained on, over all ranks."""
    by_step = defaultdict(list)
    for path in run.glob("seen-*.txt"):
        for line in path.read_text().splitlines():
            step, *ids = line.split()
            by_step[int(step)] += ids
    return {step: sorted(ids) for step, ids in by_step.items()}


def last_parameters(run):
    """Leave out the running statistics, which are rank 0's and so depend on the process count."""
    weights = last_weights(run)
    return {name: weights[name] for name in weights if name.endswith(("weight", "bias"))}


def assert_like_one_process(run, runs):
    assert utterances_by_step(run) == utterances_by_step(runs / "alone")
    assert_same_weights(last_parameters(run), last_parameters(runs / "alone"), tolerance=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "checkpointing"])
def test_layerdrop_on_two_ranks_trains_as_on_one(runs, name):
    assert_like_one_process(runs / name, runs)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_run_saved_on_two_processes_resumes_on_another_number(runs, tmp_path, count):
    run = shutil.copytree(runs / "half-way", tmp_path / "run")
    if count == 1:
        job.train(run, **FIXED_MICRO_BATCHES)
    else:
        finish(torchrun(count, job.__file__, run, json.dumps(FIXED_MICRO_BATCHES)))
    assert_like_one_process(run, runs)


@pytest.mark.slow
def test_a_step_may_have_fewer_examples_than_ranks(runs):
    assert utterances_by_step(runs / "one-example") == {1: ["utt0"], 2: ["utt0"], 3: ["utt0"]}


@pytest.mark.slow
def test_an_epoch_has_each_example_once_and_work_for_every_rank(runs):
    run = runs / "sized-by-itself"
    epoch = [name for ids in utterances_by_step(run).values() for name in ids]
    assert sorted(epoch) == sorted(f"utt{index}" for index in range(28))
    for rank in range(2):
        steps = (run / f"seen-{rank}.txt").read_text().splitlines()
        assert len(steps) == 7
        assert all("utt" in step for step in steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("nan", "data"), ("memory", "memory"), ("overflow", "overflow")]
)
def test_a_fault_on_rank_1_alone_is_recovered_from_together(runs, name, kind):
    events = read_jsonl(runs / name / "events.jsonl")
    assert [event["kind"] for event in events if event["step"] == 2] == [kind]
    assert [line["step"] for line in read_jsonl(runs / name / "metrics.jsonl")] == list(
        range(1, 13)
    )


@pytest.mark.slow
def test_a_timed_save_is_made_although_one_rank_sleeps_through_it(runs):
    assert (runs / "nap/checkpoints/step-00000002").is_dir()


@pytest.mark.slow
def test_torchrun_restarts_and_resumes_after_a_rank_is_killed(runs, tmp_path):
    settings = json.dumps(FIXED_MICRO_BATCHES | {"faults": {"1/8": "SIGKILL"}})
    said = finish(torchrun(2, job.__file__, tmp_path, settings, restarts=2))
    assert f"Resuming {tmp_path} from step 7." in said  # the last regular save was at step 6
    assert_same_weights(last_weights(tmp_path), last_weights(runs / "plain"))


def start_without_launcher(run, settings, **variables):
    """Start two ranks by hand, since a launcher would end the survivor before it could speak."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, free_port = probe.getsockname()
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port), "WORLD_SIZE": "2"}
    environment = os.environ | rendezvous | variables
    return [
        start(job.__file__, run, json.dumps(settings), env=environment | {"RANK": str(rank)})
        for rank in range(2)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["SIGKILL", "hang"])
def test_a_dead_or_stuck_rank_is_named(tmp_path, fault):
    settings = {"faults": {"1/3": fault}}
    first, second = start_without_launcher(tmp_path, settings, HALFSTEP_TIMEOUT_SECONDS="15")
    try:
        assert "Lost rank 1" in finish(first, status=1)
    finally:
        second.kill()
        second.communicate()


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_both_at_one_step(tmp_path):
    for process in start_without_launcher(tmp_path, {"faults": {"1/4": "SIGTERM"}}):
        finish(process, status=143)
    assert max(tmp_path.glob("checkpoints/step-*")).name == "step-00000004"


@pytest.mark.slow
def test_two_nodes_finish_after_one_is_killed():
    assert "finished" in finish(start(ROOT / "scripts/two_nodes.py"))
