"""A job of several processes ends cleanly, however its script ends."""

import atexit
import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import finish, sgd, torchrun

from halfstep.runtime import distributed

TASKS = Path("/proc/self/task")


@pytest.mark.slow
@pytest.mark.skipif(not TASKS.exists(), reason="Threads are listed in /proc")
@pytest.mark.parametrize("ending", ["just ends", "leaves", "destroys its own group"])
def test_no_thread_that_held_our_tensors_outlives_the_interpreter(tmp_path, monkeypatch, ending):
    """One that does aborts the process, but only if it is late in dropping its last tensor."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    finish(torchrun(2, __file__, tmp_path, ending))
    for rank in range(2):
        counts = json.loads((tmp_path / f"{rank}.json").read_text())
        assert counts["threads started"] > 0
        assert counts["threads left"] == 0
        assert counts["messages on the default group"] == 0


def live_threads():
    return set(TASKS.iterdir())


def watch_threads_of_new_groups():
    """Return a set that collects the threads which ``dist.new_group`` starts from here on."""
    started = set()
    new_group = dist.new_group

    def watched_new_group(**options):
        before = live_threads()
        group = new_group(**options)
        started.update(live_threads() - before)
        return group

    dist.new_group = watched_new_group
    return started


def step_once_and_end(folder, ending):
    """One rank's script. It writes its counts when the interpreter exits."""
    our_threads = watch_threads_of_new_groups()
    counts = {}

    @atexit.register  # The first to be registered runs last.
    def write_counts():
        deadline = time.monotonic() + 5  # The kernel lists a thread for a moment after its end.
        while our_threads & live_threads() and time.monotonic() < deadline:
            time.sleep(0.01)
        counts["threads started"] = len(our_threads)
        counts["threads left"] = len(our_threads & live_threads())
        Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(counts))

    if ending == "destroys its own group":
        dist.init_process_group("gloo")
    stepper = sgd(torch.nn.Linear(3, 3), lambda model, x: model(x).square().mean())
    assert stepper.step(torch.randn(2, 3)).applied
    counts["messages on the default group"] = dist.group.WORLD._get_sequence_number_for_group()
    if ending == "leaves":
        distributed.leave()
    elif ending == "destroys its own group":
        dist.destroy_process_group()
    return stepper


if __name__ == "__main__":
    # A user's script keeps its stepper until the interpreter ends, so this one does too.
    stepper = step_once_and_end(*sys.argv[1:])
