"""A loader worker that is killed, and audio that vanishes, under ``batches`` and ``over``."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import flat_parameters, sgd

from halfstep import Examples, TrainingError
from halfstep.runtime.distributed import World


class Clips:
    """Examples that are larger than a pipe, so a waiting worker is half-way through a message."""

    def __init__(self, missing=None, deadly=None):
        self.missing = missing
        self.deadly = deadly

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == self.missing:
            raise FileNotFoundError(f"clip{index}.wav")
        if index == self.deadly:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"x": torch.randn(4) + index, "text": "a" * 100_000}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, clips):
        self.clips = clips

    def __iter__(self):
        return (self.clips[index] for index in range(len(self.clips)))


def planned(stepper, clips, workers):
    examples = Examples(clips, [1.0] * len(clips))
    return stepper.batches(examples, batch_seconds=2, epochs=1, workers=workers)


def own_loader(stepper, clips, workers):
    loader = torch.utils.data.DataLoader(clips, 2, num_workers=workers)
    return ((batch,) for batch in stepper.over(loader))


def own_loader_with_a_fork_server(stepper, clips, workers):
    loader = torch.utils.data.DataLoader(
        clips, 2, num_workers=workers, multiprocessing_context="forkserver"
    )
    return ((batch,) for batch in stepper.over(loader))


def own_stream(stepper, clips, workers):
    loader = torch.utils.data.DataLoader(Stream(clips), 2, num_workers=workers)
    return ((batch,) for batch in stepper.over(loader))


@pytest.fixture(params=[planned, own_loader, own_stream])
def train(request):
    def train(clips, workers=0, kill_at=None, **options):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)

        def loss_fn(model, batch):
            if stepper.steps == kill_at and victims:
                time.sleep(0.1)
                os.kill(victims.pop().pid, signal.SIGKILL)
                time.sleep(0.1)  # the news arrives in the middle of the step
            return model(batch["x"]).square().mean()

        others = set(multiprocessing.active_children())
        with sgd(model, loss_fn, lr=0.001, **options) as stepper:
            for micro_batches in request.param(stepper, clips, workers):
                victims = list(set(multiprocessing.active_children()) - others)
                assert stepper.step(*micro_batches).applied
        return flat_parameters(model).tolist()

    return train


@pytest.mark.slow
@pytest.mark.parametrize(
    "train", [planned, own_loader, own_stream, own_loader_with_a_fork_server], indirect=True
)
def test_a_killed_worker_starts_again_and_changes_nothing(train, capsys):
    assert train(Clips(), workers=1, kill_at=2) == train(Clips(), workers=1)
    assert "workers start again" in capsys.readouterr().err


@pytest.mark.slow
def test_workers_that_keep_dying_end_the_run(train):
    with pytest.raises(TrainingError, match="keep dying"):
        train(Clips(deadly=7), workers=1)


@pytest.mark.slow
def test_the_run_is_saved_before_missing_audio_ends_it(train, tmp_path, capsys):
    with pytest.raises(FileNotFoundError, match="clip7"):
        train(Clips(missing=7), run_dir=tmp_path)
    assert train(Clips(), run_dir=tmp_path) == train(Clips())
    assert "Resuming" in capsys.readouterr().err


class ThreadWorld(World):
    """One of two ranks that are threads. It raises if they are in different collectives."""

    def __init__(self, rank, calls, barrier):
        super().__init__(rank, size=2)
        self.calls = calls
        self.meeting = barrier

    def exchange(self, kind, value):
        self.calls[self.rank] = (kind, value)
        self.meeting.wait()
        kinds, values = zip(*self.calls, strict=True)
        self.meeting.wait()
        assert kinds[0] == kinds[1]
        return list(values)

    def all_gather(self, value):
        return self.exchange("gather", value)

    def all_reduce_sum(self, values):
        by_rank = self.exchange(f"sum of {len(values)}", values)
        return [sum(column) for column in zip(*by_rank, strict=True)]

    def explain_exit(self, error):
        pass


@pytest.mark.parametrize("checks_on_read", [False, True])
def test_all_ranks_hear_of_a_loader_that_fails_on_one(checks_on_read):
    calls = [None, None]
    barrier = threading.Barrier(2, timeout=10)
    clips = Clips(missing=7)
    clips.checks_on_read = checks_on_read
    examples = Examples(clips, [1.0] * len(clips))

    def load_all(rank):
        stepper = sgd(torch.nn.Linear(4, 1), loss_fn=None, seed=0)
        stepper._run.world = ThreadWorld(rank, calls, barrier)
        list(stepper.batches(examples, batch_seconds=2, max_duration=1, epochs=1))

    with ThreadPoolExecutor(2) as pool:
        ranks = [pool.submit(load_all, rank) for rank in range(2)]
    errors = {type(rank.exception()): str(rank.exception()) for rank in ranks}
    assert errors.keys() == {FileNotFoundError, TrainingError}
    assert "could not load its next batch: clip7.wav" in errors[TrainingError]
