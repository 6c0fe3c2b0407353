"""Starting a run, or resuming one and dealing with what has changed since it was saved."""

from pathlib import Path

from halfstep.engine.run.checkpoints import CheckpointManager, Resumed
from halfstep.engine.run.context import Run
from halfstep.engine.run.state import State
from halfstep.engine.step.update import Scheduler
from halfstep.logs.journal import Journal
from halfstep.runtime import fast_paths
from halfstep.runtime.errors import changed
from halfstep.runtime.system.console import say


def open_run(
    run: Run, folder: Path | None, scheduler: Scheduler, seed_given: bool, accept_changes: bool
) -> bool:
    """``run.state`` holds what is asked for now. Replace it if a run was saved, and say if so."""
    runner, asked, resumed = run.runner, run.state, None
    if folder:
        run.journal = Journal(folder if run.world.is_first else None)
        run.keeper = CheckpointManager(folder, runner, scheduler, run.journal, run.world)
        try:
            resumed = run.keeper.resume()
            opened = resumed or Resumed(asked)
            changes = opened.changes + _reconcile(opened.state, asked, seed_given)
            if changes and not accept_changes:
                raise changed(changes[0])
        except BaseException:
            run.keeper.close()
            raise
        run.state = opened.state
        if not fast_paths.are_tried(runner.device):
            run.state.paths = None
        run.keeper.tidy(opened)
        if resumed:
            say(f"Resuming {folder} from step {run.state.step}.")
        for change in changes:
            run.tell(run.state.step, "change", f"Going on as asked, although {change}.")
    if not resumed:
        shared = (*runner.model.parameters(), *runner.parameters_outside_model())
        run.world.copy_from_first([*shared, *runner.changing_buffers()])
    return bool(resumed)


def _reconcile(saved: State, asked: State, seed_given: bool) -> list[str]:
    """Apply the differences to ``saved``, and list those that need the user's consent."""
    changes, measured_with = [], (saved.device, saved.precision)
    if saved.device != asked.device:  # what was measured there says nothing about here
        saved.device, saved.max_elements = asked.device, None
        saved.precision = None if saved.asked_precision == "auto" else saved.precision
        saved.plan.pop("max_duration", None)
    if asked.precision and asked.precision not in (saved.precision, saved.asked_precision):
        if saved.precision:
            changes.append(f"the precision was {saved.precision}, not {asked.precision}")
        saved.precision = asked.precision
    if asked.asked_precision == "auto" != saved.asked_precision:
        changes.append(f"the precision was {saved.asked_precision}, not auto")
        saved.precision = None
    if seed_given and asked.seed != saved.seed:
        changes.append(f"the seed was {saved.seed}, not {asked.seed}")
        saved.seed = asked.seed
    if saved.memory_limit != asked.memory_limit:
        saved.memory_limit, saved.max_elements = asked.memory_limit, None
        saved.plan.pop("max_duration", None)
    if (saved.device, saved.precision) != measured_with:
        saved.paths = None
    saved.asked_precision = asked.asked_precision
    saved.recompute |= asked.recompute
    return changes
