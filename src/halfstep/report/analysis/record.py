"""A run folder, as a report sees it. Any of its files may be missing, and none needs torch."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfstep.logs.following import Follower
from halfstep.logs.journal import EVENTS, METRICS
from halfstep.report.analysis.digests import Events, LeftOut, Metrics
from halfstep.report.summary import FILE as SUMMARY
from halfstep.report.summary import Summary, read_if_sound
from halfstep.runtime.errors import UsageError

_SILENT_SECONDS = 1800
"""No step or validation is expected to take this long, so the run has been killed."""


@dataclass(frozen=True)
class Record:
    name: str
    folder: Path
    metrics: Metrics
    events: Events
    left_out: LeftOut
    summary: Summary
    recipe: str
    options: dict[str, Any]
    hardware: dict[str, Any]
    saved: dict[str, Any]
    """``state.run`` of the newest checkpoint."""
    best_steps: list[int]
    """The checkpoints whose mean is in ``best``, unless the run has gone on since."""
    written: float
    """When a log or the summary last changed."""

    @property
    def state(self) -> str:
        """The summary's, or what the other files tell. Empty if they do not."""
        if self.summary.state == "running" and time.time() - self.written > _SILENT_SECONDS:
            return "silent"
        if self.summary.state:
            return self.summary.state
        return "failed" if self.fatal_message else "finished" if self.best_steps else ""

    @property
    def fatal_message(self) -> str:
        last = self.events.last
        if last is None or last.step <= self.metrics.step:
            return ""
        return last.message * (last.kind == "stop" or last.message.startswith("Training diverged:"))

    @property
    def precision(self) -> str:
        """The newest word on it: a trial may have been held since the last checkpoint."""
        changes = [e for e in self.events.of("precision") if "module" not in e.details]
        events = sorted([*self.events.of("trial"), *changes], key=lambda event: event.step)
        saved_step = self.saved.get("step")
        if events and not (isinstance(saved_step, int) and events[-1].step < saved_step):
            return str(events[-1].details.get("precision", "fp32"))
        return str(self.saved.get("precision") or self.options.get("precision") or "")


class Reader:
    """Reads a folder again and again, and each time only the lines that are new."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self._folder, self._name = folder, name or folder.resolve().name
        self._metrics = Follower(folder / METRICS, Metrics)
        self._events = Follower(folder / EVENTS, Events)
        self._left_out = Follower(folder / "left_out.jsonl", LeftOut)

    def read(self) -> Record:
        folder, metrics = self._folder, self._metrics.read()
        config = read_if_sound(folder / "config.json")
        states = map(read_if_sound, sorted(folder.glob("checkpoints/step-*/state.json"))[::-1])
        best = _part(read_if_sound(folder / "best" / "state.json"), "state")
        steps = best.get("steps") if best.get("run_step") == metrics.step else None
        logs = [path for name in (METRICS, EVENTS, SUMMARY) if (path := folder / name).exists()]
        return Record(
            self._name,
            folder,
            metrics,
            self._events.read(),
            self._left_out.read(),
            Summary.read(folder),
            str(config.get("recipe", "")),
            _part(config, "options"),
            _part(config, "hardware"),
            _part(_part(next(filter(None, states), {}), "state"), "run"),
            [step for step in steps if isinstance(step, int)] if isinstance(steps, list) else [],
            max(path.stat().st_mtime for path in logs or [folder]),
        )


def _part(document: dict[str, Any], name: str) -> dict[str, Any]:
    return part if isinstance(part := document.get(name), dict) else {}


def require_run(folder: Path) -> None:
    remedy = "Give the folder that 'halfstep train' had as --out, or a Stepper as run_dir."
    if not folder.exists():
        raise UsageError(f"{folder} does not exist. {remedy}")
    if (folder / "model.safetensors").exists():
        raise UsageError(f"{folder} holds a model, which has no logs to report on. {remedy}")
    has_logs = any((folder / name).exists() for name in (METRICS, EVENTS, ".lock"))
    if not has_logs and "recipe" not in read_if_sound(folder / "config.json"):
        raise UsageError(f"{folder} is not a run folder: it has no {METRICS}. {remedy}")
