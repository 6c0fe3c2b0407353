"""Logging to Weights & Biases. Its own environment variables choose the account and the mode."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from halfstep.logs.trackers.tracker import FOLDER, PROJECT, SAMPLES, Point, Position, State

_STEP = "step"
"""The curves' axis. The service's own only rises, which a rollback's steps do not."""
_EVENT_COLUMNS = ("step", "kind", "message")


class WandbTracker:
    """A run there. All that belongs to one step goes into one row of its history."""

    def __init__(self, run: Path, state: State) -> None:
        self._own = state.own
        self._own["project"] = os.environ.get("WANDB_PROJECT") or self._own.get("project", PROJECT)
        self._run = wandb.init(
            id=self._own.get("id"),
            resume="allow",
            project=self._own["project"],
            name=os.environ.get("WANDB_NAME") or run.name,
            dir=os.environ.get("WANDB_DIR") or run / FOLDER,
            settings=wandb.Settings(console="off"),
        )
        self._own["id"] = self._run.id
        self._run.define_metric("*", step_metric=_STEP)
        self._row_step: int | None = None  # the step whose row is open
        if self._run.offline or self._run.disabled:
            state.address = str(Path(self._run.dir).parent)
            return
        state.address = self._run.url or ""
        # What was still on its way when a host died is sent again.
        last_step = self._run.summary.get(_STEP, -1)  # type: ignore[no-untyped-call]
        state.sent = min(state.sent, Position(last_step, SAMPLES))
        self._own["row"] = self._run.step - 1

    def log_config(self, config: Mapping[str, Any]) -> None:
        """Record the settings."""
        self._run.config.update(dict(config), allow_val_change=True)  # type: ignore[no-untyped-call]

    def log_points(self, points: Sequence[Point]) -> None:
        """Add to the curves."""
        for point in points:
            self._log(point.position.step, point.values)

    def log_samples(self, step: int, paths: Sequence[Path]) -> None:
        """Add a validation's audio and images, and its other files as they are."""
        media: dict[str, Any] = {}
        for path in paths:
            if path.suffix == ".wav":
                media[f"audio/{path.stem}"] = wandb.Audio(str(path))
            elif path.suffix == ".png":
                media[f"images/{path.stem}"] = wandb.Image(str(path))
            else:
                self._run.save(path, base_path=path.parents[2], policy="now")
        if media:
            self._log(step, media)

    def log_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        """Show the events as a table."""
        rows = [[event.get(column) for column in _EVENT_COLUMNS] for event in events]
        self._run.summary["events"] = wandb.Table(columns=list(_EVENT_COLUMNS), data=rows)

    def finish(self, state: str, scores: Mapping[str, float]) -> None:
        """Record the outcome, and wait until all is uploaded."""
        self._run.summary.update({f"best/{name}": value for name, value in scores.items()})
        self._run.summary["state"] = state
        self._run.finish(exit_code=0 if state in ("finished", "stopped early") else 1)

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        if step != self._row_step:
            self._own["row"] = max(self._own.get("row", -1) + 1, step)
            self._row_step = step
        self._run.log({_STEP: step, **values}, step=self._own["row"])
