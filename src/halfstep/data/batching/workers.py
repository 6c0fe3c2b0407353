"""Noticing that a loader's worker has been killed, so that it can be started again.

PyTorch raises from its SIGCHLD handler, wherever the program is then, which may be half-way through
an update. Here that is held back until the next batch is asked for.

A fork server's workers, which are the default on Linux from Python 3.14 on, are not this process's
children, so their end brings no SIGCHLD. A thread waits for each of them, and sends one.
"""

import multiprocessing
import multiprocessing.connection
import re
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, TypeVar

from halfstep.runtime.errors import TrainingError, first_line
from halfstep.runtime.system import garbage
from halfstep.runtime.system.console import warn

T = TypeVar("T")

_MAX_RESTARTS_IN_A_ROW = 3
_EXIT_SECONDS = 0.2
"""How long after its connection has broken a dying worker may still seem to be alive."""
_DEATH = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")
_BROKEN_CONNECTION = (ConnectionError, EOFError, FileNotFoundError)


class WorkerDied(TrainingError):
    """A loader's worker process has ended without being asked to."""


class WorkerWatch:
    """Watches the worker processes of one loader."""

    def __init__(self) -> None:
        self._workers: list[BaseProcess] = []
        self._death: str | None = None
        self._is_waiting = False
        self._restarts_in_a_row = 0

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Watch the processes that are started inside the block."""
        before = set(multiprocessing.active_children())
        try:
            with garbage.kept_from_forks():
                yield
        finally:
            alive = multiprocessing.active_children()
            started = [worker for worker in alive if worker not in before]
            self._workers = [worker for worker in self._workers if worker in alive] + started
            if self._workers:
                _watches.add(self)
                _take_over_sigchld()
            for worker in filter(_is_from_a_fork_server, started):
                threading.Thread(target=self._await_death, args=(worker,), daemon=True).start()

    def fetch(self, iterator: Iterator[T], *, is_new: bool = True) -> T:
        """Return ``next(iterator)``, or raise ``WorkerDied``.

        Only a batch that ``is_new``, and not read again, shows that a restart has helped.
        """
        try:
            self._is_waiting = True
            if self._death:  # it may have left half a message, whose rest would never come
                raise RuntimeError(self._death)
            item = next(iterator)
        except (RuntimeError, *_BROKEN_CONNECTION) as error:
            self._is_waiting = False
            if self._death or self._is_from_a_death(error):
                raise WorkerDied(self._death or first_line(error)) from None
            raise
        finally:
            self._is_waiting = False
        if is_new:
            self._restarts_in_a_row = 0
        return item

    def allow_restart(self, death: WorkerDied) -> None:
        """End the other workers and say that all start again, or raise if that has not helped."""
        workers = self._workers
        self._workers = []
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()
        self._death = None
        self._restarts_in_a_row += 1
        if self._restarts_in_a_row > _MAX_RESTARTS_IN_A_ROW:
            raise TrainingError(
                f"The loader's workers keep dying at the same batch ({death}). If the host is "
                "short of memory, use fewer workers. With none, a crash shows its cause."
            ) from None
        warn(f"A loader worker has died ({death}), so the workers start again.", "worker")

    def _await_death(self, worker: BaseProcess) -> None:
        multiprocessing.connection.wait([worker.sentinel])
        time.sleep(_EXIT_SECONDS)  # only one thread can read its status, and the loader's is first
        if worker.exitcode and worker in self._workers:
            self._death = f"process {worker.pid} has ended with status {worker.exitcode}"
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGCHLD)

    def _is_from_a_death(self, error: BaseException) -> bool:
        if not self._workers or str(error).startswith("Caught "):  # passed on by a live worker
            return False
        if isinstance(error, RuntimeError):
            return self._is_about_a_worker(error)
        for worker in self._workers:
            worker.join(_EXIT_SECONDS)
        return any(worker.exitcode for worker in self._workers)

    def _is_about_a_worker(self, error: BaseException) -> bool:
        match = _DEATH.match(str(error))
        return match is not None and any(one.pid == int(match[1]) for one in self._workers)


_watches: weakref.WeakSet[WorkerWatch] = weakref.WeakSet()


def _is_from_a_fork_server(worker: BaseProcess) -> bool:
    own_method = getattr(worker, "_start_method", None)
    return (own_method or multiprocessing.get_start_method()) == "forkserver"


def _take_over_sigchld() -> None:
    if not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread():
        return
    handler = signal.getsignal(signal.SIGCHLD)
    is_ours = isinstance(handler, partial) and handler.func is _on_sigchld
    if callable(handler) and not is_ours:
        signal.signal(signal.SIGCHLD, partial(_on_sigchld, handler))


def _on_sigchld(previous: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    try:
        previous(number, frame)
    except RuntimeError as error:
        watch = next((watch for watch in _watches if watch._is_about_a_worker(error)), None)
        if watch is None:
            raise
        watch._death = first_line(error)
    for watch in _watches:
        if watch._death and watch._is_waiting:
            raise RuntimeError(watch._death)
