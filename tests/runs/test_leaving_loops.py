"""Stop signals, exits and second loops in programs that do not run ``over`` straight to its end."""

import itertools
import multiprocessing
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from halfstep import Examples, Interrupted, Stepper, UsageError
from halfstep.checkpoint.store import CheckpointStore

ROWS = torch.arange(40.0)[:, None] / 40
LOADER = DataLoader(ROWS, batch_size=4)


def new_stepper(run_dir=None, **options):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return Stepper(model, optimizer, mean_square, "fp32", run_dir=run_dir, **options)


def mean_square(model, batch):
    return model(batch).square().mean()


def micro_batches(stepper, method):
    if method == "batches":
        return stepper.batches(Examples(ROWS, [1.0] * 40), batch_seconds=4, epochs=3)
    return ([batch] for batch in stepper.over(LOADER, epochs=3))


def train(stepper, method="over", steps=None, then=lambda: None):
    """Take some steps, call ``then`` inside the loop after the last one, and leave."""
    for number, batches in enumerate(micro_batches(stepper, method), 1):
        stepper.step(*batches)
        if number == steps:
            then()
            break


def send_stop_signal():
    signal.raise_signal(signal.SIGUSR1)


def saved_steps(run_dir):
    return CheckpointStore(run_dir).steps()


@pytest.mark.parametrize("method", ["over", "batches"])
def test_a_signal_just_before_a_break_stops_the_next_loop_once(method, tmp_path):
    stepper = new_stepper(tmp_path)
    train(stepper, method, steps=3, then=send_stop_signal)

    with pytest.raises(Interrupted):
        train(stepper, method)

    assert saved_steps(tmp_path) == [3]
    train(stepper, method)
    assert stepper.steps == 30


def test_a_signal_just_before_a_break_stops_the_program_at_the_blocks_end(tmp_path):
    with pytest.raises(Interrupted), new_stepper(tmp_path) as stepper:
        train(stepper, steps=3, then=send_stop_signal)

    assert saved_steps(tmp_path) == [3]


def test_a_second_ctrl_c_leaves_no_signal_for_the_next_loop():
    def press_twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    stepper = new_stepper()
    with pytest.raises(KeyboardInterrupt):
        train(stepper, steps=3, then=press_twice)

    train(stepper)
    assert stepper.steps == 30


def test_a_signal_before_a_break_does_not_end_a_program_whose_run_is_not_saved(tmp_path, capsys):
    with new_stepper(tmp_path) as stepper:
        train(stepper, "batches", steps=3, then=send_stop_signal)

    assert saved_steps(tmp_path) == []
    assert "before it could obey SIGUSR1" in capsys.readouterr().err


def test_an_error_after_a_signal_names_the_lost_steps(tmp_path, capsys):
    def fail_after_a_signal():
        send_stop_signal()
        raise RuntimeError("DataLoader worker exited unexpectedly")

    with pytest.raises(RuntimeError, match="worker"), new_stepper(tmp_path) as stepper:
        train(stepper, steps=3, then=fail_after_a_signal)

    assert saved_steps(tmp_path) == []
    assert "Steps 1 to 3 are not saved" in capsys.readouterr().err


def test_an_exit_does_not_save_kept_objects_half_way(tmp_path, capsys):
    stepper = new_stepper(tmp_path, keep={"average": torch.nn.Linear(2, 2)})

    with pytest.raises(SystemExit), stepper:
        train(stepper, steps=3, then=sys.exit)

    assert saved_steps(tmp_path) == []
    assert "Steps 1 to 3 are not saved" in capsys.readouterr().err


@pytest.mark.parametrize(("status", "expected"), [(0, [3]), (None, [3]), (1, [])])
def test_an_exit_saves_if_it_is_one_of_success_and_warns_if_not(status, expected, tmp_path, capsys):
    with pytest.raises(SystemExit), new_stepper(tmp_path) as stepper:
        train(stepper, steps=3, then=lambda: sys.exit(status))

    assert saved_steps(tmp_path) == expected
    assert ("are not saved" in capsys.readouterr().err) == (not expected)


