"""The processes of races. They start side by side, and all others are paused while one is timed.

``peers/protocol.py`` is the children's side.
"""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from peers.protocol import WANTS_TO_BE_ALONE

from halfstep.runtime.system.console import say

_DRAIN_SECONDS = 0.05
"""For the work that a paused process has already queued on a GPU."""


class ChildFailed(Exception):
    """A child has ended without an answer. The message has its last words."""


class Processes:
    """All children of one or more races. Any thread may use it, and leaving it ends them all."""

    def __init__(
        self, environment: Mapping[str, str] | None = None, turn_seconds: float | None = None
    ) -> None:
        """A child that is alone for over ``turn_seconds`` is ended, since all others wait."""
        self.environment = os.environ | dict(environment or {})
        self.turn_seconds = turn_seconds
        self.paused_seconds = 0.0
        """For how long the children have been paused so far."""
        self._start_time = time.monotonic()
        self._children: list[Child] = []
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def elapsed_seconds(self) -> float:
        """The time since this was made."""
        return time.monotonic() - self._start_time

    def start(self, label: str, command: Sequence[object]) -> "Child":
        """Start a child, whose messages are printed after its label."""
        with self._lock:
            child = Child(self, label, command)
            self._children.append(child)
        if self._is_closed:
            child.end()
        return child

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause every child, once no other thread has them paused. See ``Child.turn``."""
        with self._lock:
            start = time.monotonic()
            for child in self._children:
                child.send_signal(signal.SIGSTOP)
            try:
                time.sleep(_DRAIN_SECONDS)
                yield
            finally:
                for child in self._children:
                    child.send_signal(signal.SIGCONT)
                self.paused_seconds += time.monotonic() - start

    def close(self) -> None:
        """End every child."""
        self._is_closed = True
        for child in self._children:
            child.end()


class Child:
    """A process that answers requests. It leads a process group, which has its loader's workers."""

    def __init__(self, processes: Processes, label: str, command: Sequence[object]) -> None:
        self.label = label
        self._processes = processes
        self._last_message = "it said nothing"
        self._own_turn_seconds = 0.0
        self._process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=processes.environment,
            process_group=0,
        )
        self._relay = threading.Thread(target=self._relay_messages, daemon=True)
        self._relay.start()

    @property
    def running_seconds(self) -> float:
        """A clock that stands still while this child is paused."""
        processes = self._processes
        return processes.elapsed_seconds - processes.paused_seconds + self._own_turn_seconds

    def ask(self, action: str, **fields: object) -> dict:
        """Send a request and return the answer, pausing the others whenever the child wants it."""
        self._write({"action": action, **fields})
        answer = self._read()
        while answer == WANTS_TO_BE_ALONE:
            with self._processes.paused(), self.turn():
                self._write({})
                self._read()
            answer = self._read()
        return answer

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Let this child alone run, inside ``Processes.paused``.

        Its loader is paused with it afterwards, and so cannot work ahead while others are timed.
        """
        watchdog = threading.Timer(self._processes.turn_seconds, self.end)
        watchdog.daemon = True
        watchdog.start()
        start = time.monotonic()
        self.send_signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.send_signal(signal.SIGSTOP)
            self._own_turn_seconds += time.monotonic() - start
            watchdog.cancel()

    def send_signal(self, number: int) -> None:
        """Signal the child and its workers, unless it has been ended."""
        if self._process.returncode is None:  # afterwards its id may be another process's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def end(self) -> None:
        """Kill the child and its workers, and wait until its memory is free."""
        self.send_signal(signal.SIGKILL)
        self._process.wait()

    def _write(self, request: dict) -> None:
        with suppress(BrokenPipeError):  # reading its answer will say why
            os.write(self._process.stdin.fileno(), f"{json.dumps(request)}\n".encode())

    def _read(self) -> dict:
        line = self._process.stdout.readline()
        if line:
            return json.loads(line)
        self.end()
        self._relay.join(timeout=1)
        raise ChildFailed(f"{self.label} ended without an answer: {self._last_message}")

    def _relay_messages(self) -> None:
        for line in self._process.stderr:
            if line.strip():
                self._last_message = line.strip()
                say(f"[{self._processes.elapsed_seconds:.0f} s, {self.label}] {line.rstrip()}")
