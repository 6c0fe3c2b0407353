"""A run folder on behalf of a ``Stepper``: its lock, and its state in checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from halfstep.checkpoint import bundle, codec, frozen, weights
from halfstep.checkpoint.bundle import Bundle
from halfstep.checkpoint.staging import Staging
from halfstep.checkpoint.store import CheckpointStore
from halfstep.engine.run.changes import Change
from halfstep.engine.run.kept import Kept
from halfstep.engine.run.state import State, best_scored_step
from halfstep.engine.run.training_state import TrainingState
from halfstep.engine.sharding import saving
from halfstep.engine.step.trainable import Trainable
from halfstep.logs.journal import EVENTS, METRICS, Event, Journal
from halfstep.runtime.distributed import World
from halfstep.runtime.errors import TrainingError, UsageError
from halfstep.runtime.system.console import say
from halfstep.runtime.system.folder_lock import FolderLock


@dataclass
class StartingPoint:
    """Where a run starts from. The defaults describe a new run."""

    state: State
    changes: list[Change] = field(default_factory=list)
    """How the optimizer's or the scheduler's settings differ from the saved ones."""
    log_sizes: dict[str, int] = field(default_factory=lambda: {METRICS: 0, EVENTS: 0})
    """The bytes that each log had when the state was saved."""
    damaged: dict[int, str] = field(default_factory=dict)
    """What is wrong with each newer checkpoint, by step."""


class CheckpointManager:
    """Saves and loads a run's checkpoints, and holds the lock on its folder.

    Rank 0 writes, or in a sharded run each rank its part. Every rank reads, so the folder must be
    one that all hosts share.
    """

    def __init__(
        self,
        folder: Path,
        trainable: Trainable,
        scheduler: object,
        journal: Journal,
        world: World,
        kept: Kept,
    ) -> None:
        self.folder = folder
        self.store = CheckpointStore(folder)
        self.training = TrainingState(trainable, scheduler)
        self.saved_step: int | None = None  # None if nothing is saved, or the last save failed
        self.is_rolling_back = False  # the weights may then be another step's than the run's state
        self._kept = kept
        self._model = trainable.model
        self._staging = Staging(trainable.device)
        self._journal = journal
        self._world = world
        self._step_being_written = 0
        is_sharded = trainable.sharding.name != "none"
        self._parts = saving.PartWriter(self.store, world) if is_sharded else None
        self._lock = FolderLock(folder) if world.is_main else None

    def resume(self) -> StartingPoint | None:
        """Load the newest sound checkpoint, if there is any. All processes must call it."""
        if self._parts:
            saving.require_shared_folder(self.folder, self._world)  # COLLECTIVE
        with self._world.main_process_first():
            if self._world.is_main:
                bundle.recover(self.store.folder)
            checkpoint, damaged = self._newest()
        own_step = None if checkpoint is None else _state_of(checkpoint).step
        if len(set(self._world.all_gather(own_step))) > 1:
            raise UsageError(
                f"The hosts see different checkpoints in {self.folder}. Use a shared folder."
            )
        if checkpoint is None:
            return None
        checkpoint = self._back_before_explosion(checkpoint)
        change = self._load(checkpoint)
        self._world.barrier()
        return StartingPoint(
            state=_state_of(checkpoint),
            changes=([change] if change else []) + self._kept.changes(checkpoint.state.get("kept")),
            log_sizes=checkpoint.state["logs"],
            damaged=damaged,
        )

    def _newest(self) -> tuple[Bundle | None, dict[int, str]]:
        try:
            return self.store.newest()
        except bundle.MissingBase as missing:
            may_write = self._world.is_main and not self._parts
            if not (may_write and frozen.restore_base(self.folder, self._model, missing.hashes)):
                raise
        say(f"{self.folder / bundle.FROZEN} was lost, and is written again from the model.")
        return self.store.newest()

    def _back_before_explosion(self, checkpoint: Bundle) -> Bundle:
        """Exchange a checkpoint that was saved while the loss had exploded for the last good one.

        From there the run diverges again, or, at a lower learning rate, gets a real chance.
        """
        state = _state_of(checkpoint)
        good_step = self.last_good_step(state) if state.losses.streak else None
        if good_step is not None:
            with suppress(bundle.DamagedError):
                return bundle.read(self.store.path(good_step))
        return checkpoint

    def tidy(self, start: StartingPoint) -> None:
        """Bring the folder in line with the loaded state, once nothing can refuse the resume."""
        step = start.state.step
        self._journal.truncate(start.log_sizes)
        for damaged_step, cause in start.damaged.items():
            if self._world.is_main:
                self.store.set_aside(damaged_step)
            name = self.store.path(damaged_step).name
            moved_to = self.folder / "damaged"
            message = (
                f"Checkpoint {name} is damaged ({cause}), so the run falls "
                f"back to step {step}; it was moved to {moved_to}."
            )
            details = {
                "checkpoint": name,
                "error": cause,
                "fell_back_to": step,
                "moved_to": str(moved_to),
            }
            self._journal.log_event(Event(step, "checkpoint", message, details))
        self._remove_after(step)

    def last_good_step(self, state: State) -> int | None:
        """Return the last checkpoint before the loss exploded. All processes must call it."""
        self.finish()
        on_disk = self._steps_on_disk()
        # A step's loss vouches for the weights before its update, not for those after.
        vouched_before = max(state.losses.healthy_step, 1)
        good = [step for step in state.calm_saves if step < vouched_before and step in on_disk]
        return max(good, default=None)

    def roll_back(self, step: int) -> State:
        """Load that checkpoint and remove the later ones. Their events stay, as the reason why."""
        try:
            checkpoint = bundle.read(self.store.path(step))
        except bundle.DamagedError as damage:
            raise TrainingError(f"Cannot roll back to {self.store.path(step)}: {damage}.") from None
        self.is_rolling_back = True
        self._journal.truncate({METRICS: checkpoint.state["logs"][METRICS]})
        self._remove_after(step)
        self._load(checkpoint)
        self._world.barrier()  # COLLECTIVE
        self.is_rolling_back = False
        return _state_of(checkpoint)

    def save(self, state: State) -> None:
        """Take a copy of the state, which is all that training waits for, and write it later."""
        self.finish()
        self._kept.before_save()  # COLLECTIVE
        self.saved_step = state.step
        self._step_being_written = state.step
        if not state.losses.streak and state.step not in state.calm_saves:
            on_disk = self._steps_on_disk()
            earlier = [step for step in state.calm_saves if step in on_disk]
            state.calm_saves = [*earlier[-1:], state.step]
        if not (self._world.is_main or self._parts or self._world.failure):
            return
        optimizer_tensors = codec.Uncopied()
        content = {
            "run": codec.encode(state.to_json(), {}, "run"),
            "training": self.training.encode(optimizer_tensors),
            "kept": self._kept.encode(optimizer_tensors),
            "logs": self._journal.sizes(),
        }
        tensors = {"model": weights.state_tensors(self._model), "optimizer": optimizer_tensors}
        if self._kept.average:
            self._kept.average.follow(state.step)  # a failure may have come between the two
            tensors[bundle.EMA] = self._kept.average.tensors()
        own = Bundle(content, tensors)
        if self._parts:
            own = self._parts.own_part(state.step, own)  # COLLECTIVE
        copies = self._staging.copy(own.tensors, may_use_gpu_memory=state.memory_limit is None)

        checkpoint = Bundle(own.state, copies.tensors)
        base_names = [] if self._parts else frozen.base_names(self._model)

        def before_writing() -> None:
            copies.wait()
            self._journal.sync()
            if base_names:
                frozen.leave_out_base(self.folder, checkpoint, base_names)

        writer = self._parts or self.store
        keep = _steps_to_keep(state, self.store.averaged_count)
        writer.save(state.step, checkpoint, keep, before_writing)

    def save_alone(self, state: State) -> None:
        """Write a checkpoint from a survivor of a broken job, which has the folder's lock."""
        bundle.recover(self.store.folder)
        with self._journal.standing_in(state.step):
            self.save(state)
            self.store.finish()

    def finish(self, wait: bool = True, required: bool = False) -> None:
        """Take the outcome of the save in progress. All processes must call it alike."""
        with self._reporting_failure(required):
            (self._parts or self.store).finish(wait)  # COLLECTIVE if sharded, and if it waits.

    @contextmanager
    def _reporting_failure(self, required: bool) -> Iterator[None]:
        """Log a failed save, or raise if the save is required."""
        try:
            yield
        except OSError as error:
            self.saved_step = None
            cause = str(error.strerror or error)
            failure = f"The checkpoint could not be saved ({cause})"
            if required:
                raise TrainingError(
                    f"{failure}. Earlier ones in {self.store.folder} are intact: make room, and "
                    "run the same command again."
                ) from None
            message = f"{failure}; earlier ones are intact, and training goes on."
            event = Event(self._step_being_written, "checkpoint", message, {"error": cause})
            self._journal.log_event(event)

    def close(self, *, is_failing: bool) -> None:
        """Wait for the save in progress, and release the folder."""
        with self._reporting_failure(required=False):
            if self._parts:
                self._parts.close(is_failing=is_failing)
            else:
                self.store.finish()
        if self._lock:
            self._lock.release()

    def _load(self, checkpoint: Bundle) -> Change | None:
        """Load the model and the optimizer, and return the first setting that has changed."""
        saved = codec.decode(checkpoint.state["training"], checkpoint.tensors["optimizer"])
        model_tensors = checkpoint.tensors["model"]
        mismatch = weights.mismatch(self._model, model_tensors) or self.training.mismatch(saved)
        if mismatch:
            raise UsageError(
                f"The model has changed since {self.folder} was saved: {mismatch}. "
                "Put it back as it was, or use a new run folder."
            )
        self.saved_step = _state_of(checkpoint).step
        frozen.widen_for(self._model, model_tensors)
        self._model.load_state_dict(model_tensors | saved["extra_state"])
        self.training.load(saved, self.saved_step)
        self._kept.load(checkpoint.state.get("kept"), checkpoint.tensors["optimizer"])
        if self._kept.average:
            self._kept.average.load(checkpoint.tensors.get(bundle.EMA, {}), self.saved_step)
        return self.training.first_change(saved)

    def _steps_on_disk(self) -> list[int]:
        """List the saved steps as rank 0 sees them, since a shared file system may lag."""
        if self._world.failure:  # a survivor is saving
            return self.store.steps()
        return self._world.all_gather(self.store.steps())[0]  # COLLECTIVE

    def _remove_after(self, step: int) -> None:
        if not self._world.is_main:
            return
        for saved_step in self.store.steps():
            if saved_step > step:
                bundle.remove(self.store.path(saved_step))


def _state_of(checkpoint: Bundle) -> State:
    return State.from_json(codec.decode(checkpoint.state["run"], {}))


def _steps_to_keep(state: State, averaged_count: int) -> set[int]:
    """Return the steps that outlast pruning: those to roll back to, and those to choose from."""
    steps = set(state.calm_saves)
    if state.scores:
        steps.add(best_scored_step(state.scores))
        steps.update(step for step, _ in state.scores[::-1][:averaged_count])
    return steps
