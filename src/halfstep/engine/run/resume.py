"""Starting a run, or resuming one and dealing with what has changed since it was saved."""

from pathlib import Path

from halfstep.engine.run import folder_users
from halfstep.engine.run.changes import Change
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


def open_folder(
    run: Run, folder: Path, scheduler: Schedulers, *, seed_is_given: bool, accept_changes: bool
) -> bool:
    """Give the run its folder, and resume what is saved there. Return whether there was anything.

    On entry, ``run.state`` holds what the user asks for. All processes must call it.
    """
    requested = run.state
    run.journal = Journal(folder, stands_by=not run.world.is_main)
    checkpoints = CheckpointManager(
        folder, run.runner.trainable, scheduler, run.journal, run.world, run.kept
    )
    run.checkpoints = checkpoints
    try:
        resumed = checkpoints.resume()
        folder_users.enter(checkpoints, run.runner.trainable)
        start = resumed or StartingPoint(requested)
        changes = start.changes + reconcile(start.state, requested, seed_is_given)
        if changes and not accept_changes:
            raise changed_settings_error(changes[0].description)
    except BaseException:
        folder_users.leave(checkpoints)
        checkpoints.close()  # or the folder would stay locked
        raise

    run.state = start.state
    if not can_keep_paths(run):
        run.state.paths = None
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


def can_keep_paths(run: Run) -> bool:
    """Return whether the saved fast paths can still run. If not, they are tried anew."""
    device = run.runner.device
    if not fast_paths.are_allowed(device):
        return False
    if run.runner.trainable.sharding.unusable_paths.intersection(run.state.paths or ()):
        return False
    if kernels.TRITON.name not in (run.state.paths or ()):
        return True
    return not any(run.world.all_gather(kernels.unavailable_reason(device)))  # COLLECTIVE


def reconcile(saved: State, requested: State, seed_is_given: bool) -> list[Change]:
    """Apply what is requested to ``saved``, and list the changes that need the user's consent."""
    device_before = saved.device
    precision_before = saved.precision

    if saved.device != requested.device:  # what was measured there says nothing about here
        saved.device = requested.device
        _forget_what_fits(saved)
        if saved.asked_precision == "auto":
            saved.precision = None
    if saved.memory_limit != requested.memory_limit:
        saved.memory_limit = requested.memory_limit
        _forget_what_fits(saved)
    if requested.recompute:
        saved.recompute = True

    changes = _reconcile_precision(saved, requested)
    if seed_is_given and saved.seed != requested.seed:
        changes.append(Change.of("the seed", saved=saved.seed, requested=requested.seed))
        saved.seed = requested.seed
    if saved.device != device_before or saved.precision != precision_before:
        saved.paths = None  # they were tried with those
    return changes


def _reconcile_precision(saved: State, requested: State) -> list[Change]:
    """Asking for the same as before is no change, nor is asking for what the run ended up in."""
    changes = []
    precision = requested.asked_precision
    if precision == "auto":
        if saved.asked_precision != "auto":
            before = saved.asked_precision
            changes.append(Change.of("the precision", saved=before, requested=precision))
            saved.precision = None
    elif precision not in (saved.precision, saved.asked_precision):
        if saved.precision:
            changes.append(Change.of("the precision", saved=saved.precision, requested=precision))
        saved.precision = precision
    saved.asked_precision = precision
    return changes


def _forget_what_fits(state: State) -> None:
    state.max_elements = None
    state.plan.pop("max_duration", None)
