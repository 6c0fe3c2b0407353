"""What a report keeps of each log, which hardly grows with the run."""

import itertools
import math
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from halfstep.logs.following import Line
from halfstep.logs.journal import Event
from halfstep.report.analysis.series import Floats, Series

VALID = "valid_"

_KEPT_AT_EACH_END = 20
_LAST_STEP = 2**53


def as_number(value: Any) -> float:
    """NaN for null, and for whatever else a user has logged that is not a finite number."""
    return float(value) if isinstance(value, int | float) and abs(value) < 1e308 else math.nan


def _numbered(lines: list[Line]) -> list[Line]:
    return [x for x in lines if isinstance(step := x.get("step"), int) and 0 <= step < _LAST_STEP]


def _columns(lines: list[Line]) -> Floats:
    """``(keys, lines)``, of lines that all have the same keys in the same order."""
    values = list(itertools.chain.from_iterable(map(dict.values, lines)))
    try:
        numbers = np.frombuffer(array("d", values))  # which, unlike NumPy, takes only numbers
    except (TypeError, OverflowError):
        numbers = np.array(list(map(as_number, values)))
    return numbers.reshape(len(lines), -1).T


@dataclass
class Metrics:
    per_step: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    logged: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    """From the other lines: validations, and what a user gave to ``Stepper.log``."""
    validations: dict[int, dict[str, float]] = field(default_factory=dict)
    last: Line = field(default_factory=dict)
    """The newest step's line."""

    def take(self, lines: list[Line]) -> None:
        alike: dict[tuple[str, ...], list[Line]] = defaultdict(list)
        for line in _numbered(lines):
            alike[tuple(line)].append(line)
            if "step_seconds" in line:
                self.last = line
            elif scores := [name for name in line if name.startswith(VALID)]:
                found = {name.removeprefix(VALID): as_number(line[name]) for name in scores}
                self.validations.setdefault(line["step"], {}).update(found)
        for names, group in alike.items():
            curves = self.per_step if "step_seconds" in names else self.logged
            columns = dict(zip(names, _columns(group), strict=True))
            steps = columns.pop("step")
            for name, values in columns.items():
                curves[name].add(steps, values)

    @property
    def step(self) -> int:
        return int(self.last.get("step", 0))

    def total(self, name: str) -> float:
        return self.per_step[name].total if name in self.per_step else 0.0


@dataclass
class Kind:
    """The events of one kind: the step of each, and the first and last few in full."""

    steps: list[int] = field(default_factory=list)
    examples: set[str] = field(default_factory=set)
    _first: list[Event] = field(default_factory=list)
    _last: deque[Event] = field(default_factory=lambda: deque(maxlen=_KEPT_AT_EACH_END))

    def add(self, event: Event) -> None:
        self.steps.append(event.step)
        (self._first if len(self._first) < _KEPT_AT_EACH_END else self._last).append(event)
        if isinstance(names := event.details.get("examples"), list):
            self.examples.update(map(str, names))

    @property
    def kept(self) -> list[Event]:
        return [*self._first, *self._last]


@dataclass
class Events:
    kinds: dict[str, Kind] = field(default_factory=dict)
    pins: dict[str, Event] = field(default_factory=dict)
    last: Event | None = None

    def take(self, lines: list[Line]) -> None:
        for line in _numbered(lines):
            step, kind, message = line.pop("step"), line.pop("kind", ""), line.pop("message", "")
            self.last = event = Event(step, str(kind), str(message), line)
            self.kinds.setdefault(event.kind, Kind()).add(event)
            if kind == "precision" and "module" in line:
                self.pins[str(line["module"])] = event

    def of(self, kind: str) -> list[Event]:
        return self.kinds[kind].kept if kind in self.kinds else []


@dataclass
class LeftOut:
    count: int = 0
    first: list[tuple[str, str]] = field(default_factory=list)
    """Ids and causes."""

    def take(self, lines: list[Line]) -> None:
        self.count += len(lines)
        room = _KEPT_AT_EACH_END - len(self.first)
        self.first += [(str(line.get("id")), str(line.get("cause"))) for line in lines[:room]]
