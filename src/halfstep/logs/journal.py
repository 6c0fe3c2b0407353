"""Writes a run's two logs of JSON lines: ``metrics.jsonl`` and ``events.jsonl``."""

import json
import math
import os
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from halfstep.logs.repair import repair
from halfstep.runtime.system.console import say, warn
from halfstep.runtime.system.files import sync

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"

VALID_PREFIX = "valid_"
"""What the name of a validation score starts with in ``metrics.jsonl``."""

VALIDATION_DATA = "validation data"
"""The ``setting`` of the ``change`` event after which earlier scores cannot be compared."""

_LONGEST_LINE_BYTES = 2**20
_REMEMBERED_LINES = 2000
"""Rank 0's host may die with its last half minute of lines in a cache."""


@dataclass(frozen=True)
class Event:
    """Something that happened at a step, and what was done about it.

    ``message`` says it to a person in one sentence. Programs read ``kind`` and ``details``.
    """

    step: int
    kind: str
    message: str
    details: dict[str, Any] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return f"Step {self.step}: {self.message}" if self.step else self.message


def json_safe(value: Any) -> Any:
    """Replace NaN and infinities by ``None`` at any depth, since JSON has no words for them."""
    if isinstance(value, dict):
        return {key: json_safe(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(part) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def scores_before_training(folder: Path, lasting: Container[str] = ()) -> dict[str, float]:
    """Return the validation scores at step 0, or nothing if the run has none.

    If there was such a validation, it is the first line of the metrics. Once the validation data
    has changed, only the ``lasting`` scores are returned, which do not depend on it.
    """
    try:
        with (folder / METRICS).open("rb") as file:
            line = json.loads(file.readline())
    except (OSError, ValueError):
        return {}
    if line.pop("step", None) != 0:
        return {}
    scores = {}
    for name, value in line.items():
        scores[name.removeprefix(VALID_PREFIX)] = math.nan if value is None else value
    if _has_other_validation_data(folder):
        return {name: value for name, value in scores.items() if name in lasting}
    return scores


def _has_other_validation_data(folder: Path) -> bool:
    with suppress(OSError), (folder / EVENTS).open("rb") as file:
        for line in file:
            with suppress(ValueError):
                if json.loads(line).get("setting") == VALIDATION_DATA:
                    return True
    return False


class Journal:
    """Appends to the logs in ``folder``, if there is one, and prints each event.

    A checkpoint records the logs' sizes, and resuming truncates them to those, so that each step
    appears in them once however often the run was killed.
    """

    def __init__(self, folder: Path | None, stands_by: bool = False) -> None:
        """One that ``stands_by`` writes nothing, but keeps its last lines for ``standing_in``."""
        self._folder = None if stands_by else folder
        self._standby_folder = folder if stands_by else None
        self._remembered = {
            name: deque[bytes](maxlen=_REMEMBERED_LINES) for name in (METRICS, EVENTS)
        }
        # By log, the lines that could not be written yet, as on a full disk.
        self._unwritten = {METRICS: b"", EVENTS: b""}

    def log_metrics(self, line: dict[str, Any]) -> None:
        """Append a line to ``metrics.jsonl``."""
        self._append(METRICS, line)

    def log_event(self, event: Event, quietly: bool = False) -> None:
        """Append the event to ``events.jsonl``, and print it unless ``quietly`` is set."""
        if not quietly:
            say(str(event))
        line = asdict(event)
        details = line.pop("details")
        self._append(EVENTS, line | details)

    @contextmanager
    def standing_in(self, step: int) -> Iterator[None]:
        """Take over the logs of a rank 0 that has ended, and make them end with this step."""
        folder = self._standby_folder
        if folder is None:
            yield
            return
        for name, lines in self._remembered.items():
            repair(folder / name, lines, step)
        self._folder = folder
        try:
            yield
        finally:
            self._folder = None

    def sizes(self) -> dict[str, int]:
        """Return each log's size in bytes, counting the lines that wait to be written."""
        return {name: self._size(name) + len(lines) for name, lines in self._unwritten.items()}

    def sync(self) -> None:
        """Make sure that what has been written to the logs is on the disk."""
        if self._folder is None:
            return
        for name in self._unwritten:
            path = self._folder / name
            path.touch()  # a run without any event has the file too
            sync(path)

    def truncate(self, sizes: dict[str, int]) -> None:
        """Truncate each named log to its last whole line within the given size."""
        for name in self._remembered.keys() & sizes:
            self._remembered[name].clear()
        if self._folder is None:
            return
        for name in self._unwritten.keys() & sizes:
            size = sizes[name]
            written = self._size(name)
            waiting = self._unwritten[name][: max(size - written, 0)]
            self._unwritten[name] = waiting[: waiting.rfind(b"\n") + 1]
            if written:
                _truncate_to_whole_lines(self._folder / name, min(size, written))

    def _append(self, name: str, line: dict[str, Any]) -> None:
        """Write the line, or keep it for the next call if the disk refuses it."""
        if self._standby_folder is not None:
            self._remembered[name].append(_encode(line))
        if self._folder is None:
            return
        path = self._folder / name
        has_failed_before = bool(self._unwritten[name])
        size_before = self._size(name)
        self._unwritten[name] += _encode(line)
        try:
            with path.open("ab") as file:
                file.write(self._unwritten[name])
            self._unwritten[name] = b""
        except OSError as error:
            with suppress(OSError):
                os.truncate(path, size_before)  # a part of a line may have been written
            if not has_failed_before:
                warn(f"Cannot write {name} ({error.strerror}); its lines wait until there is room.")

    def _size(self, name: str) -> int:
        if self._folder is None:
            return 0
        path = self._folder / name
        return path.stat().st_size if path.exists() else 0


def _encode(line: dict[str, Any]) -> bytes:
    return json.dumps(json_safe(line), default=str).encode() + b"\n"


def _truncate_to_whole_lines(path: Path, max_bytes: int) -> None:
    with path.open("r+b") as file:
        tail_start = max(max_bytes - _LONGEST_LINE_BYTES, 0)
        file.seek(tail_start)
        tail = file.read(max_bytes - tail_start)
        file.truncate(tail_start + tail.rfind(b"\n") + 1)
