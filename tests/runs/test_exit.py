"""A job of several processes ends cleanly, however its script ends."""

import atexit
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import finish, torchrun

from halfstep import Stepper
from halfstep.runtime import distributed

TASKS = Path("/proc/self/task")


def threads():
    return set(TASKS.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(not TASKS.exists(), reason="Threads are listed in /proc")
@pytest.mark.parametrize("ending", ["just ends", "leaves", "destroys its own group"])
def test_no_thread_that_held_our_tensors_outlives_the_interpreter(tmp_path, monkeypatch, ending):
    """One that does aborts the process, but only if it is late in dropping its last tensor."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    finish(torchrun(2, __file__, tmp_path, ending))
    for rank in "01":
        started, left, on_the_default_group = map(int, (tmp_path / rank).read_text().split())
        assert started and not left and not on_the_default_group


if __name__ == "__main__":
    folder, ending, ours, new_group = *sys.argv[1:], set(), dist.new_group

    def watched_group(**options):
        before, group = threads(), new_group(**options)
        ours.update(threads() - before)
        return group

    @atexit.register  # The first to be registered runs last.
    def count():
        deadline = time.monotonic() + 5  # The kernel lists a thread for a moment after its end.
        while (left := ours & threads()) and time.monotonic() < deadline:
            time.sleep(0.01)
        Path(folder, os.environ["RANK"]).write_text(f"{len(ours)} {len(left)} {messages}")

    dist.new_group = watched_group
    if ending == "destroys its own group":
        dist.init_process_group("gloo")
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    stepper = Stepper(model, optimizer, lambda model, x: model(x).square().mean(), precision="fp32")
    assert stepper.step(torch.randn(2, 3)).applied
    messages = dist.group.WORLD._get_sequence_number_for_group()
    if ending == "leaves":
        distributed.leave()
    elif ending == "destroys its own group":
        dist.destroy_process_group()
