"""What a report keeps of each log. These digests hardly grow with the run."""

import itertools
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from halfstep.logs.following import Line
from halfstep.logs.journal import VALID_PREFIX, Event
from halfstep.report.analysis import legacy_events
from halfstep.report.analysis.lenient import as_dict, as_list, as_number
from halfstep.report.analysis.series import Floats, Series

PART_PREFIX = "parts/"
OPTIMIZER_PREFIX = "optimizers/"
"""A step's nested figures are kept under keys such as ``parts/ctc`` and ``optimizers/g/lr``."""

_KEPT_AT_EACH_END = 20
_STEP_LIMIT = 2**53
"""Steps are held as float64, which is exact below this."""


@dataclass
class Metrics:
    """The digest of ``metrics.jsonl``: a curve for each key, and every validation's scores."""

    per_step: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    """From the lines that training steps write, which are those with ``step_seconds``."""
    logged: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    """From the other lines: validations, and what a user gave to ``Stepper.log``."""
    validations: dict[int, dict[str, float]] = field(default_factory=dict)
    """By step, the scores without their prefix."""
    last: Line = field(default_factory=dict)
    """The newest training step's line."""

    def add_lines(self, lines: list[Line]) -> None:
        """Take in the log's next lines."""
        # Lines with the same keys are converted together, which matters for a million steps.
        lines_by_keys: dict[tuple[str, ...], list[Line]] = defaultdict(list)
        for line in map(_flattened, filter(_has_valid_step, lines)):
            lines_by_keys[tuple(line)].append(line)
            if "step_seconds" in line:
                self.last = line
            else:
                self._add_validation(line)

        for keys, similar_lines in lines_by_keys.items():
            curves = self.per_step if "step_seconds" in keys else self.logged
            columns = dict(zip(keys, _as_columns(similar_lines), strict=True))
            steps = columns.pop("step")
            for name, values in columns.items():
                curves[name].add(steps, values)

    @property
    def step(self) -> int:
        """The number of the newest training step, or 0."""
        return int(self.last.get("step", 0))

    def total(self, name: str) -> float:
        """Return the sum of a key over all training steps, or 0 if none has it."""
        return self.per_step[name].total if name in self.per_step else 0.0

    def _add_validation(self, line: Line) -> None:
        for name, value in line.items():
            if name.startswith(VALID_PREFIX):
                scores = self.validations.setdefault(line["step"], {})
                scores[name.removeprefix(VALID_PREFIX)] = as_number(value)


def _flattened(line: Line) -> Line:
    if "parts" not in line or "step_seconds" not in line:
        return line
    flat = dict(line)
    for name, value in as_dict(flat.pop("parts")).items():
        flat[PART_PREFIX + name] = value
    for name, figures in as_dict(flat.pop("optimizers", None)).items():
        for key, value in as_dict(figures).items():
            flat[f"{OPTIMIZER_PREFIX}{name}/{key}"] = value
    return flat


@dataclass
class EventsOfKind:
    """The events of one kind: the step of each, and the first and last few in full."""

    steps: list[int] = field(default_factory=list)
    examples: set[str] = field(default_factory=set)
    """The ids of the utterances that any of them names."""
    _first: list[Event] = field(default_factory=list)
    _last: deque[Event] = field(default_factory=lambda: deque(maxlen=_KEPT_AT_EACH_END))

    def add(self, event: Event) -> None:
        """Take in the next event of this kind."""
        self.steps.append(event.step)
        if len(self._first) < _KEPT_AT_EACH_END:
            self._first.append(event)
        else:
            self._last.append(event)
        self.examples.update(map(str, as_list(event.details.get("examples"))))

    @property
    def kept(self) -> list[Event]:
        """The events that are known in full, oldest first."""
        return [*self._first, *self._last]


@dataclass
class Events:
    """The digest of ``events.jsonl``."""

    by_kind: dict[str, EventsOfKind] = field(default_factory=dict)
    pins: dict[str, Event] = field(default_factory=dict)
    """By module, the event that pinned it to fp32."""
    last: Event | None = None

    def add_lines(self, lines: list[Line]) -> None:
        """Take in the log's next lines."""
        for line in filter(_has_valid_step, lines):
            event = legacy_events.upgraded(_as_event(line))
            self.by_kind.setdefault(event.kind, EventsOfKind()).add(event)
            if event.kind == "precision" and "module" in event.details:
                self.pins[str(event.details["module"])] = event
            self.last = event

    def of(self, kind: str) -> list[Event]:
        """Return the first and last few events of a kind, oldest first."""
        return self.by_kind[kind].kept if kind in self.by_kind else []

    def precision_changes(self) -> list[Event]:
        """Return the events that changed the whole model's precision, rather than one module's."""
        return [event for event in self.of("precision") if "module" not in event.details]


class UnusableUtterance(NamedTuple):
    """An utterance that was left out before training, and why."""

    id: str
    cause: str


@dataclass
class LeftOut:
    """The digest of ``left_out.jsonl``: how many utterances it lists, and the first few."""

    count: int = 0
    first: list[UnusableUtterance] = field(default_factory=list)

    def add_lines(self, lines: list[Line]) -> None:
        """Take in the log's next lines."""
        self.count += len(lines)
        room = _KEPT_AT_EACH_END - len(self.first)
        for line in lines[:room]:
            utterance = UnusableUtterance(id=str(line.get("id")), cause=str(line.get("cause")))
            self.first.append(utterance)


def _has_valid_step(line: Line) -> bool:
    step = line.get("step")
    return isinstance(step, int) and 0 <= step < _STEP_LIMIT


def _as_event(line: Line) -> Event:
    details = dict(line)
    step = details.pop("step")
    kind = str(details.pop("kind", ""))
    message = str(details.pop("message", ""))
    return Event(step, kind, message, details)


def _as_columns(lines: list[Line]) -> Floats:
    """Return ``(keys, lines)`` numbers, of lines that all have the same keys in the same order."""
    values = list(itertools.chain.from_iterable(map(dict.values, lines)))
    try:
        # Unlike NumPy, ``array`` takes only numbers, and not text that looks like one.
        numbers = np.frombuffer(array("d", values))
    except (TypeError, OverflowError):
        numbers = np.array([as_number(value) for value in values])
    return numbers.reshape(len(lines), -1).T
