"""What the parts of a ``Stepper`` share: its state, its logs and its run folder."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from halfstep.engine.recovery import bad_batches
from halfstep.engine.run.checkpoints import CheckpointManager
from halfstep.engine.run.state import State
from halfstep.engine.step.micro_batches import MicroBatch
from halfstep.engine.step.runner import Runner
from halfstep.logs.journal import Event, Journal
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import Interrupted
from halfstep.runtime.system import shell
from halfstep.runtime.system.console import say
from halfstep.runtime.system.signals import StopRequest


@dataclass
class Run:
    runner: Runner
    world: World
    state: State
    journal: Journal = field(default_factory=lambda: Journal(None))
    keeper: CheckpointManager | None = None
    last_save: float = field(default_factory=time.monotonic)

    def tell(self, step: int, kind: str, message: str, details: Any = None) -> Event:
        event = Event(step, kind, message, details or {})
        self.journal.event(event)
        return event

    def note(self, step: int, kind: str, message: str, details: Any = None) -> str:
        """Log the message of an error that is about to be raised, and printed by its catcher."""
        self.journal.event(Event(step, kind, message, details or {}), quietly=True)
        return message

    def save(self, wait: bool, only_if_new: bool = False) -> None:
        self.last_save = time.monotonic()
        if self.keeper is None:
            return
        if wait:
            self.keeper.finish()  # so that a failed save of this very step is tried again
        # Only rank 0 knows of a failed save.
        if self.world.add_up([self.keeper.saved_step != self.state.step or not only_if_new])[0]:
            if self.runner.weights_are_finite():
                self.keeper.save(self.state)
            else:
                say(f"Step {self.state.step} is not saved, since its weights are not finite.")
        if wait:
            self.keeper.finish(required=True)
            self.world.barrier()

    def between_steps(
        self, stop: StopRequest, every_steps: int | None, every_seconds: float | None
    ) -> None:
        """Save or stop if it is time. Signals and clocks differ among processes, so they vote."""
        overdue = bool(every_seconds and time.monotonic() - self.last_save >= every_seconds)
        stop_votes, overdue_votes = self.world.add_up([stop.number, overdue])
        if stop_votes:
            interrupted = Interrupted(max(self.world.gather(stop.number)))
            self.save(wait=True, only_if_new=True)
            saved = "; the run is saved, and the same command goes on" if self.keeper else ""
            say(f"Stopped by {interrupted.signal.name} after step {self.state.step}{saved}.")
            raise interrupted
        if overdue_votes or (every_steps and self.state.step % every_steps == 0):
            self.save(wait=False, only_if_new=True)
        elif self.keeper:
            self.keeper.finish(wait=False)

    def keep_failure(self, pieces: Sequence[MicroBatch]) -> str:
        """Save a bad batch, and say how to see it fail again."""
        if self.keeper is None:
            return ""
        name = f"step-{self.state.step + 1:08d}"
        name += f"-{sum(self.state.skips)}" if any(self.state.skips) else ""
        name += f"-rank-{self.world.rank}" if self.world.size > 1 else ""
        path = self.keeper.folder / "failures" / name
        if not bad_batches.keep(path, self.runner.model, pieces, self.state.step_seed):
            return ""
        if (self.keeper.folder / "config.json").exists():
            return f" To reproduce it: {shell.command('halfstep', 'replay', path)}"
        return f" To reproduce it: halfstep.replay({str(path)!r}, model, loss_fn)"
