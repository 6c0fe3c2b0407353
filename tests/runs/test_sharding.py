"""``shard=`` on three processes trains, heals and resumes as one process does."""

import json
import os
import shutil
import sys

import job
import pytest
import sharded_job
from sharded_job import OPTIMIZERS, SHARDINGS, Awkward, make, train
from support import finish, read_jsonl, sum_loss, torchrun

import halfstep
from halfstep import UsageError

pytestmark = pytest.mark.slow
each_sharding = pytest.mark.parametrize("shard", SHARDINGS)


def close_to(expected, tolerance=1e-4):
    return pytest.approx(expected, rel=tolerance, abs=tolerance / 10)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharding")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        patch.setenv("HALFSTEP_TIMEOUT_SECONDS", "90")
        (folder / "printed.txt").write_text(finish(torchrun(3, sharded_job.__file__, folder)))
    return folder


@pytest.fixture(scope="module")
def by_rank(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    results = sharded_job.run_all(tmp_path_factory.mktemp("alone"), ["none"])
    return results["none"] | {"two optimizers": results["two optimizers"]}


@pytest.fixture(scope="module")
def unbroken():
    """The loss, gradient norm and learning rate of each of 12 steps."""
    return train(make("none")[2], until=12)


@each_sharding
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_it_trains_as_one_process_does(by_rank, alone, shard, optimizer):
    for results in by_rank:
        assert results[shard][optimizer]["figures"] == close_to(alone[optimizer]["figures"])
        assert results[shard][optimizer]["weights"] == close_to(alone[optimizer]["weights"], 1e-3)


@each_sharding
def test_each_rank_holds_about_a_third(by_rank, alone, shard):
    divided = ["state_elements", "weight_elements"] if shard == "model" else ["state_elements"]
    for name in divided:
        shares = [results[shard]["adamw"][name] / alone["adamw"][name] for results in by_rank]
        assert max(shares) < 0.4
        assert sum(shares) == pytest.approx(1, abs=0.02)


@each_sharding
@pytest.mark.parametrize(
    ("fault", "kind", "tolerance"),
    [
        ("bad example", "data", 1e-4),
        ("out of memory", "memory", 1e-4),
        ("overflow", "overflow", 0.01),
    ],
)
def test_a_fault_on_one_rank_is_healed(by_rank, alone, shard, fault, kind, tolerance):
    for results in by_rank:
        assert results[shard][fault]["kinds"][0] == kind
        assert results[shard][fault]["figures"] == close_to(alone[fault]["figures"], tolerance)


@each_sharding
def test_a_bad_example_is_named_and_replays_on_one_process(by_rank, shard):
    details = by_rank[0][shard]["bad example"]["details"]
    assert details["examples"] == ["utt3"]
    assert "because of utt3" in halfstep.replay(details["saved_batch"], Awkward(), sum_loss)


@each_sharding
def test_the_module_that_overflows_is_pinned(by_rank, alone, shard):
    assert by_rank[0][shard]["pins"] == alone["pins"] != []


@each_sharding
def test_update_hooks_read_and_change_the_model(by_rank, alone, shard):
    for results in by_rank:
        assert results[shard]["hooks"]["weights"] == close_to(alone["hooks"]["weights"], 1e-3)


@each_sharding
def test_one_rank_can_call_the_model_alone(by_rank, alone, shard):
    assert by_rank[0][shard]["hooks"]["output"] == close_to(alone["hooks"]["output"], 1e-3)


@each_sharding
def test_a_pass_that_one_rank_starts_again_counts_once(by_rank, unbroken, shard):
    assert by_rank[0][shard]["restarted"] == close_to(unbroken[:12])


@each_sharding
@pytest.mark.parametrize("dtype", ["torch.float32", "torch.bfloat16"])
def test_a_frozen_base_and_an_old_reference_to_a_weight_work(by_rank, alone, shard, dtype):
    results = by_rank[0][shard][dtype]
    assert results["figures"] == close_to(alone[dtype]["figures"], 1e-3)
    assert results["saves_weights"] == (shard != "model")


def test_several_optimizers_can_be_sharded(by_rank, alone):
    assert by_rank[1]["two optimizers"] == close_to(alone["two optimizers"], 1e-3)


def test_a_run_resumes_under_any_other_sharding(by_rank, unbroken):
    assert by_rank[0]["relay"] == close_to(unbroken[:30])


def test_each_rank_saves_its_part(folder):
    def files(step):
        checkpoint = folder / f"relay/checkpoints/step-{step:08d}"
        return sorted(path.stem for path in checkpoint.iterdir())

    optimizer_parts = [f"optimizer.rank-{rank}" for rank in range(3)]
    model_parts = [f"model.rank-{rank}" for rank in range(3)]
    assert files(8) == ["model", *optimizer_parts, "state"]
    assert files(10) == [*model_parts, *optimizer_parts, "state"]


def test_a_checkpoint_in_parts_resumes_on_one_process(folder, unbroken, tmp_path):
    run = shutil.copytree(folder / "relay", tmp_path / "run")
    with make("model", run_dir=run)[2] as stepper:
        assert train(stepper, until=12) == close_to(unbroken[30:])


@pytest.mark.parametrize("damage", [lambda part: part.unlink(), lambda part: part.write_text("?")])
def test_a_damaged_or_missing_part_falls_back(folder, unbroken, tmp_path, damage):
    run = shutil.copytree(folder / "relay", tmp_path / "run")
    damage(run / "checkpoints/step-00000010/optimizer.rank-2.safetensors")
    with make("none", run_dir=run)[2] as stepper:
        assert stepper.steps == 8
        assert train(stepper, until=10) == close_to(unbroken[24:30])
    assert "optimizer.rank-2.safetensors" in read_jsonl(run / "events.jsonl")[-1]["error"]


def test_a_part_that_cannot_be_written_leaves_no_checkpoint(folder):
    run = folder / "full disk"
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-00000002"]
    [event] = read_jsonl(run / "events.jsonl")
    assert event["error"] == "rank 2: No space left on device"


def test_a_run_goes_on_from_its_last_complete_checkpoint_when_a_rank_is_killed(tmp_path):
    def losses(run):
        return [line["loss"] for line in read_jsonl(run / "metrics.jsonl")]

    settings = {"steps": 6, "loop": {"max_duration": 4}}
    job.train(tmp_path / "alone", **settings)
    settings |= {"shard": "model", "faults": {"1/6": "SIGKILL"}}
    launched = torchrun(2, job.__file__, tmp_path / "run", json.dumps(settings), restarts=1)
    assert "from step 3" in finish(launched)
    assert losses(tmp_path / "run") == close_to(losses(tmp_path / "alone"))


def test_the_default_is_the_least_sharding_that_fits(by_rank, folder):
    assert by_rank[0]["defaults"] == {"30MB": "none", "15MB": "optimizer", "9MB": "model"}
    printed = (folder / "printed.txt").read_text()
    assert "Sharding: model. On each of the 3 devices, which has room for 9 MB" in printed


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("whole parameters", "Normalised's update needs whole parameters. Use --shard optimizer."),
        ("per parameter", "accepted"),
        ("all parameters", "Global's update of one parameter depends on the others"),
        ("two optimizers", "one optimizer only"),
        ("changed in the pass", "changes the parameter 'embed.weight'"),
        ("own folders", "Rank 1 does not see the files of rank 0"),
    ],
)
def test_what_cannot_work_is_refused_by_name(by_rank, case, words):
    for results in by_rank:
        assert words in results["refusals"][case]


def test_an_unknown_sharding_is_refused():
    with pytest.raises(UsageError, match="Did you mean 'optimizer'"):
        make("optimiser")
