"""Saving a run whose job has lost a rank, so that the restart repeats no applied step.

Each rank of an unsharded run holds all of it, and a step that was cut short has been undone. The
survivors can no longer talk, and one may be a step ahead of another. So they take the folder's lock
in turn, and each saves unless its step is on the disk already.
"""

import signal
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from halfstep.engine.run.checkpoints import CheckpointManager
from halfstep.engine.run.context import Run
from halfstep.runtime import distributed, lost_ranks
from halfstep.runtime.errors import Interrupted, RankLost, TrainingError, UsageError, first_line
from halfstep.runtime.system import memory
from halfstep.runtime.system.folder_lock import FolderLock
from halfstep.runtime.system.signals import HeldSigterm, StopRequest

T = TypeVar("T")

_PATIENCE_AFTER_SIGTERM = 15
"""Half of what ``torchrun`` gives. A host that has vanished closes no connection."""
_MOST_SECONDS_AFTER_SIGTERM = 25
_MOST_SECONDS_FOR_THE_LOCK = 120
_LOCK_POLL_SECONDS = 0.1

_FROM_THE_LAST_CHECKPOINT = "Run the same command to resume from the last checkpoint."


class Survivor:
    """Saves the run from this process alone when a collective finds another one gone."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._sigterm = HeldSigterm(_MOST_SECONDS_AFTER_SIGTERM)
        self._has_tried = False
        is_sharded = run.runner.trainable.sharding.name != "none"
        self._can_save = run.world.size > 1 and run.checkpoints is not None and not is_sharded
        if self._can_save:
            run.world.patience_after_sigterm = _PATIENCE_AFTER_SIGTERM

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Save if the block loses a rank. Tell the other ranks of any other error."""
        try:
            yield
        except Exception as error:
            self.after(error)
            raise

    @contextmanager
    def explaining(self, where: str) -> Iterator[None]:
        """Watch the block, and turn a lost GPU or a lack of memory in it into one message."""
        try:
            with self.watching(), memory.explaining_shortage(where):
                yield
        except TrainingError:
            raise  # and do not wait for a device that may be waiting for a lost rank
        except RuntimeError as error:
            self._run.runner.crash_watch.raise_if_fatal(error)
            raise

    def between_steps(self, batches: Iterator[T]) -> Generator[T, None, None]:
        """Yield the batches, and explain the failures of loading and saving."""
        with self.explaining("between steps"):
            yield from batches

    def after(self, error: BaseException) -> None:
        """Deal with an error that is on its way out of the ``Stepper``."""
        run = self._run
        world = run.world
        if world.size == 1 or not isinstance(error, Exception):
            return
        if not world.failure and not run.kept.objects:
            self.obey_sigterm()  # which may have caused the error, by ending a loader's workers
        # In the program's own collective. What it keeps may be half-way through a step there.
        if not world.failure and lost_ranks.is_broken_connection(error) and not run.kept.objects:
            lost = world.give_up(error)
            self._save_and_say(lost)
            error.add_note(str(lost))
        elif isinstance(world.failure, RankLost):
            self._save_and_say(world.failure)
        else:
            world.explain_exit(error)

    def hold_sigterm(self) -> None:
        """Keep ``torchrun``'s SIGTERM from ending a loop that listens to no signals itself."""
        if self._can_save:
            self._sigterm.hold()

    def obey_sigterm(self) -> None:
        """Save and end, if a SIGTERM is being held. Call it where the state is whole."""
        if self._sigterm.take():
            world = self._run.world
            lost = RankLost(f"Stopped by SIGTERM on rank {world.rank}.", absent=[])
            world.explain_exit(lost)
            world.hang_up()
            world.failure = lost
            self._save_and_say(lost)
            print(lost, file=sys.stderr, flush=True)
            raise Interrupted(signal.SIGTERM)

    def close(self) -> None:
        """Stop holding SIGTERM, and pass on one that has come."""
        has_come = self._sigterm.take()
        self._sigterm.release()
        if has_come and self._run.world.failure is None:
            signal.raise_signal(signal.SIGTERM)

    def _save_and_say(self, lost: RankLost) -> None:
        if self._has_tried:
            return
        self._has_tried = True
        outcome = _FROM_THE_LAST_CHECKPOINT
        with StopRequest().listening():  # torchrun is about to send SIGTERM
            self._sigterm.take()
            try:
                step = self._save(lost)
            except (OSError, UsageError) as error:
                outcome = f"The run could not be saved ({first_line(error)}). {outcome}"
            else:
                if step is not None:
                    outcome = f"The run is saved at step {step}, and the same command resumes it."
        lost.args = (f"{lost} {outcome}",)

    def _save(self, lost: RankLost) -> int | None:
        """Return the newest step on the disk, if that has all which this process has applied."""
        run = self._run
        checkpoints = run.checkpoints
        if checkpoints is None or not self._can_save:
            return None
        try:
            is_whole = not run.is_torn and not checkpoints.is_rolling_back
            if not (run.state.step and is_whole and run.runner.trainable.weights_are_finite()):
                return None
            checkpoints.finish()
            lock = self._take_turn(checkpoints, lost)
            if lock:
                try:
                    if not self._is_saved(checkpoints):
                        checkpoints.save_alone(run.state)
                finally:
                    lock.release()
            return checkpoints.store.steps()[-1] if self._is_saved(checkpoints) else None
        finally:
            checkpoints.close(is_failing=True)  # on rank 0, this lets the others have their turn

    def _is_saved(self, checkpoints: CheckpointManager) -> bool:
        return max(checkpoints.store.steps(), default=0) >= self._run.state.step

    def _take_turn(self, checkpoints: CheckpointManager, lost: RankLost) -> FolderLock | None:
        """Wait for the lock, which rank 0 has until it has saved, or a restarted job for good."""
        world = self._run.world
        patience = min(distributed.timeout().total_seconds(), _MOST_SECONDS_FOR_THE_LOCK)
        deadline = time.monotonic() + patience
        while not self._is_saved(checkpoints) and time.monotonic() < deadline:
            with suppress(UsageError):
                lock = FolderLock(checkpoints.folder, _LOCK_POLL_SECONDS)
                first_survivor = min(set(range(world.size)).difference(lost.absent))
                return lock if lock.is_held or world.rank == first_survivor else None
        return None
