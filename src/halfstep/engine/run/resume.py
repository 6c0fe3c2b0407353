"""Starting a run, or resuming one and dealing with what has changed since it was saved."""

from pathlib import Path

from halfstep.engine.autotune import cpu_paths
from halfstep.engine.run import folder_users
from halfstep.engine.run.checkpoints import CheckpointManager, StartingPoint
from halfstep.engine.run.context import Run
from halfstep.engine.run.state import State
from halfstep.engine.step import crashes
from halfstep.engine.step.objective import Schedulers
from halfstep.logs.journal import Journal
from halfstep.runtime import fast_paths
from halfstep.runtime.cuda import kernels
from halfstep.runtime.errors import changed_settings_error
from halfstep.runtime.row_shards import is_sharded
from halfstep.runtime.system.console import say


def open_folder(run: Run, folder: Path, scheduler: Schedulers) -> bool:
    """Give the run its folder, and resume what is saved there. Return whether there was anything.

    All processes must call it.
    """
    run.journal = Journal(folder, stands_by=not run.world.is_main)
    checkpoints = CheckpointManager(
        folder, run.runner.trainable, scheduler, run.journal, run.world, run.kept
    )
    run.checkpoints = checkpoints
    try:
        resumed = checkpoints.resume()
        folder_users.enter(checkpoints, run.runner.trainable)
        start = resumed or StartingPoint(run.state)
        changes = start.changes + run.requested.apply_to(start.state)
        if changes and not run.requested.accept_changes:
            raise changed_settings_error(changes[0].description)
    except BaseException:
        folder_users.leave(checkpoints)
        checkpoints.close(is_failing=True)  # or the folder would stay locked
        raise

    adopt_state(run, start.state)
    checkpoints.tidy(start)
    _watch_for_crashes(run, folder / crashes.FOLDER)
    if resumed:
        say(f"Resuming {folder} from step {run.state.step}.")
    run.log_events(run.state.step, [change.event() for change in changes])
    return resumed is not None


def share_initial_weights(run: Run) -> None:
    """Give every process rank 0's parameters and buffers, at the start of a new run."""
    trainable = run.runner.trainable
    run.world.broadcast(
        [
            *(p for p in trainable.model.parameters() if not is_sharded(p)),  # which are already
            *trainable.parameters_outside_model(),
            *trainable.stateful_buffers(),
        ]
    )


def _watch_for_crashes(run: Run, folder: Path) -> None:
    if fast_paths.are_allowed(run.runner.device):
        on_disk = crashes.read_all(folder) if run.world.is_main else []
        earlier = run.world.all_gather(on_disk)[0]  # COLLECTIVE
        run.runner.crash_watch.keep_notes(folder, run.world.rank, earlier)


def adopt_state(run: Run, state: State) -> None:
    """Go on from a saved state. All processes must call it.

    Its fast paths are tried anew if they cannot run here.
    """
    run.state = state
    if not _can_keep_paths(run):  # COLLECTIVE if they need Triton or a C++ compiler.
        state.paths = None


def _can_keep_paths(run: Run) -> bool:
    device = run.runner.device
    if cpu_paths.are_planned(run):
        return not (run.state.paths and cpu_paths.obstacle(run))  # COLLECTIVE if it has paths.
    if not fast_paths.are_allowed(device):
        return False
    if run.runner.trainable.sharding.unusable_paths.intersection(run.state.paths or ()):
        return False
    if kernels.TRITON.name not in (run.state.paths or ()):
        return True
    return not any(run.world.all_gather(kernels.unavailable_reason(device)))  # COLLECTIVE
