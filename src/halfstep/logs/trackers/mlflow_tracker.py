"""Logging to MLflow. Its own environment variables choose the store and the experiment."""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from halfstep.logs.trackers.tracker import BEGINNING, PROJECT, SAMPLES, Point, Position, State

_SENT = "halfstep.sent"
"""A tag that travels with each batch of metrics, so that the store itself says what it has."""
_MOST_METRICS = 900  # in one call
_MOST_PARAMS = 50
_MOST_CHARACTERS = 500
_STATUSES = {"finished": "FINISHED", "stopped early": "FINISHED", "failed": "FAILED"}
_SQLITE = "sqlite:///"


class MlflowTracker:
    """A run there."""

    def __init__(self, run: Path, state: State) -> None:
        self._state = state
        store = _store(state)
        self._client = mlflow.MlflowClient(store)
        own = self._find(state.own.get("id") or os.environ.get("MLFLOW_RUN_ID"))
        if own is None:
            own = self._client.create_run(self._experiment(), run_name=run.name)
        self._id = state.own["id"] = own.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        self._params = dict(own.data.params)
        rollbacks, *position = json.loads(own.data.tags.get(_SENT, "null")) or (0, *BEGINNING)
        state.rollbacks = rollbacks
        state.sent = Position(*position)
        state.address = f"run {self._id} in {re.sub('//[^/]*@', '//', store)}"

    def _find(self, run_id: str | None) -> Run | None:
        """Give the run, unless this store lacks it or has it in its bin."""
        if not run_id:
            return None
        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        if os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return os.environ["MLFLOW_EXPERIMENT_ID"]
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        experiment = self._client.get_experiment_by_name(name)
        return str(experiment.experiment_id) if experiment else self._client.create_experiment(name)

    def log_config(self, config: Mapping[str, Any]) -> None:
        """Record the settings. A parameter cannot change there, so a new value becomes a tag."""
        new = []
        for name, value in config.items():
            key = _key(name)
            text = str(value)[:_MOST_CHARACTERS]
            if key not in self._params:
                new.append(Param(key, text))
            elif self._params[key] != text:
                self._client.set_tag(self._id, f"resumed_with.{key}", text)
        for first in range(0, len(new), _MOST_PARAMS):
            self._client.log_batch(self._id, params=new[first : first + _MOST_PARAMS])

    def log_points(self, points: Sequence[Point]) -> None:
        """Add to the curves, in as few calls as the service allows."""
        now = int(1000 * time.time())
        metrics = []
        for number, (position, values) in enumerate(points, 1):
            metrics += [Metric(_key(name), x, now, position.step) for name, x in values.items()]
            is_last = number == len(points)
            if is_last or len(metrics) + len(points[number].values) > _MOST_METRICS:
                self._client.log_batch(self._id, metrics, tags=[self._sent_tag(position)])
                metrics = []

    def log_samples(self, step: int, paths: Sequence[Path]) -> None:
        """Add a validation's files as artifacts."""
        for path in paths:
            self._client.log_artifact(self._id, str(path), f"samples/{path.parent.name}")
        self._client.log_batch(self._id, tags=[self._sent_tag(Position(step, SAMPLES))])

    def log_events(self, events: Sequence[Mapping[str, Any]]) -> None:
        """Store the events as an artifact."""
        self._client.log_text(self._id, json.dumps(events, indent=1), "events.json")

    def finish(self, state: str, scores: Mapping[str, float]) -> None:
        """Record the outcome."""
        known = self._client.get_run(self._id).data.metrics
        for name, value in scores.items():
            key = _key(f"best/{name}")
            if known.get(key) != value:
                self._client.log_metric(self._id, key, value, step=self._state.sent.step)
        self._client.set_terminated(self._id, _STATUSES.get(state, "KILLED"))

    def _sent_tag(self, position: Position) -> RunTag:
        return RunTag(_SENT, json.dumps([self._state.rollbacks, *position]))


def _store(state: State) -> str:
    """Give the store's URI. MLflow's default is in the working folder, so the run remembers it."""
    if mlflow.is_tracking_uri_set():  # type: ignore[no-untyped-call]
        return mlflow.get_tracking_uri()
    remembered = state.own.get("database")
    if remembered and Path(remembered).is_file():
        return _SQLITE + str(remembered)
    default = mlflow.get_tracking_uri()
    if default.startswith(_SQLITE):
        state.own["database"] = str(Path(default.removeprefix(_SQLITE)).absolute())
    return default


def _key(name: str) -> str:
    """Replace the characters that MLflow refuses in a name."""
    return re.sub(r"[^\w\-. /]", "_", name)
