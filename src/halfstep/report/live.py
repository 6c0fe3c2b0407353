"""Keeps ``report.html`` and ``summary.json`` up to date while a run goes on."""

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
from halfstep.runtime.errors import FolderGone, Interrupted, TrainingError, UsageError, first_line
from halfstep.runtime.system import files, shell
from halfstep.runtime.system.console import say, warn

_REFRESH_EVERY_SECONDS = 20.0
_MAX_SHARE_OF_TIME = 0.005
"""A slow disk or a large page makes refreshes rarer, so that they take no more than this."""
_COMMANDS_KEPT = 10


class LiveReport:
    """Writes the report at the start, between steps, and at any end. Without a folder it is idle.

    It works on the loop's own thread, since loader workers are forked, and only reads the logs.
    ``plan`` holds what is known before the first step, such as the run's length.
    """

    def __init__(self, folder: Path | None, plan: Summary) -> None:
        self._reader = None if folder is None else Reader(folder)
        self._summary = _continued(plan, _earlier_summary(folder))
        self._wall_time_counted_until = time.monotonic()
        self._refresh_at = self._wall_time_counted_until
        self._has_warned = False

    def __enter__(self) -> Self:
        self._refresh()
        # The first refresh reads all that a resumed run has logged and compiles the templates, so
        # its cost says nothing of the next one's.
        self._refresh_at = time.monotonic() + _REFRESH_EVERY_SECONDS
        return self

    def __exit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        if isinstance(error, FolderGone):
            return
        if error is not None:
            self._note_error(error)
        path = self._refresh()
        if path is not None:
            say(f"The report is {path}.")

    def after_step(self, padding_share: float | None) -> None:
        """Count a step's padding, and refresh the report if that is due."""
        if padding_share is not None:
            self._summary.add_padding(padding_share)
        if time.monotonic() >= self._refresh_at:
            self._refresh()

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Count the time inside this block as validation."""
        start = time.monotonic()
        yield
        self._summary.validation_seconds += time.monotonic() - start

    def finish(self, scores: dict[str, float], early: bool) -> None:
        """Note that the run has reached its end, or stopped ``early``, with these best scores."""
        self._summary.state = "stopped early" if early else "finished"
        self._summary.scores = scores

    def _note_error(self, error: BaseException) -> None:
        summary = self._summary
        if isinstance(error, Interrupted):
            summary.state = "interrupted"
            summary.cause = error.signal.name
        elif isinstance(error, KeyboardInterrupt):
            summary.state = "interrupted"
            summary.cause = "SIGINT"
        elif isinstance(error, TrainingError | UsageError):
            summary.state = "failed"
            summary.cause = str(error)
        else:
            summary.state = "failed"
            summary.cause = f"{type(error).__name__}: {first_line(error)}."

    def _refresh(self) -> Path | None:
        """Write both files and schedule the next refresh. Return the page, if it was written."""
        start = time.monotonic()
        self._summary.wall_seconds += start - self._wall_time_counted_until
        self._wall_time_counted_until = start
        try:
            return self._write()
        except Exception as error:  # neither a full disk nor a fault in drawing may end a run
            if not self._has_warned:
                warn(f"Cannot refresh {page.FILE} ({first_line(error)}); the run is not affected.")
            self._has_warned = True
            return None
        finally:
            seconds = time.monotonic() - start
            self._refresh_at = start + max(_REFRESH_EVERY_SECONDS, seconds / _MAX_SHARE_OF_TIME)

    def _write(self) -> Path | None:
        if self._reader is None:
            return None
        folder = self._reader.folder
        self._summary.write(folder)
        content = page.of_run(self._reader.read(), reloads=self._summary.state == "running")
        files.write_atomically(folder / page.FILE, content)
        return folder / page.FILE


def rewrite(folder: Path) -> None:
    """Bring the page of a run that has ended up to date. If the disk refuses, the old one stays."""
    with suppress(OSError):
        files.write_atomically(folder / page.FILE, page.of_run(Reader(folder).read()))


def _earlier_summary(folder: Path | None) -> Summary:
    """Read what earlier starts of this run have left, if anything."""
    if folder is None:
        return Summary()
    try:
        return Summary.read(folder)
    except UsageError:  # it is of a later format, and will be replaced
        return Summary()


def _continued(plan: Summary, earlier: Summary) -> Summary:
    """Return the summary to begin with: the plan, with the earlier starts' commands and totals."""
    command = _command_line()
    commands = [other for other in earlier.commands if other != command]
    commands.append(command)
    return replace(
        plan,
        state="running",
        commands=commands[-_COMMANDS_KEPT:],
        wall_seconds=earlier.wall_seconds,
        validation_seconds=earlier.validation_seconds,
        padding_share=earlier.padding_share,
        padding_steps=earlier.padding_steps,
    )


def _command_line() -> str:
    """Return this process's command as it was typed, without the folder of the program."""
    program = Path(sys.argv[0])
    is_halfstep = program.stem == "halfstep" or program.parts[-2:] == ("halfstep", "__main__.py")
    return shell.command("halfstep" if is_halfstep else program.name, *sys.argv[1:])
