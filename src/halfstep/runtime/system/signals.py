"""Signals that ask a run to save and stop, and ending helper processes with their parent."""

import ctypes
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from halfstep.runtime.system.console import is_interactive, is_main_process

STOP_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
    if hasattr(signal, name)
)

_PR_SET_PDEATHSIG = 1  # the option of Linux's prctl that sets a signal for the parent's death
_PARENT_POLL_SECONDS = 0.5
_SECONDS_FOR_THE_PARENTS_SIGNAL = 0.25
_STANDARD_ERROR = 2

_Handler = Callable[[int, FrameType | None], object] | int

_unanswered_sigterms: list[float] = []
"""When each came, by ``time.monotonic``."""


def seconds_since_sigterm() -> float:
    """Return how long this process has put off obeying a SIGTERM, or 0."""
    return time.monotonic() - _unanswered_sigterms[0] if _unanswered_sigterms else 0.0


def on_main_thread() -> bool:
    """Return whether this is the main thread, which alone may set signal handlers."""
    return threading.current_thread() is threading.main_thread()


def _fatal_hangup() -> list[signal.Signals]:
    """List SIGHUP if it would end the process, as it would not under ``nohup``."""
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        return [signal.SIGHUP]
    return []


class StopRequest:
    """Holds the number of a stop signal until the step in progress has committed."""

    def __init__(self, plan: str = "") -> None:
        """A ``plan``, such as "save and stop", is announced as soon as the first signal comes."""
        self._plan = plan
        self._open_blocks = 0
        self.number = 0
        """The last signal received, or 0 if none waits for its answer."""

    def take(self) -> int:
        """Return ``number`` and forget it. The caller answers the signal."""
        number = self.number
        self.number = 0
        return number

    def acknowledge(self) -> None:
        """Announce the plan, from inside a signal handler."""
        if not self._plan or not is_main_process():
            return
        line = (
            f"Got {signal.Signals(self.number).name}. The run will {self._plan} after this step or "
            "validation. A second Ctrl-C does not wait.\n"
        )
        if is_interactive():
            line = "\n" + line  # below the progress bar
        # Not by ``print``, whose locks the interrupted code may hold. A pipe's reader may be gone.
        with suppress(OSError):
            os.write(_STANDARD_ERROR, line.encode())

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the stop signals inside the block. Python allows that only on the main thread."""
        self._open_blocks += 1
        self.resume()
        try:
            yield
        finally:
            self._open_blocks -= 1
            if not self._open_blocks:
                self.pause()

    def pause(self) -> None:
        """Stop catching the signals, though a generator may still be inside ``listening``."""
        _LISTENERS.remove(self)

    def resume(self) -> None:
        """Catch the signals again, if a block of ``listening`` is open."""
        if self._open_blocks and on_main_thread():
            _LISTENERS.add(self)


class _Listeners:
    """The requests that are listening. They lie in generators, and so may end in any order."""

    def __init__(self) -> None:
        self._requests: list[StopRequest] = []
        self._programs_handlers: dict[int, _Handler] = {}
        self._process_id = os.getpid()
        self._has_got_sigterm = mmap.mmap(-1, 1)
        """A flag in memory that forked children share."""

    def add(self, request: StopRequest) -> None:
        """Catch the stop signals for this request too."""
        if self._process_id != os.getpid():  # a forked child has a copy of its parent's
            self._requests = []
            self._process_id = os.getpid()
            self._has_got_sigterm = mmap.mmap(-1, 1)
        if request in self._requests:
            return
        self._requests.append(request)
        for number in (*STOP_SIGNALS, *_fatal_hangup()):
            handler = signal.signal(number, self._on_signal)
            if handler != self._on_signal:
                self._programs_handlers[number] = signal.SIG_DFL if handler is None else handler

    def remove(self, request: StopRequest) -> None:
        """Stop listening for this request. After the last, the program's handlers are back."""
        if request not in self._requests or self._process_id != os.getpid():
            return
        self._requests.remove(request)
        if self._requests:
            return
        _unanswered_sigterms.clear()
        self._has_got_sigterm[0] = False
        for number, handler in self._programs_handlers.items():
            # A generator can be closed from any thread, or after the program set a new handler.
            if on_main_thread() and signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler)

    def forget_signal(self) -> None:
        """Take the last signal to be answered, for all requests."""
        for request in self._requests:
            request.take()

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        is_forked_child = self._process_id != os.getpid()
        earlier_numbers = {request.number for request in self._requests}
        if not self._requests or (is_forked_child and self._is_meant_to_end_the_child(number)):
            signal.signal(number, self._programs_handlers[number])
            signal.raise_signal(number)
            return
        if number == signal.SIGINT and number in earlier_numbers:
            self.forget_signal()
            raise KeyboardInterrupt  # the second Ctrl-C does not wait

        for request in self._requests:
            request.number = number
        if is_forked_child:  # it helps to finish the step or the validation
            return
        if number == signal.SIGTERM:
            _unanswered_sigterms.append(time.monotonic())
            self._has_got_sigterm[0] = True
        if not any(earlier_numbers):
            self._requests[-1].acknowledge()

    def _is_meant_to_end_the_child(self, number: int) -> bool:
        """Tell multiprocessing's SIGTERM, after which it waits, from a scheduler's.

        A scheduler sends one to each of the job's processes, and so to the parent too.
        """
        if number != signal.SIGTERM:
            return False
        if any(request.number == number for request in self._requests):
            return True
        time.sleep(_SECONDS_FOR_THE_PARENTS_SIGNAL)
        return not self._has_got_sigterm[0]


