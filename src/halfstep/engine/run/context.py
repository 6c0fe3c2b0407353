"""What the parts of a ``Stepper`` share: its state, its logs and its run folder."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from halfstep.checkpoint import codec
from halfstep.engine.events import PendingEvent
from halfstep.engine.recovery import bad_batches
from halfstep.engine.recovery.bad_batches import SavedBatch
from halfstep.engine.run import folder_users
from halfstep.engine.run.checkpoints import CheckpointManager
from halfstep.engine.run.kept import Kept
from halfstep.engine.run.requested import Requested
from halfstep.engine.run.state import State
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import Runner
from halfstep.logs.journal import Event, Journal
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import TrainingError
from halfstep.runtime.system import shell
from halfstep.runtime.system.console import warn
from halfstep.runtime.timers import PhaseTimer

TORN = (
    "The optimizer was stopped half-way through an update, so some weights may have changed and "
    "others not. This Stepper will neither train nor save them. Make a new one, which goes on from "
    "the last checkpoint in its run_dir."
)


@dataclass
class Run:
    """One training run, as one process sees it."""

    runner: Runner
    world: World
    timer: PhaseTimer
    requested: Requested
    state: State
    """A resume or a rollback replaces it, so hold no reference to it across either."""
    kept: Kept = field(default_factory=Kept)
    journal: Journal = field(default_factory=lambda: Journal(None))
    checkpoints: CheckpointManager | None = None
    """``None`` if there is no run folder."""
    last_save_time: float = field(default_factory=time.monotonic)
    is_torn: bool = False
    """Whether an update has been left half done."""

    def require_whole(self) -> None:
        """Refuse to go on from an update that was left half done."""
        if self.is_torn:
            raise TrainingError(TORN)

    @property
    def loss_scale(self) -> float:
        """The current loss scale, which is 1 in a precision that needs none."""
        return self.runner.loss_scale(self.state.pass_config) or 1.0

    def log_event(self, step: int, pending: PendingEvent, quietly: bool = False) -> Event:
        """Add an event to ``events.jsonl``, and print it unless ``quietly``."""
        event = Event(step, pending.kind, pending.message, dict(pending.details))
        self.journal.log_event(event, quietly=quietly)
        return event

    def log_events(self, step: int, pending: Iterable[PendingEvent]) -> list[Event]:
        """Log and print several events of one step."""
        return [self.log_event(step, event) for event in pending]

    def warn_once(self, warning: PendingEvent) -> None:
        """Log and print an event at the current step, unless this run has had that kind."""
        mark = f"<{warning.kind}>"
        if mark not in self.state.warned:
            self.state.warned.append(mark)
            self.log_event(self.state.step, warning)

    def log_metrics(self, values: Mapping[str, Any]) -> None:
        """Add a line for the current step to ``metrics.jsonl``."""
        self.journal.log_metrics({"step": self.state.step, **values})

    def check_saveable(self) -> None:
        """Raise if the optimizer or the model holds state that a checkpoint cannot store."""
        if self.checkpoints:
            self.checkpoints.training.encode(codec.Uncopied())
            self.kept.encode(codec.Uncopied())

    def save(self, wait: bool, only_if_new: bool = False) -> None:
        """Save a checkpoint, if there is a run folder. All processes must call it alike.

        Args:
            wait: Return only once it is on the disk, and raise if it could not be written.
            only_if_new: Do nothing if this step has been saved already.
        """
        self.require_whole()
        self.last_save_time = time.monotonic()
        checkpoints = self.checkpoints
        if checkpoints is None:
            return
        if wait:
            checkpoints.finish()  # so that a failed save of this very step is tried again
        # Only rank 0 knows of a failed save, so the processes vote.
        is_needed = not only_if_new or checkpoints.saved_step != self.state.step
        [votes] = self.world.all_reduce_sum([is_needed])  # COLLECTIVE
        if votes:
            if self.runner.trainable.weights_are_finite():
                checkpoints.save(self.state)  # COLLECTIVE
                folder_users.note_save(checkpoints)
            else:
                warn(f"Step {self.state.step} is not saved, since its weights are not finite.")
        if wait:
            checkpoints.finish(required=True)
            self.world.barrier()  # COLLECTIVE

    def close(self, *, is_failing: bool) -> None:
        """Wait for the save in progress, and release the run folder.

        A process that ``is_failing`` does not wait for the others, which may be gone.
        """
        self.runner.crash_watch.close()
        self.runner.trainable.sharding.close(is_failing=is_failing)
        if self.checkpoints:
            folder_users.leave(self.checkpoints)
            self.checkpoints.close(is_failing=is_failing)

    def save_bad_batch(
        self, micro_batches: Sequence[MicroBatch], seed: int | None = None, loss: str = ""
    ) -> SavedBatch | None:
        """Save a batch of this process in the run's ``failures``, if there is a folder and room.

        With several losses, give the seed and the name of the one that failed.
        """
        if self.checkpoints is None:
            return None
        name = f"step-{self.state.step + 1:08d}"
        if any(self.state.skips):  # a skipped batch leaves the step number as it was
            name += f"-{sum(self.state.skips)}"
        if self.world.size > 1:
            name += f"-rank-{self.world.rank}"
        if loss:
            name += "-" + re.sub(r"\W", "_", loss)
        folder = self.checkpoints.folder / "failures" / name
        seed = self.state.step_seed if seed is None else seed
        with self.runner.trainable.sharding.whole_on_host():
            if not bad_batches.save(folder, self.runner.model, micro_batches, seed, loss):
                return None
        was_started_by_the_command = (self.checkpoints.folder / "config.json").exists()
        if was_started_by_the_command:
            return SavedBatch(folder, shell.command("halfstep", "replay", folder))
        return SavedBatch(folder, f"halfstep.replay({str(folder)!r}, model, loss_fn)")
