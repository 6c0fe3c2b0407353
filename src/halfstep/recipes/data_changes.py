"""Telling a run how its data was read, and on a resume what has changed in it."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from halfstep.checkpoint import growth
from halfstep.checkpoint.store import CheckpointStore
from halfstep.data.corpus.read_options import plain_role
from halfstep.engine.events import PendingEvent
from halfstep.engine.fit import DataNews
from halfstep.engine.options import RunOptions
from halfstep.engine.recipe import Recipe
from halfstep.engine.run.changes import Change
from halfstep.logs.journal import VALIDATION_DATA
from halfstep.recipes.store import data_record
from halfstep.recipes.store.data_record import DataRecord, SetRecord
from halfstep.report.summary import Summary
from halfstep.runtime import distributed
from halfstep.runtime.errors import UsageError, changed_settings_error
from halfstep.runtime.system.console import warn


def review(recipe: Recipe, options: RunOptions, out: Path, is_resumed: bool) -> DataNews:
    """Give what the run must log about its data, or refuse a change that was not accepted.

    A recipe that keeps no record of its data gets one of ``--valid``. All processes must call it.
    """
    if data_record.FILE not in recipe.files and options.valid:
        of_valid = DataRecord(validation=SetRecord.of_paths(options.valid))
        recipe.files = {**recipe.files, **of_valid.as_files()}
    path = out / data_record.FILE
    now = DataRecord()
    if data_record.FILE in recipe.files:
        now = DataRecord.parse(recipe.files[data_record.FILE], path)
    readings = [
        PendingEvent("reading", reading.line(), dataclasses.asdict(reading))
        for reading in now.readings
    ]
    if not is_resumed:
        return DataNews(events=readings)

    plan = _saved_plan(out)
    has_other_examples = plan.get("fingerprint") not in (None, recipe.data.fingerprint)
    if path.is_file():
        saved = DataRecord.parse(path.read_bytes(), path)
        in_training = now.training.difference_from(saved.training)
        in_validation = now.validation.difference_from(saved.validation)
    else:
        in_training = _other_channels(now.training)
        in_validation = _other_channels(now.validation)
        if has_other_examples and now.readings:
            in_training = _other_examples(recipe, now.training, plan, Summary.read(out))

    changes = []
    if in_training:
        description = f"the training data has changed ({in_training})"
        examples = len(recipe.data.lengths)
        changes.append(Change("training examples", plan.get("examples"), examples, description))
    if in_validation:
        description = f"the validation data has changed ({in_validation})"
        changes.append(Change(VALIDATION_DATA, None, now.validation.utterances, description))
    if not changes:
        return DataNews()
    if not options.accept_changes:
        raise changed_settings_error(", and ".join(change.description for change in changes))

    if not path.is_file() and in_training and not in_validation:
        description = "the validation data may be read differently too"
        changes.append(Change(VALIDATION_DATA, None, now.validation.utterances, description))
    if in_training:
        _grow_checkpoints(recipe, out)
    if in_training and has_other_examples:  # which the engine logs, as it starts the epoch again
        warn(f"What has changed in the training data: {in_training}.")
        del changes[0]
    return DataNews(events=readings, changes=changes)


def _saved_plan(out: Path) -> dict[str, Any]:
    """Give the plan of the newest checkpoint, which has the fingerprint of its training data."""
    for _step, checkpoint in CheckpointStore(out).intact(lambda _step, _cause: None, only=()):
        return dict(checkpoint.state["run"]["plan"])
    return {}


def _other_channels(now: SetRecord) -> str | None:
    """Describe the change in channels for a run without a record, which averaged them all."""
    if any("channel" in map(plain_role, reading.columns) for reading in now.readings):
        return "the channels were averaged, and now each row's own channel is taken"
    return None


def _other_examples(recipe: Recipe, now: SetRecord, plan: dict[str, Any], summary: Summary) -> str:
    """Say what can be told of the change in a run without a record."""
    examples = len(recipe.data.lengths)
    seconds = float(recipe.data.lengths.sum())
    parts = [f"{plan['examples']} examples then, {examples} now"]
    if summary.audio_seconds and not math.isclose(summary.audio_seconds, seconds):
        parts.append(f"{summary.audio_seconds:.2f} s of audio then, {seconds:.2f} s now")
    elif summary.audio_seconds:
        parts.append("the audio is as long, so the transcripts, labels or order differ")
    parts.append(
        "the run is from an earlier halfstep, which may have read the same files differently; "
        f"they are now read as {now.choices}"
    )
    return "; ".join(parts)


def _grow_checkpoints(recipe: Recipe, out: Path) -> None:
    """Widen the checkpoints to a model that has gained rows for new transcripts' characters."""
    world = distributed.current()
    with world.main_process_first():  # COLLECTIVE
        if not world.is_main:
            return
        try:
            growth.grow_checkpoints(out, recipe.model, recipe.optimizer)
        except OSError as error:
            raise UsageError(f"Cannot write to {out}: {error.strerror or error}.") from None
