"""Reads a run folder for a report. Any of its files may be missing, and none needs torch."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfstep.logs.following import Follower
from halfstep.logs.journal import EVENTS, METRICS
from halfstep.report.analysis.digests import Events, LeftOut, Metrics
from halfstep.report.analysis.lenient import as_dict, as_list, read_json
from halfstep.report.summary import FILE as SUMMARY
from halfstep.report.summary import Summary
from halfstep.runtime.errors import UsageError
from halfstep.runtime.system import files

LEFT_OUT = "left_out.jsonl"

_SILENT_SECONDS = 1800
"""No step or validation is expected to take this long, so the run has been killed."""


@dataclass(frozen=True, kw_only=True)
class Record:
    """All that a report knows about one run."""

    name: str
    folder: Path
    metrics: Metrics
    events: Events
    left_out: LeftOut
    summary: Summary
    recipe: str
    """From ``config.json``, as are ``options`` and ``hardware``. A ``Stepper`` writes none."""
    options: dict[str, Any]
    hardware: dict[str, Any]
    checkpoint_state: dict[str, Any]
    """``state.run`` of the newest checkpoint."""
    best_steps: list[int]
    """The checkpoints whose mean is in ``best``, unless the run has gone on since."""
    modified_at: float
    """When a log or the summary last changed."""

    @property
    def state(self) -> str:
        """The summary's state, or "silent", or what the other files tell. Empty if they do not."""
        if self.summary.state == "running" and time.time() - self.modified_at > _SILENT_SECONDS:
            return "silent"
        if self.summary.state:
            return self.summary.state
        if self.fatal_message:
            return "failed"
        return "finished" if self.best_steps else ""

    @property
    def fatal_message(self) -> str:
        """The message of the event that ended the run. Empty if none did, or it has gone on."""
        event = self.events.last
        if event is None or event.step <= self.metrics.step:
            return ""
        is_fatal = event.kind == "stop" or event.details.get("fatal") is True
        return event.message if is_fatal else ""

    @property
    def precision(self) -> str:
        """The precision that the run was last in. Empty if that is not known."""
        # A trial may have been held, or the run have moved to fp32, since the last checkpoint.
        events = [*self.events.of("trial"), *self.events.precision_changes()]
        events.sort(key=lambda event: event.step)
        if events and not self._has_checkpoint_after(events[-1].step):
            return str(events[-1].details.get("precision", "fp32"))
        return str(self.checkpoint_state.get("precision") or self.options.get("precision") or "")

    def _has_checkpoint_after(self, step: int) -> bool:
        checkpoint_step = self.checkpoint_state.get("step")
        return isinstance(checkpoint_step, int) and checkpoint_step > step


class Reader:
    """Reads a run folder again and again, and each time only the logs' new lines."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.folder = folder
        self._name = name or folder.resolve().name
        self._metrics = Follower(folder / METRICS, Metrics)
        self._events = Follower(folder / EVENTS, Events)
        self._left_out = Follower(folder / LEFT_OUT, LeftOut)

    def read(self) -> Record:
        """Return the run as it is at this moment."""
        metrics = self._metrics.read()
        config = read_json(self.folder / "config.json")
        return Record(
            name=self._name,
            folder=self.folder,
            metrics=metrics,
            events=self._events.read(),
            left_out=self._left_out.read(),
            summary=Summary.read(self.folder),
            recipe=str(config.get("recipe", "")),
            options=as_dict(config.get("options")),
            hardware=as_dict(config.get("hardware")),
            checkpoint_state=self._checkpoint_state(),
            best_steps=self._best_steps(metrics.step),
            modified_at=self._modified_at(),
        )

    def _checkpoint_state(self) -> dict[str, Any]:
        """Return ``state.run`` of the newest checkpoint whose ``state.json`` can be read."""
        for path in sorted(self.folder.glob("checkpoints/step-*/state.json"), reverse=True):
            document = read_json(path)
            if document:
                state = as_dict(document.get("state"))
                return as_dict(state.get("run"))
        return {}

    def _best_steps(self, newest_step: int) -> list[int]:
        document = read_json(self.folder / "best" / "state.json")
        state = as_dict(document.get("state"))
        if state.get("run_step") != newest_step:
            return []
        return [step for step in as_list(state.get("steps")) if isinstance(step, int)]

    def _modified_at(self) -> float:
        paths = [self.folder / name for name in (METRICS, EVENTS, SUMMARY)]
        times = [path.stat().st_mtime for path in paths if path.exists()]
        return max(times) if times else self.folder.stat().st_mtime


def require_run(folder: Path) -> None:
    """Raise a ``UsageError`` unless the folder holds a run, though it may have no step yet."""
    remedy = "Give the folder that 'halfstep train' had as --out, or a Stepper as run_dir."
    if files.is_missing(folder):
        raise UsageError(f"{folder} does not exist. {remedy}")
    if (folder / "model.safetensors").exists():
        raise UsageError(f"{folder} holds a model, which has no logs to report on. {remedy}")
    has_logs = any((folder / name).exists() for name in (METRICS, EVENTS, ".lock"))
    if not has_logs and "recipe" not in read_json(folder / "config.json"):
        raise UsageError(f"{folder} is not a run folder: it has no {METRICS}. {remedy}")
