"""Showing how far ``align`` has come: a bar on a terminal, or else a line every half minute."""

import time
from typing import Self

from rich import progress
from rich.console import Console

from halfstep.report.analysis.phrases import duration
from halfstep.runtime.system.console import is_interactive, printable, say

_LINE_EVERY_SECONDS = 30


class Progress:
    """Follows the model through one recording after another."""

    def __init__(self) -> None:
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True, soft_wrap=True),
            disable=not is_interactive(),
            transient=True,
        )
        self._task = self._bar.add_task("")
        self._name = ""
        self._total_seconds: float | None = None
        self._last_line_at = time.monotonic()

    def __enter__(self) -> Self:
        if is_interactive():
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if is_interactive():
            self._bar.stop()

    def begin(self, name: str, total_seconds: float | None) -> None:
        """Turn to a recording, whose length need not be known."""
        self._name = printable(name)
        self._total_seconds = total_seconds
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(self._name, total=total_seconds)

    def reach(self, seconds: float) -> None:
        """Show that the model has heard so much of the recording."""
        line = f"{self._name}: {duration(seconds)}"
        if self._total_seconds:
            line += f" of {duration(self._total_seconds)}"
        self._bar.update(self._task, completed=seconds, description=line)
        if not is_interactive() and time.monotonic() - self._last_line_at > _LINE_EVERY_SECONDS:
            self._last_line_at = time.monotonic()
            say(line)
