"""Running a trained model in half precision, which a CPU emulates here, and falling back."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from halfstep.precision import inference
from halfstep.precision.formats import Numerics
from halfstep.runtime import distributed

FP16 = Numerics("fp16")


@pytest.fixture
def releases(monkeypatch):
    """Gets an entry whenever the graphs are dropped."""
    calls = []
    monkeypatch.setattr(inference.graphs, "release", lambda: calls.append("released"))
    return calls


def amplifier(gain):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[0].weight, gain)
    return model.requires_grad_(False)


def dtype_of_output(model):
    """A job whose result, like a transcript, does not show an overflow."""
    return lambda: model(torch.full((1, 1), 300.0)).dtype


def test_a_sound_model_runs_in_half_precision_without_a_word(capsys):
    model = amplifier(2)
    assert inference.run(dtype_of_output(model), model, FP16) == torch.float16
    assert not capsys.readouterr().err


def test_an_overflow_in_the_models_output_has_the_job_run_again_in_fp32(capsys):
    model = amplifier(300)
    assert inference.run(dtype_of_output(model), model, FP16) == torch.float32
    assert "In fp16, a result was not finite" in capsys.readouterr().err


def test_a_pinned_module_does_not_overflow(capsys):
    model = amplifier(300)
    pinned = Numerics("fp16", frozenset({"0"}))
    assert inference.run(dtype_of_output(model), model, pinned) == torch.float32
    assert not capsys.readouterr().err


def test_a_checked_output_is_safe_to_decode_and_brings_the_fallback():
    model = amplifier(300)
    decoded = []

    def job():
        decoded.append(inference.checked(model[0](torch.full((1, 1), 300.0)).float()).item())

    inference.run(job, model, FP16)
    assert decoded == [0, 90_000]


def test_a_score_that_is_not_finite_is_computed_again():
    model = amplifier(300)

    def job():
        return {"loss": model[0](torch.full((1, 1), 300.0)).item()}

    assert inference.run(job, model, FP16, inference.are_finite) == {"loss": 90_000}


def test_code_that_cannot_take_half_precision_still_works(capsys):
    model = amplifier(2)
    result = inference.run(lambda: model(torch.ones(1)).numpy(), model, Numerics("bf16"))
    assert result.tolist() == [2]
    assert "it raised" in capsys.readouterr().err


def test_a_job_that_runs_out_of_memory_is_run_again_without_the_graphs(releases):
    model = amplifier(2)

    def job():
        if not releases:
            raise torch.OutOfMemoryError
        return dtype_of_output(model)()

    assert inference.run(job, model, FP16) == torch.float16


class WorldOfThreads(threading.local):
    """Two ranks, each a thread that sets its ``rank``."""

    barrier = threading.Barrier(2, timeout=30)
    values = {}  # noqa: RUF012  (the threads share it)

    def all_gather(self, value):
        self.values[self.rank] = value
        self.barrier.wait()
        gathered = [self.values[0], self.values[1]]
        self.barrier.wait()
        return gathered


@pytest.mark.parametrize(
    "error, kind_elsewhere",
    [
        (ValueError("no bf16"), RuntimeError),
        (torch.OutOfMemoryError("full"), torch.OutOfMemoryError),
    ],
)
def test_a_share_that_fails_raises_on_every_rank_and_leaves_them_in_step(
    monkeypatch, error, kind_elsewhere
):
    world = WorldOfThreads()
    monkeypatch.setattr(distributed, "current", lambda: world)

    def failing_share():
        if world.rank == 1:
            raise error

    def process(rank):
        world.rank = rank
        with pytest.raises((ValueError, RuntimeError), match=str(error)) as raised:
            inference.gather(failing_share)
        return raised.type, inference.gather(lambda: rank)

    with ThreadPoolExecutor(2) as threads:
        outcomes = list(threads.map(process, range(2)))
    assert outcomes == [(kind_elsewhere, [0, 1]), (type(error), [0, 1])]


def fits(most):
    def function(batch):
        if len(batch) > most:
            raise torch.OutOfMemoryError
        return batch

    return function


def test_a_batch_is_halved_before_the_graphs_are_dropped(releases):
    assert inference.in_parts_that_fit(fits(2), "abcde") == ["ab", "c", "de"]
    assert not releases


def test_one_example_that_does_not_fit_even_without_the_graphs_raises(releases):
    with pytest.raises(torch.OutOfMemoryError):
        inference.in_parts_that_fit(fits(0), "ab")
    assert releases == ["released"]
