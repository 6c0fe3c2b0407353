"""Which ways out of a ``Stepper``'s ``with`` block save the run."""

import signal

from halfstep.engine.run.batch_loop import BatchLoop
from halfstep.engine.run.context import Run
from halfstep.engine.run.over_loop import OverLoop
from halfstep.runtime.errors import Interrupted


def save_if_safe(run: Run, loop: BatchLoop, over: OverLoop, error: BaseException | None) -> None:
    """Save, unless the error may have left the run half-way, or have come on one rank alone."""
    is_only_process = run.world.size == 1
    if error is None or (is_only_process and _is_planned_exit(error)):
        over.save_at_a_clean_exit()  # COLLECTIVE
        return

    # A scheduler signals all of a job's processes, which fails a validation that has workers.
    # An object that the program keeps may have missed its turn then.
    follows_a_signal = isinstance(error, Exception) and loop.stop.number != 0
    is_whole = not over.is_in_a_step and not run.kept.objects
    if is_only_process and follows_a_signal and is_whole:
        run.save(wait=True, only_if_new=True)
        loop.say_stopped(signal.Signals(loop.stop.number))


def _is_planned_exit(error: BaseException) -> bool:
    """Return whether this is ``sys.exit(0)``, or a stop by this or another ``Stepper``'s loop."""
    if isinstance(error, Interrupted):
        return True
    return isinstance(error, SystemExit) and error.code in (0, None)
