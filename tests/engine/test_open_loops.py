"""Programs that leave ``over`` or ``batches`` early, while a variable still holds the loop."""

import itertools
import signal

import pytest
import torch
from support import finish, start
from torch.utils.data import DataLoader

from halfstep import Examples, Stepper

PROGRAM = """
import multiprocessing, sys, torch
from halfstep import Examples, Stepper

def train(method):
    global loop
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    stepper = Stepper(model, optimizer, lambda model, x: model(x).square().mean(), precision="fp32")
    rows = torch.randn(64, 4)
    if method == "batches":
        loop = stepper.batches(Examples(rows, [1.0] * 64), batch_seconds=4, workers=1)
    else:
        loop = stepper.over(torch.utils.data.DataLoader(rows, batch_size=4, num_workers=1))
    for _ in loop:
        raise ValueError("the program's own error")

if __name__ == "__main__":
    method, process = sys.argv[1:]
    if process == "main":
        train(method)
    rank = multiprocessing.get_context("spawn").Process(target=train, args=[method])
    rank.start()
    rank.join()
    sys.exit(rank.exitcode)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "process"), [("batches", "main"), ("batches", "spawned"), ("over", "main")]
)
def test_a_program_that_fails_in_its_loop_ends_with_its_own_error(tmp_path, method, process):
    program = tmp_path / "train.py"
    program.write_text(PROGRAM)

    printed = finish(start(program, method, process), status=1)

    assert printed.endswith("ValueError: the program's own error\n")


@pytest.mark.parametrize("method", ["batches", "over"])
def test_a_closed_stepper_catches_the_signals_only_once_its_loop_goes_on(method):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    rows = torch.randn(64, 4)
    own_handler = signal.getsignal(signal.SIGINT)

    with Stepper(model, optimizer, lambda model, x: model(x).mean(), precision="fp32") as stepper:
        if method == "batches":
            loop = stepper.batches(Examples(rows, [1.0] * 64), batch_seconds=4)
        else:
            loop = stepper.over(DataLoader(rows, batch_size=4))
        next(loop)
        stepper.step(rows)
        assert signal.getsignal(signal.SIGINT) is not own_handler

    assert signal.getsignal(signal.SIGINT) is own_handler
    next(loop)
    assert signal.getsignal(signal.SIGINT) is not own_handler
    loop.close()
    assert signal.getsignal(signal.SIGINT) is own_handler


@pytest.mark.parametrize("method", ["batches", "over"])
def test_a_loop_goes_on_after_its_stepper_was_closed(method):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    rows = torch.arange(16.0)[:, None]
    trained_on = []

    def train(loop):
        for batch in loop:
            [batch] = batch if method == "batches" else [batch]
            stepper.step(batch)
            trained_on.extend(batch.flatten().tolist())

    with Stepper(model, optimizer, lambda model, x: model(x).mean(), precision="fp32") as stepper:
        if method == "batches":
            loop = stepper.batches(Examples(rows, [1.0] * 16), batch_seconds=4, epochs=1)
        else:
            loop = stepper.over(DataLoader(rows, batch_size=4), epochs=1)
        train(itertools.islice(loop, 1))
    train(loop)

    assert sorted(trained_on) == rows.flatten().tolist()
