"""Signals that ask a run to save and stop."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
    if hasattr(signal, name)
)


class StopRequest:
    """Holds the number of a stop signal until the step in progress has committed."""

    def __init__(self) -> None:
        self.number = 0

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self.number = number

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                # A generator can be closed from any thread, or after a newer one took over.
                on_main = threading.current_thread() is threading.main_thread()
                if on_main and signal.getsignal(number) == self._note:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)


def ignore_stop_signals() -> None:
    """For helper processes: a terminal or Slurm signals them too, but the trainer decides."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def die_with_parent() -> None:
    """End this process with its parent, so that a killed job leaves nothing running."""
    starter, parent_id = multiprocessing.parent_process(), os.getppid()
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        if starter is None or starter.pid == parent_id:  # or else a fork server stands between
            return

    def watch() -> None:
        if starter:
            starter.join()
        else:
            while os.getppid() == parent_id:  # an orphan gets another, except on Windows
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, name="halfstep-parent", daemon=True).start()
