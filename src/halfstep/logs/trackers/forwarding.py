"""The process that reads a run's logs as they grow, and sends what is new to a tracker.

It is started as ``python -m halfstep.logs.trackers.forwarding NAME RUN new|resumed``. Input or its
end means that the run has ended, so after a kill it still sends the rest.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from halfstep.logs.following import Follower, Line
from halfstep.logs.journal import EVENTS, METRICS, VALID_PREFIX
from halfstep.logs.trackers.tracker import (
    FAILURE,
    SAMPLES,
    TRAINING,
    VALIDATION,
    Point,
    Position,
    State,
    Tracker,
)
from halfstep.runtime.errors import first_line
from halfstep.runtime.system import files

_SEND_EVERY_SECONDS = 3.0
_EVENTS_EVERY_SECONDS = 60.0
_MOST_SECONDS_AFTER_THE_RUN = 300.0
_MOST_POINTS = 500
_SUMMARY = "summary.json"


class _Lines(list[Line]):
    """A log's lines that have not been taken yet."""

    def add_lines(self, lines: list[Line]) -> None:
        self.extend(lines)


class Forwarder:
    """Sends each step once, though a resume logs the steps since its checkpoint again.

    The steps after a rollback are other ones, and are sent beside those that they replace.
    """

    def __init__(self, run: Path, tracker: Tracker, state: State, state_path: Path) -> None:
        self._run = run
        self._tracker = tracker
        self._state = state
        self._state_path = state_path
        self._metrics = Follower(run / METRICS, _Lines)
        self._events = Follower(run / EVENTS, _Lines)
        self._sent_events: list[Line] = []
        self._events_due = 0.0

    def send(self, has_ended: bool) -> None:
        """Send what is new."""
        events = list(self._events.read())
        self._follow_rollbacks(events)
        lines = self._metrics.read()
        waiting: list[Point] = []
        for point in map(_point_of, lines):
            latest = waiting[-1].position if waiting else self._state.sent
            if point.position <= latest:
                continue
            # A validation's samples are all there once the run has gone on.
            has_samples = point.position.step > latest.step and self._samples_at(latest)
            if has_samples or len(waiting) == _MOST_POINTS:
                self._send_points(waiting, with_samples=bool(has_samples))
                waiting = []
            waiting.append(point)
        lines.clear()
        self._send_points(waiting, with_samples=has_ended)

        if events != self._sent_events and (has_ended or time.monotonic() >= self._events_due):
            self._tracker.log_events(events)
            self._sent_events = events
            self._events_due = time.monotonic() + _EVENTS_EVERY_SECONDS

    def _follow_rollbacks(self, events: list[Line]) -> None:
        targets = [event["rolled_back_to"] for event in events if "rolled_back_to" in event]
        state = self._state
        if len(targets) > state.rollbacks:
            earliest = min(targets[state.rollbacks :])
            state.sent = min(state.sent, Position(earliest, SAMPLES))
            state.rollbacks = len(targets)
            self._metrics = Follower(self._run / METRICS, _Lines)

    def _samples_at(self, position: Position) -> list[Path]:
        """Give the files of the validation at this position, if it is one."""
        if position.stage != VALIDATION:
            return []
        folder = self._run / "samples" / f"step-{position.step:08d}"
        return sorted(path for path in folder.glob("[!.]*") if path.is_file())

    def _send_points(self, points: list[Point], with_samples: bool) -> None:
        state = self._state
        if points:
            self._tracker.log_points(points)
            state.sent = points[-1].position
        samples = self._samples_at(state.sent) if with_samples else []
        if samples:
            self._tracker.log_samples(state.sent.step, samples)
            state.sent = Position(state.sent.step, SAMPLES)
        if points or samples:
            state.write(self._state_path)


def _point_of(line: Line) -> Point:
    """Name a line's numbers as TensorBoard has them: ``train/``, ``parts/`` and ``valid/``."""
    values = {}
    stage = TRAINING
    for name, value in _numbers(line):
        if name.startswith(VALID_PREFIX):
            values[f"valid/{name.removeprefix(VALID_PREFIX)}"] = value
        elif name != "step":
            values[name if "/" in name else f"train/{name}"] = value
    if any(name.startswith(VALID_PREFIX) for name in line):
        stage = VALIDATION
    return Point(Position(line["step"], stage), values)


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, value


def _open(name: str, run: Path, state: State) -> Tracker:
    if name == "wandb":
        from halfstep.logs.trackers.wandb_tracker import WandbTracker

        return WandbTracker(run, state)
    from halfstep.logs.trackers.mlflow_tracker import MlflowTracker

    return MlflowTracker(run, state)


def forward(name: str, run: Path, is_new: bool, ended: threading.Event) -> None:
    """Send the run's settings, then its logs until it has ended, and then its outcome."""
    state_path = State.path(run, name)
    with FileLock(state_path.with_suffix(".lock")):  # that of a killed start may still be sending
        config = files.read_json(run / "config.json")
        state = State.read(state_path)
        if is_new and state.options != config["options"]:
            state = State()
        state.options = config["options"]
        tracker = _open(name, run, state)
        state.write(state_path)
        settings = {key: value for key, value in state.options.items() if value not in (None, [])}
        tracker.log_config({"recipe": config["recipe"], **settings, "hardware": config["hardware"]})

        forwarder = Forwarder(run, tracker, state, state_path)
        while not ended.wait(_SEND_EVERY_SECONDS):
            forwarder.send(has_ended=False)
        forwarder.send(has_ended=True)
        summary = files.read_json(run / _SUMMARY) if (run / _SUMMARY).exists() else {}
        outcome = summary.get("state", "running")
        scores = dict(_numbers(summary.get("scores", {})))
        tracker.finish("killed" if outcome == "running" else outcome, scores)


def _wait_for_the_end(ended: threading.Event) -> None:
    """Tell when the run has ended, and end this process if its tracker then hangs."""
    os.read(sys.stdin.fileno(), 1)
    ended.set()
    time.sleep(_MOST_SECONDS_AFTER_THE_RUN)
    os._exit(1)


def main() -> None:
    """Forward until the run ends. After a failure, a line of its output gives its cause."""
    name, run, start = sys.argv[1:]
    ended = threading.Event()
    threading.Thread(target=_wait_for_the_end, args=[ended], daemon=True).start()
    try:
        forward(name, Path(run), start == "new", ended)
    except Exception as error:
        traceback.print_exc()
        print(f"{FAILURE}{type(error).__name__}: {first_line(error)}", file=sys.stderr, flush=True)
        sys.exit(1)


if __name__ == "__main__":
    main()
