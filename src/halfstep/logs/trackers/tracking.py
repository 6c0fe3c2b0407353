"""A run's side of ``--tracker``. It never calls the tracker, and so cannot be held up by it."""

import importlib.util
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from halfstep.logs.trackers.tracker import FAILURE, FOLDER, State
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system.console import is_main_process, say, warn
from halfstep.runtime.system.extras import install_command

_PACKAGES = {"wandb": "wandb", "mlflow": "mlflow-skinny sqlalchemy alembic"}
_CHECK_EVERY_SECONDS = 5.0
_RETRY_AFTER_SECONDS = 300.0
_WAIT_AT_THE_END_SECONDS = 60.0
_WAIT_AFTER_A_STOP_SECONDS = 20.0


def require(name: str | None) -> None:
    """Refuse a tracker whose package is missing."""
    if name not in _PACKAGES:
        return
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:  # a folder named wandb passes for a package
        raise UsageError(f"--tracker {name} needs {name}. Run: {install_command(_PACKAGES[name])}")


class Tracking:
    """Keeps a forwarding process running beside rank 0. Without a tracker it is idle."""

    def __init__(self, name: str | None, run: Path, is_resumed: bool) -> None:
        self._name = name if name in _PACKAGES and is_main_process() else ""
        self._run = run.absolute()
        self._log = run / FOLDER / f"{name}.log"
        self._is_resumed = is_resumed
        self._process: subprocess.Popen[bytes] | None = None
        self._check_at = float("inf")
        self._is_announced = False
        self._has_failed = False

    def start(self) -> None:
        """Begin to forward, once the run's config is written."""
        if not self._name:
            return
        arguments = [self._name, str(self._run), "resumed" if self._is_resumed else "new"]
        self._check_at = time.monotonic() + _CHECK_EVERY_SECONDS
        try:
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("ab") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", "halfstep.logs.trackers.forwarding", *arguments],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    bufsize=0,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,  # so that it outlives a signal to the job
                )
        except OSError as error:
            self._note_failure(str(error))

    def check(self) -> None:
        """Now and then, look whether forwarding has failed, and later start it again."""
        if time.monotonic() < self._check_at:
            return
        self._check_at = time.monotonic() + _CHECK_EVERY_SECONDS
        if self._process is None:
            self.start()
        elif self._process.poll() is None:
            self._announce()
        else:
            self._wait(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._has_failed and self._process is None and error_type is None:
            self.start()
        self._wait(_WAIT_AFTER_A_STOP_SECONDS if error_type else _WAIT_AT_THE_END_SECONDS)

    def _wait(self, seconds: float) -> None:
        """Have the process send the rest and end, and report how that went."""
        process = self._process
        if process is None:
            return
        self._process = None
        assert process.stdin is not None
        with suppress(OSError), process.stdin:
            process.stdin.write(b"\n")  # forked workers may hold the pipe open
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            say(
                f"{self._name} has not taken everything yet, and is tried for a few more minutes. "
                "The same command sends whatever is then missing."
            )
            return
        if status:
            self._note_failure(self._cause() or f"exit status {status}")
        else:
            self._announce()

    def _announce(self) -> None:
        if self._is_announced:
            return
        with suppress(OSError, UsageError, TypeError):
            address = State.read(State.path(self._run, self._name)).address
            if address:
                say(f"Logging to {self._name}: {address}")
                self._is_announced = True

    def _cause(self) -> str:
        with suppress(OSError):
            _, found, rest = self._log.read_text(errors="replace").rpartition(FAILURE)
            if found:
                return rest.partition("\n")[0].rstrip(".")
        return ""

    def _note_failure(self, cause: str) -> None:
        self._check_at = time.monotonic() + _RETRY_AFTER_SECONDS
        if not self._has_failed:
            warn(
                f"Cannot log to {self._name} ({cause}). The run is not affected, and what is "
                f"missing is sent later, or by the same command once it works. See {self._log}."
            )
        self._has_failed = True
