"""``metrics.jsonl`` and ``events.jsonl``."""

import json
import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from halfstep.runtime.system.console import say
from halfstep.runtime.system.files import sync

METRICS, EVENTS = "metrics.jsonl", "events.jsonl"


@dataclass(frozen=True)
class Event:
    """Something that happened at a step, and what was done about it, in one sentence."""

    step: int
    kind: str
    message: str
    details: dict[str, Any] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return f"Step {self.step}: {self.message}" if self.step else self.message


def strict(value: Any) -> Any:
    """The value with NaN and infinities as ``None``, since JSON has no words for them."""
    if isinstance(value, dict):
        return {key: strict(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [strict(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def scores_before_training(folder: Path) -> dict[str, float]:
    """The validation at step 0, which is the first line of the metrics if there was one."""
    with suppress(OSError, ValueError), (folder / METRICS).open("rb") as file:
        line = json.loads(file.readline())
        if line.pop("step", None) == 0:
            return {k.removeprefix("valid_"): math.nan if v is None else v for k, v in line.items()}
    return {}


class Journal:
    """Appends to the logs in ``folder``, if there is one, and prints each event.

    A checkpoint records the logs' sizes, and resuming cuts them back to those, so that each step
    stands in them once however often the run was killed.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._unwritten = {METRICS: b"", EVENTS: b""}

    def metrics(self, line: dict[str, Any]) -> None:
        self._append(METRICS, line)

    def event(self, event: Event, quietly: bool = False) -> None:
        if not quietly:
            say(str(event))
        line = asdict(event)
        details = line.pop("details")
        self._append(EVENTS, line | details)

    def _append(self, name: str, line: dict[str, Any]) -> None:
        if self._folder is None:
            return
        was_stuck, size = bool(self._unwritten[name]), self._size(name)
        self._unwritten[name] += json.dumps(strict(line), default=str).encode() + b"\n"
        try:
            with (self._folder / name).open("ab") as file:
                file.write(self._unwritten[name])
            self._unwritten[name] = b""
        except OSError as error:
            with suppress(OSError):
                os.truncate(self._folder / name, size)
            if not was_stuck:
                say(f"Cannot write {name} ({error.strerror}); its lines wait until there is room.")

    def _size(self, name: str) -> int:
        path = self._folder and self._folder / name
        return path.stat().st_size if path and path.exists() else 0

    def sizes(self) -> dict[str, int]:
        return {name: self._size(name) + len(rest) for name, rest in self._unwritten.items()}

    def sync(self) -> None:
        for name in self._unwritten:
            if self._folder:
                (self._folder / name).touch()  # a run without any event has the file too
                sync(self._folder / name)

    def cut_back(self, sizes: dict[str, int]) -> None:
        """Shorten each named log to its last whole line within the given size."""
        for name, size in sizes.items():
            if self._folder and name in self._unwritten and self._size(name):
                self._unwritten[name] = b""
                with (self._folder / name).open("r+b") as file:
                    end = min(size, self._size(name))
                    start = file.seek(max(end - (1 << 20), 0))
                    file.truncate(start + file.read(end - start).rfind(b"\n") + 1)
