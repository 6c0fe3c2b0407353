"""What the other ranks do and say when one dies, or misuses a collective.

One process forks a job for each scenario, and then the tests read what those have left behind.
"""

import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import job
import pytest
import torch
import torch.distributed as dist
from ranks import ForkedJob
from support import (
    assert_same_weights,
    finish,
    last_weights,
    mlp,
    read_jsonl,
    regression,
    sgd,
    start,
    sum_loss,
)
from torch.nn.parallel import DistributedDataParallel

from halfstep import Examples, Recipe, TrainingError
from halfstep.engine.fit import fit
from halfstep.engine.options import RunOptions
from halfstep.engine.run import survivors
from halfstep.engine.step.report import StepReporter
from halfstep.logs.repair import repair
from halfstep.runtime import distributed, joining
from halfstep.runtime.distributed import World

pytestmark = pytest.mark.slow

LOOP = {"max_duration": 4, "save_every_steps": 99}


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def before_call(owner, name, number, action):
    """Do something before a method's ``number``th call in this process."""
    method = getattr(owner, name)
    calls = []

    def counting(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action()
        return method(*args, **kwargs)

    setattr(owner, name, counting)


def one_of_five_dies_in_a_collective(run, rank):
    """Only its neighbours in the ring notice by themselves. Votes go up a tree of three levels."""
    joining._FAN_IN = 2
    if rank == 2:
        before_call(World, "start_sum", 5, die)
    job.train(run, loop=LOOP)


def rank_0_dies_before_it_has_logged_a_step(run, rank):
    if rank == 0:
        before_call(StepReporter, "report_applied", 4, lambda: (time.sleep(0.5), die()))
    job.train(run, loop=LOOP)


def rank_0_dies_and_the_other_gets_sigterm(run, rank):
    job.train(run, loop=LOOP, faults={"0/5": "SIGKILL", "1/5": "nap"})


def a_host_vanishes(run, rank):
    """It closes no connection, and torchrun sends the survivor SIGTERM."""
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    survivors._PATIENCE_AFTER_SIGTERM = 1
    if rank == 0:
        job.train(run, loop=LOOP, faults={"0/5": "SIGTERM"})
    else:
        before_call(World, "start_sum", 5, partial(wait_for_a_checkpoint, run))
        job.train(run, loop=LOOP)


def wait_for_a_checkpoint(run):
    while not list(run.glob("checkpoints/step-*")):
        time.sleep(0.1)
    die()


def a_bare_loop_gets_sigterm(run, rank):
    stepper = sgd(mlp(), sum_loss, run_dir=run)
    for step in range(9):
        if step == 4:
            stepper._run.world.barrier()
            os.kill(os.getpid(), signal.SIGTERM if rank else signal.SIGKILL)
        stepper.step(regression())


def over_loses_a_rank_in_its_own_collective(run, rank):
    with sgd(mlp(), sum_loss, run_dir=run) as stepper:
        for batch in stepper.over([regression() for _ in range(9)]):
            if stepper.step(batch).step == 4:
                dist.barrier()
                if rank == 0:
                    die()
                dist.all_reduce(torch.ones(1))


def fit_tiny(run, evaluate):
    torch.manual_seed(0)
    model = mlp()
    rows = [{"x": row, "y": row[:1]} for row in torch.randn(8, 8)]
    recipe = Recipe(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01),
        loss=sum_loss,
        data=Examples(rows, [1.0] * 8),
        evaluate=evaluate,
        objective="loss",
    )
    options = RunOptions(out=run, steps=8, validate_every_steps=4, precision="fp32", workers=0)
    fit(recipe, options, on_start=lambda: None)


def a_rank_dies_in_a_validation(run, rank):
    def evaluate(_model):
        distributed.current().barrier()
        return die() if rank == 1 else {"loss": 1.0}

    fit_tiny(run, evaluate)


def nested_ddp(run, rank):
    distributed.join(torch.device("cpu"))
    model = mlp()
    model[0] = DistributedDataParallel(model[0])
    sgd(model, sum_loss)


def ddp_in_the_loss(run, rank):
    model = mlp()
    stepper = sgd(model, lambda _, batch: sum_loss(wrapper, batch))
    wrapper = DistributedDataParallel(model)
    stepper.step(regression())


def loss_with_a_collective(model, batch):
    dist.all_reduce(torch.ones(1))
    return sum_loss(model, batch)


def collective_in_forward(run, rank):
    sgd(mlp(), loss_with_a_collective).step(regression())


def collective_in_rank_0s_trial(run, rank):
    sgd(mlp(), loss_with_a_collective, "auto").step(regression())


def save_on_rank_0_only(run, rank):
    stepper = sgd(mlp(), sum_loss, run_dir=run)
    for step in range(4):
        stepper.step(regression())
        if step == 2 and rank == 0:
            stepper.save()


