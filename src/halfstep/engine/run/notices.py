"""Turns what a run prints into events, so that its report knows all that the terminal knew.

Code at any depth only has to call ``console.warn``. While a recipe is built, ``console.say`` is
logged too, as a ``note``: those lines tell what was decided for the user.
"""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from halfstep.engine.events import PendingEvent
from halfstep.engine.run.context import Run
from halfstep.logs.journal import EVENTS
from halfstep.runtime.system import console
from halfstep.runtime.system.console import Notice

_ONCE_A_RUN = ("spelling",)
"""The kinds that each start of a run says again, with other figures."""


class NoticeLog:
    """Logs each notice once in a run, however often it is printed and the run is resumed."""

    def __init__(self) -> None:
        self.count = 0
        """How many events this start of the run has logged."""
        self.about_speed: list[str] = []
        """These are no events, since the logs must not depend on a timing."""
        self._run: Run | None = None
        self._waiting: list[Notice] = []
        self._logged: set[str] = set()
        self._takes_notes = False
        self._process_id = os.getpid()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Inside the block, hear halfstep's warnings, and those that Python shows for libraries."""
        show = warnings.showwarning

        def show_and_hear(warning: Warning | str, category: type[Warning], *where: Any) -> None:
            show(warning, category, *where)
            message = f"{category.__name__}: {' '.join(str(warning).split())}"
            self._hear(Notice("warning", message, {"category": category.__name__}))

        warnings.showwarning = show_and_hear  # type: ignore[assignment]
        try:
            with console.listening(self._hear):
                yield
        finally:
            warnings.showwarning = show

    @contextmanager
    def taking_notes(self) -> Iterator[None]:
        """Inside the block, log the lines that are not warnings too."""
        self._takes_notes = True
        try:
            yield
        finally:
            self._takes_notes = False

    def open(self, run: Run, folder: Path) -> None:
        """Log what was heard before the run had its logs, and from now on each notice at once."""
        self._run = run
        self._logged = _identities_in(folder / EVENTS)
        for notice in self._waiting:
            self._log(run, notice)
        self._waiting.clear()

    def _hear(self, notice: Notice) -> None:
        is_forked_worker = os.getpid() != self._process_id  # which must not write to the logs
        if is_forked_worker or (notice.kind == console.NOTE and not self._takes_notes):
            return
        if notice.kind == "slow":
            self.about_speed.append(notice.message)
        elif self._run is None:
            self._waiting.append(notice)
        else:
            self._log(self._run, notice)

    def _log(self, run: Run, notice: Notice) -> None:
        identity = _identity(notice.kind, notice.message)
        if identity in self._logged:
            return
        self._logged.add(identity)
        self.count += 1
        event = PendingEvent(notice.kind, notice.message, notice.details)
        run.log_event(run.state.step, event, quietly=True)


def _identity(kind: str, message: str) -> str:
    return kind if kind in _ONCE_A_RUN else message


def _identities_in(path: Path) -> set[str]:
    identities = set()
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError):
                event = json.loads(line)
                identities.add(_identity(event["kind"], event["message"]))
    return identities
