"""The lock on a run's folder: whom it keeps out, and when it is dropped."""

import errno
import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import finish, start

from halfstep import Stepper, UsageError
from halfstep.runtime.system.folder_lock import FolderLock

TRY_TO_LOCK = """
import pathlib, sys
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.folder_lock import FolderLock

try:
    FolderLock(pathlib.Path(sys.argv[1]), patience_seconds=0)
except UsageError as error:
    print(error)
"""

HOLD_FOR_A_MOMENT = """
import os, pathlib, sys, time
from halfstep.runtime.system.folder_lock import FolderLock

FolderLock(pathlib.Path(sys.argv[1]))
print("locked", flush=True)
time.sleep(0.3)
os._exit(0)
"""

# It saves step 1, prints the ids of its two forked loader workers, and waits. The loader is
# PyTorch's own, since on Linux the kernel kills halfstep's workers with their parent.
RUN_WITH_WORKERS = """
import os, sys, time, torch
from halfstep import Stepper

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
stepper = Stepper(model, optimizer, lambda model, x: model(x).mean(), "fp32", run_dir=sys.argv[1])
stepper.step(torch.ones(2, 1))
stepper.save()
while not os.path.exists(os.path.join(sys.argv[1], "checkpoints", "step-00000001")):
    time.sleep(0.01)
loader = torch.utils.data.DataLoader(
    range(100), num_workers=2, collate_fn=lambda _: os.getpid(), multiprocessing_context="fork"
)
worker_ids = iter(loader)
print(next(worker_ids), next(worker_ids), flush=True)
time.sleep(120)
"""


def is_free_for_another_process(folder):
    return "in use by another run" not in finish(start("-c", TRY_TO_LOCK, folder))


def test_another_process_is_kept_out_until_the_release(tmp_path):
    lock = FolderLock(tmp_path)
    assert not is_free_for_another_process(tmp_path)
    lock.release()
    assert is_free_for_another_process(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]


def test_one_process_shares_the_lock_among_its_threads_and_its_names_for_the_folder(tmp_path):
    first = FolderLock(tmp_path / "run")
    with ThreadPoolExecutor(max_workers=1) as other_thread:
        second = other_thread.submit(FolderLock, tmp_path / "run" / ".." / "run").result()

    first.release()
    first.release()  # which must not give up the second hold
    assert not is_free_for_another_process(tmp_path / "run")
    second.release()
    assert is_free_for_another_process(tmp_path / "run")


def test_the_lock_holds_without_a_reference_to_it(tmp_path):
    FolderLock(tmp_path)
    gc.collect()
    assert not is_free_for_another_process(tmp_path)


def test_a_holder_that_is_about_to_die_is_waited_for(tmp_path):
    holder = start("-c", HOLD_FOR_A_MOMENT, tmp_path)
    assert holder.stdout.readline() == "locked\n"
    FolderLock(tmp_path).release()
    finish(holder)


def open_run(folder):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    return Stepper(model, optimizer, lambda model, x: model(x).mean(), "fp32", run_dir=folder)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not fork")
def test_a_live_run_is_refused_and_a_killed_one_resumes_while_its_workers_live(tmp_path):
    command = [sys.executable, "-c", RUN_WITH_WORKERS, tmp_path]
    worker_ids = []
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        try:
            worker_ids = [int(word) for word in run.stdout.readline().split()]
            assert len(set(worker_ids)) == 2
            for worker_id in worker_ids:
                os.kill(worker_id, signal.SIGSTOP)  # or it would notice the kill, and leave

            with pytest.raises(UsageError, match="in use by another run"):
                open_run(tmp_path)

            run.kill()
            with open_run(tmp_path) as restarted:
                assert restarted.steps == 1
        finally:
            run.kill()
            for worker_id in worker_ids:
                os.kill(worker_id, signal.SIGKILL)  # this raises if it has not lived until now


def fail_flock(monkeypatch, code):
    def flock(_descriptor, _operation):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["ENOSYS", "ENOLCK", "ENOTSUP"])
def test_a_file_system_without_locks_is_usable_also_after_a_kill(tmp_path, monkeypatch, name):
    fail_flock(monkeypatch, getattr(errno, name))
    FolderLock(tmp_path / "new", patience_seconds=0).release()
    assert [path.name for path in (tmp_path / "new").iterdir()] == [".lock"]

    (tmp_path / ".lock").touch()  # as a killed run leaves it
    FolderLock(tmp_path, patience_seconds=0).release()


def test_a_failing_disk_is_not_taken_for_one_without_locks(tmp_path, monkeypatch):
    fail_flock(monkeypatch, errno.EIO)
    with pytest.raises(UsageError, match="Cannot write to"):
        FolderLock(tmp_path)


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"Cannot write to .*run: .*Choose another folder"):
        FolderLock(tmp_path / "file" / "run")