def train_side_by_side(folder, signal_at=None):
    with new_stepper(folder / "a") as first, new_stepper(folder / "b") as second:
        for x, y in zip(first.over(LOADER), second.over(LOADER), strict=True):
            first.step(x)
            second.step(y)
            if first.steps == signal_at:
                send_stop_signal()


def test_loops_of_two_steppers_give_the_signals_back_and_take_no_model_for_an_ema(tmp_path, capsys):
    own_handler = signal.getsignal(signal.SIGTERM)

    train_side_by_side(tmp_path)

    assert signal.getsignal(signal.SIGTERM) == own_handler
    assert "EMA" not in capsys.readouterr().err


def test_a_signal_saves_both_of_two_steppers(tmp_path):
    with pytest.raises(Interrupted):
        train_side_by_side(tmp_path, signal_at=7)

    assert saved_steps(tmp_path / "a") == saved_steps(tmp_path / "b") == [7]


def report_and_sleep(is_ready, seconds=60):
    is_ready.set()
    time.sleep(seconds)


def test_a_process_that_is_forked_in_the_loop_can_be_terminated():
    context = multiprocessing.get_context("fork")
    is_ready = context.Event()
    child = context.Process(target=report_and_sleep, args=[is_ready])
    train(new_stepper(), steps=1, then=child.start)
    assert is_ready.wait(30)

    child.terminate()
    child.join()

    assert child.exitcode == -signal.SIGTERM


def test_a_forked_process_finishes_its_work_when_the_whole_job_is_signalled(tmp_path):
    context = multiprocessing.get_context("fork")
    is_ready = context.Event()
    child = context.Process(target=report_and_sleep, args=[is_ready, 1])

    def validate():
        child.start()
        assert is_ready.wait(30)
        signal.raise_signal(signal.SIGTERM)
        child.terminate()
        child.join()

    with pytest.raises(Interrupted), new_stepper(tmp_path) as stepper:
        train(stepper, steps=3, then=validate)

    assert child.exitcode == 0
    assert saved_steps(tmp_path) == [3]


def test_persistent_workers_outlive_the_thread_that_has_started_them(capsys):
    stepper = new_stepper()
    loader = DataLoader(ROWS, batch_size=4, num_workers=1, persistent_workers=True)

    def train_an_epoch():
        for batch in stepper.over(loader):
            stepper.step(batch)

    with stepper:
        for _ in range(2):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(train_an_epoch).result()
            time.sleep(0.2)  # for the kernel to end the thread

    assert stepper.steps == 20
    assert "has died" not in capsys.readouterr().err


def test_closing_an_abandoned_stepper_leaves_the_newer_result(tmp_path, capsys):
    abandoned = new_stepper(tmp_path)
    train(abandoned, steps=25)
    with new_stepper(tmp_path) as newer:
        train(newer, steps=20)

    abandoned.close()

    assert saved_steps(tmp_path) == [20]
    assert "closed without saving" in capsys.readouterr().err


def test_a_stepper_that_only_looks_at_the_folder_costs_no_step(tmp_path):
    with new_stepper(tmp_path) as stepper:
        train(stepper, steps=5)
        new_stepper(tmp_path).close()

    assert saved_steps(tmp_path) == [5]


def test_two_loops_at_once_on_one_stepper_are_refused():
    stepper = new_stepper()
    pairs = zip(stepper.over(LOADER), stepper.over(DataLoader(ROWS, batch_size=4)), strict=True)
    stepper.step(*next(pairs))

    with pytest.raises(UsageError, match="another loader"):
        next(pairs)


def test_a_validation_loader_that_uses_up_an_epoch_is_named(capsys):
    stepper = new_stepper()
    for _ in range(2):
        stepper.step(*stepper.over(LOADER))
    assert "no step has followed" not in capsys.readouterr().err

    list(stepper.over(DataLoader(ROWS[:8], batch_size=4)))
    train(stepper)

    assert "no step has followed" in capsys.readouterr().err


def test_a_call_that_only_ends_an_epoch_is_named(capsys):
    stepper = new_stepper()

    for _ in range(2):
        for batch in itertools.islice(stepper.over(LOADER), len(LOADER)):
            stepper.step(batch)

    assert stepper.steps == 10
    assert "has given no batch" in capsys.readouterr().err