def wrong_shape_on_rank_1(run, rank):
    """Both catch the error, and are still in step afterwards."""
    stepper = sgd(mlp(), lambda model, b: model(b["x"]) if "bad" in b else sum_loss(model, b))
    stepper.step(regression())
    try:
        stepper.step(regression() | ({"bad": True} if rank else {}))
    except Exception as error:
        print(error, file=sys.stderr)
    print("step", stepper.step(regression()).step, file=sys.stderr)


def error_in_a_collective(run, rank):
    world = distributed.join(torch.device("cpu"))
    if rank == 1:
        world.all_reduce_sum_tensors([torch.zeros(1, dtype=torch.uint16)])
    try:
        world.barrier()
    except TrainingError as error:
        print(error, file=sys.stderr)


SIZES = {one_of_five_dies_in_a_collective: 5, rank_0_dies_before_it_has_logged_a_step: 3}
DEATHS = [
    one_of_five_dies_in_a_collective,
    rank_0_dies_before_it_has_logged_a_step,
    rank_0_dies_and_the_other_gets_sigterm,
    a_host_vanishes,
    a_bare_loop_gets_sigterm,
    over_loses_a_rank_in_its_own_collective,
    a_rank_dies_in_a_validation,
]
MISUSES = {
    nested_ddp: ["'0' is a DistributedDataParallel"] * 2,
    ddp_in_the_loss: ["calls a DistributedDataParallel"] * 2,
    collective_in_forward: ["calls a collective (allreduce)"] * 2,
    collective_in_rank_0s_trial: ["calls a collective (allreduce)"],
    save_on_rank_0_only: ["save() was called on rank 0 only"] * 2,
    wrong_shape_on_rank_1: ["failed on rank 1: The loss function must return a scalar", "step 2"],
    error_in_a_collective: ["Rank 1 failed with RuntimeError", "A collective failed on rank 1"],
}


def run_all(root):
    for scenario in [*DEATHS, *MISUSES]:
        run = root / scenario.__name__
        forked = ForkedJob(SIZES.get(scenario, 2), partial(scenario, run), run / "messages")
        if scenario is rank_0_dies_and_the_other_gets_sigterm:
            while forked.ranks[0].is_alive():
                time.sleep(0.01)
            forked.ranks[1].terminate()
        assert forked.wait(60), f"{scenario.__name__} hangs"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lost")
    finish(start(__file__, folder, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}))
    return folder


def messages(root, scenario, rank):
    return (root / scenario.__name__ / f"messages/rank-{rank}.txt").read_text()


def logged_steps(run):
    return [line["step"] for line in read_jsonl(run / "metrics.jsonl") if "loss" in line]


@pytest.mark.parametrize("scenario", DEATHS)
def test_the_survivors_save_the_last_applied_step(root, scenario):
    run = root / scenario.__name__
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-00000004"]
    assert logged_steps(run) == [1, 2, 3, 4]


def test_all_survivors_name_the_lost_rank_and_the_saved_step(root):
    said = [messages(root, one_of_five_dies_in_a_collective, rank) for rank in (0, 1, 3, 4)]
    assert "Lost rank 2:" in said[0]
    assert all("saved at step 4" in text for text in said)


@pytest.mark.parametrize("scenario", DEATHS[:4])
def test_fewer_processes_go_on_to_the_unbroken_runs_weights(root, tmp_path, scenario):
    run = root / scenario.__name__
    resumed = tmp_path / "resumed"
    shutil.copytree(run, resumed)
    job.train(resumed, loop=LOOP)
    job.train(tmp_path / "unbroken", loop=LOOP)
    assert logged_steps(resumed) == list(range(1, 13))
    weights = [last_weights(folder) for folder in (resumed, tmp_path / "unbroken")]
    parameters = [{name: w[name] for name in w if name.endswith("weight")} for w in weights]
    assert_same_weights(*parameters, tolerance=2e-5)


def test_a_validation_that_was_cut_short_is_made_up_for(root, tmp_path):
    run = shutil.copytree(root / a_rank_dies_in_a_validation.__name__, tmp_path / "run")
    fit_tiny(run, lambda _model: {"loss": 1.0})
    validated = [line["step"] for line in read_jsonl(run / "metrics.jsonl") if "valid_loss" in line]
    assert validated == [4, 8]


@pytest.mark.parametrize("scenario", MISUSES)
def test_each_rank_gives_the_true_cause_of_a_misuse(root, scenario):
    for rank, cause in enumerate(MISUSES[scenario]):
        assert cause in messages(root, scenario, rank)


def test_a_survivor_cuts_off_the_steps_that_only_rank_0_applied(tmp_path):
    lines = [b'{"step": %d, "loss": 1}\n' % step for step in range(1, 5)]
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(b"".join(lines)[:-3])
    repair(log, lines[1:2], step=2)
    assert log.read_bytes() == b"".join(lines[:2])


if __name__ == "__main__":
    run_all(Path(sys.argv[1]))
