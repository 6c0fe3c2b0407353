"""``Stepper.over`` in real processes, which run this file: SIGKILL, unequal loaders, and exits."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from support import finish, flat_parameters, sgd, start, torchrun
from torch.utils.data import DataLoader, DistributedSampler

from halfstep import TrainingError

pytestmark = pytest.mark.slow


class Noisy:
    def __init__(self, missing=None):
        self.missing = missing

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == self.missing:
            raise FileNotFoundError(f"clip{index}.wav")
        return index, torch.randn(4)


def train(loader, run_dir=None, kill_at=None, accumulate=1, **limits):
    """Return the weights, and the examples that were trained on."""
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    trained = []

    def loss_fn(model, batch):
        trained.extend(batch[0].tolist())
        return model(batch[1]).square().mean()

    waiting = []
    with sgd(model, loss_fn, run_dir=run_dir) as stepper:
        for batch in stepper.over(loader, **limits):
            if stepper.steps == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            waiting.append(batch)
            if len(waiting) == accumulate:
                stepper.step(*waiting)
                waiting.clear()
    return {"weights": flat_parameters(model).tolist(), "trained": trained}


def shuffled(**options):
    return DataLoader(Noisy(), 4, shuffle=True, **options)


def dealt(rank, processes):
    clips = Noisy()
    return DataLoader(clips, 4 // processes, sampler=DistributedSampler(clips, processes, rank))


def first_batches(count, rank, missing=None):
    return DataLoader(Noisy(missing), sampler=range(rank, count, 2))


def on_two_processes(folder):
    rank = int(os.environ["RANK"])
    results = {
        "seven": train(first_batches(7, rank), epochs=2),
        "seven by two": train(first_batches(7, rank), accumulate=2),
        "one": train(first_batches(1, rank)),
        "halted": train(dealt(rank, 2), folder / "dealt", steps=2),
    }
    train(first_batches(5, rank), folder / "unequal", steps=3)
    results["resumed"] = train(first_batches(5, rank), folder / "unequal", epochs=2)
    results["whole"] = train(first_batches(5, rank), epochs=2)
    try:
        train(first_batches(8, rank, missing=5), folder / "missing")
    except (FileNotFoundError, TrainingError) as error:
        results["error"] = str(error)
    results["after the error"] = train(first_batches(8, rank), folder / "missing", epochs=1)
    (folder / f"{rank}.json").write_text(json.dumps(results))


def killed(folder):
    loader = shuffled(num_workers=2, persistent_workers=True)
    train(loader, folder, kill_at=9, epochs=3, save_every_steps=1)


def forgetful(folder):
    stepper = sgd(torch.nn.Linear(4, 1), lambda model, x: model(x).sum(), run_dir=folder)
    stepper.step(torch.ones(1, 4))


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("HALFSTEP_TIMEOUT_SECONDS", "60")


def test_two_processes_train_on_each_batch_once_and_resume(tmp_path, capsys):
    finish(torchrun(2, __file__, "on_two_processes", tmp_path))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))

    def trained(name):
        assert first[name]["weights"] == second[name]["weights"]
        return sorted(first[name]["trained"] + second[name]["trained"])

    assert trained("seven") == sorted(2 * list(range(7)))
    assert trained("seven by two") == list(range(7))
    assert trained("one") == [0]
    assert first["resumed"]["weights"] == first["whole"]["weights"]
    assert first["error"] == "Rank 1 could not load its next batch: clip5.wav."
    assert trained("after the error") == [4, 5, 6, 7]

    alone = train(dealt(0, 1), tmp_path / "dealt", epochs=1)
    assert sorted(trained("halted") + alone["trained"]) == list(range(24))
    assert "saved on 2 process(es) and goes on with 1" in capsys.readouterr().err


def test_a_killed_run_resumes_exactly_with_any_number_of_workers(tmp_path):
    finish(start(__file__, "killed", tmp_path), status=-signal.SIGKILL)
    resumed = train(shuffled(), tmp_path, epochs=3)
    assert len(resumed["trained"]) < 3 * 24
    assert resumed["weights"] == train(shuffled(), epochs=3)["weights"]


def test_a_program_that_ends_without_saving_is_told_so(tmp_path):
    assert "Steps 1 to 1 are not saved" in finish(start(__file__, "forgetful", tmp_path))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
