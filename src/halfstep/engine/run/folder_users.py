"""Keeping two different Steppers of one process from writing to one folder.

The folder's lock is shared within a process, so that a notebook can make the same Stepper again.
And until there is a checkpoint, nothing in the folder says whose it is.
"""

import gc
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from halfstep.checkpoint import weights
from halfstep.engine.run import parameter_groups
from halfstep.engine.run.checkpoints import CheckpointManager
from halfstep.engine.step.optimizers import by_name, describe
from halfstep.engine.step.trainable import Trainable
from halfstep.runtime.errors import UsageError

_open: WeakKeyDictionary[CheckpointManager, tuple[Path, Trainable]] = WeakKeyDictionary()
_superseded: WeakSet[CheckpointManager] = WeakSet()


def enter(checkpoints: CheckpointManager, trainable: Trainable) -> None:
    """Note that the folder is in use, unless an open Stepper uses it to train something else."""
    folder = checkpoints.folder.resolve()
    if _conflict(folder, trainable):
        gc.collect()  # the other one may be garbage
        conflict = _conflict(folder, trainable)
        if conflict:
            raise UsageError(
                f"{checkpoints.folder} belongs to another Stepper that is still open: {conflict}. "
                "Use another run_dir, or close() that one. To train with several optimizers, give "
                "them to one Stepper by name."
            )
    _open[checkpoints] = (folder, trainable)


def leave(checkpoints: CheckpointManager) -> None:
    """Note that the folder is no longer in use."""
    _open.pop(checkpoints, None)


def note_save(checkpoints: CheckpointManager) -> None:
    """Note that the folder's newest checkpoint is this user's."""
    folder = checkpoints.folder.resolve()
    for user, (its_folder, _) in _open.items():
        if its_folder == folder:
            _superseded.add(user)
    _superseded.discard(checkpoints)


def is_superseded(checkpoints: CheckpointManager) -> bool:
    """Return whether another Stepper has saved in the folder since this one opened it or saved."""
    return checkpoints in _superseded


def models() -> list[nn.Module]:
    """List the models whose Steppers have a folder open."""
    return [trainable.model for _, trainable in _open.values()]


def _conflict(folder: Path, trainable: Trainable) -> str | None:
    others = [other for other_folder, other in _open.values() if other_folder == folder]
    return next(filter(None, (_difference(other, trainable) for other in others)), None)


def _difference(first: Trainable, second: Trainable) -> str | None:
    if first.model is not second.model:
        mismatch = weights.mismatch(second.model, weights.state_tensors(first.model))
        if mismatch:
            return f"this model could not load its checkpoint, as {mismatch}"
    optimizers_before = by_name(first.optimizer)
    optimizers = by_name(second.optimizer)
    if list(optimizers_before) != list(optimizers):
        return "its optimizers have other names"
    for name, optimizer in optimizers.items():
        before = optimizers_before[name]
        if type(before).__name__ != type(optimizer).__name__:
            return f"{describe(name)} was {type(before).__name__} and is {type(optimizer).__name__}"
        names = parameter_groups.names_in(optimizer, second.model)
        # That one may have gained groups while it trained.
        names_before = parameter_groups.names_in(before, first.model)[: len(names)]
        difference = parameter_groups.first_difference(names_before, names)
        if difference:
            return f"{describe(name)} {difference}"
    return None