_LISTENERS = _Listeners()


def forget_stop_signal() -> None:
    """Note that one loop has obeyed the signal, so that no other obeys it again."""
    _LISTENERS.forget_signal()


class HeldSignals:
    """Keeps the program's signal handlers, such as Ctrl-C's, from running inside an update."""

    def __init__(self) -> None:
        self._may_hold = False
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._received: dict[int, FrameType | None] = {}

    @contextmanager
    def until_leaving(self) -> Iterator[None]:
        """Allow ``hold`` inside the block, and run the handlers of what was held at its end."""
        self._may_hold = on_main_thread()
        try:
            yield
        finally:
            self._may_hold = False
            self._release()

    def hold(self) -> None:
        """Hold back the stop signals that have a handler. The others end the process anyway."""
        if not self._may_hold or self._handlers:
            return
        for number in STOP_SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler):
                self._handlers[number] = handler
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self._received[number] = frame

    def _release(self) -> None:
        handlers = self._handlers
        self._handlers = {}
        for number, handler in handlers.items():
            signal.signal(number, handler)
        received = self._received
        self._received = {}
        for number, frame in received.items():
            handlers[number](number, frame)


class HeldSigterm:
    """Puts off SIGTERM's default action for some seconds, in which the process can save."""

    def __init__(self, most_seconds: float) -> None:
        self._most_seconds = most_seconds
        self._process_id = os.getpid()
        self._countdown: threading.Timer | None = None

    def hold(self) -> None:
        """Catch SIGTERM from now on, unless something else does."""
        if on_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_signal)

    def take(self) -> bool:
        """Return whether the signal has come. The caller must then end the process."""
        countdown = self._countdown
        self._countdown = None
        if countdown is not None:
            countdown.cancel()
            _unanswered_sigterms.clear()
        return countdown is not None

    def release(self) -> None:
        """Give SIGTERM its default action again."""
        if on_main_thread() and signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if os.getpid() != self._process_id:  # a forked child has nothing to save
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif self._countdown is None:
            _unanswered_sigterms.append(time.monotonic())
            self._countdown = threading.Timer(self._most_seconds, os._exit, [128 + number])
            self._countdown.daemon = True
            self._countdown.start()


def ignore_stop_signals() -> None:
    """Make a helper process ignore the stop signals, so that the trainer decides when it ends.

    A terminal or Slurm signals the helpers too.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def children_shielded() -> Iterator[None]:
    """Keep stop signals from the programs that this thread starts inside the block. POSIX only.

    They inherit its mask. This process still gets the signal, at the block's end at the latest.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, signal.SIGHUP])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def die_with_parent(*, is_from_main_thread: bool = True) -> None:
    """End this process with its parent, so that a killed job leaves nothing running.

    Linux takes the thread that has started a process for its parent. So the kernel is relied on
    only if that was the main thread.
    """
    # The process that started this one through multiprocessing, if any. It is not the parent
    # when a fork server stands between them.
    starter = multiprocessing.parent_process()
    parent_id = os.getppid()
    if sys.platform == "linux" and is_from_main_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if starter is None or starter.pid == parent_id:
            return

    def exit_after_parent() -> None:
        if starter is not None:
            starter.join()
        else:
            while os.getppid() == parent_id:  # an orphan gets another, except on Windows
                time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_after_parent, name="halfstep-parent", daemon=True).start()
