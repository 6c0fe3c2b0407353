"""A run folder on behalf of a ``Stepper``: its lock, and its state in checkpoints."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from halfstep.checkpoint import bundle, codec, weights
from halfstep.checkpoint.bundle import Bundle
from halfstep.checkpoint.store import KEEP_LAST, Store
from halfstep.engine.run.state import State
from halfstep.engine.run.training_state import TrainingState
from halfstep.engine.step.runner import Runner
from halfstep.engine.step.update import Scheduler
from halfstep.logs.journal import EVENTS, METRICS, Event, Journal
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import TrainingError, UsageError
from halfstep.runtime.system.files import FolderLock


@dataclass
class Resumed:
    state: State
    changes: list[str] = field(default_factory=list)
    """Differences from what was saved that need the user's consent."""
    log_sizes: dict[str, int] = field(default_factory=lambda: {METRICS: 0, EVENTS: 0})
    damaged: dict[int, str] = field(default_factory=dict)


class CheckpointManager:
    """Rank 0 writes. Every rank reads, so the folder must be one that all hosts share."""

    def __init__(
        self, folder: Path, runner: Runner, scheduler: Scheduler, journal: Journal, world: World
    ) -> None:
        self.folder, self.store = folder, Store(folder)
        self._model, self._journal, self._world = runner.model, journal, world
        self.training = TrainingState(runner, None if callable(scheduler) else scheduler)
        self._lock = FolderLock(folder) if world.is_first else None
        self._saving = 0
        self.saved_step: int | None = None

    def resume(self) -> Resumed | None:
        """Load the newest sound checkpoint.

        One that was saved while the loss had exploded is passed over for the last good one. From
        there the run reaches the same verdict again, or, at a lower rate, gets a real chance.
        """
        with self._world.first_goes_first():
            if self._world.is_first:
                bundle.recover(self.store.folder)
            found, damaged = self.store.newest()
        if len(set(self._world.gather(found and _state_of(found).step))) > 1:
            raise UsageError(f"The hosts see different things in {self.folder}. Use a shared one.")
        if found is None:
            return None
        if (state := _state_of(found)).losses.streak and (
            good := self.last_good(state)
        ) is not None:
            with suppress(bundle.Damaged):
                found = bundle.read(self.store.path(good))
        change = self._load(found)
        self._world.barrier()
        return Resumed(_state_of(found), [change] if change else [], found.state["logs"], damaged)

    def tidy(self, resumed: Resumed) -> None:
        """Bring the folder in line with the loaded state, once nothing can refuse the resume."""
        step = resumed.state.step
        self._journal.cut_back(resumed.log_sizes)
        for bad, cause in resumed.damaged.items():
            if self._world.is_first:
                self.store.set_aside(bad)
            message = (
                f"Checkpoint {self.store.path(bad).name} is damaged ({cause}), so the run falls "
                f"back to step {step}; it was moved to {self.folder / 'damaged'}."
            )
            self._journal.event(Event(step, "checkpoint", message))
        self._forget_after(step)

    def _forget_after(self, step: int) -> None:
        for later in self.store.steps() if self._world.is_first else ():
            if later > step:
                bundle.remove(self.store.path(later))

    def last_good(self, state: State) -> int | None:
        """A step's loss vouches for the weights before its update, not for those after."""
        self.finish()
        written = self._world.gather(self.store.steps())[0]
        vouched = range(max(state.losses.healthy_step, 1))
        return max((s for s in state.calm_saves if s in vouched and s in written), default=None)

    def roll_back(self, step: int) -> State:
        """Load that checkpoint and forget the later ones. Their events stay, as the reason why."""
        try:
            found = bundle.read(self.store.path(step))
        except bundle.Damaged as damage:
            raise TrainingError(f"Cannot roll back to {self.store.path(step)}: {damage}.") from None
        self._journal.cut_back({METRICS: found.state["logs"][METRICS]})
        self._forget_after(step)
        self._load(found)
        self._world.barrier()
        return _state_of(found)

    def _load(self, found: Bundle) -> str | None:
        """Load the model and the optimizer, and say which setting has changed, if any."""
        saved = codec.decode(found.state["training"], found.tensors["optimizer"])
        tensors = found.tensors["model"]
        if problem := weights.mismatch(self._model, tensors) or self.training.mismatch(saved):
            raise UsageError(
                f"The model has changed since {self.folder} was saved: {problem}. "
                "Put it back as it was, or use a new run folder."
            )
        self.saved_step = _state_of(found).step
        self._model.load_state_dict(tensors | saved["extra_state"])
        self.training.load(saved, self.saved_step)
        return self.training.change(saved)

    def save(self, state: State) -> None:
        """Copy the state, which is all that training waits for, and write it in the background."""
        self.finish()
        self.saved_step = self._saving = state.step
        if not state.losses.streak and state.step not in state.calm_saves:
            written = self._world.gather(self.store.steps())[0]
            state.calm_saves = [*[s for s in state.calm_saves if s in written][-1:], state.step]
        if not self._world.is_first:
            return
        tensors: codec.Tensors = {}
        content = {
            "run": codec.encode(state.to_json(), {}, "run"),
            "training": self.training.encode(tensors),
            "logs": self._journal.sizes(),
        }
        best = sorted(state.scores, key=lambda score: score[::-1])[:1]
        keep = {step for step, _ in (*best, *state.scores[-KEEP_LAST:])} | set(state.calm_saves)
        snapshot = Bundle(content, {"model": weights.of(self._model), "optimizer": tensors})
        self.store.save(state.step, snapshot, keep, first=self._journal.sync)

    def finish(self, wait: bool = True, required: bool = False) -> None:
        """Take the outcome of the save in progress. Training outlives a failed one."""
        try:
            self.store.finish(wait)
        except OSError as error:
            self.saved_step = None
            cause = f"The checkpoint could not be saved ({error.strerror or error})"
            if required:
                raise TrainingError(
                    f"{cause}. Earlier ones in {self.store.folder} are intact: make room, and run "
                    "the same command again."
                ) from None
            message = f"{cause}; earlier ones are intact, and training goes on."
            self._journal.event(Event(self._saving, "checkpoint", message))

    def close(self) -> None:
        self.finish()
        if self._lock:
            self._lock.release()


def _state_of(found: Bundle) -> State:
    return State.from_json(codec.decode(found.state["run"], {}))
