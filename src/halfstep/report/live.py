"""Keeping ``report.html`` and ``summary.json`` up to date while a run goes on."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Self

from halfstep.report.analysis.record import Reader
from halfstep.report.html import page
from halfstep.report.summary import Summary
from halfstep.runtime.errors import Interrupted, TrainingError, UsageError, first_line
from halfstep.runtime.system import files, shell
from halfstep.runtime.system.console import say

_EVERY_SECONDS = 20.0
_MOST_OF_THE_TIME = 0.005
_COMMANDS_KEPT = 10
_RUNNING_TOTALS = ("wall_seconds", "validation_seconds", "padding_share", "padding_steps")


class LiveReport:
    """Writes at the start, between steps, and at any end. Without a folder it writes nothing.

    It works on the loop's own thread, since loader workers are forked, and only reads the logs.
    """

    def __init__(self, folder: Path | None, plan: Summary) -> None:
        self._folder, self._reader = folder, folder and Reader(folder)
        earlier = Summary()
        with suppress(UsageError):  # one of a later format is replaced
            earlier = Summary.read(folder) if folder else earlier
        commands = [*(other for other in earlier.commands if other != _command()), _command()]
        self._summary = replace(
            plan,
            state="running",
            commands=commands[-_COMMANDS_KEPT:],
            **{name: getattr(earlier, name) for name in _RUNNING_TOTALS},
        )
        self._counted_until = self._due = time.monotonic()
        self._has_complained = False

    def __enter__(self) -> Self:
        self._refresh()
        # The first one reads all that a resumed run has logged, which says nothing of the next.
        self._due = time.monotonic() + _EVERY_SECONDS
        return self

    def __exit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        summary = self._summary
        if isinstance(error, Interrupted | KeyboardInterrupt):
            name = error.signal.name if isinstance(error, Interrupted) else "SIGINT"
            summary.state, summary.cause = "interrupted", name
        elif isinstance(error, TrainingError | UsageError):
            summary.state, summary.cause = "failed", str(error)
        elif error:
            summary.state, summary.cause = "failed", f"{type(error).__name__}: {first_line(error)}."
        if self._refresh():
            assert self._folder is not None
            say(f"The report is {self._folder / page.FILE}.")

    def stepped(self, padding_share: float | None) -> None:
        if padding_share is not None:
            self._summary.add_padding(padding_share)
        if time.monotonic() >= self._due:
            self._refresh()

    @contextmanager
    def validating(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._summary.validation_seconds += time.monotonic() - start

    def finished(self, scores: dict[str, float], early: bool) -> None:
        self._summary.state = "stopped early" if early else "finished"
        self._summary.scores = scores

    def _refresh(self) -> bool:
        """Whether the page was written. A slow disk or a large page makes the next one wait."""
        start = time.monotonic()
        self._summary.wall_seconds += start - self._counted_until
        self._counted_until = start
        try:
            if self._folder and self._reader:
                self._summary.write(self._folder)
                content = page.of_run(self._reader.read(), self._summary.state == "running")
                files.write_atomically(self._folder / page.FILE, content)
            return self._folder is not None
        except Exception as error:  # neither a full disk nor a fault in drawing may end a run
            if not self._has_complained:
                say(f"Cannot refresh {page.FILE} ({first_line(error)}); the run is not affected.")
            self._has_complained = True
            return False
        finally:
            took = time.monotonic() - start
            self._due = start + max(_EVERY_SECONDS, took / _MOST_OF_THE_TIME)


def _command() -> str:
    """As it was typed, without the place where the program is installed."""
    program = Path(sys.argv[0])
    is_ours = program.stem == "halfstep" or program.parts[-2:] == ("halfstep", "__main__.py")
    return shell.command("halfstep" if is_ours else program.name, *sys.argv[1:])
